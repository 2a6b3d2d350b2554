"""Reads a text file however it was saved."""

import codecs
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from charset_normalizer import from_bytes
from fsspec.compression import compr
from fsspec.utils import infer_compression

from onward import UsageError

_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark, and with every line ending as "\\n"."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return _decoded(raw, path)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Gives that text as a stream, also of a compressed file. Only UTF-8 is never held in memory whole."""
    try:
        with path.open("rb") as stored:
            file = compr[infer_compression(path.name)](
                stored if stored.seekable() else io.BytesIO(stored.read()), mode="rb"
            )
            is_utf8 = _is_utf8(file)
            file.seek(0)
            yield io.TextIOWrapper(file, "utf-8-sig") if is_utf8 else io.StringIO(_decoded(file.read(), path))
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _is_utf8(file: BinaryIO) -> bool:
    try:
        return not any("\0" in text for text in codecs.iterdecode(iter(lambda: file.read(2**20), b""), "utf-8"))
    except UnicodeDecodeError:
        return False


def _decoded(raw: bytes, path: Path) -> str:
    # With a sample to judge, the library prefers what looks like prose, and garbles UTF-8 tables of short labels.
    match = from_bytes(raw, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
