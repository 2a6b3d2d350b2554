"""Which checkpoint is the best, and which others are kept."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import BackOff, Keep, Review, StoreError, UsageError, Validate, load_weights
from tests.support import (
    Noisy,
    assert_same_run,
    assert_same_weights,
    checkpoint_steps,
    classifier,
    fit_with_crashes,
    folder_content,
    lines,
    scripted,
    walker,
)

ONE = [torch.ones(1)]
NAN = float("nan")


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
    + [(name, "max") for name in ("f1", "auc", "accuracy", "top5_acc", "accuracy_per_class", "f1/macro")]
    + [(name, "max") for name in ("rouge1", "rougeL", "rougeLsum", "rouge2/fmeasure", "exact_match", "ndcg@10")]
    + [(name, "max") for name in ("reward", "eval/mean_reward", "matthews_correlation", "mAP50", "distance_acc")]
    + [(name, "min") for name in ("edit_distance", "reward_loss", "loss_reward", "mae_return")],
)
def test_the_direction_comes_from_whole_words(name, mode):
    assert Validate(ONE, monitor=name).mode == mode


@pytest.mark.parametrize(
    "name",
    [
        "score",
        "accumulated",
        "lossless",
        "neg_mse",
        "error_detection_f1",
        "loss_snr",
        "reward_std",
        "neg_reward",
        "reward/std",
    ],
)
def test_an_unclear_direction_is_refused(name):
    with pytest.raises(UsageError, match="pass mode="):
        Validate(ONE, monitor=name)


def test_a_wrong_monitor_fails_before_anything_is_written(run_dir):
    trainer = classifier(validate=Validate(DataLoader(Noisy(), 8), monitor="acuracy", mode="max"))
    with pytest.raises(UsageError) as error:
        trainer.fit(run_dir)
    expected = "monitor 'acuracy' is not among the validation metrics (loss, accuracy); did you mean 'accuracy'?"
    assert (str(error.value), run_dir.exists()) == (expected, False)


def test_a_finished_run_changes_nothing_when_started_again(run_dir):
    first = classifier(test=DataLoader(Noisy(), 8)).fit(run_dir)
    before = folder_content(run_dir)
    again = classifier(test=DataLoader(Noisy(), 8))
    assert again.fit(run_dir) == first
    assert folder_content(run_dir) == before
    assert_same_weights(again.model.state_dict(), load_weights(run_dir, "last"))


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
