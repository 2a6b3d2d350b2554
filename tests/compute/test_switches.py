"""torch's process-wide switches during a run, and after it."""

import gc
import os
import weakref

import torch
from torch.utils.data import DataLoader

import onward
from onward import Compute
from onward.compute.switches import matmul_precision, tf32_unless_chosen
from tests.support import Noisy, classifier, processes
from tests.support.unusual_state import Collecting


def tf32_after(choice):
    if choice:
        torch.backends.cuda.matmul.fp32_precision = choice
    with tf32_unless_chosen():
        assert matmul_precision() == (choice or "tf32")
        assert choice or torch.backends.cuda.matmul.allow_tf32  # which the compiler reads
    assert matmul_precision() == (choice or "none")
    assert choice or torch.get_float32_matmul_precision() == "highest"


def test_tuning_takes_tf32_unless_the_script_has_chosen():
    assert [processes.run(tf32_after, choice) for choice in (None, "ieee", "tf32")] == [0, 0, 0]


def test_deterministic_kernels_come_without_filled_memory_or_a_workspace_variable(monkeypatch):
    def state():
        filled = torch.utils.deterministic.fill_uninitialized_memory
        return torch.are_deterministic_algorithms_enabled(), filled, os.environ.get("CUBLAS_WORKSPACE_CONFIG")

    class Look(onward.Hook):
        def after_step(self, trainer):
            seen.append(state())

    seen = []
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    classifier("1 step", hooks=[Look()], compute=Compute("cpu", deterministic=True)).fit()
    assert [*seen, state()] == [(True, False, None), (False, True, None)]


def fit_beside_garbage():
    """As CUDA's objects do, this garbage ends any other process that collects it."""
    gc.disable()
    garbage, parent = Noisy(), os.getpid()
    garbage.cycle = garbage
    weakref.finalize(garbage, lambda: os.getpid() == parent or os.abort())
    del garbage
    classifier("1 step", data=DataLoader(Collecting(2), 2, num_workers=1), validate=None).fit(progress=False)


def test_a_forked_worker_leaves_its_parents_garbage_alone():
    assert processes.run(fit_beside_garbage) == 0
