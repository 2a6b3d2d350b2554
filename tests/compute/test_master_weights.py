"""Under mixed precision, trained weights that came in 16 bits are updated in float32."""

import pytest
import torch
from torch import nn

import onward
from onward import Compute, Validate
from tests.support import Noisy, assert_resumes_exactly, assert_same_weights, classifier, network

BF16 = Compute("cpu", "bf16")


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad])
def test_they_train_as_if_they_had_come_in_float32(precision, dtype, optimizer):
    def fit(model):
        trainer = classifier("1 epoch", model=model, compute=Compute("cpu", precision))
        trainer.objective.optimizer = optimizer(model.parameters(), 2e-5)
        trainer.fit()
        return model.state_dict()

    weights = fit(network().to(dtype))
    assert_same_weights(weights, fit(network().to(dtype).float()))
    assert (weights["1.weight"] != 1).all()


def partly_frozen(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 2)).bfloat16()
    model[1:3].requires_grad_(False)
    return classifier(model=model, compute=BF16, lr=1e-4, **options)


def test_a_frozen_base_stays_small_and_a_check_changes_no_dtype():
    trainer = partly_frozen()
    assert trainer.check().ok
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}
    trainer.fit()
    assert [trainer.model[layer].weight.dtype for layer in (2, 3)] == [torch.bfloat16, torch.float32]


def test_a_thawed_layer_is_widened_and_no_load_rounds_it(tmp_path):
    class Thaw(onward.Hook):
        def before_step(self, trainer):
            if trainer.step == 3:
                trainer.model[2].requires_grad_()

    batches = [(Noisy().x, Noisy().y)]
    assert_resumes_exactly(lambda: partly_frozen(hooks=[Thaw()], validate=Validate(batches)), tmp_path, [2, 7])
    weights, fresh, loaded = onward.load_weights(tmp_path / "broken"), partly_frozen(), partly_frozen()
    assert weights["2.weight"].dtype is torch.float32
    loaded.model.float().load_state_dict(weights)
    assert torch.equal(fresh.predict(batches, run_dir=tmp_path / "broken").outputs, loaded.predict(batches).outputs)


def test_without_mixed_precision_a_model_trains_in_its_own_dtype():
    trainer = classifier("1 step", model=network().bfloat16(), data=[(Noisy().x.bfloat16(), Noisy().y)], validate=None)
    trainer.fit()
    assert trainer.model[0].weight.dtype is torch.bfloat16
