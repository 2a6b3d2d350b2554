"""Validation, the best checkpoint, patience and back-off."""

import json
import os

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import onward
from onward import BackOff, EarlyStop, Keep, Review, StoreError, UsageError, Validate, load_weights
from tests.support import (
    Noisy,
    assert_same_run,
    assert_same_weights,
    checkpoint_steps,
    classifier,
    column,
    fit_with_crashes,
    folder_content,
    lines,
    walker,
)

ONE = [torch.ones(1)]
NAN = float("nan")


def scripted(scores, until=None, **options):
    """A walker that is validated after each step, with the given scores and then always 9."""

    def review(model, batch, ctx):
        score = scores[ctx.step - 1] if 0 < ctx.step <= len(scores) else 9
        return Review(loss=model.w + 0 if ctx.training else torch.tensor(float(score)), scalars={"w": model.w})

    options.setdefault("validate", Validate(ONE, every="1 step"))
    return walker(until or f"{len(scores)} steps", review=review, **options)


@pytest.mark.parametrize("crashes", [[], range(9)])
@pytest.mark.parametrize("order", [1, -1])
def test_back_off_twice_and_then_stop(crashes, order, run_dir):
    def make():
        return scripted([3, 2, 4, 4], "99 steps", hooks=[BackOff(2, 0.5, times=2), EarlyStop(3)][::order], test=ONE)

    result = fit_with_crashes(make, run_dir, crashes).fit(run_dir)
    assert [(line["step"], line["to_step"]) for line in lines(run_dir, "event")] == [(4, 2), (6, 2)]
    assert column(result, "lr") == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.25]
    assert column(result, "w", "val") == [-1, -2, -3, -4, -2.5, -3, -2.25, -2.5, -2.75]
    assert (result.step, result.reason) == (9, "early stop: no improvement in 3 validations")
    assert result.test == {"loss": 2, "w": -2}


def test_a_back_off_restores_buffers_moments_and_averages(run_dir):
    def review(model, batch, ctx):
        loss = model(batch[0]).square().mean()
        return Review(loss if ctx.training else loss * 0 + ctx.step)

    validate = Validate(DataLoader(Noisy(), 40), every="2 steps")
    hooks = [BackOff(1), onward.EMA(0.5)]
    classifier("4 steps", review=review, validate=validate, hooks=hooks, keep=2).fit(run_dir)
    best, last = (run_dir / "checkpoints" / f"step-0000000{step}" for step in (2, 4))
    for part in ("model", "optimizers", "average-ema"):
        assert (best / f"{part}.safetensors").read_bytes() == (last / f"{part}.safetensors").read_bytes()
    assert json.loads((last / "manifest.json").read_text())["about"]["needs"] == [2]  # step 4 is not ranked


def test_back_off_without_restoring_down_to_a_floor():
    trainer = scripted([1], "6 steps", hooks=[BackOff(1, 0.1, restore=False, floor=0.01)])
    assert column(trainer.fit(), "lr") == pytest.approx([1, 1, 0.1, 0.01, 0.01, 0.01])
    assert trainer.model.w.item() == pytest.approx(-2.13)


@pytest.mark.parametrize(("reset", "end"), [(False, -2.5), (True, -2)])
def test_back_off_can_reset_the_moments(reset, end):
    trainer = scripted([1, 2, 0], hooks=[BackOff(1, 1, reset_optimizer=reset)])
    trainer.objectives[""].optimizer.param_groups[0]["momentum"] = 0.5
    trainer.fit()
    assert trainer.model.w.item() == end


def test_nan_is_a_miss(run_dir):
    result = scripted([NAN, 0.9, 0.5, NAN, 0.7, 0.1], hooks=[EarlyStop(2)]).fit(run_dir)
    assert (result.step, result.best) == (5, onward.Best(3, 1, 0.5))
    assert load_weights(run_dir)["w"] == -3


def test_with_only_nan_there_is_no_best(run_dir):
    result = scripted([NAN, NAN], test=ONE).fit(run_dir)
    assert (result.best, result.test["w"]) == (None, -2)
    assert "the test uses the last weights" in (run_dir / "log.txt").read_text()
    with pytest.raises(StoreError, match="no best checkpoint"):
        load_weights(run_dir)


def test_of_equal_scores_the_older_wins():
    assert scripted([2, 1, 1, 1]).fit().best.step == 2


def test_retention_goes_by_steps_not_file_times(run_dir):
    class Scramble(onward.Hook):
        def before_step(self, trainer):
            for step in checkpoint_steps(run_dir):
                if step in (0, 8):
                    os.utime(run_dir / "checkpoints" / f"step-{step:08d}", (99 - step, 99 - step))

    scripted([5] * 6 + [4, 1, 2, 2, 2], save_every="1 step", hooks=[Scramble()]).fit(run_dir)
    assert checkpoint_steps(run_dir) == [0, 8, 10, 11]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [(3, [0, 2, 3, 5, 8, 9]), (Keep(1, "3 steps"), [0, 2, 3, 6, 8, 9]), ("all", list(range(10)))],
)
def test_other_retention_rules(keep, kept, run_dir):
    fit_with_crashes(lambda: scripted([7, 1, 3, 6, 2], "9 steps", keep=keep, save_every="1 step"), run_dir, [1])
    assert checkpoint_steps(run_dir) == kept


def test_the_best_weights_give_the_recorded_score_and_the_model_keeps_the_last(run_dir):
    noisy = DataLoader(Noisy(12), 5, shuffle=True)
    trainer = classifier("6 epochs", validate=Validate(noisy, mode="max"), test=noisy)
    result = trainer.fit(run_dir)
    assert result.best.step < result.step
    assert_same_weights(trainer.model.state_dict(), load_weights(run_dir, "last"))
    trainer.model.load_state_dict(load_weights(run_dir))
    assert trainer.evaluate()["loss"] == result.best.score == result.test["loss"]
    assert lines(run_dir, "test")[0]["checkpoint"] == result.best.step


def test_the_best_checkpoint_holds_the_scored_weights_whatever_a_hook_does(run_dir):
    class Shift(onward.Hook):
        priority = 1000

        def after_validation(self, trainer, scores):
            trainer.model.w.data += 100

    fit_with_crashes(lambda: scripted([1, 2], hooks=[Shift()], test=ONE), run_dir, [1])
    assert [load_weights(run_dir, which)["w"] for which in ("best", 1, "last")] == [-1, 99, 198]
    assert lines(run_dir, "test")[0]["w"] == -1


def test_a_closing_validation_may_be_best_but_leaves_no_trace_in_a_longer_run(tmp_path):
    def make(until):
        validate = Validate(ONE, every="2 steps")
        return scripted([9, 5, 1, 6, 8, 7], until, validate=validate, hooks=[BackOff(2)], test=ONE, log_every=2)

    assert make("3 steps").fit(tmp_path / "extended").best == onward.Best(3, 1, 1)
    assert load_weights(tmp_path / "extended")["w"] == -3
    assert make("5 steps").fit(tmp_path / "extended").best.step == 2
    make("8 steps").fit(tmp_path / "extended")
    make("8 steps").fit(tmp_path / "long")
    assert_same_run(tmp_path / "long", tmp_path / "extended")


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "min") for name in ("mape", "acc_error", "accumulated_loss", "wer", "dev/WER", "loss/mask", "valLoss")]
    + [(name, "max") for name in ("f1", "auc", "accuracy", "top5_acc", "accuracy_per_class", "f1/macro")],
)
def test_the_direction_comes_from_whole_words(name, mode):
    assert Validate(ONE, monitor=name).mode == mode


@pytest.mark.parametrize("name", ["score", "accumulated", "lossless", "neg_mse", "error_detection_f1", "loss_snr"])
def test_an_unclear_direction_is_refused(name):
    with pytest.raises(UsageError, match="pass mode="):
        Validate(ONE, monitor=name)


def test_a_wrong_monitor_fails_before_anything_is_written(run_dir):
    trainer = classifier(validate=Validate(DataLoader(Noisy(), 8), monitor="acuracy", mode="max"))
    with pytest.raises(UsageError) as error:
        trainer.fit(run_dir)
    expected = "monitor 'acuracy' is not among the validation metrics (loss, accuracy); did you mean 'accuracy'?"
    assert (str(error.value), run_dir.exists()) == (expected, False)


def test_a_rule_that_needs_a_score_is_refused_without_one():
    with pytest.raises(UsageError, match="EarlyStop follows a monitored score"):
        walker("1 step", hooks=[EarlyStop(1)]).fit()


def test_a_finished_run_changes_nothing_when_started_again(run_dir):
    first = classifier(test=DataLoader(Noisy(), 8)).fit(run_dir)
    before = folder_content(run_dir)
    again = classifier(test=DataLoader(Noisy(), 8))
    assert again.fit(run_dir) == first
    assert folder_content(run_dir) == before
    assert_same_weights(again.model.state_dict(), load_weights(run_dir, "last"))


def test_a_run_that_stopped_early_stays_stopped_until_its_rule_changes(run_dir, capsys):
    scripted([1], "9 steps", hooks=[EarlyStop(2)]).fit(run_dir, progress=False)
    assert scripted([1], "99 steps", hooks=[EarlyStop(2)]).fit(run_dir).step == 3
    assert "finished: early stop" in capsys.readouterr().err
    assert scripted([1], "99 steps", hooks=[EarlyStop(5)]).fit(run_dir, accept_changes=True).step == 6


def test_a_stop_rule_outranks_the_limit():
    assert scripted([3, 2, 1], hooks=[onward.Target(1)]).fit().reason == "reached the target score 1"


@pytest.mark.parametrize(("monitor", "step"), [("loss", 4), ("up/loss", 0)])
def test_named_sets_and_validation_before_the_first_step(monitor, step, run_dir):
    sets = {"down": ONE, "up": lambda: [-ONE[0]]}
    trainer = walker("4 steps", validate=Validate(sets, monitor=monitor, before_training=True), test=sets)
    result = trainer.fit(run_dir)
    assert (column(result, "loss", "down"), column(result, "loss", "up")) == ([0, -2, -4], [0, 2, 4])
    assert (result.best.step, result.test) == (step, {"down/loss": -step, "up/loss": step})
    assert trainer.evaluate() == {"down/loss": -4, "up/loss": 4}


def test_sets_at_their_own_intervals_take_no_part_in_selection():
    validate = [Validate([-ONE[0]], every="3 steps"), Validate({"test": ONE}, every="1 epoch")]
    result = walker("99 steps", validate=validate, hooks=[EarlyStop(2)]).fit()
    assert (result.best.step, result.step) == (3, 9)
    assert column(result, "step", "test") == [2, 4, 6, 8, 9]


@pytest.mark.parametrize("name", ["train", "event", "test", "a/b"])
def test_reserved_set_names_are_refused(name):
    with pytest.raises(UsageError, match=name):
        walker("1 step", validate=Validate({name: ONE}), test=ONE).fit()


@pytest.mark.filterwarnings("ignore:No (posi|nega)tive samples")
@pytest.mark.parametrize("size", [1, 4, 6])
def test_metrics_over_a_whole_set(size):
    def f1(scores, targets):
        hits = ((scores > 0.5) & (targets == 1)).sum()
        return {"macro": 2 * hits / ((scores > 0.5).sum() + targets.sum())}

    def needs_both_classes(scores, targets):
        return 1 / (len(targets.unique()) - 1)

    samples = list(zip([0.9, 0.8, 0.4, 0.7, 0.3, 0.1], [1, 1, 1, 0, 0, 0], strict=True))
    metrics = {"f1": f1, "auc": torchmetrics.AUROC("binary"), "both": needs_both_classes}
    review = lambda model, batch, ctx: Review(output=tuple(batch))  # noqa: E731
    validate = Validate(DataLoader(samples, size), monitor="f1/macro", metrics=metrics, review=review)
    result = walker("2 epochs", validate=validate, test=DataLoader(samples, 5)).fit()
    assert result.test == pytest.approx({"f1/macro": 2 / 3, "auc": 8 / 9, "both": 1})
    assert column(result, "auc", "val") == pytest.approx([8 / 9] * 2)


def test_outputs_of_unequal_length_and_text_reach_a_metric_as_lists():
    def review(model, batch, ctx):
        return Review(model.w, output={"tokens": batch, "words": ["word"] * len(batch)})

    metrics = {"size": lambda tokens, words: sum(map(len, tokens)) + 100 * len(words)}
    validate = Validate([torch.ones(2, 3), torch.ones(1, 5)], metrics=metrics)
    assert walker("1 step", review=review, validate=validate).evaluate()["size"] == 311


def test_costly_metrics_and_a_cap_on_batches(run_dir):
    def review(model, batch, ctx):
        return Review(model.w + 0, output=torch.tensor([ctx.step]))

    def make():
        validate = Validate(onward.limited(ONE * 9, 2), every="1 step", metrics={"n": onward.Costly(len, every=3)})
        objective = {"metrics": {"all": sum, "some": onward.Costly(sum, every=2)}}
        return walker("8 steps", review=review, validate=validate, objective=objective, log_every=4)

    fit_with_crashes(make, run_dir, [1, 2, 7])
    assert [(line["step"], line["n"]) for line in lines(run_dir, "val") if "n" in line] == [(3, 2), (6, 2)]
    assert [(line["all"], line["some"]) for line in lines(run_dir, "train")] == [(6, 2), (22, 10)]


def test_a_monitored_entry_of_a_metric_may_be_absent_from_the_first_batch():
    review = lambda model, batch, ctx: Review(model.w + 0, output=batch)  # noqa: E731
    metrics = {"recall": lambda classes: {int(each): 0.5 for each in classes}}
    validate = Validate([torch.zeros(1), torch.ones(1)], monitor="recall/1", metrics=metrics)
    assert walker("1 step", review=review, validate=validate).fit().best.score == 0.5


def test_the_best_average_is_saved_as_it_was_scored_whatever_a_hook_does():
    class Reset(onward.Hook):
        def after_validation(self, trainer, scores):
            trainer.model[1].reset_running_stats()

    data = DataLoader(Noisy(12), 5)
    result = classifier(validate=Validate(data, monitor="ema/loss"), test=data, hooks=[onward.EMA(0.5), Reset()]).fit()
    assert result.test["ema/loss"] == result.best.score


def test_scores_under_other_loss_weights_are_not_ranked_together(run_dir):
    for until, weight in (("1 epoch", 1), ("2 epochs", 5)):
        review = lambda model, *_: Review(losses={"a": model.w * 0 + 1})  # noqa: E731
        trainer = walker(until, review=review, objective={"weights": {"a": weight}}, validate=Validate(ONE))
        best = trainer.fit(run_dir, accept_changes=True).best
    assert (best.step, best.score) == (4, 5)
