"""Reads, decompresses and decodes input files, within a size limit."""

import codecs
import gzip
import io
import zlib
from pathlib import Path

import webencodings  # type: ignore[import-untyped]

from evalfleet_schemas.errors import InputError

MAX_FILE_BYTES = 2**30


def read_file_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        if path.is_dir():
            raise InputError(f"{path}: this is a directory; specify a file or a file pattern")
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: this is not a regular file")
        check_file_size(path.stat().st_size, str(path), max_bytes)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def check_file_size(size_bytes: int, name: str, max_bytes: int = MAX_FILE_BYTES) -> None:
    if size_bytes > max_bytes:
        raise InputError(f"{name}: larger than the limit of {max_bytes >> 20:,} MiB")


def decompress_gzip(content: bytes, name: str) -> bytes:
    """Decompress in two passes: the first checks the size without keeping the output."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
            while file.read(2**20):
                check_file_size(file.tell(), f"{name}, unpacked", MAX_FILE_BYTES)
            size_bytes = file.tell()
            file.seek(0)
            return file.read(size_bytes)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: invalid or truncated gzip file: {error}") from None


def read_file_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    return decode_text(read_file_bytes(path, max_bytes), "utf-8", str(path), "save it as UTF-8")


def decode_text(content: bytes, encoding: str, name: str, hint: str) -> str:
    """Decode by the byte-order mark or else `encoding`, normalize newlines and strip a DOS EOF.

    `hint` ends error messages.
    """
    try:
        # Python's codec, because the web's labels differ: there, latin-1 means cp1252.
        fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
        text: str = webencodings.decode(content, fallback, "strict")[0].removeprefix("\ufeff")
    except LookupError, AttributeError, TypeError:  # the last two for a codec such as `hex`
        raise InputError(f"{name}: unknown encoding {encoding!r}") from None
    except UnicodeError as error:
        line_number = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{name}:{line_number}: this is not {encoding} text; {hint}") from None
    if text.count("\0", 0, 20) > 4:  # UTF-16 decodes as UTF-8, with NULs between characters
        raise InputError(f"{name}:1: this is not {encoding} text; {hint}")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
