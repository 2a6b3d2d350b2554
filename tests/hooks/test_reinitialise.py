"""Giving a module new weights in the middle of a run."""

import pytest

import onward
from onward import UsageError
from tests.support import assert_resumes_exactly, classifier


def test_reinitialising_a_module_and_its_optimizer_state(tmp_path):
    class Watch(onward.Hook):
        priority = -1

        def before_step(self, trainer):
            state = trainer.objectives[""].optimizer.state
            seen[trainer.step] = (trainer.model[4].weight.abs().max().item(), len(state))

    def make():
        trainer = classifier("6 steps", hooks=[onward.Reinitialise("4", every="2 steps"), Watch()])
        trainer.model[4].weight.data.fill_(5)
        return trainer

    seen = {}
    assert_resumes_exactly(make, tmp_path, [2, 3])
    assert seen[1][0] > 4 and seen[2][0] < 0.5
    assert [size for _, size in seen.values()] == [0, 6, 4, 6, 4, 6]
    with pytest.raises(UsageError, match="'head' is not among the model's modules"):
        classifier(hooks=[onward.Reinitialise("head", every="1 step")]).fit()
