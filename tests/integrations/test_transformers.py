"""`from_transformers` against the real trainers' own `train`, and after kills."""

import copy
import gc
import importlib
import multiprocessing
import os
import re
import shutil
import signal
import socket
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from transformers import EarlyStoppingCallback, TrainerCallback

import onward
from onward.tools.status import statuses
from tests.support import Crash, Notes, assert_same_run, assert_same_weights, checkpoint_steps, lines, processes
from tests.support import transformers_jobs as jobs
from tests.support.accelerate_state import no_accelerator_is_left  # noqa: F401
from tests.support.transformers_jobs import StopAt, classification

BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_strategy": "epoch"}


def fit(trainer, run_dir, stop=None, number=None, **options):
    trainer.add_callback(StopAt(stop, number))
    return onward.from_transformers(trainer, save_every=1).fit(run_dir, progress=False, **options)


def without_times(entry):
    return {name: value for name, value in entry.items() if not re.search("time|per_second", name)}


def history(trainer):
    return list(map(without_times, trainer.state.log_history))


def assert_trains_as_by_itself(make, folder):
    own = make(folder / "own")
    expected = own.train()
    ours = make(folder / "ours")
    found = fit(ours, folder / "run")
    assert_same_weights(ours.model.state_dict(), own.model.state_dict())
    assert history(ours) == history(own)
    assert (found.global_step, found.training_loss) == (expected.global_step, expected.training_loss)
    return own, ours


def assert_resumes(make, folder, stops):
    fit(unbroken := make(folder / "a"), folder / "unbroken")
    for stop in stops:
        with pytest.raises(Crash):
            fit(make(folder / "b"), folder / "broken", stop)
    fit(resumed := make(folder / "b"), folder / "broken")
    assert_same_run(folder / "unbroken", folder / "broken")
    assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict())
    assert history(resumed) == history(unbroken)
    (status,) = statuses([str(folder / "broken")])
    assert (status.state, status.differed, status.inexact) == ("finished", 0, [])
    return unbroken, resumed


REAL = [classification, jobs.seq2seq, jobs.whisper, jobs.lora, jobs.sft, jobs.dpo, jobs.reward, jobs.sentences]


@pytest.mark.parametrize("make", REAL)
def test_a_real_trainer_ends_as_by_itself(make, tmp_path):
    own, _ = assert_trains_as_by_itself(make, tmp_path)
    training = [entry for entry in own.state.log_history if "loss" in entry]
    assert [line["loss"] for line in lines(tmp_path / "run", "train")] == pytest.approx([e["loss"] for e in training])
    scores = [entry["eval_loss"] for entry in own.state.log_history if "eval_loss" in entry]
    assert [line["loss"] for line in lines(tmp_path / "run", "val")] == scores
    if make is jobs.dpo:
        margins = [line["rewards/margins"] for line in lines(tmp_path / "run", "train")]
        assert margins == pytest.approx([entry["rewards/margins"] for entry in training])


@pytest.mark.parametrize("make", [*REAL, jobs.grpo])
def test_a_real_trainer_resumes_exactly(make, tmp_path):
    assert_resumes(lambda folder: make(folder, 0.2), tmp_path, [3] if make is jobs.grpo else [5])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def streamed(parts):
    return {"train_dataset": Stream(parts["train_dataset"].to_list())}


def two_sets(parts):
    return {"eval_dataset": {"seen": parts["eval_dataset"], "all": parts["train_dataset"]}}


def own_optimizer(parts):
    optimizer = torch.optim.SGD(parts["model"].parameters(), 0.1, momentum=0.9)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))}


def made_by_a_function(parts):
    return {"model": None, "model_init": lambda: type(parts["model"])(parts["model"].config)}


EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
ARGUMENTS = {
    "a fraction of an epoch": {"num_train_epochs": 1.6, "logging_strategy": "epoch", "max_grad_norm": 0.0},
    "steps": {"max_steps": 8, "eval_strategy": "steps", "eval_steps": 3, "eval_delay": 4, "logging_first_step": True},
    "grouped by length": {"train_sampling_strategy": "batch_rebalance", "include_num_input_tokens_seen": "non_padding"},
    "bf16": {"bf16": True, "data_seed": 3, "dataloader_drop_last": True, "num_train_epochs": 3},
    "a plateau": {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        "metric_for_best_model": "loss",
        **EVERY_STEP,
    },
    "schedule-free": {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", **BEST},
    "the best of two sets": {**BEST, "metric_for_best_model": "all_accuracy", "eval_on_start": True, "given": two_sets},
    "a stream": {"max_steps": 7, "given": streamed},
    "an optimizer of the user's": {"given": own_optimizer},
    "model_init": {"given": made_by_a_function, "seed": 7},
}


@pytest.mark.parametrize("changes", ARGUMENTS.values(), ids=ARGUMENTS)
def test_the_arguments_mean_what_they_mean_there_and_resume(changes, tmp_path):
    own, _ = assert_trains_as_by_itself(lambda folder: classification(folder, **changes), tmp_path)
    with pytest.raises(Crash):
        fit(classification(tmp_path, **changes), tmp_path / "broken", 4)
    finished, broken = statuses([str(tmp_path / "run"), str(tmp_path / "broken")])
    assert finished.progress == 1
    if changes is ARGUMENTS["a stream"]:
        assert (broken.until, broken.progress) == ("7 steps", round(broken.step / 7, 4))
    fit(resumed := classification(tmp_path, **changes), tmp_path / "broken")
    assert_same_run(tmp_path / "run", tmp_path / "broken")
    assert_same_weights(resumed.model.state_dict(), own.model.state_dict())
    assert history(resumed) == history(own)


def test_a_random_order_by_length_resumes_with_workers(tmp_path):
    changes = {"train_sampling_strategy": "group_by_length", "dataloader_num_workers": 1, "eval_strategy": "no"}
    assert_resumes(lambda folder: classification(folder, 0.2, **changes), tmp_path, [1, 3])


def masking(folder):
    tokens = jobs.tokenizer(folder)
    tokens.mask_token = "<turn>"
    collator = transformers.DataCollatorForLanguageModeling(tokens, mlm_probability=0.9, seed=3)
    rows = [{"input_ids": tokens(text + answer).input_ids} for text, answer in jobs.PAIRS]
    args = jobs.arguments(transformers.TrainingArguments, folder, label_smoothing_factor=0.1)
    model = transformers.BertForMaskedLM(jobs.bert_config(0.0))
    return transformers.Trainer(model, args, collator, **jobs.sets(rows), processing_class=tokens)


ADJUSTED = [
    ("data_collator", "mlm_probability", 0.6),
    ("model.config", "is_causal", True),
    ("label_smoother", "epsilon", 0.5),
    ("generation_config", "temperature", 0.01),
    ("processing_class", "padding_side", "left"),
    ("state", "logging_steps", 1),
]


class Adjusting(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, args, state, control, **_):
        for holder, name, value in ADJUSTED if state.global_step == 1 else ():
            setattr(attrgetter(holder)(self.trainer), name, value)


def test_a_seeded_collator_and_the_settings_that_a_callback_has_adjusted_resume(tmp_path):
    def make(folder):
        trainer = masking(folder)
        trainer.generation_config = transformers.GenerationConfig()  # as GRPO's has
        trainer.add_callback(Adjusting(trainer))
        return trainer

    _, resumed = assert_resumes(make, tmp_path, [4])
    assert [(holder, name, attrgetter(f"{holder}.{name}")(resumed)) for holder, name, _ in ADJUSTED] == ADJUSTED
    assert resumed.data_collator.seed == 3


def first_tokens(rows, count=3):
    return {"input_ids": [tokens[:count] for tokens in rows["input_ids"]], "label": rows["label"]}


def first_token(rows):
    return first_tokens(rows, 1)


class Transforming(TrainerCallback):
    def __init__(self, dataset, by_lambda=False):
        self.dataset, self.by_lambda = dataset, by_lambda

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            self.dataset.set_transform((lambda rows: first_token(rows)) if self.by_lambda else first_token)


def transformed(folder, which="train_dataset", **options):
    def given(parts):
        sets = {name: parts[name].with_transform(first_tokens) for name in ("train_dataset", "eval_dataset")}
        return sets | {"callbacks": [Transforming(sets[which], **options)]}

    return classification(folder, given=given, remove_unused_columns=False)


@pytest.mark.parametrize("which", ["train_dataset", "eval_dataset"])
def test_a_transform_that_a_callback_has_set_resumes(which, tmp_path):
    _, resumed = assert_resumes(lambda folder: transformed(folder, which), tmp_path, [4])
    assert len(getattr(resumed, which)[0]["input_ids"]) == 1


def test_a_transform_that_cannot_be_saved_is_named(run_dir, tmp_path):
    with pytest.warns(onward.OnwardWarning, match="_format_kwargs"):
        fit(transformed(tmp_path, by_lambda=True), run_dir)


def test_a_collators_generator_is_named_where_it_cannot_be_restored(run_dir, tmp_path):
    trainer = masking(tmp_path)
    loader = torch.utils.data.DataLoader(trainer.train_dataset, 7, collate_fn=trainer.data_collator)
    with pytest.warns(onward.OnwardWarning, match="collate_fn.generator"), onward.Run(run_dir, {"notes": {}}) as run:
        list(run.batches(loader))


class Listener(TrainerCallback):
    def __init__(self):
        self.heard = Notes()

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def hear(args, state, control, **_):
            self.heard.append((name, state.global_step, state.epoch, state.max_steps, state.best_global_step))
            if name == "on_save":
                self.heard.append(sorted(path for path in os.listdir(args.output_dir)))
            if name == "on_step_end" and state.global_step == 1:
                control.should_evaluate = control.should_epoch_stop = True

        return hear


def test_callbacks_hear_and_steer_what_they_would_there(tmp_path):
    def make(folder):
        return classification(folder, given=lambda _: {"callbacks": [Listener()]}, save_total_limit=1, **BEST)

    own, ours = assert_trains_as_by_itself(make, tmp_path)
    assert ours.pop_callback(Listener).heard == own.pop_callback(Listener).heard
    assert [line["step"] for line in lines(tmp_path / "run", "val")] == [1, 1, 4]


class Shrinking(TrainerCallback):
    """Has state that it makes at the start, in an object of its own, and in the trainer and its arguments."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_train_begin(self, args, state, control, model, **_):
        self.sizes, self.slow = [], copy.deepcopy(model.classifier)

    def on_epoch_begin(self, args, state, control, **_):
        args.max_grad_norm /= 20

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        self.sizes.append(model.classifier.weight.norm().item())
        self.slow.weight.lerp_(model.classifier.weight, 0.5)
        model.classifier.weight.lerp_(self.slow.weight, 1 / (1 + len(self.sizes)))
        self.trainer.log({"size": sum(self.sizes)})


class Annealing(transformers.Trainer):
    batches = 0

    def training_step(self, *arguments):
        self.batches += 1
        return super().training_step(*arguments)

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, True, **options)
        return (loss, outputs) if return_outputs else loss / self.batches

    def train(self):
        self.model.classifier.bias.requires_grad_(False)
        return super().train()


def test_what_callbacks_and_subclasses_keep_is_saved(tmp_path):
    def make(folder):
        trainer = classification(folder, kind=Annealing)
        trainer.add_callback(Shrinking(trainer))
        return trainer

    assert_trains_as_by_itself(make, tmp_path)
    assert_resumes(make, tmp_path, [2, 3, 4])
    last = [tmp_path / run / "checkpoints" / "step-00000006" / "state.json" for run in ("unbroken", "broken")]
    first, second = (re.search(r'"log_history"[:,] ?".*?[^\\]"', path.read_text())[0] for path in last)
    assert first == second  # with no time in it, or `onward rehearse` would call the script not exact


def stopping_early(folder, **changes):
    """It is evaluated on the opposite of what it learns."""

    def given(parts):
        opposite = parts["train_dataset"].map(lambda row: {"label": 1 - row["label"]})
        return {"eval_dataset": opposite, "callbacks": [EarlyStoppingCallback(4, 1.0)]}

    options = {"num_train_epochs": 9, "learning_rate": 0.1, "warmup_steps": 0, "save_total_limit": 1}
    return classification(folder, given=given, **BEST | EVERY_STEP | options | changes)


def test_early_stopping_resumes_and_the_best_model_outlives_the_output_folder(tmp_path):
    own, ours = assert_trains_as_by_itself(stopping_early, tmp_path)
    assert own.state.best_global_step < own.state.global_step == 5
    with pytest.raises(Crash):
        fit(stopping_early(tmp_path), tmp_path / "broken", 4)
    for _ in ("resumed", "finished already"):
        shutil.rmtree(tmp_path / "output")
        resumed = stopping_early(tmp_path)
        assert fit(resumed, tmp_path / "broken").global_step == 5
        assert_same_weights(resumed.model.state_dict(), own.model.state_dict())
    assert_same_run(tmp_path / "run", tmp_path / "broken")

    assert (ours.predict(ours.eval_dataset).predictions == own.predict(own.eval_dataset).predictions).all()
    ours.save_model(tmp_path / "saved")
    assert_same_weights(type(own.model).from_pretrained(tmp_path / "saved").state_dict(), own.model.state_dict())
    assert not ours.args.save_only_model and ours.pop_callback(transformers.PrinterCallback)


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


WORST_IS_BEST = {**BEST, "greater_is_better": True, "num_train_epochs": 3}  # so that the best comes before the stop


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (stopping_early, {}),
        (stopping_early, {"load_best_model_at_end": False, "save_total_limit": 2}),
        (jobs.lora, WORST_IS_BEST | EVERY_STEP | {"load_best_model_at_end": False}),
        (jobs.sentences, WORST_IS_BEST | EVERY_STEP),
    ],
)
def test_the_best_checkpoints_folder_is_there_on_another_machine(make, changes, tmp_path, monkeypatch):
    fit(unbroken := make(tmp_path / "unbroken", **changes), tmp_path / "run")
    expected, bucket = Path(unbroken.state.best_model_checkpoint), f"file://{tmp_path}/bucket"
    assert unbroken.state.best_global_step < 4
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "first" / "cache"))
    with pytest.raises(SystemExit):
        fit(make(tmp_path / "first", **changes), bucket, 4, signal.SIGTERM)
    shutil.rmtree(tmp_path / "first")
    for disk in (tmp_path / "resumed", tmp_path / "finished already"):
        monkeypatch.setenv("ONWARD_CACHE", str(disk / "cache"))
        fit(resumed := make(disk, **changes), bucket)
        assert resumed.state.best_model_checkpoint == str(found := disk / "output" / expected.name)
        assert files_in(found).keys() == files_in(expected).keys()
        (weights,) = expected.glob("*.safetensors")
        assert (found / weights.name).read_bytes() == weights.read_bytes()
        assert transformers.TrainerState.load_from_json(found / "trainer_state.json").global_step < 4
        assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict())
        assert history(resumed) == history(unbroken)
        shutil.rmtree(disk)


def test_the_evaluation_at_the_start_is_never_the_best(run_dir, tmp_path):
    def make(folder):
        trainer = stopping_early(folder, eval_on_start=True, metric_for_best_model="size", greater_is_better=False)
        trainer.compute_metrics = lambda prediction: {"size": abs(prediction.predictions).mean()}
        return trainer

    own, _ = assert_trains_as_by_itself(make, tmp_path)
    (first,) = lines(run_dir, "eval")
    assert first["step"] == 0 and first["size"] < own.state.best_metric


def test_the_same_trainer_goes_on_after_a_failure_and_a_pause_in_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    fit(unbroken := jobs.sft(tmp_path, 0.2), tmp_path / "unbroken")
    with pytest.raises(Crash):
        fit(trainer := jobs.sft(tmp_path, 0.2), tmp_path / "broken", 1)
    trainer.pop_callback(StopAt)
    assert fit(trainer, tmp_path / "broken", 3, signal.SIGINT).global_step == 4
    trainer.pop_callback(StopAt)
    fit(trainer, tmp_path / "broken")
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    assert history(trainer) == history(unbroken)


def test_larger_batches_in_place_of_accumulation_go_on_from_the_same_sample(run_dir, tmp_path):
    with pytest.raises(Crash):
        fit(classification(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4), run_dir, 2)
    larger = classification(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    fit(larger, run_dir, accept_changes=True)
    assert [(line["step"], line["epoch"]) for line in lines(run_dir, "val")] == [(4, 1), (8, 2)]


def test_the_best_checkpoint_is_exported_merged_and_with_the_trainers_tokenizer(run_dir, tmp_path):
    trainer = jobs.lora(tmp_path, bf16=True, metric_for_best_model="loss", greater_is_better=True)
    trainer.processing_class = jobs.tokenizer(tmp_path)
    fit(trainer, run_dir)
    last = copy.deepcopy(trainer.model.state_dict())
    assert onward.export(run_dir, tmp_path / "model", trainer=trainer, format="pretrained", merge=True).step == 3
    assert_same_weights(trainer.model.state_dict(), last)
    trainer.model.load_state_dict(onward.load_weights(run_dir, 3))
    merged = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model")
    assert_same_weights(merged.state_dict(), trainer.model.merge_and_unload().state_dict())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").pad_token == "<turn>"
    with pytest.raises(onward.UsageError, match="pretrained alone"):
        onward.export(run_dir, tmp_path / "model.onnx", trainer=trainer)


class SignalInEvaluation(TrainerCallback):
    def __init__(self, step):
        self.step, self.batches = step, Notes()

    def on_prediction_step(self, args, state, control, **_):
        if state.global_step == self.step:
            self.batches.append(self.step)
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("changes", "step"),
    [({}, 6), ({"eval_strategy": "steps", "eval_steps": 4}, 4)],
)
def test_a_signal_cuts_a_long_evaluation_short_and_costs_one_step(changes, step, run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("onward.integrations.transformers.evaluations.LONG", 0)

    def start(folder, stop=None):
        trainer = classification(tmp_path, 0.2, per_device_eval_batch_size=1, **changes)
        trainer.add_callback(sender := SignalInEvaluation(stop))
        try:
            onward.from_transformers(trainer, save_every=100).fit(folder, progress=False)
        except SystemExit as exit:
            return exit.code, len(sender.batches), checkpoint_steps(folder)[-1], statuses([str(folder)])[0].state

    start(tmp_path / "unbroken")
    for _ in ("in a new run", "in the first step after a restart"):
        assert start(run_dir, step) == (143, 1, step - 1, "interrupted")
    start(run_dir)
    assert_same_run(tmp_path / "unbroken", run_dir)


def test_changed_arguments_need_consent_and_a_higher_limit_extends_an_open_schedule(run_dir, tmp_path):
    constant = {"lr_scheduler_type": "constant"}
    fit(classification(tmp_path, num_train_epochs=1, **constant), run_dir)
    with pytest.raises(onward.UsageError, match=r"max_grad_norm was 1\.0 and is now 0\.5"):
        fit(classification(tmp_path, max_grad_norm=0.5, **constant), run_dir)
    fit(extended := classification(tmp_path / "elsewhere", logging_steps=1, **constant), run_dir)
    (own := classification(tmp_path, **constant)).train()
    assert_same_weights(extended.model.state_dict(), own.model.state_dict())

    fit(classification(tmp_path, num_train_epochs=1), tmp_path / "linear")
    with pytest.raises(onward.UsageError, match="schedule_length was 3 and is now 6"):
        fit(classification(tmp_path), tmp_path / "linear")
    fit(classification(tmp_path, max_steps=2), tmp_path / "cut")
    for steps in (3, 6):
        with pytest.raises(onward.UsageError, match="has ended within an epoch, at step 2"):
            fit(classification(tmp_path, max_steps=steps), tmp_path / "cut", accept_changes=True)


def test_an_edited_loss_is_refused_after_a_pause(run_dir, tmp_path):
    with pytest.raises(SystemExit):
        fit(classification(tmp_path), run_dir, 3, signal.SIGTERM)
    edited = classification(tmp_path, given=lambda _: {"compute_loss_func": lambda out, _, **k: out.logits.mean()})
    with pytest.raises(onward.UsageError, match=r"differs from this one.*gradient"):
        fit(edited, run_dir)


class OwnEpoch(transformers.Trainer):
    def _run_epoch(self, **_):
        raise AssertionError


class OwnTraining(transformers.Trainer):
    def train(self):
        raise AssertionError


@pytest.mark.parametrize(
    ("changes", "attributes", "named"),
    [
        ({"kind": OwnEpoch}, {}, "OwnEpoch's own _run_epoch"),
        ({"kind": OwnTraining}, {}, "OwnTraining's own train"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({"optim": "galore_adamw_layerwise"}, {}, "galore_adamw_layerwise.*use 'galore_adamw'"),
        ({"resume_from_checkpoint": "checkpoint-500"}, {}, "resume_from_checkpoint"),
        ({}, {"is_deepspeed_enabled": True, "is_fsdp_enabled": True}, "deepspeed .*, nor fsdp"),
        ({}, {"is_distributed_loading_by_transformers": True}, "a model that was sharded"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, attributes, named, tmp_path):
    vars(trainer := classification(tmp_path, **changes)).update(attributes)
    with pytest.raises(onward.UsageError, match=f"cannot honour .*{named}"):
        onward.from_transformers(trainer)


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("parallelism_config", ParallelismConfig(tp_size=2), "parallelism_config"),
        ("device", torch.device("xla"), "an XLA device"),
        ("n_gpu", 2, "DataParallel over 2 GPUs .*torchrun"),
    ],
)
def test_devices_that_are_not_honoured_are_refused_by_name(name, value, named, tmp_path, monkeypatch):
    trainer = classification(tmp_path)
    assert hasattr(trainer.args, name)
    monkeypatch.setattr(type(trainer.args), name, property(lambda _: value))
    with pytest.raises(onward.UsageError, match=f"cannot honour {named}"):
        onward.from_transformers(trainer)


def test_a_model_is_no_trainer():
    with pytest.raises(onward.UsageError, match=r"takes a transformers\.Trainer, and not a Linear"):
        onward.from_transformers(torch.nn.Linear(1, 1))


def _as_rank(rank, port, folder, stop):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")

    def make(dropout, name):
        changes = {"ddp_backend": "gloo", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
        return jobs.lora(folder / str(rank), dropout, output=folder / name, **BEST | changes)

    if stop is not None:
        (own := make(0.0, "own")).train()
        fit(ours := make(0.0, "ours"), folder / "run")
        assert_same_weights(ours.model.state_dict(), own.model.state_dict())
        assert history(ours) == history(own) and ours.args.world_size == 2
        fit(make(0.2, "a"), folder / "unbroken")
    fit(make(0.2, "b"), folder / "broken", stop, signal.SIGKILL)
    if rank == 0:
        shutil.rmtree(folder / "b")
    fit(finished := make(0.2, "c"), folder / "broken")
    assert Path(finished.state.best_model_checkpoint, "adapter_model.safetensors").is_file()


def _kill_and_resume_two_ranks(folder):
    """Forks them, so that the libraries are imported once."""
    jobs.llama(0.0)
    importlib.import_module("peft")
    gc.freeze()
    for stop, code in ((3, -signal.SIGKILL), (None, 0)):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ranks = [multiprocessing.Process(target=_as_rank, args=(rank, port, folder, stop)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        assert [rank.exitcode for rank in ranks] == [code, code]


def test_two_processes_train_as_by_themselves_and_resume_after_sigkill(tmp_path):
    assert processes.run(_kill_and_resume_two_ranks, tmp_path) == 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    (status,) = statuses([str(tmp_path / "broken")])
    assert (status.verified, status.inexact) == (1, [])
