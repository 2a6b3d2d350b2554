"""Keeps each recording's features on disk."""

import hashlib
import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import StoreError
from onward.recipes.audio.features import log_mel
from onward.recipes.audio.sound import decode, file_status

_VERSION = 1  # goes up whenever log_mel changes


class FeatureCache:
    """One file for each recording and setting: a checksum, the recording's rate, and the features.

    The checksum covers the recording's size and times as well as the entry. So an entry that is stale, or that a
    kill or another process has left half written, fails the same check and is made again. No lock is needed.
    """

    def __init__(self, folder: Path | None, rate: int, mels: int) -> None:
        self.folder = os.path.abspath((folder or _default_folder()) / f"log-mel-{_VERSION}-{rate}hz-{mels}")
        self.rate, self.mels = rate, mels

    def load(self, path: str) -> tuple[NDArray[np.float16], int]:
        """The recording's features, shaped (frames, mels), and its own sample rate."""
        status = file_status(path)
        stamp = zlib.crc32(b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        key = hashlib.blake2b(os.fsencode(path), digest_size=16).hexdigest()
        entry = os.path.join(self.folder, key[:2], key[2:])
        with suppress(OSError), open(entry, "rb") as file:
            checksum, content = file.read(4), file.read()
            if content and checksum == _checksum(content, stamp):
                features = np.frombuffer(content, "<f2", offset=4).reshape(-1, self.mels)
                return features, int.from_bytes(content[:4], "little")
        samples, own_rate = decode(path)
        features = log_mel(samples, own_rate, self.rate, self.mels)
        content = own_rate.to_bytes(4, "little") + features.astype("<f2").tobytes()
        try:
            os.makedirs(os.path.dirname(entry), exist_ok=True)
            with open(entry, "wb") as file:
                file.write(_checksum(content, stamp) + content)
        except OSError as error:
            raise StoreError(
                f"cannot write features to {self.folder}: {error.strerror}; set cache to another folder"
            ) from None
        return features, own_rate


def _default_folder() -> Path:
    """Gives the user's cache, or a temporary folder if that cannot be written, as in many containers."""
    with suppress(OSError, RuntimeError):  # a user may have no home at all
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onward")
        usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    user = os.getuid() if hasattr(os, "getuid") else 0
    temporary = Path(tempfile.gettempdir(), f"onward-{user}")
    temporary.mkdir(mode=0o700, exist_ok=True)
    if temporary.lstat().st_uid != user:  # who could put any features there
        raise StoreError(f"the home folder cannot be written, and {temporary} is another user's; set cache to a folder")
    return temporary


def _checksum(content: bytes, stamp: int) -> bytes:
    return zlib.crc32(content, stamp).to_bytes(4, "little")
