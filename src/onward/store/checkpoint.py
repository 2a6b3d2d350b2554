"""One checkpoint: a folder that is complete or absent, with a checksum for every file."""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from onward.base.errors import StoreError, storage_error
from onward.compute.distributed.world import World
from onward.store import codec
from onward.store.files import FORMAT, PARTIAL, check_format, checksum, commit, sync, withdraw, writing
from onward.store.frozen import FROZEN, link_if_same, part_of_file


class DamagedError(StoreError):
    """A checkpoint's files are not what was written."""


@dataclass
class MemoryCheckpoint:
    """A checkpoint in memory.

    Attributes:
        step: Its name.
        about: Plain facts that can be read without its tensors. The checkpoint store looks at two: `needs`, the steps
            that it refers to, and `permanent`.
        trees: Each part, encoded.
        tensors: Those of each file, on the CPU. A part has one file, and perhaps more for frozen tensors.
    """

    step: int
    about: dict[str, Any]
    trees: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]

    def read(self, part: str, place: codec.Placement = codec.ON_CPU) -> Any:
        copying = replace(place, mapped=frozenset())  # or the caller could change the snapshot
        return codec.decode(self.trees[part], _fetcher(self.tensors, self.tensors.__getitem__), copying)

    def verify(self) -> None:
        """Memory has no checksums to fail."""


def _fetcher(stems: Collection[str], load: Callable[[str], dict[str, Tensor]]) -> Callable[[str, str], Tensor]:
    """Finds a tensor by its part and its name. A part's files are loaded when it is first asked for."""

    @cache
    def tensors_of(part: str) -> dict[str, Tensor]:
        return {name: each for stem in stems if part_of_file(stem) == part for name, each in load(stem).items()}

    return lambda part, name: tensors_of(part)[name]


def _seal(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Checkpoint:
    """A checkpoint on disk, with the attributes of a `MemoryCheckpoint`. Each file is verified before it is used."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path, name or str(path)
        try:
            manifest = json.loads((path / "manifest.json").read_bytes())
            sound = isinstance(manifest, dict) and manifest.get("sha256") == _seal(manifest)
        except (FileNotFoundError, ValueError):
            sound = False
        except OSError as error:
            raise storage_error("read", path, error) from error
        if not sound:
            raise DamagedError(f"checkpoint {self.name} is damaged: manifest.json is missing or altered")
        check_format(manifest["format"], path)
        self.manifest: dict[str, Any] = manifest
        self.step: int = manifest["step"]
        self.about: dict[str, Any] = manifest["about"]
        self.files: dict[str, str] = manifest["files"]  # with their checksums
        self._unverified = dict(self.files)

    def _file(self, name: str) -> Path:
        path = self.path / Path(name).name
        if name in self._unverified:
            try:
                sound = checksum(path) == self._unverified[name]
            except FileNotFoundError:
                sound = False
            except OSError as error:
                raise storage_error("read", path, error) from error
            if not sound:
                raise DamagedError(f"checkpoint {self.name} is damaged: {name} is missing or fails its checksum")
            del self._unverified[name]
        return path

    def verify(self) -> None:
        for name in list(self._unverified):
            self._file(name)

    @cached_property
    def trees(self) -> dict[str, Any]:
        trees: dict[str, Any] = json.loads(self._file("state.json").read_bytes())
        return trees

    def read(self, part: str, place: codec.Placement = codec.ON_CPU) -> Any:
        return codec.decode(self.trees[part], _fetcher(self._stems(), self._tensors), place)

    def _stems(self) -> list[str]:
        return [name.removesuffix(".safetensors") for name in self.files if name.endswith(".safetensors")]

    def _tensors(self, stem: str) -> dict[str, Tensor]:
        return load_file(self._file(f"{stem}.safetensors"))

    def loaded(self) -> MemoryCheckpoint:
        """The whole checkpoint, verified. Its files are mapped into memory, and so outlast their deletion."""
        try:
            tensors = {stem: self._tensors(stem) for stem in self._stems()}
        except (SafetensorError, OSError) as error:
            raise storage_error("read", self.path, error) from None
        return MemoryCheckpoint(self.step, self.about, self.trees, tensors)


def write(snapshot: MemoryCheckpoint, path: Path, world: World, previous: Checkpoint | None = None) -> None:
    """Each process writes its tensors under another name; one rename then makes them all the checkpoint.

    Files of frozen tensors are hard links to those of `previous` where they can be, so the folder is still whole.
    """
    partial = path.with_name(PARTIAL + path.name)
    try:
        with writing(path):
            partial.mkdir(parents=True, exist_ok=True)
            files = {}
            for stem, tensors in snapshot.tensors.items():
                file = partial / f"{stem}.safetensors"
                file.unlink(missing_ok=True)  # a write into a link that was left behind would reach older checkpoints
                known = previous.files.get(file.name) if previous and FROZEN in stem else None
                if previous and known and link_if_same(previous.path / file.name, file, tensors):
                    files[file.name] = known
                    continue
                _write_tensors(tensors, file)
                with suppress(OSError):  # CIFS and FUSE mounts may refuse, as they fix the modes themselves
                    file.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
                sync(file)
                files[file.name] = checksum(file)
            written = world.all_gather((files, snapshot.trees))
            if world.is_main:
                trees = {part: tree for _, some in written for part, tree in some.items()}
                files = {name: sha for some, _ in written for name, sha in some.items()}
                _seal_and_rename(replace(snapshot, trees=trees), files, partial, path)
    finally:
        if world.is_main:
            shutil.rmtree(partial, ignore_errors=True)


def _seal_and_rename(snapshot: MemoryCheckpoint, files: dict[str, str], partial: Path, path: Path) -> None:
    if missing := [name for name in files if not (partial / name).exists()]:
        raise OSError(f"another process wrote {missing[0]} to a folder that is not this one; use a shared file system")
    state, manifest_file = partial / "state.json", partial / "manifest.json"
    state.write_text(json.dumps(snapshot.trees, separators=(",", ":")))
    files = files | {state.name: checksum(state)}
    manifest = {"format": FORMAT, "step": snapshot.step, "about": snapshot.about, "files": files}
    manifest = json.loads(json.dumps(manifest))
    manifest_file.write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=2))
    sync(state)
    sync(manifest_file)
    commit(partial, path)


def _write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def delete(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a checkpoint under its own name."""
    with writing(path):
        shutil.rmtree(withdraw(path), ignore_errors=True)
