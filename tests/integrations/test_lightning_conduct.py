"""What a module does beside its steps has the effect that it has under the real Lightning, or is refused."""

import io
import itertools
import os
import signal
from datetime import date
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler, random_split

import onward
from onward import OnwardWarning, UsageError
from tests.integrations.tracked import offline  # noqa: F401
from tests.support import CPU, Crash, CrashAt, Notes, assert_same_weights, column, tensorboard_events
from tests.support.lightning_jobs import subclass, with_lightning, with_onward
from tests.support.lightning_modules import Base, lightning, loader


def assert_as_in_lightning(make):
    ours, theirs = make(), make()
    with_onward(ours).fit(progress=False)
    with_lightning(theirs)
    assert_same_weights(ours.state_dict(), theirs.state_dict())


class Averaged(Base):
    """Validates an average of its own."""

    def build(self):
        self.average = [weight.detach().clone() for weight in self.parameters()]

    def on_train_batch_end(self, *_):
        for mean, weight in zip(self.average, self.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.1)

    def swap_values(self):
        for mean, weight in zip(self.average, self.parameters(), strict=True):
            live = weight.data.clone()
            weight.data.copy_(mean)
            mean.copy_(live)

    def swap_memory(self):
        for number, weight in enumerate(self.parameters()):
            weight.data, self.average[number] = self.average[number], weight.data

    def swap_back_after_all_batches(self):
        assert self.trainer.sanity_checking or self.last == 2
        self.swap_memory()


@pytest.mark.parametrize(
    ("methods", "hooks"),
    [
        ({"on_validation_start": Averaged.swap_values, "on_validation_end": Averaged.swap_values}, 0),
        ({"on_validation_start": Averaged.swap_memory, "on_validation_end": Averaged.swap_memory}, 1),
        (
            {
                "on_validation_epoch_start": Averaged.swap_memory,
                "on_validation_epoch_end": Averaged.swap_back_after_all_batches,
            },
            0,
        ),
    ],
    ids=["values", "within an average's pass", "a closing method that fails"],
)
def test_a_signal_in_a_validation_saves_no_swapped_weights(methods, hooks, tmp_path):
    passes = itertools.count()

    def validation_step(self, batch, batch_idx):
        self.last = batch_idx
        self.log("val_loss", self.loss(batch))
        if (self.global_step, batch_idx) == (10, 0) and next(passes) == hooks:
            os.kill(os.getpid(), signal.SIGTERM)

    def make():
        module = subclass(Averaged, validation_step=validation_step, **methods)
        return with_onward(module, val=loader(13, 5), hooks=[onward.EMA(0.5)] * hooks)

    with pytest.raises(SystemExit):
        make().fit(tmp_path, progress=False)
    (resumed := make()).fit(tmp_path, progress=False)
    with_lightning(theirs := Averaged())
    assert_same_weights(resumed.model.state_dict(), theirs.state_dict())
    torch.testing.assert_close(resumed.model.average, theirs.average, rtol=0, atol=0)


@pytest.mark.parametrize(
    "methods",
    [
        {"build": lambda self: self.eval()},
        {"on_train_epoch_start": lambda self: self.train(self.current_epoch < 2)},
        {"on_train_batch_end": lambda self, *_: self.train(self.global_step % 2 == 0)},
    ],
    ids=["from the start", "from an epoch on", "by the step"],
)
def test_the_modes_are_the_modules_own(methods):
    assert_as_in_lightning(lambda: subclass(**methods))


def test_dropout_that_rests_in_a_trained_part_is_warned_of():
    module = Base(noisy=True)
    module.net.eval()
    with pytest.warns(OnwardWarning, match="net is in eval mode"):
        with_onward(module, "1 step").fit(progress=False)
    assert not module.net.training


def test_the_trial_is_a_sanity_check_and_need_not_log_the_monitor():
    seen = SimpleQueue()  # a list would be put back after the trial

    class Guarded(Base):
        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            seen.put((self.trainer.sanity_checking, self.trainer.validating))
            if not self.trainer.sanity_checking:
                self.log("val_loss", 1 / self.global_step)

    assert with_onward(Guarded(), "2 epochs", monitor="val_loss").fit(progress=False).best.step == 10
    with_lightning(Guarded(), max_epochs=2, num_sanity_val_steps=1)
    assert [seen.get() for _ in range(seen.qsize())] == [(True, False), (False, True), (False, True)] * 2


def another_optimizer(module):
    return torch.optim.SGD(module.parameters(), 0.1)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda self: setattr(self.trainer, "accumulate_grad_batches", 4), "accumulate_grad_batches"),
        (lambda self: setattr(self.trainer, "limit_val_batches", 0), "limit_val_batches"),
        (lambda self: setattr(self.trainer, "val_check_interval", 2), "val_check_interval"),
        (lambda self: setattr(self.trainer, "optimizers", [another_optimizer(self)]), "optimizers"),
        (lambda self: setattr(self.trainer.strategy, "optimizers", [another_optimizer(self)]), "optimizers"),
        (lambda self: setattr(self.trainer.fit_loop, "max_epochs", 2), "fit_loop"),
        (lambda self: self.trainer.optimizers.insert(0, another_optimizer(self)), "optimizers"),
    ],
)
def test_a_change_to_the_trainer_is_refused_by_name(change, name):
    with pytest.raises(UsageError, match=f"a change to self.trainer.{name};"):
        with_onward(subclass(on_train_epoch_start=change)).fit(progress=False)


def test_an_assignment_is_warned_of_before_training_and_passes_if_it_changes_nothing():
    class Assigns(Base):
        def on_train_epoch_start(self):
            self.trainer.accumulate_grad_batches = 1

    with pytest.warns(OnwardWarning, match=r"assigns trainer\.accumulate_grad_batches"):
        trainer = with_onward(Assigns(), "1 epoch")
    assert trainer.fit(progress=False).step == 5


class Scale:
    def __init__(self, factor):
        self.factor = factor


class Staged(Dataset):
    def __init__(self):
        self.rows, self.shift, self.scale = loader().dataset, 0, Scale(1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x * self.scale.factor + self.shift, y


class Curriculum(Base):
    def data(self):
        return {"train": DataLoader(Staged(), 8, sampler=WeightedRandomSampler(torch.ones(38), 38))}

    def on_train_epoch_start(self):
        data = self.trainer.train_dataloader.dataset
        data.shift, data.scale = data.shift + 1, Scale(1 + self.current_epoch)
        self.trainer.train_dataloader.sampler.weights = torch.eye(38, dtype=torch.double)[self.current_epoch]


class Reordered(Base):
    def data(self):
        return {"train": DataLoader(Staged(), 8, sampler=list(range(38)))}

    def on_train_epoch_start(self):
        order = self.trainer.train_dataloader.sampler
        order[:] = order[3:] + order[:3]


@pytest.mark.parametrize("style", [Curriculum, Reordered])
@pytest.mark.parametrize("stop", [5, 7])
def test_data_that_is_changed_at_an_epochs_start_reaches_its_first_batch_also_after_a_crash(style, stop, tmp_path):
    with pytest.raises(Crash):
        with_onward(style(), hooks=[CrashAt(stop)], save_every=stop).fit(tmp_path, progress=False)
    resumed = with_onward(style())
    assert resumed.fit(tmp_path, progress=False).inexact == []
    with_lightning(theirs := style())
    assert_same_weights(resumed.model.state_dict(), theirs.state_dict())


def split_and_choose(self, stage):
    parts = random_split(torch.arange(160.0).view(40, 4), [30, 10])
    setattr(self, *(("train", parts[0]) if stage == "fit" else ("test", parts[1])))


def draw_for_each_stage(self, stage):
    setattr(self, "train" if stage == "fit" else "test", random_split(torch.rand(40, 4), [30, 10])[0])


def permute_for_every_stage(self, stage):
    self.train, self.test = torch.arange(160.0).view(40, 4)[torch.randperm(40)].split(30)


def trained_and_tested(setup, trained=None, **options):
    seen = {"train": Notes() if trained is None else trained, "test": Notes()}

    def step(self, batch):
        seen["test" if self.trainer.testing else "train"].extend(batch[:, 0].tolist())
        return self(batch).square().mean()

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(self.train, 10)

        def test_dataloader(self):
            return DataLoader(self.test, 10)

    module, data = subclass(training_step=step, test_step=step), subclass(Data, setup=setup)
    onward.from_lightning(module, datamodule=data, until="1 epoch", compute=CPU, **options).fit(progress=False)
    return set(seen["train"]), set(seen["test"])


@pytest.mark.parametrize("setup", [permute_for_every_stage, split_and_choose, draw_for_each_stage])
def test_the_tests_setup_deals_it_no_training_samples(setup):
    trained, tested = trained_and_tested(setup)
    assert (len(trained), len(tested) >= 10, trained & tested) == (30, True, set())


@pytest.mark.parametrize(("size", "shared"), [(10, 7), (2, 2)], ids=["in part", "wholly"])
def test_a_split_that_cannot_be_repeated_is_refused_before_training(size, shared):
    def setup(self, stage):
        generator = torch.Generator().manual_seed(len(stage))
        parts = random_split(torch.arange(160.0).view(40, 4), [40 - size, size], generator)
        setattr(self, *(("train", parts[0]) if stage == "fit" else ("test", parts[1])))

    with pytest.raises(UsageError, match=f"{shared} of the {size} test samples are training samples"):
        trained_and_tested(setup, trained := Notes())
    assert trained == []


def test_a_part_of_the_training_data_may_be_tested_on_purpose():
    rows = torch.arange(160.0).view(40, 4)

    def setup(self, stage):
        self.train = Subset(rows, range(30))

    assert trained_and_tested(setup, test=DataLoader(Subset(rows, range(2)), 2))[1] == {0, 4}


@pytest.mark.parametrize("label", [1, "text"])
def test_subsets_of_other_data_are_not_taken_for_the_same_by_their_black_borders(label):
    def pictures(count):
        return DataLoader(Subset([(torch.nn.functional.pad(torch.rand(32, 32), [4] * 4), label)] * count, range(4)), 4)

    module = subclass(
        training_step=lambda self, batch, _: self(batch[0][:, 9, 9:13]).sum(),
        test_step=lambda self, batch, _: self.log("size", float(len(batch[0]))),
        test_dataloader=lambda self: pictures(5),
    )
    assert with_onward(module, "1 step", train=pictures(9)).fit(progress=False).test == {"size": 4}


def test_the_default_logger_keeps_what_is_no_number(run_dir):
    import wandb

    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)

    def log(self):
        picture = PIL.Image.fromarray(pixels)
        values = {"note": "text", "nested": {"number": np.array(2.0)}, "spread": [*torch.arange(3.0)], "none": None}
        values |= {"pictures": [picture, wandb.Image(picture)], "table": wandb.Table(["word"], [["cell"]])}
        self.logger.experiment.log(values | {"words": np.array(["one", "two"])})
        self.logger.log_image("flipped", [pixels[..., ::-1]])

    result = with_onward(subclass(on_train_epoch_end=log), "1 epoch").fit(run_dir, progress=False)
    events = tensorboard_events(run_dir)
    note, table = (events.Tensors(f"train/{name}/text_summary")[0].tensor_proto for name in ("note", "table"))
    assert (note.string_val[0].split(), table.string_val[0].split()) == ([b"text"], [b"word", b"cell"])
    assert column(result, "nested/number") == [2] and events.Tensors("train/spread/histogram")
    assert events.Tensors("train/words/1/text_summary")[0].tensor_proto.string_val[0].split() == [b"two"]
    for name, expected in {"pictures/0": pixels, "pictures/1": pixels, "flipped": pixels[..., ::-1]}.items():
        png = events.Tensors(f"train/{name}")[0].tensor_proto.string_val[-1]
        assert np.array_equal(PIL.Image.open(io.BytesIO(png)), expected)


def test_what_the_default_logger_cannot_keep_is_warned_of_at_the_start_and_then_refused():
    import wandb

    def log(self):
        self.logger.experiment.log({"page": wandb.Html("<p>", data_is_not_path=True)})

    with pytest.warns(OnwardWarning, match=r"mentions wandb\.Html"):
        trainer = with_onward(subclass(on_train_epoch_end=log))
    with pytest.raises(UsageError, match=r"Html 'page'.* logger="):
        trainer.fit(progress=False)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_a_run_that_the_default_logger_has_refused_goes_on_with_a_logger(hook, run_dir, tmp_path):
    def make():
        return subclass(**{hook: lambda self: self.logger.log_metrics({"thing": object()})})

    with pytest.raises(UsageError, match=r"object 'thing'.* logger="):
        with_onward(make(), "2 epochs").fit(run_dir, progress=False)
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    assert with_onward(make(), "2 epochs", logger=logger).fit(run_dir, progress=False).epoch == 2
    assert "<object object" in Path(logger.log_dir, "metrics.csv").read_text()


@pytest.mark.parametrize("value", [Path("a/b"), date(2020, 1, 2), np.datetime64("2020-01-02"), {3}, 1j], ids=repr)
def test_the_default_logger_keeps_any_other_value_as_the_text_that_csv_logger_writes(value, run_dir, tmp_path):
    methods = {"on_train_epoch_end": lambda self: self.logger.log_metrics({"other": value})}
    with_lightning(subclass(**methods), max_epochs=1, logger=(logger := lightning.pytorch.loggers.CSVLogger(tmp_path)))
    with_onward(subclass(**methods), "1 epoch").fit(run_dir, progress=False)
    text = tensorboard_events(run_dir).Tensors("train/other/text_summary")[0].tensor_proto.string_val[0]
    assert f"{text.decode().strip()},0" == Path(logger.log_dir, "metrics.csv").read_text().split()[1]


@pytest.mark.parametrize(("hook", "split"), [("on_fit_start", "train"), ("on_validation_end", "val")])
def test_the_default_logger_keeps_what_it_is_given_around_a_validation(hook, split):
    methods = {hook: lambda self: self.logger.log_metrics({"direct": 3}), "validation_step": lambda *_: None}
    result = with_onward(subclass(**methods), "1 epoch", val=loader(5)).fit(progress=False)
    assert column(result, "direct", split) == [3]


def test_a_call_of_the_default_logger_does_not_replace_a_score():
    methods = {
        "validation_step": lambda self, *_: self.log("score", 1.0, batch_size=1),
        "on_validation_end": lambda self: self.logger.log_metrics({"score": 3}),
    }
    result = with_onward(subclass(**methods), "1 epoch", val=loader(5)).fit(progress=False)
    assert column(result, "score", "val") == [1]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_order_of_calls_is_lightnings_around_loaders_transfers_and_skipped_batches(accumulate):
    def calls_under(fit):
        calls = Notes()

        def noting(name, gives=lambda self, *_: None):
            def method(self, *arguments):
                calls.append((name, self.global_step))
                return gives(self, *arguments)

            return method

        names = ("on_before_zero_grad", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end")
        module = subclass(
            **{name: noting(name) for name in names},
            data=lambda self: {},
            configure_optimizers=noting("optimizers", another_optimizer),
            train_dataloader=noting("loader", lambda self: loader()),
            on_before_batch_transfer=noting("transfer", lambda self, batch, _: batch),
            training_step=lambda self, batch, batch_idx: None if batch_idx in (0, 2, 3) else self.loss(batch),
        )
        fit(module)
        return list(calls)

    ours = calls_under(lambda module: with_onward(module, "2 epochs", accumulate=accumulate).fit(progress=False))
    assert ours == calls_under(lambda module: with_lightning(module, max_epochs=2, accumulate_grad_batches=accumulate))


def test_a_module_may_wrap_log_read_the_trainers_state_and_have_a_helper_with_an_old_name():
    class Wraps(Base):
        def log(self, name, value, **options):
            super().log(f"{self.trainer.state.stage.value}_{name}", value, **options)

        def validation_step(self, batch, batch_idx):
            self.log("loss", 2.0)

        def on_epoch_end(self):
            self.log("epochs", self.current_epoch + 1.0)

        def on_train_epoch_end(self):
            self.on_epoch_end()
            self.logger.experiment.log({"direct": 3})

    result = with_onward(Wraps(), "1 epoch", monitor="validate_loss").fit(progress=False)
    assert (result.history[-1]["train_epochs"], result.history[-1]["direct"], result.best.score) == (1, 3, 2)


@pytest.mark.parametrize(
    "methods",
    [
        {"on_validation_model_eval": lambda self: self.net[0].eval()},
        {"on_validation_model_eval": lambda self: self.eval().net[1].train()},
        {"on_validation_model_train": lambda self: self.net[0].train()},
    ],
    ids=["without eval", "with a part that trains", "afterwards"],
)
def test_the_modes_of_a_validation_are_the_modules_own(methods):
    assert_as_in_lightning(lambda: subclass(validation_step=lambda self, batch, _: self.loss(batch), **methods))


def test_a_loader_finds_what_on_fit_start_has_made_once():
    class Late(Base):
        size = 2

        def data(self):
            return {}

        def on_fit_start(self):
            self.size *= 3

        def train_dataloader(self):
            return loader(batch_size=self.size)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * self.size

    assert_as_in_lightning(Late)
