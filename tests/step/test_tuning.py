"""What `tune=True` chooses, and that it changes only rounding. Timings are in benchmarks/."""

import json

import pytest
import torch
from torch import nn

import onward
from onward import Compute, Objective, Review, Trainer, Validate, load_weights
from tests.support import assert_resumes_exactly


class Convolutional(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(3, 4, 2), nn.Conv2d(4, 4, 2), nn.Linear(16, 1)
        self.flatten = flatten

    def forward(self, x):
        return self.head(getattr(self.second(self.first(x).relu()), self.flatten)(len(x), -1))


def convolutions(tune, until="6 steps", optimizer=torch.optim.Adam, flatten="reshape", **options):
    torch.manual_seed(0)
    model = Convolutional(flatten).double()
    objective = Objective(lambda m, x, _: Review(m(x).square().mean()), optimizer(model.parameters(), lr=0.01))
    data = list(torch.randn(3, 2, 3, 4, 4, dtype=torch.float64))
    options = {"hooks": [onward.EMA(0.5), onward.Prune(0.5, end="3 steps")], "validate": Validate(data)} | options
    return Trainer(model, objective, data, until=until, compute=Compute("cpu", tune=tune), **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "tuned: channels-last convolutions, fused Adam\n"),
        ({"optimizer": torch.optim.RMSprop}, "tuned: channels-last convolutions, foreach RMSprop\n"),
        ({"optimizer": lambda *p, lr: torch.optim.SGD(*p, lr, foreach=False), "flatten": "view"}, "nothing applies"),
    ],
)
def test_tuning_says_what_it_did_changes_only_rounding_and_resumes_exactly(options, said, tmp_path):
    assert_resumes_exactly(lambda: convolutions(True, **options), tmp_path, [0, 2, 4])
    assert said in (tmp_path / "broken" / "log.txt").read_text()
    convolutions(False, **options).fit(tmp_path / "plain")
    tuned, plain = (load_weights(tmp_path / name, "last") for name in ("broken", "plain"))
    torch.testing.assert_close(tuned, plain, rtol=0, atol=1e-9, check_stride=True)


def test_tuning_can_be_switched_on_and_off_in_mid_run(tmp_path):
    for until, tune in (("2 steps", False), ("4 steps", True), ("6 steps", False)):
        (switched := convolutions(tune, until)).fit(tmp_path)
    (plain := convolutions(False)).fit()
    torch.testing.assert_close(switched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-9)


def test_a_resumed_run_takes_its_stored_choices(run_dir):
    convolutions(True, "2 steps").fit(run_dir)
    info = json.loads((run_dir / "run.json").read_text())
    info["tuning"] |= {"optimizers": {"optimizer": "foreach"}, "channels_last": False}  # as another version chose
    (run_dir / "run.json").write_text(json.dumps(info))
    (trainer := convolutions(True)).fit(run_dir)
    group = trainer.objectives[""].optimizer.param_groups[0]
    assert (group["foreach"], group["fused"], trainer.model.second.weight.is_contiguous()) == (True, None, True)


def test_fused_sgd_takes_a_layer_that_thaws_later(tmp_path):
    class Thaw(onward.Hook):
        def before_step(self, trainer):
            trainer.model.first.requires_grad_(trainer.step >= 2)

    def make(tune):
        return convolutions(tune, optimizer=lambda *p, lr: torch.optim.SGD(*p, lr, momentum=0.9), hooks=[Thaw()])

    assert_resumes_exactly(lambda: make(True), tmp_path, [2, 3])
    (plain := make(False)).fit()
    tuned = load_weights(tmp_path / "broken", "last")
    torch.testing.assert_close(tuned, dict(plain.model.state_dict()), rtol=0, atol=1e-9)
