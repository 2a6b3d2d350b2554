"""What a checkpoint cannot hold is refused by its name, as soon as it exists."""

import pytest
import torch

import onward
from onward import Objective, Trainer, UsageError
from tests.support import CPU, Weight, slope
from tests.support.unusual_state import trainer_for


class Opaque:
    pass


def test_extra_state_is_refused_before_anything_is_written(run_dir):
    class Model(Weight):
        def get_extra_state(self):
            return {"table": Opaque()}

    model = Model()
    trainer = Trainer(model, Objective(slope, torch.optim.SGD(model.parameters())), [torch.ones(1)], until="9 steps")
    with pytest.raises(UsageError, match=r"'model/_extra_state/table' is of type Opaque.*add_safe_globals"):
        trainer.fit(run_dir, progress=False)
    assert model.w.item() == 0 and not run_dir.exists()


@pytest.mark.parametrize("in_memory", [False, True])
def test_what_an_optimizer_makes_in_its_first_update_is_refused_then(run_dir, in_memory):
    class Lazy(torch.optim.SGD):
        def step(self):
            self.state[model.w].setdefault("sketch", Opaque())

    model = Weight()
    trainer = Trainer(model, Objective(slope, Lazy(model.parameters())), [torch.ones(1)], until="9 steps", compute=CPU)
    with pytest.raises(UsageError, match=r"state/0/sketch' is of type Opaque"):
        trainer.fit(None if in_memory else run_dir, progress=False)
    assert trainer.step == 1


def test_quantised_weights_are_not_exported_as_safetensors(run_dir, tmp_path):
    trainer_for("own wrapper").fit(run_dir, progress=False)
    with pytest.raises(UsageError, match=r"trunk\.weight is a Scaled.*torch\.save"):
        onward.export(run_dir, tmp_path / "all.safetensors")
    onward.export(run_dir, tmp_path / "head.safetensors", submodule="head")
    assert onward.load_weights(tmp_path / "head.safetensors").keys() == {"weight", "bias"}
