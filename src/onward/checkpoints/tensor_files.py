"""Reads and writes a checkpoint's tensors. The folder around them belongs to `onward.runs`."""

import json
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from onward.base.errors import StoreError
from onward.base.heartbeat import Phase, during
from onward.checkpoints.codec import ON_CPU, Placement, decode
from onward.checkpoints.frozen import part_of_file, same_bytes
from onward.runs.checkpoint import Checkpoint, CheckpointFolder, Snapshot
from onward.runs.remote.object_store import UnreachableError
from onward.runs.stored_run import StoredRun

PIECE = 2**23  # bytes of a live tensor that are on their way at a time
# safetensors' names for the types that the codec gives, in the order in which it lays them out.
_TYPES = {
    "uint64": "U64", "int64": "I64", "float64": "F64", "float32": "F32", "uint32": "U32", "int32": "I32",
    "bfloat16": "BF16", "float16": "F16", "uint16": "U16", "int16": "I16", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8": "I8",
    "uint8": "U8", "bool": "BOOL",
}  # fmt: skip


class Tensors(dict[str, Tensor]):
    """The tensors of one file, by name: contiguous copies on the CPU.

    Attributes:
        written: The bytes of tensors that `write` has put on the disk.
    """

    written = 0

    def write(self, file: Path) -> None:
        try:
            self._save(file)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        self.written = sum(tensor.nbytes for tensor in self.values())

    def _save(self, file: Path) -> None:
        save_file(self, file)

    def _is_in(self, file: Path) -> bool:
        stored = load_file(file)
        return stored.keys() == self.keys() and all(same_bytes([(stored[name], self[name]) for name in stored]))

    def link_if_same(self, earlier: Path, file: Path) -> bool:
        """Makes `file` a hard link to `earlier`, if that holds these very tensors and the file system has links."""
        try:
            if not self._is_in(earlier):
                return False
            os.link(earlier, file)
        except (SafetensorError, OSError):
            return False
        return True


class LiveTensors(Tensors):
    """The tensors of one file as training holds them, on any device and with any strides.

    They are written piece by piece, since safetensors wants all on the CPU at once. The bytes are those that it writes.
    """

    def _save(self, file: Path) -> None:
        with file.open("wb") as stream:
            stream.writelines(self._content())

    def _is_in(self, file: Path) -> bool:
        with file.open("rb") as stream:
            # `startswith` compares at the speed of memory, and `==` with a memoryview does not.
            return all(stream.read(len(piece)).startswith(piece) for piece in self._content()) and not stream.read(1)

    def _content(self) -> Iterator[bytes | memoryview]:
        kinds = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self.items()}
        names = sorted(self, key=lambda name: (list(_TYPES).index(kinds[name]), name))
        entries, end = {}, 0
        for name in names:
            start, end = end, end + self[name].nbytes
            entries[name] = {"dtype": _TYPES[kinds[name]], "shape": self[name].shape, "data_offsets": [start, end]}
        header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        header += b" " * (-len(header) % 8)
        yield len(header).to_bytes(8, "little") + header
        for name in names:
            for piece in pieces_of(self[name]):
                yield _on_host(piece).view(-1).view(torch.uint8).numpy().data


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Yields views of at most `PIECE` bytes, which together hold the tensor's values in their order."""
    if tensor.nbytes <= PIECE:
        yield from [tensor] if tensor.numel() else []
        return
    for part in [tensor[0]] if len(tensor) == 1 else tensor.split(max(1, PIECE // tensor[0].nbytes)):
        yield from pieces_of(part)


def _on_host(piece: Tensor) -> Tensor:
    if piece.is_cpu and piece.numel() > 1 and piece.is_contiguous() and not piece.is_neg():
        return piece
    return torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)


def _files(saved: Checkpoint, part: str | None = None) -> dict[str, Tensors]:
    """Gives the files of one part, or of all, by stem. Those on a disk are verified and mapped into memory."""
    if isinstance(saved, CheckpointFolder):
        stems = [stem for stem in saved.stems if part in (None, part_of_file(stem))]
        return {stem: Tensors(load_file(saved.tensor_file(stem))) for stem in stems}
    files = cast(dict[str, Tensors], cast(Snapshot, saved).tensors)
    return {stem: tensors for stem, tensors in files.items() if part in (None, part_of_file(stem))}


def read_part(saved: Checkpoint, part: str, place: Placement = ON_CPU) -> Any:
    """Rebuilds the state of one part. It loads only the files that the part refers to."""

    @cache
    def tensors_of(owner: str) -> dict[str, Tensor]:
        return {name: tensor for tensors in _files(saved, owner).values() for name, tensor in tensors.items()}

    if isinstance(saved, Snapshot):  # which the caller must not be able to change
        place = Placement(place.device, place.mesh)
    with during(Phase.SAVING):
        return decode(saved.trees[part], lambda owner, name: tensors_of(owner)[name], place)


def load_whole(run: StoredRun, step: int) -> Snapshot | None:
    """Loads a checkpoint so that it outlasts its deletion by a trainer. Gives None if it is gone or damaged."""
    try:
        saved = run.checkpoints.open(step)
        return Snapshot(step, saved.about, saved.trees, _files(saved))
    except UnreachableError:
        raise
    except (StoreError, SafetensorError, OSError):
        return None
