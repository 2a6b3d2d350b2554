"""Deterministic kernels as the default on CUDA, and the reasons why a run is not exact."""

import os
import pickle
import threading
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor

import onward
from onward import Compute, Review
from onward.compute.compute import activated
from onward.compute.determinism import deterministic_where_possible, strict_within
from onward.compute.distributed import launch
from tests.support import assert_resumes_exactly, classifier, classify

OFF, WARN, STRICT = range(3)
PUT = "put_ has no deterministic kernel"


def put(device="cpu"):
    """An operator that has no deterministic kernel on any device."""
    return torch.zeros(2, device=device).put_(torch.zeros(1, device=device).long(), torch.ones(1, device=device))


class PutInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        index = torch.zeros(1, device=gradient.device).long()
        torch.ops.aten.put_(torch.zeros(2, device=gradient.device), index, index.float())  # as an extension is called
        return gradient


@contextmanager
def default_mode(several_gpus=False):
    notes = []
    with deterministic_where_possible(notes.append, several_gpus=several_gpus):
        yield notes


@contextmanager
def script_sets(mode):
    torch.set_deterministic_debug_mode(mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(OFF)


def switches():
    return (
        torch.get_deterministic_debug_mode(),
        torch.backends.cudnn.benchmark,
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        inductor.deterministic,
        type(warnings.filters),
    )


FILTERS = {
    "error": lambda: warnings.simplefilter("error"),
    "ignore": lambda: warnings.simplefilter("ignore"),
    "by message": lambda: warnings.filterwarnings("error", ".*deterministic"),
    "reset": warnings.resetwarnings,
    "shown before": lambda: (warnings.simplefilter("default"), put()),
}


@pytest.mark.parametrize("when", ["before", "during", "in a block"])
@pytest.mark.parametrize("set_filter", FILTERS.values(), ids=FILTERS)
def test_no_warning_filter_hides_an_alert_or_makes_it_an_error(set_filter, when):
    with warnings.catch_warnings(record=True) as shown:
        if when == "before":
            with script_sets(WARN):
                set_filter()
            shown.clear()
        with default_mode() as notes, warnings.catch_warnings() if when == "in a block" else nullcontext():
            if when != "before":
                set_filter()
            assert put().tolist() == [1, 0]
    assert (set(notes), shown) == ({PUT}, [])


def test_the_scripts_own_filters_work_as_ever_and_outlive_the_run():
    with warnings.catch_warnings(action="ignore"):
        before = list(warnings.filters)
        with default_mode() as notes:
            warnings.simplefilter("error", FutureWarning)
            warnings.simplefilter("error", UserWarning)
            with pytest.raises(UserWarning):
                warnings.warn("another", stacklevel=1)
            warnings.filters.pop(0)
            warnings.warn("another", stacklevel=1)
            put()
            assert len(pickle.loads(pickle.dumps(warnings.filters))) > len(before)  # scikit-learn sends them to workers
        assert (notes, warnings.filters) == ([PUT], [("error", None, FutureWarning, None, 0), *before])


def test_an_alert_is_heard_from_another_thread():
    with default_mode() as notes:
        thread = threading.Thread(target=put)
        thread.start()
        thread.join()
    assert notes == [PUT]


def test_a_kernel_of_torchs_gives_the_same_through_its_wrapper_and_is_put_back():
    name, query = "_scaled_dot_product_flash_attention_for_cpu_backward", torch.randn(2, 2, 8, 4, requires_grad=True)

    def gradient():
        return torch.autograd.grad(F.scaled_dot_product_attention(query, query, query, scale=0.3).sum(), query)[0]

    expected = gradient()
    with default_mode() as notes:
        for strict in (True, False):
            with strict_within({name: strict}, "CPU"):
                assert torch.equal(gradient(), expected)
        gradient()
    assert notes == [f"{name} has no deterministic kernel"]


@pytest.mark.parametrize(
    ("name", "several_gpus", "options", "mode"),
    [
        ("_flash_attention_backward", False, {}, STRICT),
        ("_efficient_attention_backward", False, {}, STRICT),
        ("_efficient_attention_backward", False, {"num_splits_key": 4}, WARN),
        ("_flash_attention_backward", True, {}, WARN),
        ("_cudnn_attention_backward", False, {}, WARN),
    ],
)
@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_attention_is_strict_or_noted(name, several_gpus, options, mode):
    """A spy stands for the CUDA kernel, and is called with an undefined tensor among its arguments, as that is."""
    operator, seen = getattr(torch.ops.aten, name).default, []
    examples = {"Tensor": torch.ones(1), "int": 1, "float": 0.0, "bool": False}
    arguments = [examples.get(str(each.type)) for each in operator._schema.arguments if not each.kwarg_only]
    arguments[4] = None

    def spy(*given, **keywords):
        seen.append((torch.get_deterministic_debug_mode(), given[4], keywords))
        return (torch.ones(1), None, *[torch.ones(1)] * 2)[: len(operator._schema.returns)]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, spy, "CUDA")
        with default_mode(several_gpus) as notes:
            result = operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments, **options)
            assert (torch.get_deterministic_debug_mode(), torch.backends.cuda.cudnn_sdp_enabled()) == (WARN, False)
    assert (seen, result[1]) == ([(mode, None, options)], None)
    assert notes == ([] if mode == STRICT else [f"{name} has no deterministic kernel"])


@pytest.mark.parametrize("flag", [False, True])
def test_every_switch_is_put_back(flag):
    with inductor.patch(deterministic=flag):
        before = switches()
        classifier("1 step", compute=Compute("cpu", deterministic=True)).fit(progress=False)
        with default_mode():
            assert switches()[:5] == (WARN, False, False, False, True)
        assert switches() == before


def test_the_default_leaves_the_cpu_alone():
    before = switches()
    with activated(Compute("cpu"), nn.Linear(1, 1)) as runtime:
        assert (switches(), runtime.inexact) == (before, [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("deterministic", "scripts_mode", "benchmark", "mode", "reason"),
    [
        (None, OFF, False, WARN, None),
        (None, STRICT, False, STRICT, None),
        (None, WARN, False, WARN, "warn_only"),
        (None, OFF, True, WARN, "cudnn.benchmark"),
        (True, WARN, True, STRICT, None),
        (False, OFF, False, OFF, "turned off"),
        (False, STRICT, False, STRICT, None),
    ],
)
def test_the_mode_and_the_reasons_on_cuda(deterministic, scripts_mode, benchmark, mode, reason, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    with script_sets(scripts_mode), activated(Compute(deterministic=deterministic), nn.Linear(1, 1)) as runtime:
        assert switches()[:2] == (mode, benchmark and not deterministic)
    assert [reason in found for found in runtime.inexact] == ([True] if reason else [])


@pytest.mark.gpu
def test_reasons_that_arise_on_the_way_are_noted_once_each(monkeypatch):
    model = nn.Linear(1, 1)
    with activated(Compute(), model) as runtime:
        with activated(Compute(), model) as evaluation:
            assert evaluation.inexact == []
        for _ in range(2):
            PutInBackward.apply(model.weight).sum().backward()
        assert runtime.inexact == [PUT]
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        assert ["cudnn.benchmark" in reason for reason in runtime.inexact] == [False, True]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::UserWarning", "default::onward.OnwardWarning")
def test_an_operator_without_a_deterministic_kernel_trains_unless_the_run_is_strict():
    def review(model, batch, ctx):
        put("cuda")
        return Review(PutInBackward.apply(classify(model, batch, ctx).loss))

    assert classifier("3 steps", review=review, compute=Compute()).fit(progress=False).step == 3
    with pytest.raises(RuntimeError, match="put_"):
        classifier("3 steps", review=review, compute=Compute(deterministic=True)).fit(progress=False)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_transformer_resumes_exactly_by_default(precision, tmp_path):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True))
        data = [(torch.randn(1, 512, 64), torch.randn(1, 512, 64))]
        options = {"review": onward.Regression(), "validate": None, "compute": Compute(precision=precision)}
        return classifier("4 steps", model=model, data=data, **options)

    assert_resumes_exactly(make, tmp_path, [2])


@pytest.mark.gpu
def test_convolutions_resume_exactly_by_default_and_adaptive_pooling_is_named(tmp_path):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 12 * 12, 2))
        data = [(torch.randn(64, 1, 16, 16), torch.randint(2, (64,)))]
        return classifier("4 steps", model=model, data=data, validate=None, compute=Compute())

    assert_resumes_exactly(make, tmp_path, [2])
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(4))
    with activated(Compute(), model) as runtime:
        model(torch.randn(2, 1, 9, 9, device="cuda")).sum().backward()
    assert ["adaptive_avg_pool2d_backward" in reason for reason in runtime.inexact] == [True]


@pytest.mark.parametrize(
    ("environment", "generation", "expected"),
    [
        ({}, 9, True),
        ({}, 8, False),
        ({"NCCL_ALGO": "^NVLS"}, 9, False),
        ({"NCCL_ALGO": "Ring"}, 9, False),
        ({"NCCL_ALGO": "^Ring"}, 9, True),
        ({"NCCL_ALGO": "Ring,NVLS"}, 9, True),
        ({"NCCL_NVLS_ENABLE": "0"}, 9, False),
    ],
)
def test_whether_a_scripts_own_group_may_use_nvls(environment, generation, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=generation))
    assert launch.reduces_in_switch(torch.device("cuda"), wanted=False) == expected
