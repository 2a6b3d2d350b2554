"""A scheduler's stored state does not overrule its new settings."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as stock

import onward
from onward import Objective, Trainer, UsageError
from onward.step.scheduler_state import SchedulerState
from tests.support import CPU, Weight, column, slope


class Decay:
    def __init__(self, start, factor=0.5):
        self.start, self.factor, self.cut = start, factor, 1

    def __call__(self, step):
        return self.cut * self.factor ** max(0, step - self.start)


@dataclass
class Counting:
    """Counts its calls, in place of reading the step."""

    length: int
    calls: int = 0

    def __call__(self, step):
        self.calls += 1
        return min(1, self.calls / self.length)


class Table:
    def __init__(self, length):
        self.factors = np.minimum(1, np.arange(1, 10_000) / length)

    def __call__(self, step):
        return float(self.factors[step])


class Private(stock.LRScheduler):
    """Cuts the rate once, and notes that it has."""

    def __init__(self, optimizer, at):
        self._at, self._done = at, False
        super().__init__(optimizer)

    def get_lr(self):
        cuts = self.last_epoch >= self._at and not self._done
        self._done |= cuts
        return [group["lr"] * (0.1 if cuts else 1) for group in self.optimizer.param_groups]


class Wrapper(stock.LRScheduler):
    """Drives an object that is told the step and writes the rates itself, as timm's are."""

    def __init__(self, optimizer, start):
        self.inner = Decay(start)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        self.optimizer.param_groups[0]["lr"] = self.inner(self.last_epoch)

    def state_dict(self):
        return {"last_epoch": self.last_epoch, "inner": dict(vars(self.inner))}

    def load_state_dict(self, state):
        self.last_epoch = state["last_epoch"]
        vars(self.inner).update(state["inner"])


class WarmupThen(stock.LRScheduler):
    """Holds the scheduler that follows it, so that is in its `state_dict`."""

    def __init__(self, optimizer, length):
        self.after = stock.CosineAnnealingLR(optimizer, length, 0.1)
        super().__init__(optimizer)

    def get_lr(self):
        return [self.last_epoch / 2]

    def step(self):
        if self.last_epoch < 2:
            super().step()
        else:
            self.last_epoch += 1
            self.after.step()


def of_transformers(optimizer, length):
    return pytest.importorskip("transformers.optimization").get_cosine_schedule_with_warmup(optimizer, length, 20)


def sequence(optimizer, at):
    return stock.SequentialLR(optimizer, [stock.LinearLR(optimizer), stock.CosineAnnealingLR(optimizer, 9)], [at])


def chain(optimizer, length):
    return stock.ChainedScheduler([stock.LinearLR(optimizer, total_iters=length), stock.ExponentialLR(optimizer, 0.9)])


def nested(optimizer, start):
    return stock.SequentialLR(optimizer, [stock.ConstantLR(optimizer), stock.LambdaLR(optimizer, Decay(start))], [1])


KINDS = {
    "callable": lambda optimizer, at: stock.LambdaLR(optimizer, Decay(at)),
    "counting": lambda optimizer, at: stock.LambdaLR(optimizer, Counting(at)),
    "table": lambda optimizer, at: stock.LambdaLR(optimizer, Table(at)),
    "cyclic": lambda optimizer, at: stock.CyclicLR(optimizer, 0.1, 1, 3, scale_fn=Decay(at), scale_mode="iterations"),
    "milestone": lambda optimizer, at: stock.MultiStepLR(optimizer, [at]),
    "restarts": lambda optimizer, at: stock.CosineAnnealingWarmRestarts(optimizer, at, 2),
    "one cycle": lambda optimizer, at: stock.OneCycleLR(optimizer, 1, total_steps=20, pct_start=at / 20),
    "sequence": sequence,
    "chain": chain,
    "nested": nested,
    "private": Private,
    "wrapper": Wrapper,
    "warm-up": WarmupThen,
    "transformers": of_transformers,
}


def trainer_for(build, setting, steps, **options):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    objective = Objective(slope, optimizer, schedule=onward.Stepped(build(optimizer, setting)))
    return Trainer(model, objective, [torch.ones(1)], until=f"{steps} steps", log_every=1, compute=CPU, **options)


def by_hand(build, setting):
    optimizer = torch.optim.SGD(Weight().parameters(), 1.0)
    scheduler, rates = build(optimizer, setting), []
    for _ in range(10):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(("old", "new"), [(9, 6), (9, 4), (9, 2), (2, 7)])
@pytest.mark.parametrize("kind", KINDS)
def test_new_settings_give_the_rates_of_a_loop_that_always_had_them(kind, old, new, run_dir, tmp_path):
    build = KINDS[kind]
    trainer_for(build, old, 3).fit(run_dir, progress=False)
    trainer_for(build, old, 4).fit(run_dir, progress=False)
    with pytest.raises(UsageError, match="differs from this one"):
        trainer_for(build, new, 10).fit(run_dir, progress=False)
    forked = trainer_for(build, new, 10).fit(tmp_path / "fork", fork_from=run_dir, progress=False)
    trainer_for(build, new, 5).fit(run_dir, accept_changes=True, progress=False)
    resumed = trainer_for(build, new, 10).fit(run_dir, progress=False)
    assert column(forked, "lr") == column(resumed, "lr") == by_hand(build, old)[:4] + by_hand(build, new)[4:]
    assert len(json.dumps(json.loads((run_dir / "run.json").read_text())["settings"])) < 8000


def test_a_new_factor_goes_on_from_the_present_rate(run_dir):
    def build(optimizer, factor):
        return stock.MultiplicativeLR(optimizer, Constant(factor))

    class Constant(Decay):
        def __call__(self, step):
            return self.start

    trainer_for(build, 0.5, 2).fit(run_dir, progress=False)
    with pytest.raises(UsageError, match=r"lr_lambdas\.0\.start was 0\.5 and is now 0\.1"):
        trainer_for(build, 0.1, 4).fit(run_dir, progress=False)
    result = trainer_for(build, 0.1, 4).fit(run_dir, accept_changes=True, progress=False)
    assert column(result, "lr") == pytest.approx([1, 0.5, 0.25, 0.025])


def test_what_a_hook_has_written_into_a_changed_scheduler_stays(run_dir):
    class Cut(onward.Hook):
        def after_step(self, trainer):
            if trainer.step == 1:
                trainer.objectives[""].schedules[""].scheduler.lr_lambdas[0].cut = 0.1

    trainer_for(KINDS["callable"], 9, 3, hooks=[Cut()]).fit(run_dir, progress=False)
    result = trainer_for(KINDS["callable"], 2, 5, hooks=[Cut()]).fit(run_dir, accept_changes=True, progress=False)
    assert column(result, "lr")[2:] == pytest.approx([0.1, 0.05, 0.025])


def test_a_phase_may_be_added_or_taken_away(run_dir):
    def build(optimizer, milestones):
        phases = [stock.ConstantLR(optimizer, 0.5**number, 99) for number in range(len(milestones) + 1)]
        return stock.SequentialLR(optimizer, phases, milestones)

    for steps, milestones in [(3, [1]), (5, [1, 2]), (7, [6])]:
        result = trainer_for(build, milestones, steps).fit(run_dir, accept_changes=True, progress=False)
    assert column(result, "lr") == [1, 0.5, 0.5, 0.25, 0.25, 1, 0.5]


@pytest.mark.parametrize("kind", ["callable", "counting", "nested", "private"])
def test_a_run_that_has_not_recorded_these_settings_resumes_unasked(kind, run_dir, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(SchedulerState, "settings", lambda self: {})
        trainer_for(KINDS[kind], 2, 4).fit(run_dir, progress=False)
    recorded = json.loads((run_dir / "run.json").read_text())["settings"]
    assert column(trainer_for(KINDS[kind], 2, 10).fit(run_dir, progress=False), "lr") == by_hand(KINDS[kind], 2)
    assert json.loads((run_dir / "run.json").read_text())["settings"].keys() > recorded.keys()
