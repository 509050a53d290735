"""Where caches live, what they are keyed on, and how a file is sealed, and replaced all at once."""

import hashlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from itertools import accumulate
from pathlib import Path

from platformdirs import user_cache_path

PACKAGE = Path(__file__).parent
CACHE_BYTES = 500_000_000  # several thousand GPU kernels
_CACHE_FOLDERS = ("trials", "checks", "ceilings", "cubins", "cpu")
_CACHE_ENDINGS = (".jsonl", ".bin", ".nbi", ".nbc")


def cache_dir() -> Path:
    return Path(os.environ.get("GPUBENCH_CACHE_DIR") or user_cache_path("gpubench")).absolute()


def digest(*parts: object) -> str:
    """A short stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def cache_trouble(error: OSError) -> str:
    """What to tell the user when the cache cannot be written."""
    return (
        f"cannot write to the cache in {cache_dir()} ({error.strerror}), so the next run will compile and tune again. "
        "Set GPUBENCH_CACHE_DIR to move it."
    )


def append_line(path: Path, line: str, warn: Callable[[str], None]) -> None:
    """Adds to a log in the cache with one write, so runs need no lock, and a write cut short spoils only its line."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as log:
            log.write(f"\n{line}\n".encode())
    except OSError as error:
        warn(cache_trouble(error))


def logged_lines(path: Path) -> list[bytes]:
    try:
        return list(filter(None, path.read_bytes().splitlines()))
    except OSError:
        return []


def trim_cache(most_bytes: int = CACHE_BYTES) -> None:
    """Deletes gpubench's oldest files from a cache that has outgrown its limit."""
    with suppress(OSError):  # another run may be trimming it too
        paths = (path for folder in _CACHE_FOLDERS for path in (cache_dir() / folder).rglob("*"))
        files = sorted(((path.stat(), path) for path in paths if path.suffix in _CACHE_ENDINGS), key=_newest_first)
        for kept_bytes, (_, path) in zip(accumulate(stat.st_size for stat, _ in files), files, strict=True):
            if kept_bytes > most_bytes:
                path.unlink()


def _newest_first(file: tuple[os.stat_result, Path]) -> float:
    return -file[0].st_mtime


def _zip_seal(archive: zipfile.ZipFile) -> bytes:
    return f"Written by gpubench-{digest([(one.filename, one.CRC) for one in archive.infolist()])}".encode()


def seal_zip(content: BytesIO) -> None:
    """Puts a checksum of the members in the archive's comment."""
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = _zip_seal(archive)


def is_sealed_zip(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return archive.comment == _zip_seal(archive)
    return False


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
