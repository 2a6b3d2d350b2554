import pytest

from onward import Compute
from tests.support.graphs import standing_in


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def capturing(request):
    """Makes a `Compute` that captures: with the stand-in on the CPU, and with real graphs where there is CUDA."""
    with standing_in():
        yield lambda **options: Compute(request.param, **{"capture": True, "deterministic": True} | options)
