"""Sharding in bf16 and within groups, and what a step exchanges. The processes are real, and talk over loopback."""

import json
import os
import subprocess
import sys
import traceback
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import onward
from onward import Compute, Objective, Review, Trainer, UsageError
from onward.compute.distributed.world import World, current_world
from tests.support import (
    CPU,
    assert_same_run,
    assert_same_weights,
    classifier,
    crashing,
    processes,
    sharding_jobs,
    shared_jobs,
    walker,
)
from tests.support.sharding_jobs import language_job, language_model_loss, meta_transformer, small_llama, whole_state
from tests.support.shared_jobs import assert_same_numbers, rank


def bf16_equals_hand_written_fsdp2(folder):
    sharding_jobs.bf16_equals_hand_written_fsdp2("cpu")


def bf16_with_norms_and_a_block_that_thaws(folder):
    sharding_jobs.bf16_with_norms_and_a_block_that_thaws("cpu")


def lora_on_a_frozen_bf16_base(folder):
    sharding_jobs.lora_on_a_frozen_bf16_base("cpu")


def _started_from(start, model, **options):
    """Gives the weights and the loss before the first step."""
    seen = []

    class Look(onward.Hook):
        def before_step(self, trainer):
            seen.extend([whole_state(trainer.model), trainer.evaluate(trainer.data)["loss"]])

    trainer = language_job(model, Compute("cpu", shard=True), until="1 step", hooks=[Look()], **options)
    trainer.fit(start_from=start, progress=False)
    return seen


def a_meta_model_starts_from_a_state_dict_a_file_or_a_run(folder):
    torch.manual_seed(0)
    source = sharding_jobs.Transformer().double()
    trainer = language_job(source, CPU, until="1 step")
    trainer.fit(folder / "source", progress=False)
    state, loss = source.state_dict(), trainer.evaluate(trainer.data)["loss"]
    torch.save(state, folder / f"{rank()}.pt")
    for start in (state, folder / f"{rank()}.pt", folder / "source/checkpoints/step-00000001"):
        weights, found = _started_from(start, meta_transformer())
        assert_same_weights(weights, state)
        assert found == pytest.approx(loss, abs=1e-6)


def a_meta_model_reads_its_share_of_a_hugging_face_folder(folder):
    from onward.checkpoints.pretrained import PretrainedFolder

    torch.manual_seed(0)
    source = small_llama(tie_word_embeddings=True)
    if rank() == 0:
        source.save_pretrained(folder / "llama", max_shard_size="2KB")
    current_world().barrier()
    with torch.device("meta"):
        model = small_llama(tie_word_embeddings=True)
    with mock.patch.object(PretrainedFolder, "__getitem__", side_effect=AssertionError("a whole tensor was read")):
        weights, loss = _started_from(folder / "llama", model, review=language_model_loss)
    assert_same_weights(weights, source.state_dict())
    assert_same_weights(model.named_buffers(), source.named_buffers())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    words = torch.cat(sharding_jobs.sentences())
    assert loss == pytest.approx(source(words, labels=words).loss.item())


def a_meta_model_that_the_script_has_sharded_is_initialised_as_any_other(folder):
    from torch.distributed.fsdp import fully_shard

    model = meta_transformer()
    for unit in (*model.blocks.values(), model):
        fully_shard(unit)
    assert_same_weights(_started_from(None, model)[0], _started_from(None, meta_transformer())[0])


def _with_a_head_for_each_rank(names, shard):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names}).double()
    review = lambda model, x, ctx: Review(model[names[rank()]](x).square().mean())  # noqa: E731
    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.1))
    data = list(torch.randn(2, 3, 2).double())
    Trainer(model, objective, data, until="2 steps", compute=Compute("cpu", shard=shard)).fit(progress=False)
    return whole_state(model)


def each_head_gets_its_own_gradient_also_before_torch_2_13(folder):
    from torch.distributed.fsdp import FSDPModule

    expected = _with_a_head_for_each_rank(["cats", "dogs"], False)
    torch.testing.assert_close(_with_a_head_for_each_rank(["cats", "dogs"], True), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        torch.testing.assert_close(_with_a_head_for_each_rank(["cats", "dogs"], True), expected)
    with pytest.raises(UsageError, match="have run different blocks"):
        _with_a_head_for_each_rank(["0", "1"], True)


def a_round_in_which_no_process_has_a_loss(folder):
    def fitted(shard):
        def review(model, batch, ctx):
            return shared_jobs.classify(model, batch, ctx) if batch[0][0, 0] // 2 % 3 == 1 else Review(count=0)

        options = {"review": review, "data": shared_jobs.marked()[:12], "validate": None, "test": None}
        trainer = shared_jobs.job(3, Compute("cpu", shard=shard), until="2 steps", **options)
        trainer.fit(progress=False)
        return whole_state(trainer.model)

    torch.testing.assert_close(fitted(True), fitted(False), rtol=0, atol=1e-10)


def _exchanges_in_a_step(**options):
    counts, exchange = [], World.all_gather

    class Count(onward.Hook):
        def before_step(self, trainer):
            counts.append(0)

    def counted(world, *arguments):
        if counts and world is current_world():
            counts[-1] += 1
        return exchange(world, *arguments)

    hooks = [Count(), onward.EMA(), onward.TimeLimit("1 h"), onward.Prune(0.5, end="1 step"), *options.pop("hooks", ())]
    trainer = classifier("4 steps", hooks=hooks, data=shared_jobs.marked() * 2, log_every=9, **options)
    trainer.model.register_buffer("bank", torch.zeros(3))
    with mock.patch.object(World, "all_gather", counted):
        trainer.fit(progress=False)
    return counts[2]


def a_step_makes_one_exchange(folder):
    class MayStop(onward.Hook):
        def after_step(self, trainer):
            pass

    assert _exchanges_in_a_step(accumulate=3) == 1
    assert _exchanges_in_a_step(accumulate=3, compute=Compute("cpu", shard=True)) == 1
    assert _exchanges_in_a_step(hooks=[MayStop()]) == 2


def a_stop_rule_ends_all_at_its_step(folder):
    options = {"objective": {"schedule": onward.Linear("10 steps")}, "hooks": [onward.MinRate(0.75)]}
    assert walker("10 steps", **options).fit(progress=False).step == 3


def fp16_with_synchronised_batch_norm_skips_no_step(folder):
    def review(model, batch, ctx):
        return Review(model(batch[0]).float().square().mean() / 100, count=10_000)

    compute = Compute("cpu", "fp16", sync_batch_norm=True)
    result = classifier("1 step", review=review, accumulate=2, validate=None, compute=compute).fit(progress=False)
    assert [line["split"] for line in result.history] == ["train"]


def two_processes_on_one_gpu_are_refused(folder):
    from onward.compute.distributed.gpus import refuse_shared_gpu

    def check(uuid):
        with (
            mock.patch.object(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl"),
            mock.patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=uuid)),
        ):
            refuse_shared_gpu(torch.device("cuda:0"), current_world())

    check(f"bound to rank {rank()}")
    with pytest.raises(UsageError, match=r"the 2 processes on \S+ are on 1 of its GPUs"):
        check("the only one")


ON_TWO = [
    bf16_equals_hand_written_fsdp2,
    bf16_with_norms_and_a_block_that_thaws,
    lora_on_a_frozen_bf16_base,
    a_meta_model_starts_from_a_state_dict_a_file_or_a_run,
    a_meta_model_reads_its_share_of_a_hugging_face_folder,
    a_meta_model_that_the_script_has_sharded_is_initialised_as_any_other,
    each_head_gets_its_own_gradient_also_before_torch_2_13,
    a_round_in_which_no_process_has_a_loss,
    a_step_makes_one_exchange,
    a_stop_rule_ends_all_at_its_step,
    fp16_with_synchronised_batch_norm_skips_no_step,
    two_processes_on_one_gpu_are_refused,
]


def run_checks(checks, folder):
    warnings.simplefilter("error", onward.OnwardWarning)
    current_world()
    for check in checks:
        try:
            check(folder)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (folder / f"{check.__name__}-{rank()}").write_text(outcome)


@pytest.fixture(scope="module")
def on_two(request, tmp_path_factory):
    """Runs all the checks that are selected in the same two processes."""
    selected = [item.callspec.params["check"] for item in request.session.items if "on_two" in item.fixturenames]
    folder = tmp_path_factory.mktemp("two")
    processes.run_ranks(2, run_checks, selected, folder)
    return folder


@pytest.mark.parametrize("check", ON_TWO, ids=lambda check: check.__name__)
def test_on_two_processes(check, on_two):
    for number in range(2):
        if (outcome := (on_two / f"{check.__name__}-{number}").read_text()) != "passed":
            pytest.fail(outcome, pytrace=False)


def test_fsdp2_in_a_group_of_one(run_dir, tmp_path):
    assert processes.run_ranks(1, sharding_jobs.in_a_group_of_one, run_dir, "cpu", "gloo") == [0]
    language_job(meta_transformer(), CPU, until="4 steps", accumulate=2).fit(tmp_path / "alone")
    assert_same_numbers(tmp_path / "alone", run_dir)


def in_two_groups_of_two(folder):
    with pytest.raises(UsageError, match="shard=3 does not divide the 4 processes; choose among 2, 4"):
        shared_jobs.job(1, Compute("cpu", shard=3)).fit(progress=False)
    for until, shard in (("2 steps", 2), ("3 steps", 1), ("4 epochs", 2)):
        trainer = shared_jobs.methods(2, Compute("cpu", shard=shard))
        trainer.until, trainer.keep = until, "all"
        trainer.fit(folder / "methods", progress=False)
    shared_jobs.uneven_counts(2, Compute("cpu", shard=2)).fit(folder / "uneven_counts", progress=False)
    for until in ("2 steps", "4 steps"):
        compute = Compute("cpu", shard=2, recompute=True)
        language_job(meta_transformer(), compute, until=until).fit(folder / "meta", progress=False)


def test_replicas_of_a_sharded_model_equal_one_process_and_write_each_shard_once(tmp_path):
    assert processes.run_ranks(4, in_two_groups_of_two, tmp_path) == [0] * 4
    for make in (shared_jobs.methods, shared_jobs.uneven_counts):
        make(8, CPU).fit(tmp_path / "one" / make.__name__, progress=False)
        assert_same_numbers(tmp_path / "one" / make.__name__, tmp_path / make.__name__)
    language_job(meta_transformer(), CPU, until="4 steps", accumulate=4).fit(tmp_path / "one" / "meta", progress=False)
    assert_same_numbers(tmp_path / "one" / "meta", tmp_path / "meta")
    for step, shards in ((2, 2), (3, 4)):
        manifest = json.loads((tmp_path / f"methods/checkpoints/step-{step:08d}/manifest.json").read_text())
        assert sum(name.startswith("model.shard") for name in manifest["files"]) == shards


@pytest.mark.long
def test_a_random_one_of_four_processes_in_two_groups_is_killed_at_random_times(tmp_path):
    seconds, _ = crashing.unbroken("meta_in_groups", tmp_path / "unbroken", size=4)
    assert crashing.kill_until_done("meta_in_groups", tmp_path / "killed", seconds, seed=1, size=4) > 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


FAILS_IN_BACKWARD = """
import os, torch, torch.distributed as dist, onward
destroy = dist.destroy_process_group
dist.destroy_process_group = lambda group=None: destroy(group) if group else print("destroyed")
def review(model, batch, ctx):
    loss = model(batch).mean()
    loss.register_hook(lambda _: 1 / (os.environ["RANK"] == "0") and None)
    return onward.Review(loss)
model = torch.nn.Linear(1, 1)
objective = onward.Objective(review, torch.optim.SGD(model.parameters()))
onward.Trainer(model, objective, [torch.ones(1)] * 2, until="1 step", compute=onward.Compute("cpu")).fit()
"""


def run_script(script):
    """A real interpreter, since a forked one skips the handlers that run at its exit."""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ, timeout=90)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert ("ZeroDivisionError" if rank() else "lost contact") in done.stderr


def test_after_a_failure_in_a_backward_pass_the_processes_end_without_waiting_for_each_other():
    assert processes.run_ranks(2, run_script, FAILS_IN_BACKWARD) == [0, 0]
