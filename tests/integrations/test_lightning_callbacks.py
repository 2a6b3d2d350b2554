"""Lightning's callbacks and loggers under `from_lightning`, beside the real Lightning."""

import copy
import csv
import os
import pickle
import signal
import warnings
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, callbacks, loggers
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import onward
from onward import UsageError
from onward.checkpoints.find import find_checkpoint
from onward.tools.restore import Restored, score
from tests.integrations.tracked import offline, records  # noqa: F401
from tests.support import Crash, CrashAt, Notes, assert_same_weights, column, processes
from tests.support.crashing import At
from tests.support.lightning_jobs import subclass, with_lightning, with_onward
from tests.support.lightning_modules import Base, Gan, Metrics, WithDataModule, loader

HOOKS = [name for name in vars(Callback) if name.startswith("on_") and "checkpoint" not in name]


def recorder(calls, title, base=Callback):
    def noting(name):
        def method(self, trainer, module, *arguments, **_):
            loop, numbers = trainer.fit_loop, [number for number in arguments if type(number) is int]
            place = trainer.current_epoch, trainer.global_step, loop.total_batch_idx, trainer.is_last_batch
            calls.put((title, name, *place, loop.epoch_loop._batches_that_stepped, trainer.state.stage, *numbers))

        return method

    return type(title, (base,), {name: noting(name) for name in (*HOOKS, "setup", "teardown")})()


@pytest.mark.parametrize(("style", "accumulate"), [(Base, 1), (Base, 2), (Gan, 1)])
def test_callbacks_are_called_in_lightnings_order_and_find_its_counters(style, accumulate):
    def calls_under(fit):
        calls = SimpleQueue()  # a list would be put back after the sanity check
        module = subclass(
            style,
            validation_step=lambda self, batch, batch_idx: calls.put("validation_step"),
            on_train_epoch_end=lambda self: calls.put("the module's epoch end"),
            configure_callbacks=lambda self: recorder(calls, "Configured"),
        )
        fit(module, [recorder(calls, "Saver", callbacks.Checkpoint), recorder(calls, "Given")])
        return [calls.get() for _ in range(calls.qsize())]

    ours = calls_under(
        lambda module, given: with_onward(module, "2 epochs", accumulate=accumulate, callbacks=given).fit(
            progress=False
        )
    )
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulate, "num_sanity_val_steps": 1}
    assert ours == calls_under(lambda module, given: with_lightning(module, callbacks=given, **options))


class Project(Metrics):
    """It logs in every way, and its backbone is thawed on the way."""

    def build(self):
        super().build()
        self.save_hyperparameters({"width": 8})

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        self.log("train/loss", outputs["loss"], prog_bar=True)
        self.log("unlogged", 1.0, logger=False, on_epoch=True)
        return outputs

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val/size", float(len(batch[0])), on_step=True)
        self.log("flat", float(max(3 - self.current_epoch, 1)))

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net[4].parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.net[:2], train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.net[:2], optimizer)


class Decay(Callback):
    """It declares no state."""

    batches = 0

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.batches += 1
        pl_module.net[4].weight.data.mul_(1 - 0.1 / self.batches)

    def on_train_epoch_end(self, trainer, pl_module):
        self.log("batches", float(self.batches))
        for logger in trainer.loggers:
            if isinstance(logger, loggers.TensorBoardLogger):
                logger.experiment.add_scalar("direct", self.batches, trainer.current_epoch)


class Pending(Callback):
    """It relies on being loaded before the start."""

    loaded = total = None

    def on_fit_start(self, trainer, pl_module):
        self.total = self.loaded or 0.0

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.total += float(pl_module.net[4].bias.grad.abs().sum())
        pl_module.net[4].bias.grad /= self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state_dict):
        self.loaded = state_dict["total"]


def parts(folder, wandb=False, **saving):
    saver = callbacks.ModelCheckpoint(monitor="val/loss", save_top_k=2, save_last=True, **saving)
    stopper = callbacks.EarlyStopping("flat", patience=2)
    given = [saver, stopper, Thaw(), Decay(), Pending(), callbacks.LearningRateMonitor("step")]
    logger = [loggers.CSVLogger(folder, "csv"), loggers.TensorBoardLogger(folder, "tb")]
    return {"callbacks": given, "logger": logger + [loggers.WandbLogger(save_dir=folder, offline=True)] * wandb}


def project(folder, module=None, until="9 epochs", wandb=False, **options):
    options = {"log_every": 2, "save_every": 7} | parts(folder, wandb) | options
    return with_onward(module or Project(), until, **options)


def left_in(folder):
    """Gives the table, the points of the curves and the names of the .ckpt files, by the logger's folder."""
    tables = {
        file.parent.name: list(csv.DictReader(file.read_text().splitlines()))
        for file in folder.glob("csv/*/metrics.csv")
    }
    points = sorted(
        (file.parent.name, value.tag, event.step, value.simple_value)
        for file in folder.glob("tb/*/events.*")
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
    )
    return tables, points, sorted(str(file.relative_to(folder)) for file in folder.rglob("*.ckpt"))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    trainer = with_lightning(module := Project(), max_epochs=9, log_every_n_steps=2, **parts(folder))
    assert trainer.current_epoch == 5
    return module, left_in(folder), Path(trainer.checkpoint_callback.best_model_path).name


def assert_as_expected(trainer, folder, expected):
    module, left, best = expected
    assert_same_weights(trainer.model.state_dict(), module.state_dict())
    assert left_in(folder) == left
    assert Path(trainer.model.trainer.checkpoint_callback.best_model_path).name == best


def test_a_project_leaves_lightnings_weights_rows_and_files_also_after_a_check_and_a_second_start(expected, tmp_path):
    trainer = project(tmp_path)
    assert [found for found in trainer.check().findings if found.fault] == []
    result = trainer.fit(tmp_path / "run", progress=False)
    assert_as_expected(trainer, tmp_path, expected)
    assert "flat did not improve" in result.reason and result.best.score == min(column(result, "loss", "val"))
    (again := project(tmp_path)).fit(tmp_path / "run", progress=False)
    assert_as_expected(again, tmp_path, expected)
    best = Project.load_from_checkpoint(again.model.trainer.checkpoint_callback.best_model_path)
    assert_same_weights(best.state_dict(), onward.load_weights(tmp_path / "run"))
    again.model.trainer.save_checkpoint(tmp_path / "by-hand.ckpt")
    assert torch.load(tmp_path / "by-hand.ckpt")["global_step"] == 25


def test_a_check_finds_nothing_in_a_callback_that_shares_a_tuple_with_the_optimizer():
    assert list(with_onward(Project(), "2 epochs", callbacks=[Thaw()]).check().findings) == []


class SignalsWithin(onward.Hook):
    """Signals in the second validation."""

    def __init__(self, split):
        self.split = split

    def after_batch(self, trainer, batch, review, split):
        if (trainer.step, split) == (10, self.split):
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("within", ["val", "val/ema"])
def test_a_signal_within_a_validation_repeats_no_row(within, expected, tmp_path):
    with pytest.raises(SystemExit):
        project(tmp_path, hooks=[SignalsWithin(within), onward.EMA()]).fit(tmp_path / "run", progress=False)
    (trainer := project(tmp_path, hooks=[onward.EMA()])).fit(tmp_path / "run", progress=False)
    assert_as_expected(trainer, tmp_path, expected)


def killable(folder, kill_at=None):
    def kill():
        trainer.weights("last")  # waits for the save
        os.killpg(0, signal.SIGKILL)  # with W&B's service

    # No validation is the best by this monitor after the first, so a kill loses files as well as rows.
    trainer = project(folder, wandb=True, hooks=[At(kill, kill_at)], monitor="flat", mode="max", save_every=8)
    result = trainer.fit(folder / "run", progress=False)
    trainer.model.loggers[-1].experiment.finish()
    return trainer, result


def on_two_ranks(folder):
    saver = callbacks.ModelCheckpoint(folder / "ranks", every_n_train_steps=1, save_top_k=-1)
    given = [saver, callbacks.EarlyStopping("flat", patience=1, mode="max")]
    steps = Notes()
    module = subclass(
        Project,
        training_step=lambda self, batch, batch_idx: self.loss(batch) if batch_idx else None,
        on_before_optimizer_step=lambda self, optimizer: steps.append(self.global_step),
    )
    with_onward(module, callbacks=given, logger=loggers.CSVLogger(folder / "ranks", "csv")).fit(progress=False)
    torch.save(list(steps), folder / f"steps-{dist.get_rank()}")


def all_that_needs_processes(folder):
    for kill_at in (7, 15, 22):
        assert processes.run(killable, folder / "killed", kill_at, inherit=True) == -signal.SIGKILL
    trainer, result = killable(folder / "killed")
    saver = trainer.model.trainer.checkpoint_callback
    torch.save((trainer.model.state_dict(), saver.best_model_path, result.inexact), folder / "result")
    assert processes.run_ranks(2, on_two_ranks, folder, inherit=True) == [0, 0]


killed = processes.folder_left_by(all_that_needs_processes)


def test_after_kills_the_weights_rows_and_files_are_lightnings(killed, expected):
    module, left, best = expected
    weights, path, inexact = torch.load(killed / "result")
    assert_same_weights(weights, module.state_dict())
    assert (left_in(killed / "killed"), Path(path).name, inexact) == (left, best, [])


def test_after_kills_one_run_of_wandb_has_each_row_once(killed, expected):
    starts = records(killed / "killed")
    rows = [record["history"]["item"] for start in starts for record in start if record["type"] == "history"]
    assert len({file.name for file in killed.glob("killed/wandb/offline-*/*.wandb")}) == 1
    rows = [
        {name.replace("trainer/global_", ""): value for name, value in row.items() if name[0] != "_"}
        for row in sorted(rows, key=lambda row: row["_step"])
    ]
    assert rows == [{name: float(cell) for name, cell in row.items() if cell} for row in expected[1][0]["version_0"]]


def test_on_two_processes_the_callbacks_save_and_stop_together(killed):
    tables, _, files = left_in(killed / "ranks")
    assert files == [f"epoch={step // 3}-step={step + 1}.ckpt" for step in range(6)]
    assert [row["flat"] for row in tables["version_0"] if row["flat"]] == ["3.0", "2.0"]
    assert torch.load(killed / "steps-0") == torch.load(killed / "steps-1") == list(range(6))


def test_a_fork_leaves_the_logs_and_files_of_its_parent_alone(tmp_path):
    def build(until):
        return project(tmp_path, until=until, **parts(tmp_path, dirpath=tmp_path / "files"))

    build("2 epochs").fit(tmp_path / "parent", progress=False)
    (tables, _, files), last = left_in(tmp_path), (tmp_path / "files" / "last.ckpt").read_bytes()
    with pytest.warns(UserWarning, match="exists and is not empty"):
        build("4 epochs").fit(tmp_path / "fork", fork_from=tmp_path / "parent", fork_step=8, progress=False)
    now, _, more = left_in(tmp_path)
    assert now["version_0"] == tables["version_0"] and now["version_1"][-1]["step"] == "19"
    assert set(files) < set(more) and (tmp_path / "files" / "last.ckpt").read_bytes() == last


def test_a_run_that_is_extended_drops_the_rows_of_its_first_end(expected, tmp_path):
    trainer = project(tmp_path, until="7 steps", test=loader(9, 4))
    trainer.fit(tmp_path / "run", progress=False)
    trainer.until, trainer.test = "9 epochs", None
    trainer.fit(tmp_path / "run", progress=False)
    assert_same_weights(trainer.model.state_dict(), expected[0].state_dict())
    assert left_in(tmp_path)[:2] == expected[1][:2]


def test_a_logger_of_ones_own_gets_each_row_once(run_dir):
    steps = SimpleQueue()

    class Mine(loggers.Logger):
        name, version = "mine", 0

        def log_hyperparams(self, params):
            steps.put(dict(params))

        def log_metrics(self, metrics, step=None):
            if "train/loss" in metrics:
                steps.put(step)

    def build(**options):
        return with_onward(Project(), "2 epochs", logger=Mine(), log_every=1, save_every=3, **options)

    with pytest.raises(Crash):
        build(hooks=[CrashAt(8)]).fit(run_dir, progress=False)
    build().fit(run_dir, progress=False)
    assert [steps.get() for _ in range(steps.qsize())] == [{"width": 8}, *range(10)]


def test_a_data_module_can_be_sent_to_a_worker():
    (trainer := with_onward(WithDataModule(), "1 epoch")).fit(progress=False)
    assert pickle.loads(pickle.dumps(trainer.model.trainer.datamodule)).trainer.current_epoch == 1


def test_lightning_resumes_from_the_file_of_a_model_checkpoint(run_dir):
    saver = callbacks.ModelCheckpoint()
    with_onward(Base(), "2 epochs", callbacks=saver).fit(run_dir, progress=False)
    assert saver.best_model_path == str(run_dir / "lightning" / "checkpoints" / "epoch=1-step=10.ckpt")
    with_lightning(resumed := Base(), ckpt_path=saver.best_model_path)
    with_lightning(unbroken := Base())
    assert_same_weights(resumed.state_dict(), unbroken.state_dict())


def test_a_model_checkpoint_ranks_by_what_training_logs():
    saver = callbacks.ModelCheckpoint(monitor="train/acc_epoch", mode="max", save_top_k=0)
    result = with_onward(Metrics(), callbacks=[saver]).fit(progress=False)
    assert result.best.score == max(column(result, "acc_epoch"))


class Several(callbacks.Checkpoint):
    """It keeps the best file by each of two metrics, and declares no state."""

    def __init__(self):
        self.savers = {name: callbacks.ModelCheckpoint(None, name + "{step}", name) for name in ("flat", "val/loss")}

    def setup(self, trainer, pl_module, stage):
        for saver in self.savers.values():
            saver.setup(trainer, pl_module, stage)

    def on_train_epoch_end(self, trainer, pl_module):
        for saver in self.savers.values():
            saver.on_train_epoch_end(trainer, pl_module)


class Smoothed(callbacks.ModelCheckpoint):
    """It ranks by a value that nobody logs, and that it works out from an attribute of its own."""

    def __init__(self):
        super().__init__(filename="{step}-{smooth}", monitor="smooth")
        self.seen = []

    def _monitor_candidates(self, trainer):
        self.seen.append(abs(trainer.current_epoch - 1.4))
        return super()._monitor_candidates(trainer) | {"smooth": torch.tensor(self.seen).mean()}


@pytest.mark.parametrize("make", [Several, Smoothed])
def test_a_saver_of_ones_own_ranks_the_run_and_leaves_lightnings_files_after_a_crash(make, tmp_path):
    def given(folder):
        return {"callbacks": [make()], "logger": loggers.CSVLogger(tmp_path / folder, "csv")}

    with pytest.raises(Crash):
        with_onward(Project(), save_every=7, hooks=[CrashAt(12)], **given("ours")).fit(tmp_path / "run", progress=False)
    result = with_onward(Project(), save_every=7, **given("ours")).fit(tmp_path / "run", progress=False)
    with_lightning(Project(), **given("theirs"))
    assert left_in(tmp_path / "ours")[2] == left_in(tmp_path / "theirs")[2] != []
    assert (result.best.step, result.inexact) == (15, [])


def test_a_saver_of_ones_own_begins_anew_in_a_fork(tmp_path):
    class Rotating(callbacks.ModelCheckpoint):
        newest = None

        def on_train_epoch_end(self, trainer, pl_module):
            if self.newest:
                os.remove(self.newest)
            self.newest = f"{self.dirpath}/{trainer.global_step}.ckpt"
            trainer.save_checkpoint(self.newest)

    with_onward(Base(), "1 epoch", callbacks=Rotating()).fit(tmp_path / "parent", progress=False)
    trainer = with_onward(Base(), "3 epochs", callbacks=Rotating())
    trainer.fit(tmp_path / "fork", fork_from=tmp_path / "parent", fork_step=5, progress=False)
    assert [(Path(file).parts[0], Path(file).stem) for file in left_in(tmp_path)[2]] == [
        ("fork", "15"),
        ("parent", "5"),
    ]


def test_a_timer_of_ones_own_keeps_its_attributes(run_dir):
    class Laps(callbacks.Timer):
        laps = 0

        def on_train_epoch_end(self, trainer, pl_module):
            self.laps += 1
            trainer.should_stop = self.laps == 3

    with pytest.raises(Crash):
        with_onward(Base(), callbacks=[Laps()], save_every=7, hooks=[CrashAt(8)]).fit(run_dir, progress=False)
    result = with_onward(Base(), callbacks=[Laps()], save_every=7).fit(run_dir, progress=False)
    assert (result.epoch, result.inexact) == (3, [])


def test_more_patience_needs_consent_and_then_holds(run_dir):
    def fit(patience, **options):
        stopper = callbacks.EarlyStopping("flat", patience=patience)
        return with_onward(Project(), "9 epochs", callbacks=[stopper]).fit(run_dir, progress=False, **options).epoch

    assert fit(1) == 4
    with pytest.raises(UsageError, match="EarlyStopping"):
        fit(3)
    assert fit(3, accept_changes=True) == 6


def test_an_average_of_lightnings_resumes_and_is_what_is_tested_and_exported(tmp_path):
    def given(folder):
        saver = callbacks.ModelCheckpoint(tmp_path / folder, monitor="flat")
        return [callbacks.EMAWeightAveraging(decay=0.7, use_buffers=False), saver]

    def build(**options):
        return with_onward(Project(), callbacks=given("ours"), test=loader(9, 4), save_every=7, **options)

    with pytest.raises(Crash):
        build(hooks=[CrashAt(8)]).fit(tmp_path / "run", progress=False)
    result = (trainer := build()).fit(tmp_path / "run", progress=False)
    real = with_lightning(theirs := Project(), callbacks=given("theirs"))
    assert_same_weights(trainer.model.state_dict(), theirs.state_dict())
    best = Project.load_from_checkpoint(real.checkpoint_callback.best_model_path)
    onward.export(tmp_path / "run", tmp_path / "best.ckpt", trainer=build())
    assert_same_weights(Project.load_from_checkpoint(tmp_path / "best.ckpt").state_dict(), best.state_dict())
    assert_same_weights(onward.load_weights(tmp_path / "run"), best.state_dict())
    live = torch.load(real.checkpoint_callback.best_model_path)["current_model_state"]
    assert_same_weights(onward.load_weights(tmp_path / "run", result.best.step), live)
    assert_same_weights(onward.load_weights(tmp_path / "run", average=False), live)
    assert_same_weights(onward.load_weights(tmp_path / "run", "last", average=True), theirs.state_dict())
    for choice in ({"average": False}, {"average": True}, {"checkpoint": [result.best.step, result.step]}):
        out = onward.export(tmp_path / "run", tmp_path / "best.ckpt", trainer=trainer, **choice).path
        assert_same_weights(torch.load(out)["state_dict"], onward.load_weights(tmp_path / "run", **choice))
    assert score(Restored(build(), {}, find_checkpoint(tmp_path / "run")), None, None) == ("test", result.test)
    real.callbacks.clear()
    with warnings.catch_warnings(action="ignore"):
        assert result.test == {"loss": real.test(best, loader(9, 4), verbose=False)[0]["test/loss"]}


class Shadow(Callback):
    """An average as people write it, which declares nothing."""

    def on_fit_start(self, trainer, pl_module):
        self.average = copy.deepcopy(pl_module.net)

    def on_train_batch_end(self, trainer, pl_module, *_):
        for mean, weight in zip(self.average.parameters(), pl_module.net.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.2)

    def swap(self, trainer, pl_module):
        for mean, weight in zip(self.average.parameters(), pl_module.net.parameters(), strict=True):
            mean.data, weight.data = weight.data, mean.data

    on_validation_start = on_validation_end = on_train_end = swap


class ByEpoch(callbacks.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


def counting():
    count = [0]

    def shrink(trainer, module):
        count[0] += 1
        module.net[4].bias.data /= count[0]

    return callbacks.LambdaCallback(on_train_epoch_start=shrink)


@pytest.mark.parametrize("make", [Shadow, ByEpoch, counting])
def test_what_a_callback_keeps_survives_a_signal_within_a_validation(make, tmp_path):
    with pytest.raises(SystemExit):
        with_onward(Project(), callbacks=[make()], hooks=[SignalsWithin("val")]).fit(tmp_path / "run", progress=False)
    ours = Project()
    assert with_onward(ours, callbacks=[make()]).fit(tmp_path / "run", progress=False).inexact == []
    with_lightning(theirs := Project(), callbacks=[make()])
    assert_same_weights(ours.state_dict(), theirs.state_dict())


def test_the_other_callbacks_of_lightning_work_across_a_crash(tmp_path, capsys):
    def build(bar, **options):
        given = [
            *(bar, callbacks.ModelSummary(), callbacks.DeviceStatsMonitor(), callbacks.Timer("01:00:00:00")),
            callbacks.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2),
            callbacks.OnExceptionCheckpoint(tmp_path),
            callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, module: module.log("lambda", 1.0)),
        ]
        logger = loggers.CSVLogger(tmp_path, "csv")
        module = subclass(Project, flops_per_batch=10)
        return with_onward(module, "2 epochs", callbacks=given, logger=logger, log_every=1, save_every=3, **options)

    with pytest.raises(Crash):
        build(callbacks.RichProgressBar(), hooks=[CrashAt(4)]).fit(tmp_path / "run")
    assert (tmp_path / "on_exception.ckpt").exists()
    assert build(callbacks.TQDMProgressBar()).fit(tmp_path / "run").inexact == []
    tables, _, files = left_in(tmp_path)
    assert {"lambda", "train/samples", "DeviceStatsMonitor.on_train_batch_end/cpu_percent"} <= tables["version_0"][
        0
    ].keys()
    assert files == [] and "train/loss=" in capsys.readouterr().out


REFUSED = {
    "StochasticWeightAveraging": (0.1,),
    "GradientAccumulationScheduler": ({1: 2},),
    "ModelPruning": ("l1_unstructured",),
    **dict.fromkeys(("LearningRateFinder", "BatchSizeFinder", "SpikeDetection", "BasePredictionWriter"), ()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_callback_that_cannot_be_honoured_is_refused_by_name(name):
    with pytest.raises(UsageError, match=f"cannot honour {name}; "):
        with_onward(Base(), callbacks=[getattr(callbacks, name)(*REFUSED[name])]).predict(loader())


def test_the_manual_has_a_word_on_each_of_lightnings_callbacks():
    manual = (Path(__file__).parents[2] / "docs" / "lightning.md").read_text()
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert [name for name in callbacks.__all__ if f"`{name}`" not in manual and name not in bases] == []
