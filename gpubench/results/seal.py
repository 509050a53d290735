"""A checksum inside a report's file, which shows wherever it is copied that gpubench wrote it and nobody edited it."""

import re

from gpubench.files import digest

_COLUMN = "written_by"
_COMMENT = "<!-- Written by {} -->"
# JSON has no comments, and another key would reach its readers, so its seal is the checksum's bits as blanks.
_BLANKS = str.maketrans("01", " \t")
_SEAL = re.compile(r"(gpubench-[0-9a-f]{12})(?: -->)?$|([ \t]{48})\]$")


def _seals(text: str) -> tuple[str, str]:
    """As a word and as blanks. Line endings and trailing spaces do not count, since git and its hooks change them."""
    checksum = digest([line.rstrip() for line in text.rstrip().splitlines()])[:12]
    return f"gpubench-{checksum}", f"{int(checksum, 16):048b}".translate(_BLANKS)


def _with(seal: str, text: str, format_: str) -> str:
    if format_ in ("json", "github-benchmark"):
        return f"{text.rstrip().removesuffix(']').rstrip()}{seal}]\n"
    if format_ == "csv":
        header, *rows = text.removesuffix("\n").split("\n")
        return "".join([f"{header},{_COLUMN}\n", *(f"{row},{seal}\n" for row in rows)])
    return f"{text.rstrip()}\n\n{('Written by {}' if format_ == 'table' else _COMMENT).format(seal)}\n"


def sealed(text: str, format_: str) -> str:
    word, blanks = _seals(_with("", text, format_))
    return _with(blanks if format_ in ("json", "github-benchmark") else word, text, format_)


def is_sealed(text: str) -> bool:
    text = text.rstrip()
    if found := _SEAL.search(text[-60:]):
        seal = found[1] or found[2]
        return seal in _seals(text.replace(seal, ""))
    return "\n" not in text and text.endswith(f",{_COLUMN}")  # a CSV with no rows
