"""torchao's weights where they leave onward, and where they are trained themselves."""

import pytest
import torch
from torch import nn

import onward
from onward import Objective, Trainer, UsageError
from tests.support import CPU, assert_resumes_exactly
from tests.support.unusual_state import TRAIN, Net, built, by_hand, linear, outputs_of, review, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta|prototype)")


@pytest.fixture(autouse=True)
def _eager():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("case", ["int8", "float8", "nf4"])
def test_the_models_own_load_state_dict_takes_those_of_a_run_and_of_a_replay(case, run_dir, tmp_path):
    trainer_for(case).fit(run_dir, progress=False)
    onward.replay(run_dir, 4, trainer=trainer_for(case), out=tmp_path / "replay")
    _, outputs = by_hand(case)
    for step, path in ((6, run_dir), (3, tmp_path / "replay" / "model.pt")):
        model, _ = built(case, seed=1)
        model.load_state_dict(onward.load_weights(path, "last"))
        assert torch.equal(outputs_of(model), outputs[step])


def test_prune_refuses_them_by_name_and_leaves_them_alone_unasked():
    with pytest.raises(UsageError, match=r"Prune cannot work on trunk\.0\.weight.*parameters="):
        trainer_for("int8", hooks=[onward.Prune(0.5, parameters="*")]).fit(progress=False)
    trainer = trainer_for("int8", hooks=[onward.Prune(0.5, per_layer=True)])
    trainer.fit(progress=False)
    assert trainer.model.head.weight.count_nonzero() == 32


def trained_in_int8(**options):
    from torchao.optim import _AdamW
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    torch.manual_seed(0)
    model = Net(nn.Sequential(linear()))
    quantize_(model.trunk, int8_weight_only_quantized_training())
    objective = Objective(review, _AdamW(model.parameters(), 0.01))
    return Trainer(model, objective, TRAIN, until="6 steps", seed=0, compute=CPU, **options)


def test_weights_that_are_trained_in_int8_resume_and_pass_the_check(tmp_path):
    assert_resumes_exactly(trained_in_int8, tmp_path, [3])
    assert trained_in_int8().check().findings == ()


def test_an_average_refuses_weights_that_are_trained_in_int8(run_dir):
    with pytest.raises(UsageError, match=r"EMA cannot work on trunk\.0\.weight.*freeze it"):
        trained_in_int8(hooks=[onward.EMA()]).fit(run_dir, progress=False)
    assert not run_dir.exists()
