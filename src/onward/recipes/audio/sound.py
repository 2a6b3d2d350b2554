"""Decodes recordings, and says what is wrong with those that it cannot."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import UsageError
from onward.extras import require

_UNKNOWN_SIZE = 0x7FFF0000  # recorders that stream a WAV declare a size of 0, or one from here up


class BrokenClipError(UsageError):
    """A recording cannot be used."""

    def __init__(self, path: str, reason: str = "") -> None:  # a loader's worker rebuilds it from its text alone
        super().__init__(f"{path}: {reason}" if reason else path)
        self.reason = reason


def file_status(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except FileNotFoundError:
        raise BrokenClipError(path, "there is no such file") from None
    except OSError as error:
        raise BrokenClipError(path, f"it cannot be read: {error.strerror}") from None
    except UnicodeEncodeError:
        raise BrokenClipError(path, "this locale cannot spell its name; set PYTHONUTF8=1") from None


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    require("the audio recipe", "soundfile", extra="audio")
    import soundfile

    if not file_status(path).st_size:
        raise BrokenClipError(path, "the file is empty")
    if not os.path.isfile(path):
        raise BrokenClipError(path, "it is not a file")
    try:
        with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as file:
            yield file
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError is its answer to a .raw file
        reason = getattr(error, "error_string", str(error)).rstrip(".")
        raise BrokenClipError(path, f"it is corrupt, or not WAV, FLAC or OGG ({reason})") from None


def sample_rate(path: str) -> int:
    with _opened(path) as file:
        return int(file.samplerate)


def decode(path: str) -> tuple[NDArray[np.float32], int]:
    """The mean of the channels, and the rate."""
    with _opened(path) as file:
        blocks = []
        while len(block := file.read(1 << 18, dtype="float32", always_2d=True)):  # a header's length may be a lie
            blocks.append(block.mean(1))
        rate, notes = int(file.samplerate), file.extra_info
    # libsndfile reads what is left of a file that was cut short, and only notes the fact.
    sizes = re.search(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", notes, re.MULTILINE)
    if (sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE) or re.search("lacks an end-of-stream", notes):
        raise BrokenClipError(path, "the file is cut short")
    if not blocks:
        raise BrokenClipError(path, "it holds no samples")
    samples = np.concatenate(blocks)
    if not np.isfinite(samples).all():
        raise BrokenClipError(path, "some of its samples are NaN or infinite")
    return samples, rate
