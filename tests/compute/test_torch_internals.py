"""Each private name of torch's is there, and onward imports without it."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import onward
from onward.compute import torch_internals
from onward.compute.torch_internals import Private

NAMES = {name: value for name, value in vars(torch_internals).items() if isinstance(value, Private)}
ONLY_WITH_CUDA = ("END_POOL_ALLOCATION", "RELEASE_POOL")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.gpu) if name in ONLY_WITH_CUDA else name for name in NAMES]
)
def test_this_torch_has(name):
    if name == "OVERRIDES_STALE_STREAMS" and torch.__version__ < "2.13":
        pytest.skip("it is new in torch 2.13")
    assert NAMES[name].exists, NAMES[name].path


@pytest.mark.parametrize("path", ["torch:_gone", "torch._gone:name"])
def test_a_missing_name_is_named_when_it_is_used(path):
    assert not Private(path).exists
    with pytest.raises(onward.UsageError, match=path):
        Private(path).get()


def test_onward_imports_without_them():
    script = """
import pkgutil, sys, torch
for path in sys.argv[1:]:
    module, _, attribute = path.partition(":")
    if hasattr(owner := pkgutil.resolve_name(module + ":"), attribute):
        delattr(owner, attribute)
import onward
onward.Trainer
"""
    subprocess.run([sys.executable, "-c", script, *(name.path for name in NAMES.values())], check=True)


def optimizer(**options):
    return torch.optim.Adam([nn.Parameter(torch.ones(1))], **options)


@pytest.mark.parametrize("table", ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"])
def test_a_step_counts_as_observed_where_that_cannot_be_told(table):
    adam = optimizer()
    assert not torch_internals.step_is_observed(adam)  # so the tables, and the profiler's flag, are there
    delattr(adam, table)
    assert torch_internals.step_is_observed(adam)


def test_the_parts_and_settings_of_schedulers_are_found():
    adam = optimizer()
    parts = [lr_scheduler.ConstantLR(adam), lr_scheduler.StepLR(adam, 2)]
    sequence = lr_scheduler.SequentialLR(adam, parts, [3])
    assert torch_internals.inner_schedulers(sequence) == parts
    assert "_milestones" in torch_internals.scheduler_settings(sequence)
    assert "_schedule_phases" in torch_internals.scheduler_settings(lr_scheduler.OneCycleLR(adam, 0.1, 9))


def test_written_arguments_are_found_also_where_they_are_not_declared():
    def written(operator, *args):
        return list(torch_internals.written_arguments(operator, args, {}))

    assert written(torch.ops.aten.add_.Tensor, "self", "other") == ["self"]
    assert written(torch.ops.aten.native_batch_norm.default, "x", "w", "b", "mean", "variance") == ["mean", "variance"]
