import compileall
import gc
import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.quick"]
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start, whose idle threads would spin
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"  # transformers and bitsandbytes may ask the Hub for kernels
os.environ["GIT_DIR"] = os.devnull  # each start would have git look through this checkout
os.fsync = lambda _: None  # the wait for the disk matters if the power fails, and not if a process is killed
os.environ.pop("COLUMNS", None)  # readline hands it on to the workers, and `status` would wrap at it
SIMULATED = "SIMULATED_CUDA_DEVICES" in os.environ


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Keeps the collector from walking what earlier files have imported, which takes it a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_home_folders(tmp_path_factory):
    """Training a recipe records that it is trusted, and may cache tokens."""
    os.environ["ONWARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds fsdd/ and tinyshakespeare.txt."""
    if not os.environ.get("ONWARD_TEST_DATA"):
        pytest.skip("ONWARD_TEST_DATA is not set")
    return Path(os.environ["ONWARD_TEST_DATA"])


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    from tests.support.s3 import S3Server, is_installed

    if not is_installed():
        pytest.skip("SeaweedFS's weed is not on the PATH")
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(_s3_server, monkeypatch, tmp_path):
    """The S3 server that all tests share. One that kills it must start it again."""
    for name, value in _s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    return _s3_server


def pytest_configure(config):
    """Only `-m gpu` sees a real GPU, which a test that names no device would otherwise take."""
    if SIMULATED and not torch.cuda.is_available():
        raise pytest.UsageError("the simulated CUDA device was not installed, so all its tests would skip")
    if not config.option.markexpr.startswith("gpu") and not SIMULATED:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile all that it imports."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("src", "tests"):
            compileall.compile_dir(session.config.rootpath / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing the test files leaves little garbage, and much to walk
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA device: `make gpu`, or `make simulated`")
    if (marker := item.get_closest_marker("real_gpu")) and SIMULATED:
        pytest.skip(f"the simulated device lacks {marker.kwargs['needs']}")
