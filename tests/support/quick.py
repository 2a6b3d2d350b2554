"""`pytest --quick`: leaves out what is marked `slow`, and skips any other test as soon as it starts a process."""

import os
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path

import pytest

# They compile, train real recipes or many runs, load large libraries, or start a process in nearly every test.
SLOW = """
    checkpoints/test_bitsandbytes.py checkpoints/test_pretrained_folders.py checkpoints/test_quantised_weights.py
    compute/test_compilation.py compute/test_processes.py compute/test_sharding.py
    docs/test_docs.py docs/test_examples.py docs/test_finetune.py
    hooks/test_energy.py
    integrations
    loop/test_combinations.py loop/test_crashes.py loop/test_memory.py loop/test_pretrained.py
    own_loop/test_processes.py own_loop/test_shapes.py
    recipes
    resilience/test_chaos.py resilience/test_children.py resilience/test_cluster.py
    runs/test_buckets.py runs/test_housekeeping.py
    test_packaging.py test_simulated_cuda.py
    tools/test_check_healthy.py tools/test_export.py tools/test_profile.py tools/test_report.py
    tools/test_sweep.py tools/test_sweep_memory.py
    base/test_durations.py checkpoints/test_unusual_state.py cli/test_cli_input.py config/test_importing.py
    core/test_proof.py data/test_changing_data.py data/test_data.py data/test_streams.py loop/test_faults.py
    loop/test_undeclared_state.py resilience/test_watchdog.py step/test_schedule_free.py step/test_scheduler_state.py
    step/test_wrapping_optimizers.py tools/test_check.py tools/test_fork.py
""".split()  # noqa: SIM905
_BRIEF = {"git", "uname", "file", "ldconfig", "fc-list"}  # onward and its libraries ask these about the machine


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that are not slow and start no process")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    slow = {Path(__file__).parents[1] / name for name in SLOW}
    for item in items:
        if item.path in slow or item.path.parent in slow:
            item.add_marker("slow")
        if "_s3_server" in item.fixturenames:
            item.add_marker("long")
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def _skip(*_):
    pytest.skip("it starts a process: `make test`")


def _audit(event, arguments):
    if event == "os.fork" or (event == "subprocess.Popen" and Path(os.fsdecode(arguments[0])).name not in _BRIEF):
        _skip()


@pytest.fixture(scope="session", autouse=True)
def _without_processes(request):
    if request.config.option.quick:
        sys.addaudithook(_audit)
        BaseProcess.start = _skip  # a fork server's children raise no audit event here
