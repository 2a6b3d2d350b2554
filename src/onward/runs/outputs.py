"""The one rule for what a tool writes: it replaces only what onward wrote for the same run, unless the user says so.

Not even then does it write into a checkpoint, or onto a run's records or what a run reads. To know its own files again,
in any format and on any machine, it notes their checksums in a hidden file beside them.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from onward.base.errors import OnwardError, UsageError
from onward.base.secrets import named_values
from onward.runs.atomic import checksum, commit, staged, sync, write_text, writing
from onward.runs.formats import MALFORMED, is_run_json, read_manifest, sound_run_json
from onward.runs.layout import CHECKPOINTS, CLUTTER, INFO, MANIFEST, OUTPUTS, RECORDS, STATE
from onward.runs.records import CONFIG_PREFIX, RunInfo, config_in
from onward.runs.url import is_url, refuse_url

_NAMES_AN_OUTPUT = re.compile(r"(?<![a-z])(out|output|save|export|dest|destination|result|prediction|pred)s?(?![a-z])")
_MOST_NOTES = 2000  # lines, before those that are superseded are dropped


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _has_manifest(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / STATE).is_file() and read_manifest((folder / MANIFEST).read_bytes(), folder) is not None
    return False


def is_run(folder: Path) -> bool:
    """Tells whether a folder is a run, also one that has lost its run.json."""
    if os.path.isfile(folder / INFO):
        with suppress(OSError, *MALFORMED):
            if is_run_json(json.loads((folder / INFO).read_bytes())):
                return True
    return any(map(_has_manifest, (folder / CHECKPOINTS).glob("step-*")))


def _is_checkpoint(folder: Path) -> bool:
    """Tells whether a folder is a checkpoint, also one that was copied out of its run, or holds all of a run's."""
    return _has_manifest(folder) or (folder.name == CHECKPOINTS and is_run(folder.parent))


def refuse_checkpoint(place: str | os.PathLike[str]) -> None:
    """Refuses a place to write to that lies in a checkpoint."""
    path = _resolved(place)
    if any(map(_is_checkpoint, (path, *path.parents))):
        raise UsageError(f"{os.fspath(place)} is inside a run's checkpoints, which nothing may change; write elsewhere")


def _read_by(run: RunInfo) -> Iterator[tuple[str, str]]:
    """Yields the texts of a run's config that may be paths, and its first weights, each with its setting."""
    for name, value in named_values(config_in(run.settings)):
        if isinstance(value, str) and not _NAMES_AN_OUTPUT.search(name.rpartition(".")[2].lower()):
            yield name.partition(".")[2], re.sub(r"(?<=\.py):\w+$", "", value)  # a recipe's file too
    if run.started_from is not None:
        yield "start_from", run.started_from.name


def _files_in(path: Path) -> list[Path]:
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and file.name not in CLUTTER]


class _Note(NamedTuple):
    """A file that was written. `places` has the address of each run by its id, a path being relative to the notes."""

    name: str
    sha: str
    runs: list[str]
    places: dict[str, str]


class Output:
    """A file or a folder that a tool is to write. A wrong place is refused at once, before any work is done.

    Args:
        runs: The runs that it is made from. It may replace an output of any of them; with none, an output of no run.
        overwrite: The user's word to replace something else.
        inputs: More paths that are being read.
        beside_records: Whether it may lie in a run folder.

    Attributes:
        path: With all links resolved.
    """

    def __init__(
        self,
        given: str | os.PathLike[str],
        runs: Iterable[RunInfo | None] = (),
        *,
        overwrite: bool = False,
        inputs: Collection[str | os.PathLike[str]] = (),
        beside_records: bool = False,
    ) -> None:
        self._given, self._runs, self._overwrite = os.fspath(given), [run for run in runs if run], overwrite
        self._ids = {run.id for run in self._runs} or {""}
        refuse_url(self._given)
        self.path = _resolved(given)
        self._notes = self.path.parent / OUTPUTS
        with writing(self._given):
            refuse_checkpoint(given)
            run = next(filter(is_run, (self.path, *self.path.parents)), None)
            if run and (not beside_records or self.path in (run, *(run / name for name in RECORDS))):
                raise UsageError(f"{self._given} is inside the run folder {run}, which holds its own records only")
            if self.path in map(_resolved, inputs):
                raise UsageError(f"{self._given} would replace its own input; name another place")
            if self.path.exists() and not (self.path.is_file() or self.path.is_dir()):
                raise UsageError(f"{self._given} is not a plain file; name a file to write to")
            self._check(self.path)
            for source in self._runs:  # a recipe's paths are absolute, and it reads one again that is away for now
                if f"{CONFIG_PREFIX}recipe" in source.settings and not self.path.exists():
                    for setting, text in _read_by(source):
                        if text == str(self.path):
                            raise UsageError(f"{self._given} is what the run reads as {setting}; name another place")

    def _noted(self) -> list[_Note]:
        """Gives the note of each file that was written here, the newest last."""
        notes = []
        for line in self._notes.read_bytes().splitlines() if self._notes.is_file() else ():
            with suppress(*MALFORMED):
                name, sha, runs, *more = json.loads(line)
                places = {run: str(place) for run, place in more[0].items()} if more else {}  # older notes have none
                notes.append(_Note(str(name), str(sha), list(map(str, runs)), places))
        return notes

    def _place(self, address: str) -> str:
        address = address.removeprefix("file://")  # as a download of a bucket's run is named
        with suppress(ValueError):  # it is on another drive
            return address if is_url(address) else os.path.relpath(_resolved(address), self.path.parent)
        return address

    def _is_own(self, notes: list[_Note]) -> bool:
        """Tells whether a file was written for one of these runs. A copy has the id, but leaves the run in place."""
        places = {run: note.places.get(run) for note in notes for run in note.runs}  # the newest
        if not self._runs:
            return "" in places
        return any(run.id in places and not self._is_copy(run, places[run.id]) for run in self._runs)

    def _is_copy(self, run: RunInfo, place: str | None) -> bool:
        if place is None or run.address is None or place == (own := self._place(run.address)):
            return False
        if is_url(place):  # nothing is fetched from an address that a mere note names
            return True
        with suppress(OSError, ValueError, OnwardError):
            folder = self.path.parent / place
            if is_run(folder) and (is_url(own) or not folder.samefile(self.path.parent / own)):
                there = sound_run_json((folder / INFO).read_bytes(), folder)
                return there is None or there.id == run.id
        return False

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path.parent).as_posix()

    def _check(self, target: Path, new: Path | None = None) -> None:
        """Refuses to replace `target` by `new`, which is None before that is made."""
        notes = self._noted() if target.exists() else []
        for file in _files_in(target):
            earlier = [note for note in notes if note.name == self._name(file)]
            now = earlier and checksum(file)
            made_for = [note for note in earlier if note.sha == now]
            is_empty = file == target and not file.stat().st_size  # as `mkstemp` leaves one
            if is_empty or self._is_own(made_for):
                continue
            self._refuse_if_read(file)
            if not self._overwrite:
                written = "was written for another run" if made_for else "was written and has been changed since"
                raise UsageError(
                    f"{self._given if file == self.path else file} {written if earlier else 'exists'}; name another "
                    "place, or pass --overwrite (in Python, overwrite=True) to replace it"
                )
            if file != target and not made_for and new is not None and not (new / file.relative_to(target)).exists():
                raise UsageError(f"{self._given} holds other files, such as {file.name}; name a new or empty folder")

    def _refuse_if_read(self, file: Path) -> None:
        for setting, text in (pair for run in self._runs for pair in _read_by(run)):
            if text and os.path.exists(os.path.expanduser(text)):
                read = _resolved(text)
                # A folder such as the project's own holds much that the run does not read.
                if os.path.samefile(read, file) or (file.is_relative_to(read) and not Path.cwd().is_relative_to(read)):
                    raise UsageError(f"{self._given} would replace what the run reads as {setting}; name another place")

    def staged(self) -> AbstractContextManager[Path]:
        """Gives a path in a scratch folder, which takes the place of the output if the block succeeds."""
        return staged(self.path, self.commit)

    def commit(self, new: Path, target: Path) -> None:
        """Renames a finished file or folder to the output, or to a name beside it."""
        if target.exists() and target.is_dir() != new.is_dir():
            raise UsageError(f"{target} is a {'folder' if target.is_dir() else 'file'}; name another place")
        self._check(target, new)  # again, since the work may have taken hours
        lines, places = [], {run.id: self._place(run.address) for run in self._runs if run.address}
        for file in _files_in(new):
            sync(file)
            name = self._name(target / file.relative_to(new))
            lines.append(json.dumps(_Note(name, checksum(file), sorted(self._ids), places)))
        self._note(lines)  # first, so that a kill leaves no file of onward's that it does not know
        commit(new, target)

    def _note(self, lines: list[str]) -> None:
        with suppress(OSError, OnwardError):  # another user's; the output is then only safer than it need be
            notes = self._noted()
            newest = {note.name: json.dumps(note) for note in notes}
            if len(notes) > _MOST_NOTES + len(newest):
                write_text(self._notes, "".join(f"{line}\n" for line in newest.values()))
            with self._notes.open("a", encoding="ascii") as file:
                file.write("".join(f"{line}\n" for line in lines))

    def write_text(self, text: str) -> None:
        with self.staged() as partial:
            write_text(partial, text)


@contextmanager
def outputs_in(folder: str | os.PathLike[str], run: RunInfo | None, **options: bool) -> Iterator[Path]:
    """Gives a scratch folder, whose files then join what `folder` holds, each as an `Output` with these options."""
    refuse_url(os.fspath(folder))
    refuse_checkpoint(folder)
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        files = _files_in(Path(scratch))
        outputs = [Output(Path(folder, file.relative_to(scratch)), [run], inputs=(), **options) for file in files]
        for file, output in zip(files, outputs, strict=True):
            with output.staged() as partial:
                shutil.copyfile(file, partial)
