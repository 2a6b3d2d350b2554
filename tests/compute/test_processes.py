"""N processes equal one process with N times the accumulation. The processes are real, and talk over loopback."""

import copy
import csv
import json
import os
import signal
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, SubsetRandomSampler, TensorDataset

import onward
from onward import Compute, Objective, Review, Trainer, UsageError, Validate, load_weights
from onward.compute.distributed.launch import from_slurm
from tests.support import CPU, assert_same_run, checkpoint_steps, crashing, lines, processes, shared_jobs, walker
from tests.support.shared_jobs import UNDER_BOTH, UNDER_DDP, assert_same_numbers, classify, job, rank

ONE = torch.ones(1)


def fit_all(folder, cases):
    warnings.simplefilter("error", onward.OnwardWarning)
    torch.distributed.init_process_group("gloo")  # a user may have done so
    for make, shard in cases:
        run_dir = folder / f"{make.__name__}-{shard}"
        assert make(2, Compute("cpu", shard=shard)).fit(run_dir, progress=False).history == lines(run_dir)


@pytest.fixture(scope="module")
def on_three(request, tmp_path_factory):
    """Runs all the jobs that are selected in the same three processes, and gives the folder of any."""
    selected = [item.callspec.params for item in request.session.items if "on_three" in item.fixturenames]
    folder = tmp_path_factory.mktemp("three")
    processes.run_ranks(3, fit_all, folder, list(dict.fromkeys((case["make"], case["shard"]) for case in selected)))
    return lambda make, shard: folder / f"{make.__name__}-{shard}"


@pytest.mark.parametrize(
    ("make", "shard"),
    [(make, False) for make in UNDER_DDP] + [(make, True) for make in UNDER_BOTH],
    ids=lambda value: getattr(value, "__name__", "FSDP2" if value else "DDP"),
)
@pytest.mark.long
def test_three_processes_equal_one_with_three_times_the_accumulation(make, shard, on_three, run_dir):
    result = make(6, CPU).fit(run_dir)
    assert_same_numbers(run_dir, on_three(make, shard))
    eventful = make in (shared_jobs.methods, shared_jobs.skipping, shared_jobs.rolling_back)
    assert bool(lines(run_dir, "event")) == eventful
    assert (result.reason == "seen by one process") == (make is shared_jobs.stopped_by_one)


@pytest.mark.parametrize(("make", "shard"), [(shared_jobs.ordinary, True)])
@pytest.mark.long
def test_each_process_writes_only_its_rows_of_a_sharded_checkpoint(make, shard, on_three):
    from safetensors.torch import load_file

    folder = on_three(make, shard) / "checkpoints" / "step-00000009"
    shards = [load_file(folder / f"model.shard-{number}.safetensors") for number in range(3)]
    assert [(len(each["0.weight"]), len(each["3.weight"])) for each in shards] == [(3, 1), (3, 1), (1, 0)]
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}
    shared_jobs.network().load_state_dict(load_weights(folder), strict=True)


def count_and_predict(folder, shard):
    def review(model, batch, ctx):
        return Review(model(batch.double()[:, None]).mean(), scalars={"value": batch}, output=batch)

    model = nn.Linear(1, 1).double()
    trainer = Trainer(
        model,
        Objective(review, torch.optim.SGD(model.parameters(), 0)),
        onward.per_process([ONE * (rank() + 1)] * (3 + 2 * rank() if rank() < 2 else 0)),
        until="2 epochs",
        log_every="1 epoch",
        predict=lambda model, batch, ctx: model(batch.double()[:, None]) * 0 + batch[:, None],
        compute=Compute("cpu", shard=shard),
    )
    metrics = {"samples": len, "order": lambda values: values.tolist() == [1, 2, 3, 4, 5]}
    for size in (1, 2, 5):
        scores = trainer.evaluate(Validate(DataLoader(torch.arange(1.0, 6), size), metrics=metrics))
        assert (scores["value"], scores["samples"], scores["order"]) == (3, 5, 1)
    assert trainer.evaluate(Validate(trainer.data, metrics={"samples": len}))["samples"] == 8
    result = trainer.fit(folder / "run", progress=False)
    assert [(line["step"], line["value"]) for line in result.history] == [(5, 13 / 8), (10, 13 / 8)]
    loader = DataLoader(torch.arange(101.0), 8, shuffle=True)
    ids, outputs = trainer.predict(loader)
    assert ids == outputs.flatten().tolist() == list(range(101))
    size = int(os.environ["WORLD_SIZE"])
    for sampler in (list(range(rank(), 11, size)), DistributedSampler(range(11), size, rank())):
        own = onward.per_process(DataLoader(torch.arange(11.0), 2, sampler=sampler))
        scores = trainer.evaluate(Validate(own, metrics={"samples": len}))
        assert (scores["value"], scores["samples"]) == (5, 11)
        ids, outputs = trainer.predict(own)
        assert ids == outputs.flatten().tolist() and sorted(ids) == list(range(11))
    trainer.predict(loader, folder / "out.csv", checkpoint="last")
    assert [float(row["value"]) for row in csv.DictReader((folder / "out.csv").open())] == list(range(101))


@pytest.mark.parametrize(("size", "shard"), [(2, False), (3, False), (3, True)])
def test_each_sample_counts_once_and_in_order_and_uneven_streams_do_not_hang(size, shard, tmp_path):
    assert processes.run_ranks(size, count_and_predict, tmp_path, shard) == [0] * size


class Wrapped(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def loaders_of(chosen):
    """The ways in which a script may hold the chosen ones of 40 samples."""
    table = torch.arange(80.0).reshape(40, 2).index_fill(1, torch.tensor([0]), torch.nan)

    def batches():
        yield from table[chosen].split(4)

    return [
        DataLoader(Subset(table, chosen), 4),
        DataLoader(Wrapped(Subset(table, chosen)), 4, shuffle=True),
        DataLoader(table, 4, sampler=SubsetRandomSampler(chosen)),
        DataLoader(Wrapped([(f"{index}.wav", index % 2) for index in chosen]), 4),
        DataLoader(TensorDataset(table[chosen], torch.zeros(len(chosen))), 4),
        list(table[chosen].split(4)),
        batches,
    ]


def splits_and_shares(run_dir):
    warnings.simplefilter("error", onward.OnwardWarning)

    def steps(data, run_dir=None, **options):
        trainer = walker("1 epoch", data, review=lambda model, batch, ctx: Review(model.w + 0, count=1), **options)
        return trainer.fit(run_dir, progress=False).step

    def drawn(seed):
        return torch.randperm(40, generator=torch.Generator().manual_seed(seed))[:32].tolist()

    for data in loaders_of(drawn(rank())):
        with pytest.raises(UsageError, match=r"train data differs between the processes.*per_process"):
            steps(data, run_dir)
    with pytest.raises(UsageError, match="test data differs between the processes"):
        steps(None, run_dir, test=loaders_of(drawn(rank()))[0])
    assert not run_dir.exists()
    assert steps(onward.per_process(loaders_of(drawn(rank()))[0])) == 8
    assert [steps(data) for data in loaders_of(drawn(0))] == [4] * 7
    shares = loaders_of(drawn(0)[rank() :: 2])
    assert [steps(data) for data in shares] == [4] * 7
    assert steps([ONE * (rank() + 1)] * (3 + 2 * rank())) == 5
    with pytest.raises(UsageError, match=r"does not end alike.*per_process"):
        steps(ONE for _ in range(3 + 2 * rank()))


def test_splits_that_differ_between_processes_are_refused_and_shares_are_not(run_dir):
    assert processes.run_ranks(2, splits_and_shares, run_dir) == [0, 0]


def uneven_state(run_dir):
    """Rank 1 is idle in the first step after a resume, so its buffers are shorter and its loss scaler is unused."""

    def review(model, batch, ctx):
        model.bank, model.cache = torch.cat([model.bank, batch]), torch.cat([model.cache, batch])
        return Review(model.w + 0)

    for until in ("1 step", "2 steps"):
        trainer = walker(until, [ONE, 2 * ONE, 3 * ONE], review=review, compute=Compute("cpu", "fp16"))
        trainer.model.register_buffer("bank", torch.zeros(0))
        trainer.model.register_buffer("cache", torch.zeros(0), persistent=False)
        trainer.fit(run_dir, progress=False)
    assert (trainer.model.bank.tolist(), trainer.evaluate([ONE])) == ([1, 3], {"loss": -2})

    def signal_rank_1(model, batch, ctx):
        if ctx.step and ctx.split == "a" and rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return Review(model.w + 0)

    def make(review):
        return walker("1 epoch", review=review, validate=Validate({"a": [ONE] * 2, "b": [ONE] * 2}))

    os.chdir(run_dir.parent)
    with pytest.raises(SystemExit, match="143"):
        make(signal_rank_1).fit(progress=False)
    (paused,) = (run_dir.parent / "runs").iterdir()  # it had no folder
    assert make(lambda model, batch, ctx: Review(model.w + 0)).fit(paused, progress=False).best.step == 1
    assert "resuming" in (paused / "log.txt").read_text()


def test_state_that_differs_between_processes_and_a_signal_between_two_sets(run_dir):
    assert processes.run_ranks(2, uneven_state, run_dir) == [0, 0]


def batch_norm(run_dir, shard):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)).double()
    twin = copy.deepcopy(model)
    batches = [(torch.randn(size, 4), torch.arange(size) % 2) for size in (4, 2, 5, 3)]
    model[1].momentum = twin[1].momentum = 1.0  # recomputing updates the statistics twice

    def review(model, batch, ctx):
        return classify(model if shard else partial(checkpoint, model, use_reentrant=False), batch, ctx)

    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.5))
    compute, swa = Compute("cpu", shard=shard, sync_batch_norm=True), onward.SWA(refresh_batch_norm=True)
    trainer = Trainer(model, objective, batches, until="1 epoch", compute=compute, hooks=[swa])
    trainer.fit(run_dir, progress=False)

    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for group in (batches[:3], batches[3:]):
        optimizer.zero_grad()
        classify(twin, [torch.cat(field) for field in zip(*group, strict=True)], None).loss.backward()
        optimizer.step()
    found = {
        key: each.full_tensor() if hasattr(each, "full_tensor") else each for key, each in model.state_dict().items()
    }
    found["1.num_batches_tracked"] = twin[1].num_batches_tracked
    torch.testing.assert_close(found, dict(twin.state_dict()), rtol=0, atol=1e-10)
    inputs = twin[0](torch.cat([x for x, _ in batches]).double())
    mean = load_weights(run_dir, "last", average=True)["1.running_mean"]
    torch.testing.assert_close(mean, inputs.mean(0), rtol=0, atol=1e-10)


@pytest.mark.parametrize("shard", [False, True])
def test_synchronised_batch_norm_equals_one_joined_batch(shard, tmp_path):
    assert processes.run_ranks(3, batch_norm, tmp_path, shard) == [0] * 3


def overlap_and_schedule():
    events, all_reduce = [], torch.distributed.all_reduce

    def counted(bucket, **options):
        events.append(len(bucket))
        return all_reduce(bucket, **options)

    class Watch(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 1:
                torch.distributed.all_reduce = counted
                trainer.model[0].weight.register_hook(lambda _: events.append("first layer"))

    model = nn.Sequential(*(nn.Linear(2600, 2600) for _ in range(2)))  # each fills a bucket
    objective = Objective(lambda m, x, _: Review(m(x).mean()), torch.optim.SGD(model.parameters()))
    Trainer(model, objective, [torch.ones(1, 2600)] * 8, until="2 steps", accumulate=2, hooks=[Watch()]).fit(
        progress=False
    )
    # No bucket is reduced in the first pass. In the last, each is, once, and one before the first layer is reached.
    assert [each if each == "first layer" else each // 2600**2 for each in events] == ["first layer", 1] * 2, events
    for accumulate in (1, 4):
        trainer = walker(
            "10 steps", [ONE] * 16, accumulate=accumulate, objective={"schedule": onward.Linear("10 steps")}
        )
        assert [line["lr"] for line in trainer.fit(progress=False).history] == pytest.approx(
            [1 - n / 10 for n in range(10)]
        )


def test_gradients_are_reduced_once_a_step_during_backward_and_schedules_count_steps():
    assert processes.run_ranks(2, overlap_and_schedule) == [0, 0]


def go_on(run_dir, until, shard, compiled=False):
    trainer = shared_jobs.methods(2, Compute("cpu", shard=shard))
    trainer.until = until
    if compiled:
        trainer.model[0] = torch.compile(trainer.model[0], backend="eager")
    trainer.fit(run_dir, progress=False)


def test_a_run_goes_on_with_other_numbers_of_processes_sharded_or_not(run_dir, tmp_path):
    for size, until, shard, compiled in [
        (3, 1, True, False),
        (2, 4, True, False),
        (2, 5, False, True),
        (3, 7, True, False),
    ]:
        assert processes.run_ranks(size, go_on, run_dir, f"{until} steps", shard, compiled) == [0] * size
    go_on(run_dir, "4 epochs", False)
    shared_jobs.methods(6, CPU).fit(tmp_path / "one")
    assert_same_numbers(tmp_path / "one", run_dir)


def refusals(folder):
    def refused(message, trainer, run_dir=None):
        with pytest.raises(UsageError, match=message):
            trainer.fit(run_dir, progress=False)

    refused(r"takes 9 batches a step, which 2 processes cannot share equally.*1, 3, 9", job(9, CPU), folder / "nine")
    refused(
        "processes was 1 and is now 2, and each had a carried state",
        shared_jobs.carried_state(2, CPU),
        folder / "chunks",
    )
    assert job(9, CPU).fit(folder / "nine", accept_changes=True, progress=False).step == 4
    assert job(3, CPU).fit(folder / "six", progress=False).step == 9  # the user has halved accumulate
    sharded = Compute("cpu", shard=True)
    refused("shard=True cannot be combined with several objectives", shared_jobs.two_objectives(2, sharded))
    refused("shard=True cannot be combined with fp16", job(2, Compute("cpu", "fp16", shard=True)))
    refused(
        "shard=True cannot be combined with Reinitialise", job(2, sharded, hooks=[onward.Reinitialise("0", "1 epoch")])
    )
    refused("a dict of counts cannot be combined with shard=True", shared_jobs.terms(2, sharded))
    refused("cannot shard the 0-dimensional parameter w", walker("1 step", compute=sharded))
    refused("sparse gradients", job(2, CPU, model=nn.Embedding(2, 2, sparse=True)))
    refused("SyncBatchNorm would hang", job(2, CPU, model=nn.SyncBatchNorm(4)))
    shuffled = job(2, CPU)
    shuffled.objectives[""].optimizer.param_groups[0]["params"].sort(key=torch.numel, reverse=bool(rank()))
    refused("in another order on each process", shuffled)
    refused("lazy modules", job(2, CPU, model=nn.LazyLinear(2)))


def test_what_cannot_work_is_refused_before_the_first_step(tmp_path):
    job(9, CPU, until="1 step").fit(tmp_path / "nine")
    job(6, CPU, until="1 step").fit(tmp_path / "six")
    chunks = shared_jobs.carried_state(2, CPU)
    chunks.until = "1 step"
    chunks.fit(tmp_path / "chunks")
    assert processes.run_ranks(2, refusals, tmp_path) == [0, 0]


def troubled(run_dir, trouble, shard=False):
    def fail(_=None):
        raise KeyError("only on rank 1")

    def review(model, batch, ctx):
        result = classify(model, batch, ctx)
        if (
            rank() == 1
            and ctx.step == (3 if "validation" in trouble else 4)
            and ctx.training != ("validation" in trouble)
        ):
            if trouble.startswith("signal"):
                signal.raise_signal(signal.SIGTERM)
            elif trouble == "nan":
                result.loss = result.loss * torch.nan
            elif trouble == "backward":
                result.loss.register_hook(fail)
            elif trouble != "none":
                fail()
        return result

    job(1 if trouble == "backward" else 2, Compute("cpu", shard=shard), review=review).fit(run_dir, progress=False)


@pytest.mark.parametrize(
    ("trouble", "shard"), [("signal", False), ("signal in validation", False), ("signal in validation", True)]
)
def test_a_signal_to_one_process_pauses_all(trouble, shard, tmp_path, run_dir):
    assert processes.run_ranks(3, troubled, run_dir, trouble, shard) == [143] * 3
    assert checkpoint_steps(run_dir)[-1] == (3 if "validation" in trouble else 5)
    for folder in (run_dir, tmp_path / "unbroken"):
        assert processes.run_ranks(3, troubled, folder, "none", shard) == [0] * 3
    assert_same_run(tmp_path / "unbroken", run_dir)


@pytest.mark.parametrize("trouble", ["forward", "validation", "backward", "nan"])
def test_a_failure_on_one_process_ends_all_and_is_named(trouble, run_dir, tmp_path):
    assert processes.run_ranks(3, troubled, run_dir, trouble, output=tmp_path) == [1] * 3
    last_lines = [(tmp_path / f"{number}.txt").read_text().strip().splitlines()[-1] for number in range(3)]
    assert json.loads((run_dir / "run.json").read_text())["status"] == "failed"
    if trouble == "nan":
        assert all("NonFiniteError: loss is not finite at step 5" in line for line in last_lines)
        return
    assert last_lines[1] == "KeyError: 'only on rank 1'"
    assert ("lost contact" if trouble == "backward" else "rank 1 failed: KeyError: 'only on rank 1'") in last_lines[0]
    assert (run_dir / "failure-rank-1" / "batch.pt").exists()


@pytest.mark.parametrize("name", ["composed", "corpus", "sharded"])
@pytest.mark.long
def test_a_random_one_of_three_processes_is_killed_at_random_times(name, tmp_path):
    seconds, _ = crashing.unbroken(name, tmp_path / "unbroken", size=3)
    assert crashing.kill_until_done(name, tmp_path / "killed", seconds, seed=1, size=3) > 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


def test_the_place_of_a_task_under_srun():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "4"}
    step |= {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "gpu-a[07-08,12]x[1,2],b1"}
    place = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "gpu-a07x1", "MASTER_PORT": "15112"}
    assert from_slurm(step) == place
    assert from_slurm({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) == {}  # a batch script
    assert from_slurm(step | {"RANK": "2"}) == {}  # srun has started torchrun


@pytest.mark.long
def test_the_command_line_starts_the_processes_and_passes_on_signals_and_kills(run_dir, tmp_path):
    command = [sys.executable, "-m", "onward", "train", "digits", "--run-dir", run_dir, "--processes", "2"]

    def event(name):
        timings = run_dir / "timings.jsonl"
        return timings.exists() and f'"event": "{name}"' in timings.read_text()

    with subprocess.Popen([*command, "--epochs", "999"], stderr=subprocess.PIPE, text=True) as launcher:
        processes.wait_until(lambda: event("start") or launcher.poll() is not None)
        launcher.send_signal(signal.SIGUSR1)
        said = launcher.communicate()[1]
    assert (launcher.returncode, said.count("paused by SIGUSR1"), "Traceback" in said) == (138, 1, False), said
    assert json.loads((run_dir / "run.json").read_text())["hardware"]["processes"] == 2

    with subprocess.Popen([*command, "--epochs", "999"], stderr=subprocess.PIPE) as launcher:
        processes.wait_until(lambda: event("resume") or launcher.poll() is not None)
        launcher.kill()
        launcher.communicate(timeout=30)  # the pipe closes once the workers are gone too
    assert event("resume") and not event("end")
