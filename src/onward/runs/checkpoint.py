"""One checkpoint: in memory, or a folder that is complete or absent, with a checksum for every file."""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from onward.base.clock import Clock
from onward.base.durations import Duration
from onward.base.errors import StoreError, storage_error
from onward.base.keep import Keep
from onward.base.ranking import Best
from onward.runs.atomic import checksum, commit, sync, writing
from onward.runs.formats import filled_entries, manifest_json, plain_entry, read_manifest
from onward.runs.layout import AVERAGE, FROZEN, HOOKS, LOOP, MANIFEST, MODEL, PARTIAL, STATE, TENSORS
from onward.runs.records import CheckpointInfo

T = TypeVar("T")


class DamagedError(StoreError):
    """A checkpoint's files are not what was written."""


class Ranks(Protocol):
    """The processes that write a checkpoint together."""

    is_main: bool

    def barrier(self) -> None: ...

    def all_gather(self, value: T) -> list[T]: ...


class TensorGroup(Protocol):
    """The tensors of one file. What they are is for `onward.checkpoints` to know."""

    def write(self, file: Path) -> None: ...

    def link_if_same(self, earlier: Path, file: Path) -> bool: ...


class Checkpoint:
    """What can be read of any checkpoint without its tensors.

    Attributes:
        trees: The structure of each part, which refers to tensors by name.
    """

    step: int
    about: CheckpointInfo
    trees: dict[str, Any]

    def clock(self, horizon: Duration | None) -> Clock:
        return replace(self.about.clock, horizon=horizon)

    @property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = plain_entry(self.trees[LOOP], "settings")
        return settings

    @property
    def settled(self) -> bool:
        """Tells whether all of its step was done. Otherwise a validation was cut short, and is still to come."""
        return bool(plain_entry(self.trees[LOOP], "settled"))

    @property
    def ranked(self) -> list[Best]:
        """Gives the best validations up to here, best first."""
        return [Best(**entry) for entry in plain_entry(self.trees[LOOP], "validator", "ranking", "top")]

    @property
    def keep(self) -> Keep:
        """Gives what the run was keeping. Format 1 tells that only by its ranking."""
        return Keep(self.about.keep_best or max(1, len(self.ranked)), self.about.keep_every)

    @property
    def weight_names(self) -> list[str]:
        return filled_entries(self.trees[MODEL])

    @property
    def averages(self) -> list[str]:
        return [part.removeprefix(AVERAGE) for part in self.trees if part.startswith(AVERAGE)]

    @property
    def loop_parts(self) -> list[str]:
        """Names the small parts of which the first process has stored anything."""
        return filled_entries(self.trees[LOOP])

    @property
    def hooks_with_state(self) -> list[str]:
        return filled_entries(self.trees[HOOKS]) if HOOKS in self.trees else []

    def verify(self) -> None:
        """Raises `DamagedError` if any file fails its checksum."""


@dataclass
class Snapshot(Checkpoint):
    """A checkpoint in memory. `tensors` are on the CPU, by the stem of their file."""

    step: int
    about: CheckpointInfo
    trees: dict[str, Any]
    tensors: Mapping[str, TensorGroup]

    def with_facts(self, **facts: Any) -> "Snapshot":
        """Gives a copy in whose `about` these fields are replaced."""
        return replace(self, about=replace(self.about, **facts))


class CheckpointFolder(Checkpoint):
    """A checkpoint on disk. Each file is verified before it is used.

    Args:
        name: For messages, if the path would tell the user nothing.
        fetch: Is called with a file's name before that is first read, to download it.
    """

    def __init__(self, path: Path, name: str | None = None, fetch: Callable[[str], object] = lambda _: None) -> None:
        self.path, self.name, self._fetch = path, name or str(path), fetch
        fetch(MANIFEST)
        try:
            manifest = read_manifest((path / MANIFEST).read_bytes(), path)
        except FileNotFoundError:
            manifest = None
        except OSError as error:
            raise storage_error("read", path, error) from error
        if manifest is None:
            raise DamagedError(f"checkpoint {self.name} is damaged: {MANIFEST} is missing or altered")
        self.manifest, self.step, self.about = manifest, manifest.step, manifest.about
        self._unverified = dict(manifest.files)

    def _file(self, name: str) -> Path:
        path = self.path / Path(name).name
        if name in self._unverified:
            self._fetch(name)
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
    def trees(self) -> dict[str, Any]:  # type: ignore[override]
        trees: dict[str, Any] = json.loads(self._file(STATE).read_bytes())
        return trees

    @property
    def stems(self) -> list[str]:
        return [name.removesuffix(TENSORS) for name in self.manifest.files if name.endswith(TENSORS)]

    def tensor_file(self, stem: str) -> Path:
        return self._file(stem + TENSORS)


def write_checkpoint(snapshot: Snapshot, path: Path, ranks: Ranks, previous: CheckpointFolder | None) -> None:
    """Has each process write its tensors into a partial folder, which one rename then makes the checkpoint."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        with writing(path):
            partial.mkdir(parents=True, exist_ok=True)
            own = {
                stem + TENSORS: _write_tensors(tensors, partial / (stem + TENSORS), previous)
                for stem, tensors in snapshot.tensors.items()
            }
            written = ranks.all_gather((own, snapshot.trees))
            if ranks.is_main:
                trees = {part: tree for _, some in written for part, tree in some.items()}
                files = {name: sha for some, _ in written for name, sha in some.items()}
                _seal(replace(snapshot, trees=trees), files, partial)
                commit(partial, path)
    finally:
        if ranks.is_main:
            shutil.rmtree(partial, ignore_errors=True)


def _write_tensors(tensors: TensorGroup, file: Path, previous: CheckpointFolder | None) -> str:
    """Gives the file's checksum. Frozen tensors are a hard link to those of `previous` where they can be."""
    file.unlink(missing_ok=True)  # a write into a link that was left behind would reach older checkpoints
    known = previous.manifest.files.get(file.name) if previous and FROZEN in file.name else None
    if previous and known and tensors.link_if_same(previous.path / file.name, file):
        return known
    tensors.write(file)
    with suppress(OSError):  # CIFS and FUSE mounts may refuse, as they fix the modes themselves
        file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    sync(file)
    return checksum(file)


def _seal(snapshot: Snapshot, files: dict[str, str], partial: Path) -> None:
    if missing := [name for name in files if not (partial / name).exists()]:
        raise OSError(f"another process wrote {missing[0]} to a folder that is not this one; use a shared file system")
    state, manifest = partial / STATE, partial / MANIFEST
    state.write_text(json.dumps(snapshot.trees, separators=(",", ":")))
    manifest.write_text(manifest_json(snapshot.step, snapshot.about, files | {STATE: checksum(state)}))
    sync(state)
    sync(manifest)
