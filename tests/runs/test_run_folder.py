"""What a run keeps in its folder, and what it leaves alone there."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import onward
from onward import (
    Review,
    StoreError,
    Table,
    load_weights,
)
from tests.support import (
    Crash,
    CrashAt,
    assert_same_weights,
    classifier,
    fit_with_crashes,
    slope,
    walker,
)


def test_user_state_comes_back_as_it_was(run_dir):
    state = {
        "numbers": [1, 2**70, 0.1, -0.0, float("inf"), True, None, 1j, np.float32(0.1), np.int8(3), np.bool_(True)],
        "text": ("né\ud800", b"\0\xff", Path("a/b"), torch.float16, torch.device("cpu"), torch.Size([2])),
        "containers": [
            {1: {"a"}, (1, 2): frozenset()},
            OrderedDict(a=1),
            Counter("aab"),
            deque([1], 3),
            defaultdict(list),
        ],
        "arrays": [np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2)), random.Random(0).getstate()],
        "tensors": [torch.eye(2, dtype=torch.bfloat16).T, torch.tensor([1j], dtype=torch.complex128), torch.ones(0)],
        "views": [torch.arange(4)[1:], torch.ones(1).expand(3), torch.Generator().get_state()[:9]],
        "dict": {"tensor": "looks like the format", "__metadata__": torch.ones(1)},
    }

    class Holder(onward.Hook):
        def state_dict(self):
            return state

        def load_state_dict(self, state):
            loaded.append(state)

    loaded = []
    fit_with_crashes(lambda: walker("2 steps", hooks=[Holder()]), run_dir, [1])
    assert repr(loaded) == repr([state])


def test_a_checkpoint_holds_no_pickle_and_other_tools_read_its_weights(run_dir):
    classifier("2 steps").fit(run_dir)
    folder = run_dir / "checkpoints" / "step-00000002"
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    for path in (run_dir, folder, folder / "model.safetensors"):
        assert_same_weights(load_weights(path), load_file(folder / "model.safetensors"))
    with pytest.raises(StoreError, match="no checkpoint of step 1; the steps kept are: 0, 2"):
        load_weights(run_dir, 1)
    with pytest.raises(StoreError, match="no such folder"):
        load_weights(run_dir / "absent")


def test_going_on_removes_the_old_tests_tables_and_nothing_else(tmp_path):
    def review(model, batch, ctx):
        return Review(slope(model, batch, ctx).loss, media={"at": Table(["step"], [[ctx.step]])})

    def make(until, *hooks):
        return walker(until, review=review, test={"a": [torch.ones(1)], "b": [torch.ones(1)]}, hooks=hooks)

    def files(folder):
        return sorted(path.relative_to(tmp_path).as_posix() for path in Path(tmp_path, folder).rglob("*"))

    make("2 steps").fit(tmp_path, progress=False)
    (tmp_path / "test/a/notes.csv").write_text("mine")
    (tmp_path / "failure").mkdir()
    (tmp_path / "failure/debug.ipynb").write_text("mine")
    (tmp_path / "failure/batch.pt").write_text("of an earlier failure")
    with pytest.raises(Crash):
        make("4 steps", CrashAt(3)).fit(tmp_path, progress=False)
    assert files("test") == ["test/a", "test/a/notes.csv"]
    assert files("failure") == [
        f"failure/{each}" for each in ("debug.ipynb", "gradients.pt", "traceback.txt", "weights.pt")
    ]
    make("4 steps").fit(tmp_path, progress=False)
    assert (tmp_path / "test/b/at.csv").read_text().split() == ["step", "4"]


def test_a_folder_that_could_never_be_read_back_is_refused(tmp_path):
    with pytest.raises(StoreError, match="not valid UTF-8"):
        walker("1 step").fit(tmp_path / "bad\udcff")
    assert not list(tmp_path.iterdir())
