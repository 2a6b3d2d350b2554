"""`onward samples`, against what the review was given in the run."""

# ruff: noqa: F811
import shutil

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import onward
from onward import Review, Trainer
from tests.support import folder_content, processes, walker
from tests.support.cli import cli  # noqa: F401

seen = {}  # by step, the values of its batches


class Numbers(Dataset):
    """Each sample is its offset and its index, with noise after the point."""

    def __init__(self, offset, length):
        self.offset, self.length = offset, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.offset + index + torch.rand((), dtype=torch.float64) / 2


class Reshuffling:
    def __init__(self):
        self.order = torch.arange(22)

    def __iter__(self):
        self.order = self.order[torch.randperm(22)]
        return iter(self.order.tolist())


OFFSETS = {"web": 1000, "code": 2000, "part 0": 1000, "part 1": 2000, "train": 0, "train/a": 1000, "train/b": 2000}


def data_of(kind, batch_size, later):
    sources = {"web": Numbers(1000, 50), "code": Numbers(2000, 7)}
    weights = [(0, {"web": 2, "code": 1}), (40, {"web": 1, "code": later})]
    return {
        "mix": lambda: DataLoader(onward.mixed(sources, weights, size=10**12), batch_size),
        "short mix": lambda: DataLoader(onward.mixed(sources, weights, size=22), batch_size, drop_last=True),
        "shuffled mix": lambda: DataLoader(onward.mixed(sources, weights[0][1], size=24), batch_size, shuffle=True),
        "part of a mix": lambda: DataLoader(Subset(onward.mixed(sources, weights, size=99), range(9, 99)), batch_size),
        "sampled mix": lambda: DataLoader(onward.mixed(sources, weights, size=24), batch_size, sampler=Reshuffling()),
        "shuffled": lambda: DataLoader(Numbers(0, 22), batch_size, shuffle=True),
        "nested": lambda: DataLoader(Subset(ConcatDataset(sources.values()), range(40, 57)), batch_size, shuffle=True),
        "own sampler": lambda: DataLoader(Numbers(0, 22), batch_size, sampler=Reshuffling()),
        "several sets": lambda: {
            "a": onward.limited(DataLoader(sources["web"], batch_size, shuffle=True), 3),
            "b": onward.occasional(DataLoader(sources["code"], batch_size), "2 epochs"),
        },
        "iterable": lambda: lambda: (torch.rand(batch_size) for _ in range(5)),
        "chunks": lambda: onward.chunked(list(torch.arange(27.0).view(3, 1, 9)), 3),
    }[kind]()


def noting(kind: str = "mix", steps: int = 12, batch_size: int = 4, later: float = 1, accumulate: int = 2) -> Trainer:
    def review(model, batch, ctx):
        seen.setdefault(ctx.step + 1, []).extend(batch.flatten().tolist())
        return Review(model.w + 0)

    data = data_of(kind, batch_size, later)
    return walker(f"{steps} steps", data, review=review, accumulate=accumulate, save_every=5, seed=3)


@pytest.fixture
def train(cli):
    def call(*flags):
        assert cli("train", f"{__name__}:noting", "--run-dir", "run", *flags).status == 0

    seen.clear()
    return call


def listed(cli, step, *flags, run="run"):
    samples = cli("samples", run, "--step", step, "--json", *flags).json()
    return [OFFSETS[sample["source"]] + sample["index"] for sample in samples]


def whole(step):
    return [int(value) for value in seen[step]]


@pytest.mark.parametrize(
    "kind",
    [
        "mix",
        "short mix",
        "shuffled mix",
        "sampled mix",
        "part of a mix",
        "shuffled",
        "nested",
        "own sampler",
        "several sets",
    ],
)
def test_the_samples_are_those_that_the_step_saw(kind, train, cli):
    train("--kind", kind)
    before = folder_content("run")
    for step in (1, 3, 8, 11, 12):
        assert listed(cli, step) == whole(step)
    shown = cli("samples", "run", "--step", 7, "--json", "--show")
    assert [sample["content"] for sample in shown.json()] == seen[7]
    assert shown.err == "" and folder_content("run") == before


@pytest.mark.parametrize(("kind", "numbers"), [("iterable", [2, 3]), ("chunks", [0, 1])])
def test_data_without_indices_is_listed_by_batch(kind, numbers, train, cli):
    train("--kind", kind)
    step = 8 if kind == "iterable" else 7
    batches = cli("samples", "run", "--step", step, "--json", "--show").json()
    assert [batch["batch"] for batch in batches] == numbers
    assert torch.tensor([batch["content"] for batch in batches]).flatten().tolist() == seen[step]
    assert "its data has no indices" in cli("samples", "run", "--step", step).out


def test_a_run_at_a_url(cli, tmp_path):
    seen.clear()
    noting().fit(f"file://{tmp_path}/bucket", progress=False)
    assert listed(cli, 7, run=f"file://{tmp_path}/bucket") == whole(7)


def fit_as_script(folder):
    noting(accumulate=1).fit(folder, progress=False)


def test_a_scripts_mix_on_three_processes_needs_no_recipe(cli, tmp_path):
    assert processes.run_ranks(3, fit_as_script, tmp_path / "three") == [0] * 3
    seen.clear()
    noting(accumulate=3).fit(progress=False)
    assert [listed(cli, step, run="three") for step in (2, 12)] == [whole(2), whole(12)]
    cli("samples", "three", "--step", 2, "--show").refused("names no recipe", "onward.replay")


def test_a_step_far_beyond_the_checkpoints_is_found_at_once(cli):
    class Fails(onward.Hook):
        def before_step(self, trainer):
            raise ZeroDivisionError

    trainer = noting(steps=10**10)
    trainer.hooks = [Fails()]
    with pytest.raises(ZeroDivisionError):
        trainer.fit("run", progress=False)
    assert listed(cli, 10**9 + 1) == [int(trainer.data.dataset[8 * 10**9 + place]) for place in range(8)]


def test_each_step_is_told_under_the_settings_of_its_time(train, cli):
    train("--steps", 4)
    train("--steps", 11, "--later", 9, "--accept-changes")
    train("--steps", 23, "--later", 9, "--batch-size", 2, "--accept-changes")
    for step in (3, 13, 22):
        assert listed(cli, step) == whole(step)
    cli("samples", "run", "--step", 8).refused("no checkpoint that leads there since train.mixed.weights from 40")
    cli("samples", "run", "--step", 3, "--show").refused("train.batch_size was 4 there and is now 2", "as flags")


def test_other_data_is_refused_or_told(train, cli):
    train("--kind", "shuffled")
    cli("samples", "run", "--step", 2, "--kind", "nested").refused("does not go on from step 0 as the run's did")
    cli("samples", "run", "--step", 13).refused("it ended at step 12")
    cli("samples", "run", "--step", 0).refused("at least 1")
    seen.clear()
    assert cli("fork", "run", "--step", 10, "--run-dir", "fork").status == 0
    cli("samples", "fork", "--step", 10).refused("ask its parent")
    shutil.rmtree("run")
    assert listed(cli, 11, run="fork") == whole(11)


def steered() -> Trainer:
    class Narrows(onward.Hook):
        def after_step(self, trainer):
            sampler.weights[1:] = 0

    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(99), 8)
    return walker("4 steps", DataLoader(Numbers(0, 99), 4, sampler=sampler), hooks=[Narrows()], seed=0)


@pytest.mark.filterwarnings("default::onward.OnwardWarning")
def test_a_hook_that_steers_the_data_is_told(cli):
    assert cli("train", f"{__name__}:steered", "--run-dir", "run").status == 0
    assert "these may be the wrong samples" in cli("samples", "run", "--step", 3).err


def windows() -> Trainer:
    documents = [[5, 6, 7], [], [8], [9] * 7]
    mix = onward.mixed({"a\x1b[2J": onward.packed(documents, 6)}, {"a\x1b[2J": 1}, size=9)
    return walker("1 step", DataLoader(mix), review=lambda model, batch, ctx: Review(model.w + 0))


def test_the_table(cli):
    assert cli("train", f"{__name__}:windows", "--run-dir", "run").status == 0
    assert cli("samples", "run", "--step", 1, "--show").out.splitlines() == [
        r"step 1, in epoch 1 of train: 1 of a\x1b[2J",
        "BATCH  POSITION  SOURCE    INDEX  DOCUMENTS",
        r"0      0         a\x1b[2J  0      0 2 3",
        "    input_ids: [5, 6, 7, 8, 9, 9]",
        "    position_ids: [0, 1, 2, 0, 0, 1]",
    ]
