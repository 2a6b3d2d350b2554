"""The finetune recipe's loss against each model's own, and the logits that it holds."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from onward import UsageError
from onward.recipes.finetune import loss as loss_module
from onward.recipes.finetune.loss import NextTokenLoss
from tests.support.architectures import config_of

TOKENS = torch.randint(260, (3, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def chunks_of_five_rows(monkeypatch):
    monkeypatch.setattr(loss_module, "_LOGITS_AT_ONCE", 4 * 260)
    monkeypatch.setattr(loss_module, "_LOGITS_IN_CACHE", 260)


def model_of(kind, **settings):
    """Its logits are large enough for a cap to matter."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_of(kind, **settings)).eval()
    for weight in model.get_output_embeddings().parameters():
        weight.data.normal_()
    return model


def batch_of(*, sparse):
    labels = TOKENS.roll(-1, 1)
    labels[0, :3] = labels[1, 6:] = -100
    return {"input_ids": TOKENS, "labels": labels, "sparse": sparse}


def with_gradients(model, loss):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return loss.detach(), *torch.autograd.grad(0.3 * loss, trained, materialize_grads=True)


def by_all_logits(model, batch):
    return cross_entropy(model(batch["input_ids"]).logits.flatten(0, 1).float(), batch["labels"].flatten())


class LogitRows(TorchDispatchMode):
    """Finds the most rows of any tensor with a column for each token."""

    most = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (260,) and result.stride(-1) == 1:
            self.most = max(self.most, result.numel() // 260)
        return result


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("phi", {}),  # a bias
        ("gemma2", {"final_logit_softcapping": 3.0}),  # tied
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 3.0}),
        ("falcon_h1", {"lm_head_multiplier": 0.3}),
        ("mamba", {}),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_loss_and_the_gradients_are_those_of_the_models_own_logits(kind, settings, sparse):
    model, batch = model_of(kind, **settings), batch_of(sparse=sparse)
    expected, loss = with_gradients(model, by_all_logits(model, batch)), NextTokenLoss.of(model)
    with LogitRows() as rows:
        found = with_gradients(model, loss(model, batch).loss)
        with torch.no_grad():
            torch.testing.assert_close(loss(model, batch).loss, expected[0])
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert rows.most == 5


@pytest.mark.parametrize(
    ("after", "chunked"),
    [
        (lambda logits: 4 * (0.5 * logits[..., :259] / 4).tanh(), True),
        (lambda logits: logits.clamp(-2, 2), False),
        (lambda logits: logits + torch.arange(260) / 100, False),
    ],
)
def test_whatever_a_model_does_to_its_logits_counts(after, chunked):
    model, batch = model_of("llama"), batch_of(sparse=False)
    batch["labels"].clamp_(max=258)
    model.register_forward_hook(lambda _, __, output: type(output)(logits=after(output.logits)))
    loss = NextTokenLoss.of(model)
    assert (loss.rule is not None) == chunked
    found, expected = loss(model, batch).loss, by_all_logits(model, batch)
    torch.testing.assert_close(with_gradients(model, found), with_gradients(model, expected), atol=2e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("targets", [None, ["q_proj"], ["lm_head"]])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_it_holds_with_adapters_and_under_autocast(targets, dtype):
    model, batch = model_of("gemma2", final_logit_softcapping=9.0), batch_of(sparse=True)
    loss = NextTokenLoss.of(model)
    if targets:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        losses = loss(model, batch).loss, by_all_logits(model, batch)
    for found, expected in zip(*(with_gradients(model, value) for value in losses), strict=True):
        assert (found - expected).norm() <= (0.03 if dtype else 1e-5) * expected.norm()


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_routers_loss_is_the_models_own_and_leaves_out_padding(kind):
    model, batch = model_of(kind, output_router_logits=True, router_aux_loss_coef=0.5), batch_of(sparse=True)
    mask = torch.ones_like(TOKENS)
    mask[1, 6:] = 0
    own = model(TOKENS, attention_mask=mask, labels=TOKENS, shift_labels=batch["labels"])
    review = NextTokenLoss.of(model)(model, batch)
    torch.testing.assert_close(review.scalars["router_loss"], own.aux_loss)
    found, expected = with_gradients(model, review.loss), with_gradients(model, own.loss)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def test_a_routers_loss_is_asked_for_by_its_weight_and_keeps_packed_rows_apart():
    model, batch = model_of("mixtral"), batch_of(sparse=False)
    batch["position_ids"] = (torch.arange(9) % 5).expand(3, 9)
    plain, balanced = (NextTokenLoss.of(model, weight)(model, batch) for weight in (None, 2.0))
    torch.testing.assert_close(balanced.loss, plain.loss + 2 * balanced.scalars["router_loss"])
    with pytest.raises(UsageError, match="llama model has no load-balancing loss"):
        NextTokenLoss.of(model_of("llama"), 2.0)
