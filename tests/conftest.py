import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("tests.support")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds fsdd/ and tinyshakespeare.txt."""
    if not os.environ.get("ONWARD_TEST_DATA"):
        pytest.skip("ONWARD_TEST_DATA is not set")
    return Path(os.environ["ONWARD_TEST_DATA"])


def pytest_configure(config):
    """Only `-m gpu` sees a GPU, which a test that names no device would otherwise take."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA device, and `make gpu`")
