"""Peak memory under sharding and recomputation, on CPUs over gloo. Linux only; it needs about 12 GB.

    python benchmarks/sharding.py [bf16] [meta] [recompute] [--width 1024]

bf16:       a rank's peak over that of hand-written FSDP2 with the same policy, on two ranks
meta:       a rank's peak while a meta model starts, saves and resumes on four ranks; 300 M parameters at the full width
recompute:  the activations of a 12-block transformer, with recompute over without

Each figure is the peak resident size of a new process, above its size before it has a model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from onward import Compute, Objective, Review, Trainer


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def transformer(blocks, width, device="meta"):
    with torch.device(device):
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(blocks))
        )


def loss_of(model, x):
    return model(x).float().square().mean()


def fit(model, x, compute, folder=None, until=2, review=loss_of, **options):
    objective = Objective(lambda model, x, ctx: Review(review(model, x)), torch.optim.AdamW(model.parameters()))
    trainer = Trainer(model, objective, [x] * 4, until=f"{until} steps", seed=0, compute=compute)
    trainer.fit(folder, progress=False, **options)


def bf16_by_hand(width, folder):
    model = transformer(12, width)
    for unit in (*model, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().normal_(std=0.02)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model, torch.randn(1, 8, width)).backward()
        optimizer.step()


def bf16_with_onward(width, folder):
    fit(transformer(12, width), torch.randn(1, 8, width), Compute("cpu", "bf16", shard=True), folder, until=3)


def meta_until_first_step(width, folder, **options):
    """Only the start: the review takes the reading. A list would be state, and come back from the checkpoint."""

    def review(model, x):
        os.environ.setdefault("FIRST_PEAK", str(megabytes("VmHWM")))
        return loss_of(model, x)

    fit(transformer(24, width), torch.randn(1, 2, width), Compute("cpu", shard=True), folder, review=review, **options)
    return float(os.environ["FIRST_PEAK"])


def meta_start(width, folder):
    return meta_until_first_step(width, folder)


def meta_resume(width, folder):
    return meta_until_first_step(width, folder, until=4)


def meta_from_file(width, folder):
    return meta_until_first_step(width, f"{folder}-warm", until=1, start_from=f"{folder}.safetensors")


def activations(width, recompute):
    """From the start of the second step's forward pass to the end of its backward pass, without the gradients."""
    model, readings = transformer(12, width // 8, "cpu"), []

    def review(model, x):
        before = reset_peak()
        loss = loss_of(model, x)
        torch.autograd.backward(loss, inputs=[x])
        readings.append(megabytes("VmHWM") - before)
        return model[0].norm1.weight.sum()

    fit(model, torch.randn(16, 256, width // 8, requires_grad=True), Compute("cpu", recompute=recompute), review=review)
    return readings[-1]


def kept(width, folder):
    return activations(width, False)


def recomputed(width, folder):
    return activations(width, True)


def work(name, width, folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    fit(transformer(2, 8), torch.randn(1, 2, 8), Compute("cpu", "bf16", shard=True), f"{folder}-{name}")  # the imports
    before = reset_peak()
    own = globals()[name](int(width), folder)
    readings = [None] * dist.get_world_size()
    dist.all_gather_object(readings, (megabytes("VmHWM") - before, own, before))
    if dist.get_rank() == 0:
        Path(f"{folder}.json").write_text(json.dumps(max(readings)))
    dist.destroy_process_group()


def measured(function, processes, width, folder):
    """The fullest rank's peak, what the function gave there, and its size before."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the resident size
    command = [*torchrun, f"--nproc-per-node={processes}", __file__, function.__name__, str(width), folder]
    subprocess.run(command, env=environment, check=True)
    return json.loads(Path(f"{folder}.json").read_text())


def size_of(model):
    return sum(each.numel() for each in model.parameters()) * 4 / 1e6


def bf16(width, folder):
    width //= 2
    hand, own = (measured(each, 2, width, folder)[0] for each in (bf16_by_hand, bf16_with_onward))
    buffer = 3 * size_of(transformer(12, width)) / 2
    print(f"bf16: {hand:.0f} MB by hand; onward {own:.0f} MB, which without its checkpoint buffer of {buffer:.0f} MB")
    print(f"      is {(own - buffer) / hand:.2f}x")


def meta(width, folder):
    whole = size_of(transformer(24, width))
    share, block = whole / 4, whole / 24
    print(f"meta: the weights are {whole:.0f} MB, a rank's share {share:.0f} MB and a block {block:.0f} MB")
    print(f"      weights, gradients and moments, the buffer and two blocks make {7 * share + 2 * block:.0f} MB")
    save_file(transformer(24, width, "cpu").state_dict(), f"{folder}.safetensors")
    for each in (meta_start, meta_resume, meta_from_file):
        peak, at_first_step, before = measured(each, 4, width, folder)
        print(f"      {each.__name__}: {at_first_step - before:.0f} MB until the first step, {peak:.0f} MB in all")


def recompute(width, folder):
    without, with_it = (measured(each, 1, width, folder)[1] for each in (kept, recomputed))
    print(f"recompute: {with_it:.0f} MB of activations, against {without:.0f} MB: {with_it / without:.2f}x")


def main():
    if "RANK" in os.environ:
        work(*sys.argv[1:])
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["bf16", "meta", "recompute"])
    parser.add_argument("--width", type=int, default=1024)
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            {"bf16": bf16, "meta": meta, "recompute": recompute}[name](options.width, f"{folder}/run")


if __name__ == "__main__":
    main()
