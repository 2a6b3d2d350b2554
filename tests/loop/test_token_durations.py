"""Durations in tokens and samples, against sums worked out by hand."""

import sys

import pytest
import torch
from torch import nn

import onward
from onward import Objective, OnwardWarning, Review, Samples, Tokens, Trainer, UsageError, Validate
from onward.base.durations import duration
from tests.support import CPU, assert_resumes_exactly, checkpoint_steps, column, walker
from tests.support.cli import cli  # noqa: F401

# A batch is as many ones as it has samples, and each sample has ten tokens: 30, 40, 80, 100, 130, 140, 180, 200 in all.
BATCHES = [torch.ones(size) for size in (3, 1, 4, 2)]


def counting(model, batch, ctx):
    return Review((model.w * batch).mean(), count=10 * len(batch))


def by_tokens(until, review=counting, **options):
    return walker(until, BATCHES, review=review, **options)


def counts_after(trainer):
    trainer.fit(progress=False)
    return trainer.clock.tokens, trainer.clock.samples


@pytest.mark.parametrize(
    ("text", "parsed", "shown"),
    [
        ("2B tokens", Tokens(2e9), "2B tokens"),
        ("4.1M Tokens", Tokens(4_100_000), "4.1M tokens"),
        ("1.5e12 tokens", Tokens(1500 * 10**9), "1.5T tokens"),
        ("500k samples", Samples(500_000), "500k samples"),
        ("1_234_567 samples", Samples(1_234_567), "1234567 samples"),
        ("1 token", Tokens(1), "1 token"),
        ("10k steps", onward.Steps(10_000), "10000 steps"),
        ("1 b tokens or 2 h", Tokens(10**9) | "2 h", "1B tokens or 2 h"),
    ],
)
def test_spellings(text, parsed, shown):
    assert duration(text) == parsed == duration(shown)
    assert str(parsed) == shown


@pytest.mark.parametrize("text", ["2B", "10 m", "0.5 tokens", "1.2345k samples", "2G tokens", "1k epochs", "-1 tokens"])
def test_what_is_no_duration(text):
    with pytest.raises(UsageError, match="'2B tokens'"):
        duration(text)


@pytest.mark.parametrize(
    ("until", "step"),
    [("80 tokens", 3), ("81 tokens", 4), ("9 samples", 4), ("0 tokens", 0), ("1k tokens or 2 steps", 2)],
)
def test_a_run_ends_with_the_first_step_that_reaches_its_limit(until, step):
    assert by_tokens(until).fit(progress=False).step == step


def test_the_learning_rate_comes_from_the_tokens_before_the_step():
    trainer = by_tokens("200 tokens", objective={"schedule": onward.Warmup("50 tokens") * onward.Linear()})
    expected = [min(seen / 50, 1) * (1 - seen / 200) for seen in (0, 30, 40, 80, 100, 130, 140, 180)]
    assert column(trainer.fit(progress=False), "lr") == pytest.approx(expected)
    assert trainer.model.w.item() == pytest.approx(-sum(expected))


@pytest.mark.parametrize("log_every", ["60 tokens", "6 samples", "30 %"])
def test_logs_validation_saving_and_hooks(log_every, run_dir):
    trainer = by_tokens(
        "200 tokens",
        log_every=log_every,
        validate=Validate(BATCHES, every="7 samples"),
        keep=onward.Keep(every="90 tokens"),
        hooks=[onward.SWA("40 tokens", every="50 tokens")],
    )
    result = trainer.fit(run_dir, progress=False)
    assert column(result, "step") == [3, 5, 7, 8]
    assert column(result, "grad_norm") == [1] * 4
    assert column(result, "step", "val") == [3, 6, 8]
    assert checkpoint_steps(run_dir) == [0, 4, 6, 7, 8]  # step 6 was the best when step 7 was saved
    assert onward.load_weights(run_dir, "last", average="swa")["w"] == pytest.approx(-(3 + 4 + 7 + 8) / 4)


def test_the_counts_survive_a_resume(tmp_path):
    options = {"log_every": "60 tokens", "objective": {"schedule": onward.Cosine()}}
    assert_resumes_exactly(lambda: by_tokens("200 tokens", **options), tmp_path, [2, 5])


def test_accumulated_and_skipped_batches_count():
    def review(model, batch, ctx):
        return counting(model, batch * (float("nan") if ctx.step == 1 else 1), ctx)

    assert counts_after(by_tokens("3 steps", review, accumulate=2, recover="skip")) == (140, 14)


def test_a_step_that_goes_over_its_batches_again_counts_them_once():
    def review(model, batch, ctx):
        if len(batch) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return counting(model, batch, ctx)

    with pytest.warns(OnwardWarning, match="out of memory"):
        assert counts_after(walker("1 step", BATCHES[1:], review=review, accumulate=3)) == (70, 7)
    trainer = by_tokens("2 steps")
    trainer.objective = Objective(counting, torch.optim.LBFGS(trainer.model.parameters(), max_iter=3))
    assert counts_after(trainer) == (40, 4)


def test_tokens_are_those_of_the_first_term_of_the_first_objective():
    def terms(model, batch, ctx):
        return Review(losses={"text": model.w + 0, "audio": model.w + 0}, count={"text": 7, "audio": 1000})

    model = by_tokens("1 step").model
    first = Objective(terms, torch.optim.SGD(model.parameters()), weights={"text": 0, "audio": 1})
    second = Objective(counting, torch.optim.SGD(model.parameters()), every="20 tokens")
    trainer = Trainer(model, {"a": first, "b": second}, BATCHES, until="8 steps", log_every=1, compute=CPU)
    history = trainer.fit(progress=False).history
    assert (trainer.clock.tokens, trainer.clock.samples) == (56, 20)
    assert [line["step"] for line in history if "b/loss" in line] == [4, 7]
    with pytest.raises(UsageError, match="tokens are counted only when that objective takes part"):
        Trainer(model, {"b": second, "a": first}, BATCHES, until="8 steps").fit()


def test_a_review_that_steps_its_own_optimizer_counts_too():
    assert counts_after(by_tokens("3 steps", objective={"manual": True})) == (80, 8)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_chunked_sequence_is_one_sample(dim):
    batch = torch.ones(3, 10).movedim(1, dim)
    assert counts_after(walker("40 tokens", onward.chunked([batch], 4, dim))) == (42, 3)


@pytest.mark.parametrize("batch", [torch.ones(2), torch.ones(2, 4).long(), (torch.ones(2, 4), torch.ones(2))])
def test_a_limit_in_tokens_needs_a_count_unless_each_row_is_one(batch, run_dir):
    def trainer(until, batch):
        return walker(until, [batch], review=lambda model, batch, ctx: Review(model.w + 0))

    for _ in range(2):
        with pytest.raises(UsageError, match=r"how many tokens a batch adds towards '16 tokens'.*count="):
            trainer("16 tokens", batch).fit(run_dir, progress=False)
    assert trainer("16 samples", batch).fit(progress=False).step == 8
    assert trainer("16 tokens", torch.arange(8)).fit(progress=False).step == 2


def test_the_progress_bar_counts_tokens(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    by_tokens("1.5k tokens").fit()
    shown = capsys.readouterr().err
    assert "1.50k/1.50k" in shown and " tokens/s" in shown


def test_status_and_report_show_them(cli):  # noqa: F811
    class Pause(onward.Hook):
        def before_step(self, trainer):
            if trainer.step == 53:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):  # beyond its last checkpoint
        by_tokens("2k tokens", hooks=[Pause()]).fit("runs/a", progress=False)
    walker("12 samples", BATCHES).fit("runs/b", progress=False)
    rows = cli("status", "runs", "--json").json()
    assert [(row["tokens"], row["samples"], row["progress"]) for row in rows] == [(1330, 133, 0.665), (13, 13, 1)]
    table = [line.split() for line in cli("status", "runs").out.splitlines()]
    assert [line[3:6] for line in table] == [
        ["TOKENS", "SAMPLES", "PROGRESS"],
        ["1.33k", "-", "66"],
        ["-", "13", "100"],
    ]
    assert cli("report", "runs", "--out", "page.html").status == 0
    with open("page.html", encoding="utf-8") as page:
        assert "1.33k tokens in 133 samples" in page.read()


def test_the_check_leaps_to_places_in_tokens_and_replay_follows_them(run_dir):
    class Late(onward.Hook):
        def __init__(self):
            self.at = Tokens(7e8)

        def after_step(self, trainer):
            assert not self.at.due(trainer.clock), "a bug that comes late"

    def make(until, hooks=()):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        objective = Objective(
            lambda model, x, ctx: Review(model(x).square().mean(), count=100 * len(x)),
            torch.optim.SGD(model.parameters(), 0.1),
            schedule=onward.Cosine(final=0.5),
        )
        data = list(torch.randn(7, 2).split(4))
        return Trainer(model, objective, data, until=until, hooks=hooks, log_every="1k tokens", seed=0, compute=CPU)

    healthy = make("2B tokens").check()
    assert not healthy.findings and "of the first 5000000," in str(healthy)
    assert "a bug that comes late" in str(make("2B tokens", [Late()]).check())
    make("5k tokens").fit(run_dir, progress=False)
    assert onward.replay(run_dir, 8, trainer=make("5k tokens")).confirmed == [3, 6, 9]
