"""`Accumulation` alone, against the gradient of one joined batch."""

import random

import pytest
import torch

from onward import UsageError
from onward.step.accumulation import Accumulation, gradient_norm
from onward.step.losses import Term


@pytest.mark.parametrize("names", [[None], ["a", "b"]])
@pytest.mark.parametrize("seed", range(5))
def test_each_term_is_weighted_by_its_counts(names, seed):
    draw, weight = random.Random(seed), torch.nn.Parameter(torch.randn(3, dtype=torch.float64))
    size = draw.randint(1, 4)
    rows = [{name: torch.randn(draw.randint(1, 9), 3).double() for name in names} for _ in range(size)]
    joined = sum((torch.cat([each[name] for each in rows]) @ weight).square().mean() for name in names)
    (expected,) = torch.autograd.grad(joined, weight)

    accumulation = Accumulation([weight], size, None)
    for batch in rows:
        accumulation.expect({name: len(x) for name, x in batch.items()})
        accumulation.backward([Term(name, (x @ weight).square().mean(), len(x)) for name, x in batch.items()])
    for _ in range(2):
        accumulation.finish()
        torch.testing.assert_close(weight.grad, expected)


def test_a_loss_without_a_gradient_is_refused():
    accumulation = Accumulation([], 1, None)
    accumulation.expect({None: 1})
    with pytest.raises(UsageError, match="has no gradient"):
        accumulation.backward([Term(None, torch.ones(()), 1)])


def test_the_norm_counts_a_repeated_row_of_a_sparse_gradient_once():
    embedding, bias, unused = torch.nn.Embedding(3, 1, sparse=True), *(torch.zeros(1, requires_grad=True) for _ in "ab")
    (embedding(torch.tensor([1, 1, 1])).sum() + 4 * bias.sum()).backward()
    assert gradient_norm([embedding.weight, bias, unused]) == 5
