"""Several processes on GPUs. One GPU gives one process over NCCL, and two that share it over gloo."""

import os

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn

from onward import Compute, Review, UsageError, Validate
from tests.support import classifier, lines, processes, sharding_jobs, shared_jobs
from tests.support.sharding_jobs import language_job, meta_transformer
from tests.support.shared_jobs import assert_same_numbers, rank

pytestmark = pytest.mark.gpu
GPUS = torch.cuda.device_count()


def needs(gpus):
    return pytest.mark.skipif(gpus > GPUS, reason=f"needs {gpus} GPUs")


def fit_on_gpus(run_dir, shard, backend):
    if backend is not None:
        dist.init_process_group(backend)
    for until in ("2 steps", "4 steps"):
        language_job(meta_transformer(), Compute(shard=shard, recompute=True), until=until).fit(run_dir, progress=False)


def assert_equals_one_process(run_dir, accumulate):
    alone = run_dir.with_name("alone")
    language_job(meta_transformer(), Compute("cuda"), until="4 steps", accumulate=accumulate).fit(alone)
    assert_same_numbers(alone, run_dir)
    assert all(line["peak_memory_gib"] < 1 for line in lines(run_dir, name="timings.jsonl") if "event" not in line)


def test_fsdp2_in_a_group_of_one(run_dir):
    assert processes.run_ranks(1, sharding_jobs.in_a_group_of_one, run_dir, "cuda", "cpu:gloo,cuda:nccl") == [0]
    assert_equals_one_process(run_dir, 2)


@pytest.mark.parametrize(
    ("size", "shard", "backend"),
    [
        (2, False, "gloo"),
        pytest.param(2, False, None, marks=needs(2)),
        pytest.param(2, True, None, marks=needs(2)),
        pytest.param(4, 2, None, marks=needs(4)),
    ],
)
def test_several_processes_equal_one(size, shard, backend, run_dir):
    assert processes.run_ranks(size, fit_on_gpus, run_dir, shard, backend) == [0] * size
    assert_equals_one_process(run_dir, size)


def over_nccl(check):
    torch.cuda.set_device(rank())
    dist.init_process_group("cpu:gloo,cuda:nccl")
    check("cuda")


@needs(2)
@pytest.mark.parametrize(
    "check",
    [
        sharding_jobs.bf16_equals_hand_written_fsdp2,
        sharding_jobs.bf16_with_norms_and_a_block_that_thaws,
        sharding_jobs.lora_on_a_frozen_bf16_base,
    ],
    ids=lambda check: check.__name__,
)
def test_bf16(check):
    assert processes.run_ranks(2, over_nccl, check) == [0, 0]


def on_the_first_gpu():
    os.environ["LOCAL_RANK"] = "0"
    with pytest.raises(UsageError, match="are on 1 of its GPUs"):
        shared_jobs.job(1, Compute("cuda:0")).fit(progress=False)


def test_two_processes_on_one_gpu_are_refused():
    assert processes.run_ranks(2, on_the_first_gpu) == [0, 0]


def metric_with_a_network():
    class Probe(torchmetrics.MeanMetric):
        def __init__(self):
            super().__init__()
            self.network = nn.Linear(2, 1)

        def update(self, logits):
            assert logits.is_cuda
            super().update(self.network(logits))

    def review(model, batch, ctx):
        return Review(model(batch[0]).mean(), output=model(batch[0]))

    dist.init_process_group("gloo")
    trainer = classifier(review=review, compute=Compute("cuda:0"))
    assert "probe" in trainer.evaluate(Validate(trainer.data, metrics={"probe": Probe()}))


def test_a_metric_object_gets_tensors_on_the_gpu():
    assert processes.run_ranks(2, metric_with_a_network) == [0, 0]


def fails_in_backward(run_dir):
    def review(model, batch, ctx):
        result = shared_jobs.classify(model, batch, ctx)
        if rank() == 1 and ctx.step == 2 and ctx.training:
            result.loss.register_hook(lambda _: 1 / 0)
        return result

    shared_jobs.job(1, Compute(), review=review).fit(run_dir, progress=False)


@needs(2)
def test_a_process_that_fails_in_its_backward_pass_ends_at_once(run_dir):
    with processes.ranks(2, fails_in_backward, run_dir) as jobs:
        assert jobs[1].wait(60) == 1
