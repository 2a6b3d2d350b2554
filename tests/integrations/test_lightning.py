"""`from_lightning` beside the real Lightning."""

import copy
import io
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import onward
from onward import OnwardWarning, UsageError
from onward.tools.capture_trial import try_capture
from tests.support import CPU, Notes, assert_same_run, assert_same_weights, column, lines, processes, tensorboard_events
from tests.support import lightning_modules as modules
from tests.support.crashing import At, assert_restarts_agree
from tests.support.lightning_jobs import subclass, with_lightning, with_onward
from tests.support.lightning_modules import STYLES, Base, loader

each_style = pytest.mark.parametrize("style", STYLES, ids=lambda style: style.__name__)


@each_style
def test_it_gives_lightnings_weights_and_logged_values(style):
    ours, theirs = style(), style()
    torch.manual_seed(0)
    with_onward(ours).fit(progress=False)
    torch.manual_seed(0)
    expected = with_lightning(theirs)
    assert_same_weights(ours.state_dict(), theirs.state_dict())
    assert not torch.equal(ours.net[0].weight, style().net[0].weight)
    logged = {name: value for name, value in ours.trainer.callback_metrics.items() if name != "test_loss"}
    assert_same_weights(logged, expected.callback_metrics)
    assert (ours.global_step, ours.current_epoch) == (expected.global_step, expected.current_epoch)


def test_mixed_precision_rounds_as_lightnings():
    ours, theirs = modules.Gan(), modules.Gan()
    with_onward(ours, compute=onward.Compute("cpu", "bf16")).fit(progress=False)
    with_lightning(theirs, precision="bf16-mixed")
    assert_same_weights(ours.state_dict(), theirs.state_dict())


def test_the_tools_take_such_a_trainer():
    trainer = with_onward(Base())
    assert "from_lightning cannot be combined with capture" in str(try_capture(trainer, lambda: None))
    assert len(onward.find_rate(with_onward(modules.Metrics()), steps=12).rates) > 5  # which never validates
    assert list(with_onward(modules.OwnAccumulation()).check().findings) == []


def noisy_fit(style, run_dir, kill_at=None):
    def kill():
        trainer.weights("last")  # waits for the save, so that it is known where the run goes on from
        os.kill(os.getpid(), signal.SIGKILL)

    options = {"hooks": [At(kill, kill_at)], "save_every": "3 steps or 1 epoch", "log_every": 1}
    trainer = with_onward(style(noisy=True), "3 epochs", **options)
    trainer.fit(run_dir, progress=False)


def on_two_ranks(folder):
    module = modules.Metrics()
    result = with_onward(module, "2 epochs").fit(folder / "ranks", progress=False)
    torch.save((module.state_dict(), column(result, "f1", "val")[-1], result.step), folder / str(dist.get_rank()))

    class Decays(modules.TwoSchedulers):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, -1)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.net[0].weight.data.mul_(0.9)

    with_onward(module := Decays(), "2 epochs").fit(progress=False)
    found = module.state_dict(), module.trainer.optimizers[0].param_groups[0]["lr"]
    torch.save(found, folder / f"decays-{dist.get_rank()}")

    class Collects(Base):
        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(batch)

        def on_validation_epoch_end(self):
            values = torch.cat(self.outputs)
            for name in ("mean", "sum", "max"):
                self.log(name, getattr(values, name)(), sync_dist=True, reduce_fx=name)
            self.log("unsynced", values.mean())
            self.log("gathered", self.all_gather(values.sum()).sum(), reduce_fx="sum")
            self.log("ranks", 1.0, sync_dist=True, reduce_fx="sum")
            if self.global_rank == 0:
                self.log("main", 7.0, rank_zero_only=True)

    class Fails(Collects):
        def on_validation_epoch_end(self):
            assert not (self.trainer.sanity_checking and self.global_rank)
            super().on_validation_epoch_end()

    for kind in (Collects, Fails):
        trainer = with_onward(kind(), "1 epoch", val=DataLoader(torch.tensor([1.0, 9.0, 2.0]), 1))
        torch.save(trainer.fit(progress=False).history, folder / f"{kind.__name__}-{dist.get_rank()}")
    torch.save(with_onward(Closes(), "4 steps").fit(progress=False).history, folder / f"closes-{dist.get_rank()}")


class Closes(modules.Metrics):
    def on_train_end(self):
        if self.global_rank == 0:
            self.logger.log_metrics({"main": 7})


def closing_fit(run_dir, kill=False):
    module = subclass(Closes, on_fit_end=lambda _: kill and os.kill(os.getpid(), signal.SIGKILL))
    with_onward(module, "7 steps").fit(run_dir, progress=False)


def all_that_needs_processes(folder):
    """They are forked from this one, so that Lightning is imported once."""
    for style in STYLES:
        for kill_at in (4, 6):  # the checkpoints are within an epoch, and at the end of one
            assert processes.run(noisy_fit, style, folder / style.__name__, kill_at, inherit=True) == -signal.SIGKILL
    assert processes.run(closing_fit, folder / "closing", True, inherit=True) == -signal.SIGKILL
    assert processes.run_ranks(2, on_two_ranks, folder, inherit=True) == [0, 0]


killed = processes.folder_left_by(all_that_needs_processes)


@each_style
def test_it_is_exact_after_kills(style, killed, run_dir):
    noisy_fit(style, killed / style.__name__)
    noisy_fit(style, run_dir)
    assert_same_run(run_dir, killed / style.__name__)
    assert_restarts_agree(killed / style.__name__)


def test_the_methods_are_called_in_lightnings_order_and_at_its_counts():
    class Calls(Base):
        def build(self):
            self.calls = CallList()

        def validation_step(self, batch, batch_idx):
            self.calls.append(("validation_step", batch_idx, self.training, self.trainer.validating))

    class CallList(list):
        pass

    def noting(name):
        def method(self, *arguments, **_):
            numbers = [each for each in arguments if type(each) is int]
            self.calls.append((name, self.current_epoch, self.global_step, *numbers))

        return method

    events = ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
    names = [f"on_{stage}_{event}" for stage in ("train", "validation") for event in events]
    names += ["on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    for name in [*names, "prepare_data", "setup", "on_fit_start", "on_fit_end", "teardown"]:
        setattr(Calls, name, noting(name))
    ours, theirs = Calls(), Calls()
    with_onward(ours, "5 steps", accumulate=2).fit(progress=False)
    with_lightning(theirs, max_steps=5, accumulate_grad_batches=2)
    # onward tries one validation batch before training, and validates the last weights.
    rehearsal = slice(3, ours.calls.index(("on_train_start", 0, 0)))
    closing = slice(ours.calls.index(("on_validation_start", 1, 5)), ours.calls.index(("on_validation_end", 1, 5)) + 1)
    del ours.calls[closing], ours.calls[rehearsal]
    assert ours.calls == theirs.calls


def test_the_lines_have_the_logged_names_and_the_monitor_ranks(run_dir):
    module = modules.Metrics()
    result = with_onward(module, monitor="val/loss").fit(run_dir, progress=False)
    assert result.best.score == min(column(result, "loss", "val"))
    assert set(lines(run_dir, "val")[0]) == {"step", "epoch", "split", "f1", "recall", "auc", "loss", "last", "best"}
    assert [line["step"] for line in lines(run_dir, "train") if "acc_epoch" in line] == [5, 10, 15, 20]
    assert column(result, "acc_epoch")[-1] == module.trainer.callback_metrics["train/acc_epoch"]
    with pytest.raises(UsageError, match="did you mean 'recall'"):
        with_onward(modules.Metrics(), monitor="val/recal", mode="max").fit(progress=False)


def test_a_data_module_tests_and_predicts():
    ours, theirs = modules.WithDataModule(), modules.WithDataModule()
    torch.manual_seed(0)
    trainer = with_onward(ours, "1 epoch")
    result = trainer.fit(progress=False)
    torch.manual_seed(0)
    expected = with_lightning(theirs, max_epochs=1)
    data = expected.datamodule
    with warnings.catch_warnings(action="ignore"):
        assert result.test == expected.test(theirs, data, verbose=False)[0]
        assert torch.equal(trainer.predict().outputs, torch.cat(expected.predict(theirs, data)))
    assert trainer.evaluate()["size_1"] == 7
    stages = ["setup fit", "setup test", "teardown fit", "teardown test", "setup predict", "teardown predict"]
    assert ours.trainer.datamodule.calls == ["prepare", *stages]


def test_an_average_a_check_and_a_pause_within_a_validation_leave_no_trace(tmp_path):
    class Paused(modules.Teacher):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 1) and not (tmp_path / "paused").exists():
                (tmp_path / "paused").touch()
                os.kill(os.getpid(), signal.SIGTERM)

    plain = modules.Teacher(noisy=True)
    with_onward(plain).fit(progress=False)
    with pytest.raises(SystemExit):
        with_onward(Paused(noisy=True), hooks=[onward.EMA(0.5)]).fit(tmp_path / "run", progress=False)
    trainer = with_onward(Paused(noisy=True), hooks=[onward.EMA(0.5)])
    assert [each for each in trainer.check().findings if each.kind in ("resume", "leak", "error")] == []
    trainer.fit(tmp_path / "run", progress=False)
    assert_same_weights(trainer.model.state_dict(), plain.state_dict())


def test_a_back_off_cuts_the_rate_of_a_closed_form_scheduler():
    class Scheduled(Base):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", float(self.current_epoch))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1.0)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (epoch + 1))]

    trainer = with_onward(Scheduled(), monitor="val_loss", hooks=[onward.BackOff(1, 0.5)])
    assert column(trainer.fit(progress=False), "lr") == pytest.approx([1, 1 / 2, 1 / 3 / 2, 1 / 4 / 4])


def test_a_stream_without_a_length_accumulates_as_in_lightning():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(loader())

    class Streamed(Base):
        options, lightning_options = {"accumulate": 4}, {"accumulate_grad_batches": 4}

        def data(self):
            return {"train": DataLoader(Stream(), None)}

    ours, theirs = Streamed(), Streamed()
    with_onward(ours).fit(progress=False)
    with_lightning(theirs)
    assert_same_weights(ours.state_dict(), theirs.state_dict())


def test_should_stop_the_logger_and_copies(run_dir):
    class Stops(Base):
        def on_train_epoch_end(self):
            self.logger.experiment.add_image("weights", self.net[0].weight, self.global_step, dataformats="HW")
            self.trainer.should_stop = self.current_epoch == 1

    module = Base()
    with_onward(module, "1 step").fit(progress=False)
    torch.save(copy.deepcopy(module), io.BytesIO())
    assert with_onward(Stops()).fit(run_dir, progress=False).step == 10
    assert [each.step for each in tensorboard_events(run_dir).Tensors("train/weights")] == [5, 10]


def test_a_module_goes_back_to_lightning():
    module = modules.Tutorial()
    with_onward(module, "1 step").fit(progress=False)
    assert "val_loss" in with_lightning(module, max_epochs=1).callback_metrics


def test_changed_hyperparameters_and_a_schedule_for_another_limit_need_consent(run_dir):
    def make(until, width):
        module = modules.OneCycle()
        module.hparams.width = width
        return with_onward(module, until)

    make("2 epochs", 8).fit(run_dir, progress=False)
    with pytest.raises(UsageError, match=r"hparams\.width"):
        make("2 epochs", 9).fit(run_dir, progress=False)
    with pytest.raises(UsageError, match="planned_until"):
        make("3 epochs", 8).fit(run_dir, progress=False)


def test_changed_hyperparameters_of_a_data_module_need_consent_unless_only_its_speed_changes(run_dir):
    def make(until, **hparams):
        data = modules.Data(noisy=False)
        data.hparams.update(hparams)
        return onward.from_lightning(modules.WithDataModule(), datamodule=data, until=until, compute=CPU)

    make("1 step", noise=0.0, num_workers=0).fit(run_dir, progress=False)
    with pytest.raises(UsageError, match=r"datamodule\.noise"):
        make("2 steps", noise=0.5, num_workers=0).fit(run_dir, progress=False)
    assert make("2 steps", noise=0.0, num_workers=4).fit(run_dir, progress=False).step == 2


def test_two_processes_score_each_sample_once(killed):
    (weights, f1, steps), (others, _, _) = (torch.load(killed / rank) for rank in "01")
    assert_same_weights(weights, others)
    module = modules.Metrics()
    module.load_state_dict(weights)
    assert (steps, f1) == (6, with_onward(module).evaluate()["f1"])


def test_a_process_without_a_batch_keeps_up_with_the_weights_and_the_rate(killed):
    first, second = (torch.load(killed / f"decays-{rank}") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_end_is_logged_once_after_a_kill_within_it(killed, run_dir):
    closing_fit(killed / "closing")
    closing_fit(run_dir)
    assert_same_run(killed / "closing", run_dir)
    assert [line["main"] for line in lines(run_dir, "end")] == [7]


def test_the_end_has_what_the_main_process_alone_logs(killed):
    for rank in "01":
        line = torch.load(killed / f"closes-{rank}")[-1]
        assert (line["split"], line["main"], "acc_epoch" in line) == ("end", 7, True)


@pytest.mark.parametrize("kind", ["Collects", "Fails"])
def test_what_a_validations_end_logs_is_of_the_whole_set(kind, killed):
    (line,) = (line for line in torch.load(killed / f"{kind}-0") if line.get("split") == "val")
    expected = {"mean": 4, "sum": 12, "max": 9, "unsynced": 4, "gathered": 12, "ranks": 2, "main": 7}
    assert {name: line[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (lambda: subclass(validation_epoch_end=lambda self, outputs: None), {}, "Mine's validation_epoch_end"),
        (lambda: subclass(training_step=lambda self, dataloader_iter: None), {}, "training_step's dataloader_iter"),
        (lambda: subclass(configure_optimizers=lambda self: None), {}, "needs an optimizer"),
        (lambda: subclass(training_step=lambda self, batch: [1]), {}, "must return the loss"),
        (lambda: subclass(on_train_batch_start=lambda *_: -1), {}, "on_train_batch_start's -1"),
        (lambda: subclass(on_train_start=lambda self: self.logger.watch(self)), {}, "offer self.logger.watch"),
        (lambda: subclass(on_train_start=lambda self: self.trainer.test(self)), {}, "cannot run a loop"),
        (Base, {"max_epochs": 3}, 'use until="N epochs"'),
        (Base, {"monitor": "val_loss"}, "needs validation data"),
        (Base, {"test": [1]}, "no test_step"),
        (Base, {"until": "1k tokens"}, "how many tokens"),
        (modules.OneCycle, {"until": "1 h"}, "estimated_stepping_batches cannot be known"),
        (modules.Gan, {"accumulate": 2}, "accumulate cannot be combined with manual optimization"),
        (modules.Gan, {"clip": 1}, "clip cannot"),
        (modules.Gan, {"recover": "skip"}, "cannot be combined with skipping"),
        (modules.OwnUpdate, {"recover": "rollback"}, "an overridden backward"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*the run fails if it gets there")
def test_what_it_cannot_honour_is_refused_by_name(module, options, message):
    with pytest.raises(UsageError, match=message):
        with_onward(module(), **options).fit(progress=False)


def test_what_would_fail_in_a_later_epoch_is_warned_of_at_the_start():
    with pytest.warns(OnwardWarning, match=r"mentions trainer\.test, logger\.log_table, experiment\.add_mesh"):
        with_onward(
            subclass(later=lambda self: (self.trainer.test, self.logger.log_table, self.logger.experiment.add_mesh))
        )
    with pytest.warns(OnwardWarning, match="on_epoch_end is a hook of Lightning 1"):
        with_onward(subclass(on_epoch_end=lambda self: None))


def test_a_buffer_that_a_validation_changes_stays_so_as_in_lightning():
    ours, theirs = (subclass(on_validation_epoch_end=lambda self: self.net[1].running_mean.add_(1)) for _ in range(2))
    with_onward(ours).fit(progress=False)
    with_lightning(theirs)
    assert_same_weights(ours.state_dict(), theirs.state_dict())


def test_what_on_save_checkpoint_adds_to_the_state_dict_comes_back(run_dir):
    loaded = Notes()

    def module():
        return subclass(
            on_save_checkpoint=lambda self, checkpoint: checkpoint["state_dict"].update(shadow=torch.tensor(7)),
            on_load_checkpoint=lambda self, checkpoint: loaded.append(checkpoint["state_dict"].pop("shadow")),
        )

    for until in ("1 epoch", "2 epochs"):
        with_onward(module(), until).fit(run_dir, progress=False)
    assert loaded == [7]


def test_a_before_update_that_would_never_be_called_is_refused():
    class Clip(onward.Hook):
        def before_update(self, trainer, objective):
            torch.nn.utils.clip_grad_value_(trainer.model.parameters(), 0.1)

    with pytest.raises(UsageError, match=r"Clip\.before_update would never be called"):
        with_onward(modules.Gan(), hooks=[Clip()]).fit(progress=False)
    assert with_onward(Base(), "1 step", hooks=[Clip()]).fit(progress=False).step == 1
    assert with_onward(modules.Gan(), "1 step", hooks=[onward.Prune(0.5)]).fit(progress=False).step == 1


def test_each_of_several_validation_loaders_gives_its_last_batch():
    seen = Notes()
    module = subclass(validation_step=lambda self, batch, batch_idx, dataloader_idx: seen.append(len(batch)))
    loaders = [DataLoader(torch.ones(size), 4, drop_last=True) for size in (7, 5)]
    with_onward(module, "1 step", val=loaders).evaluate()
    assert seen == [4, 3, 4, 1]
