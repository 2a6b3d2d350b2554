"""No non-finite value reaches a checkpoint: the run raises, skips or rolls back."""

import pytest
import torch
from safetensors.torch import load_file

import onward
from onward import Compute, NonFiniteError, Review, Rollback, Skip
from tests.support import (
    assert_resumes_exactly,
    assert_same_run,
    checkpoint_steps,
    classifier,
    classify,
    column,
    lines,
    network,
    walker,
)

NAN = float("nan")


def poisoned(fault, steps):
    def review(model, batch, ctx):
        bad = ctx.training and ctx.step + 1 in steps
        result = classify(model, (batch[0] * (NAN if bad and fault == "input" else 1), batch[1]), ctx)
        if bad and fault == "gradient":
            result.loss.register_hook(lambda gradient: gradient * NAN)
        if bad and fault == "buffer":
            model[1].running_var.data[0] = torch.inf
        return result

    return review


def assert_checkpoints_are_finite(run_dir):
    files = [file for file in run_dir.glob("checkpoints/*/*.safetensors") if file.stem != "loop"]
    assert files and all(tensor.isfinite().all() for file in files for tensor in load_file(file).values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("input", "loss is not finite at step 4"),
        ("gradient", "model/0.weight.* at or before step 4"),
        ("buffer", "model/1.running_var became non-finite at or before step 4"),
    ],
)
def test_by_default_it_raises_and_saves_nothing_bad(fault, message, run_dir):
    with pytest.raises(NonFiniteError, match=message):
        classifier("4 steps", review=poisoned(fault, [4]), save_every="1 step", keep="all").fit(run_dir)
    assert checkpoint_steps(run_dir) == [0, 1, 2, 3]
    assert_checkpoints_are_finite(run_dir)


def test_the_first_bad_step_and_term_are_named_however_late_they_are_read():
    def review(model, batch, ctx):
        return Review(losses={"a": model.w + 0, "b": model.w + (NAN if ctx.step >= 6 else 0)})

    with pytest.raises(NonFiniteError, match="loss/b is not finite at step 7"):
        walker("99 steps", review=review, log_every=50).fit()


def test_with_clipping_a_bad_gradient_is_named_at_its_own_step():
    with pytest.raises(NonFiniteError, match="grad_norm is not finite at step 2"):
        classifier(review=poisoned("gradient", [2]), objective={"clip": 1}, log_every=50).fit()


@pytest.mark.parametrize("recover", [None, "skip", "rollback"])
def test_a_mask_that_was_infinite_from_the_start_is_no_fault(recover, run_dir):
    for until in ("3 steps", "6 steps"):
        model = network()
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        model.register_buffer("huge", torch.full((4,), 3e38))
        classifier(until, model=model, recover=recover, hooks=[onward.EMA()]).fit(run_dir)
    assert lines(run_dir, "event") == []
    assert onward.load_weights(run_dir, "last", average=True)["mask"].tolist() == [0, -torch.inf]


@pytest.mark.parametrize("fault", ["input", "gradient", "buffer"])
def test_a_skipped_step_leaves_weights_buffers_moments_and_means_untouched(fault, tmp_path):
    def make():
        review, hooks = poisoned(fault, [4]), [onward.EMA(0.5)]
        return classifier(review=review, recover="skip", hooks=hooks, keep=onward.Keep(1, "1 step"))

    assert_resumes_exactly(make, tmp_path, [3, 4])
    run_dir = tmp_path / "broken"
    for part in ("model", "optimizers", "average-ema"):
        before, after = (run_dir / f"checkpoints/step-0000000{step}/{part}.safetensors" for step in (3, 4))
        assert before.read_bytes() == after.read_bytes()
    assert [(line["step"], line["event"]) for line in lines(run_dir, "event")] == [(4, "skip")]
    assert all(None not in line.values() for line in lines(run_dir))


def test_skipping_gives_up_after_too_many_in_a_row():
    assert classifier(review=poisoned("input", [2, 3, 5, 6]), recover=Skip(2)).fit().step == 15
    with pytest.raises(NonFiniteError, match="at step 4, after 2 skipped updates in a row"):
        classifier(review=poisoned("input", [2, 3, 4]), recover=Skip(2)).fit()


@pytest.mark.parametrize("recover", [None, "skip", "rollback"])
def test_fp16_does_not_skip_for_ever_a_gradient_that_no_scale_makes_finite(recover):
    def review(model, batch, ctx):
        return Review(model.w.abs().sqrt())  # at 0

    with pytest.raises(NonFiniteError, match="gradient is not finite at step 41"):  # from 2**16 to 2**-25
        walker("50 steps", review=review, recover=recover, log_every=50, compute=Compute("cpu", "fp16")).fit()


def descent(bad, **options):
    """The loss is 1, or what `bad` gives for a step; the weight falls by 1 a step."""

    def review(model, batch, ctx):
        return Review(loss=(model.w - model.w.detach() + 1) * bad.get(ctx.step + 1, 1))

    return walker("20 steps", review=review, log_every=20, **options)


@pytest.mark.parametrize(("loss", "reason"), [(NAN, "non-finite loss at step 7"), (50, "loss spiked from 1 to 25.5")])
def test_a_rollback_returns_to_the_anchor_and_passes_over_the_batches(loss, reason):
    trainer = descent({7: loss}, recover=Rollback("4 steps", spike=5, check="2 steps"))
    result = trainer.fit()
    assert result.history[0] == {
        "step": 8,
        "epoch": 4,
        "split": "event",
        "event": "rollback",
        "to_step": 4,
        "reason": reason,
        "number": 1,
    }
    assert (result.step, trainer.model.w.item(), column(result, "loss")) == (20, -16, [1])


def test_rollbacks_are_limited():
    with pytest.raises(NonFiniteError, match=r"step 15.*after 2 rollbacks"):
        descent({3: NAN, 9: NAN, 15: NAN}, recover=Rollback("4 steps", times=2)).fit()


@pytest.mark.parametrize("fault", ["input", "gradient", "buffer"])
def test_a_rollback_does_not_depend_on_when_saves_fall(fault, tmp_path):
    for name, every in {"rare": "1 h", "often": "1 step", "odd": "7 steps"}.items():
        recover = Rollback("4 steps", check="4 steps")
        trainer = classifier(review=poisoned(fault, [6]), recover=recover, save_every=every, keep="all", log_every=50)
        trainer.fit(tmp_path / name)
        assert_checkpoints_are_finite(tmp_path / name)
        assert_same_run(tmp_path / "rare", tmp_path / name)
    assert [(line["step"], line["to_step"]) for line in lines(tmp_path / "rare", "event")] == [(8, 4)]
