"""A seeded model of what happens to a run in a bucket: kills, other machines, and what people do to the files.

A real trainer runs in this process. Its uploads take turns with its steps, so that a seed gives one sequence. Before
each start the model works out, from the checksums of all files on both sides, the newest step that can be put together.
"""

import hashlib
import json
import os
import random
import re
import shutil
import signal
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import fsspec
import torch
from torch import nn

import onward
from onward.checkpoints import frozen
from onward.checkpoints.saver import Saver
from onward.runs.remote import mirror, object_store, saved_log
from tests.support import CPU, Notes, outcome

LAST, KEPT = 12, 4  # the limit, and the interval of the checkpoints that are kept for good
_SCORES = [5, 3, 4, 2, 6, 7]  # so that the best is often neither the newest nor kept for good


def job(until=LAST, hooks=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Dropout(0.2), nn.Linear(2, 1))

    def review(model, x, ctx):
        loss = (model(x) - 1).square().mean()
        return onward.Review(loss if ctx.training else loss * 0 + _SCORES[ctx.step // 2 - 1])

    objective = onward.Objective(review, torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9))
    data, keep = list(torch.randn(2, 3, 2)), onward.Keep(every=f"{KEPT} steps")
    options = {"validate": onward.Validate(data[:1]), "save_every": 2, "log_every": 1, "seed": 0, "compute": CPU}
    return onward.Trainer(model, objective, data, until=f"{until} steps", keep=keep, hooks=hooks, **options)


class Killed(BaseException):
    pass


class Turns:
    """Stands in for the upload thread: it uploads when it is given a turn, and at the end."""

    live = Notes()

    def __init__(self, uploader, *_):
        self._uploader = uploader
        self.live.append(self)

    def take_turn(self):
        self._uploader.update(lambda: True)

    def wait(self):
        self._uploader.update(lambda: False)

    def close(self):
        self.live.clear()

    request = request_witnesses = check = lambda self: None


class Paces(onward.Hook):
    """Notes each step that begins, gives the uploads their turns, and pauses the run after one step."""

    def __init__(self, begun, pause, turns):
        self.begun, self.pause, self.turns = begun, pause, turns

    def before_step(self, trainer):
        self.begun.append(trainer.step)
        if Turns.live and self.turns[trainer.step]:
            Turns.live[0].take_turn()

    def after_step(self, trainer):
        if trainer.step == self.pause:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def small_and_in_turns(frozen_from=1, piece=512):
    """Lets a tiny job have shared files, and spares it the waits for the disk, which matter only if the power fails."""

    def save_and_wait(saver, *arguments, save=Saver.save, **options):
        save(saver, *arguments, **options)
        saver.wait()

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", onward.OnwardWarning)
        for owner, name, value in [
            (frozen, "LARGE", frozen_from),
            (saved_log, "PIECE", piece),
            (mirror, "UploadThread", Turns),
            (Saver, "save", save_and_wait),
            (os, "fsync", lambda _: None),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(mock.patch.dict(os.environ))
        yield


@contextmanager
def killed_at(count, on_kill=lambda: None):
    """Raises `Killed` in place of that write, deletion or download, and of all later ones."""
    calls = []

    def counted(method):
        def call(*arguments):
            calls.append(method)
            if len(calls) == count:
                on_kill()
            if len(calls) >= count:
                raise Killed
            return method(*arguments)

        return call

    kinds = (object_store.ObjectStore, object_store.S3Store)
    with ExitStack() as stack:
        for kind, name in [*((kinds[0], name) for name in ("put", "delete", "download")), (kinds[1], "overwrite")]:
            stack.enter_context(mock.patch.object(kind, name, counted(getattr(kind, name))))
        yield


class Place:
    """The files below a URL or a path."""

    def __init__(self, url):
        self._fs, self._root = fsspec.core.url_to_fs(str(url), use_listings_cache=False)
        self._is_local = "file" in self._fs.protocol
        self._by_tag = {}  # an ETag is a checksum, so each content is downloaded once

    def read(self):
        if self._is_local:
            paths = (os.path.join(folder, name) for folder, _, names in os.walk(self._root) for name in names)
            found = {path: Path(path).read_bytes() for path in paths if not path.endswith(".lock")}
        else:
            entries = self._fs.find(self._root, detail=True)  # which gives an emptied folder itself
            tags = {path: entry["ETag"] for path, entry in entries.items() if path != self._root}
            self._by_tag |= {tag: self._fs.cat_file(path) for path, tag in tags.items() if tag not in self._by_tag}
            found = {path: self._by_tag[tag] for path, tag in tags.items()}
        return {path.removeprefix(f"{self._root}/"): content for path, content in sorted(found.items())}

    def write(self, files):
        for key, content in files.items():
            path = f"{self._root}/{key}"
            if self._is_local:  # as a new file, since checkpoints in a cache share theirs
                os.makedirs(os.path.dirname(path), exist_ok=True)
                Path(f"{path}~").write_bytes(content)
                os.replace(f"{path}~", path)
            else:
                self._fs.pipe_file(path, content)

    def delete(self, keys):
        for key in keys:
            self._fs.rm_file(f"{self._root}/{key}")

    def replace_by(self, files):
        before = self.read()
        self.delete(before.keys() - files.keys())
        self.write({key: content for key, content in files.items() if self._is_local or before.get(key) != content})


def _sha(content):
    return hashlib.sha256(content).hexdigest()


def _manifests(files):
    for key, content in files.items():
        if re.fullmatch(r"checkpoints/step-\d+/manifest.json", key):
            with suppress(ValueError, KeyError):
                manifest = json.loads(content)
                if manifest.pop("sha256") == _sha(json.dumps(manifest, sort_keys=True).encode()):
                    yield manifest


def surviving(*sides):
    """Gives a manifest by step for each checkpoint whose files are all there, in its folders or among the frozen."""
    have = set()
    for key, content in (pair for side in sides for pair in side.items()):
        if key.startswith(("checkpoints/step-", "shared/")) and "/." not in key:
            have.add((None if "frozen" in key or key.startswith("shared") else int(key[17:25]), _sha(content)))
    return {
        manifest["step"]: manifest
        for side in sides
        for manifest in _manifests(side)
        if all((None if "frozen" in name else manifest["step"], sha) in have for name, sha in manifest["files"].items())
    }


def _has_lines(expected, step, cache, bucket):
    """Tells whether a log up to a step is there: whole, or as the checkpoint's own pieces."""
    logs = [side.get("metrics.jsonl", b"") for side in (cache, bucket)]
    pieces = [expected[start : start + saved_log.PIECE] for start in range(0, len(expected) + 1, saved_log.PIECE)]
    own = json.dumps(list(map(_sha, pieces))).encode() + b"\n" + pieces[-1]
    described = any(key.startswith(f"checkpoints/step-{step:08d}/lines") for key in bucket if bucket[key] == own)
    if described and all(bucket.get(f"shared/{_sha(piece)}.lines") == piece for piece in pieces[:-1]):
        return True
    sound = [log.startswith(expected) for log in logs if len(log) >= len(expected)]
    return any(sound) and (all(sound) or described)  # without checksums, a damaged copy may pass for the sound one


class Sequence:
    """One run, from its first start to its end.

    Attributes:
        events: What has happened so far, for the message of a failure.
    """

    def __init__(self, seed, url, scratch, unbroken):
        self._draw, self._url, self._scratch, self._unbroken = random.Random(seed), url, Path(scratch), unbroken
        self._bucket, self._machine = Place(url), 0
        self._states = []  # copies of the bucket and of the cache, as people have made them
        self._limit, self._reached = 6, 0
        self._kept = set()  # the steps that the last start had to keep for good
        self._lost_lines = self._lost_best = False
        self.events = []

    @property
    def _home(self):
        os.environ["ONWARD_CACHE"] = str(self._scratch / f"machine-{self._machine}")
        return mirror.cache_for(object_store.open_store(self._url)).path.parent

    @property
    def _cache(self):
        return Place(self._home / "run")

    def play(self, starts):
        """Returns how it has ended. Raises AssertionError if anything is lost."""
        for _ in range(starts):
            unmounted = self._reached and self._draw.random() < 0.1
            if not (self._start_unmounted() if unmounted else self._start()):
                return "refused, as people had destroyed every checkpoint"
            self._states += [self._bucket.read(), self._cache.read()]
            for _ in range(self._draw.choice([0, 1, 2, 2, 3])):
                self.events.append((name := self._draw.choice(self.OPERATIONS)).replace("_", " "))
                getattr(self, name)()
        if not self._start(to_the_end=True):
            return "refused, as people had destroyed every checkpoint"
        return self._judge_end()

    # What people do.

    OPERATIONS = (
        *("change_machine", "change_machine", "purge_part_of_the_cache", "delete_one_key", "damage_one_key"),
        *("delete_one_checkpoint", "copy_the_live_bucket", "copy_another_state_over_it", "put_an_older_state_back"),
    )

    def change_machine(self):
        self._machine = self._draw.choice([number for number in range(3) if number != self._machine])

    def purge_part_of_the_cache(self):
        home, share = Place(self._home), self._draw.choice([0.05, 0.2, 0.5])
        home.delete([key for key in home.read() if self._draw.random() < share])

    def _some_key(self, files):
        """Picks a key; half of the time one that is in no step's folder, of which there are fewer."""
        keys = [key for key in files if not key.startswith("checkpoints")] if self._draw.random() < 0.5 else list(files)
        return sorted(keys, key=lambda key: re.sub("[0-9a-f]{8,}$", "", key))[int(self._draw.random() * len(keys))]

    def delete_one_key(self):
        with suppress(IndexError):
            self._bucket.delete([self._some_key(self._bucket.read())])

    def damage_one_key(self):
        with suppress(IndexError):
            content = (files := self._bucket.read())[key := self._some_key(files)]
            place = int(self._draw.random() * len(content))
            self._bucket.write({key: content[:place] + self._draw.choice([b"", b"\0" + content[place + 1 :]])})

    def delete_one_checkpoint(self):
        files = self._bucket.read()
        if folders := sorted({key[:25] for key in files if key.startswith("checkpoints/step")}):
            folder = self._draw.choice(folders)
            self._bucket.delete([key for key in files if key.startswith(folder)])

    def copy_the_live_bucket(self):
        """Goes on with a copy that was made in the order of the keys, while the trainer was at work."""
        now, before = self._bucket.read(), self._draw.choice(self._states[::2][-3:])
        border = self._draw.choice(sorted(now) or [""])
        copy = {key: before[key] for key in before if key < border} | {key: now[key] for key in now if key >= border}
        self._bucket.replace_by(copy)

    def copy_another_state_over_it(self):
        """That is an older bucket, or an ordinary run folder, which may be ahead."""
        self._bucket.write({key: data for key, data in self._draw.choice(self._states).items() if "/." not in key})

    def put_an_older_state_back(self):
        self._bucket.replace_by(self._draw.choice(self._states[::2]))

    # Starts.

    def _start_unmounted(self):
        files = self._bucket.read()
        if not any(surviving(self._cache.read())):
            return True  # it would be a new run
        self.events.append("unmount")
        self._bucket.delete(files)
        self._start()
        kept = surviving(self._cache.read())
        self._bucket.replace_by(files)
        assert kept, "the only copy went up to the mount point, and was deleted"
        return True

    def _start(self, to_the_end=False):
        """Returns False if there was nothing to go on from, and the start was refused."""
        cache, bucket = self._cache.read(), self._bucket.read()
        before, resumed = self._expect(cache, bucket), Notes()
        newest = max(before, default=None)
        self._limit = LAST if to_the_end else max(self._limit, self._draw.choice([6, 8, 10, LAST]))
        kill = 0 if to_the_end or self._draw.random() < 0.3 else self._draw.randint(1, 60)
        pause = 0 if kill or to_the_end else self._draw.randint(1, LAST + 4)
        self.events.append(f"start: from {newest} until {self._limit}, kill at {kill}, pause at {pause}")
        try:
            self._fit(resumed, kill, pause)
        except onward.StoreError as error:
            assert newest is None, f"it was refused: {error}"
            assert self._bucket.read() == bucket, "a refused start has changed the bucket"
            return False
        assert list(resumed[:1]) in ([], [newest or 0]), f"it went on from step {resumed[0]}, and not from {newest}"
        if newest is None:  # what people have copied is of another run now
            self._states, self._lost_lines, self._lost_best = [], False, False
            for other in set(self._scratch.glob("machine-*")) - {self._home.parent}:
                shutil.rmtree(other)
        after = surviving(self._cache.read(), self._bucket.read())
        self._reached = max(after, default=0)
        assert self._reached >= (newest or 0), f"step {newest} is lost"
        self._kept = {step for step in before if step % KEPT == 0 and (step or bucket)}
        assert self._kept <= after.keys(), f"of the steps {self._kept}, only {set(after)} are left"
        self._kept |= {step for step in range((newest or -1) + 1, self._reached + 1) if step % KEPT == 0}
        return True

    def _expect(self, cache, bucket):
        """Gives the checkpoints that survive, and notes what people have destroyed of the newest one's past."""
        before = surviving(cache, bucket)
        if before:
            about = before[step := max(before)]["about"]
            expected = self._unbroken["metrics.jsonl"][: about["metrics_bytes"]]
            self._lost_lines |= not _has_lines(expected, step, cache, bucket)
            self._lost_best |= not set(about["needs"]) <= before.keys()
        if all(event.startswith(("start", "kill", "change machine")) for event in self.events):
            assert not (self._lost_lines or self._lost_best), "a kill has cost lines of the log, or the best checkpoint"
        return before

    def _fit(self, resumed, kill, pause):
        home, remains, draw = self._home, self._scratch / "remains", self._draw
        share = draw.choice([0.2, 0.6, 1])  # of the steps that an upload falls between

        def keep_remains():
            shutil.copytree(home, remains)

        hook = Paces(resumed, pause, [draw.random() < share for _ in range(LAST)])
        with suppress(Killed, SystemExit), killed_at(kill or 10**9, keep_remains):
            job(self._limit, [hook]).fit(self._url, progress=False)
        if remains.exists():  # a trainer that is killed writes nothing more
            self.events.append("kill")
            shutil.rmtree(home)
            remains.rename(home)

    def _judge_end(self):
        """Holds the bucket alone against the unbroken run."""
        files = self._bucket.read()
        whole = surviving(files)
        assert self._kept | {LAST} <= whole.keys(), f"the bucket has only {set(whole)} of {self._kept}"
        by_content, folder = {_sha(content): content for content in files.values()}, self._scratch / "end"
        last = {name: by_content[sha] for name, sha in whole[LAST]["files"].items()}
        Place(folder / f"checkpoints/step-{LAST:08d}").write(last | {"manifest.json": b""})
        Place(folder).write({name: files[name] for name in ("run.json", "metrics.jsonl")})
        found = outcome(folder)
        excused = ["metrics.jsonl"] * self._lost_lines + ["result"] * self._lost_best
        different = [name for name in self._unbroken if found.get(name) != self._unbroken[name]]
        assert set(different) <= set(excused), f"it ends with other {different}"
        if not self._lost_best:
            assert found["result"]["best"]["step"] in whole, "the best checkpoint is lost"
        if different:
            return f"the unbroken weights, and another {' and '.join(different)}, whose every copy was destroyed"
        return "the unbroken bytes"


def play(seeds, url_for, scratch, starts=3):
    """Plays a sequence for each seed. Gives counts of their ends and of their events, and the failures."""
    ends, events, failures = Counter(), Counter(), []
    with small_and_in_turns():
        job().fit(Path(scratch, "unbroken"), progress=False)
        unbroken = outcome(Path(scratch, "unbroken"))
        for seed in seeds:
            sequence = Sequence(seed, url_for(folder := Path(scratch, str(seed))), folder, unbroken)
            try:
                ends[sequence.play(starts)] += 1
            except Exception as error:
                where = traceback.extract_tb(error.__traceback__)[-1]
                failures.append(f"seed {seed}: {error!r} in {where.name}, after: {'; '.join(sequence.events)}")
                print(failures[-1], flush=True)
            else:
                shutil.rmtree(folder, ignore_errors=True)
            events.update(event.partition(":")[0] for event in sequence.events)
    return ends, events, failures
