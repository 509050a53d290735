"""A checksum in a zip archive, which shows that gpubench wrote it and nobody changed it."""

import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from gpubench.files import digest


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
