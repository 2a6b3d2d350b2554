"""Reads a text file however it was saved."""

from pathlib import Path

from charset_normalizer import from_bytes

from onward import UsageError

_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark, and with every line ending as "\\n"."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    # With a sample to judge, the library prefers what looks like prose, and garbles UTF-8 tables of short labels.
    match = from_bytes(raw, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
