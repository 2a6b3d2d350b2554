import pytest

from onward import Compute


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def capturing(request):
    """Makes a `Compute` that captures, and marks the test as one for a GPU."""
    return lambda **options: Compute(request.param, **{"capture": True, "deterministic": True} | options)
