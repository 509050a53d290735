"""Reads a text file however it was saved, and says which text is fit to be shown."""

import re
from pathlib import Path

# What editors and spreadsheets save. Among all encodings, a short file's would be a guess.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# What a terminal would obey, what reorders or breaks a line, and what XML cannot hold.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def read_text(path: Path, most_bytes: int) -> str:
    """Reads a file in any common encoding, with \\n for every line ending. ValueError if too large or not text."""
    from charset_normalizer import from_bytes

    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise ValueError(f"the file is over the limit of {most_bytes // 10**6} MB")
    text = from_bytes(content, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if text is None:
        raise ValueError("it is not text; save the file as UTF-8")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Replaces control characters with spaces, so that a file's text cannot drive a terminal or break XML."""
    return CONTROLS.sub(" ", text)
