"""Where the package is, a short name for any content, and how a file is replaced all at once."""

import hashlib
import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).parent


def digest(*parts: object) -> str:
    """A short stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file so that readers see the old one or the new, even if the writer dies. Follows a link."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # it is new, or its file system has no modes
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
