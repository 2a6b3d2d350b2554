"""Time per step on a GPU over that of a hand-written loop with default AdamW, as a Markdown table.

    make gpu
    python benchmarks/gpu [--only MLP LSTM ...] [--rounds 3] [--steps N] [--device cpu]

Batches are pinned and in memory, so no loader's cost is in it. The clock is read with the device drained, after 20
steps and at the end. The MLP's stretch includes two of the comparisons that a graph gets now and then; the others' end
before the first. Memory is the peak that torch has reserved, with `capture` over `tune` alone.
"""

import argparse
import gc
import logging
import statistics
import tempfile
import warnings
from functools import partial
from time import perf_counter

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins.environments import LightningEnvironment
from models import JOBS

import onward

WARM_UP = 20


def loss_of(model, inputs, targets):
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


class Stopwatch(onward.Hook):
    def __init__(self, steps, device):
        self.steps, self.device, self.times = steps, device, []

    def at(self, step):
        if step in (WARM_UP, WARM_UP + self.steps):
            if self.device == "cuda":
                torch.cuda.synchronize()
            self.times.append(perf_counter())

    def before_step(self, trainer):
        self.at(trainer.step)


def by_hand(model, optimizer, batches, bf16, watch):
    for step, batch in enumerate(batches):
        watch.at(step)
        optimizer.zero_grad()
        with torch.autocast(watch.device, torch.bfloat16, enabled=bf16):
            loss = loss_of(model, *(each.to(watch.device, non_blocking=True) for each in batch))
        loss.backward()
        optimizer.step()


def with_lightning(model, optimizer, batches, bf16, watch):
    class Module(lightning.LightningModule):
        def training_step(self, batch, number):
            watch.at(number)
            return loss_of(self.model, *batch)

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    options = {"precision": "bf16-mixed" if bf16 else "32-true", "barebones": True, "plugins": LightningEnvironment()}
    trainer = lightning.Trainer(accelerator=watch.device, devices=1, max_steps=len(batches), **options)
    trainer.fit(module, iter(batches))


def with_onward(model, optimizer, batches, bf16, watch, **options):
    objective = onward.Objective(lambda model, batch, ctx: onward.Review(loss_of(model, *batch)), optimizer)
    compute = onward.Compute(watch.device, "bf16" if bf16 else None, **options)
    trainer = onward.Trainer(model, objective, batches, until="1 epoch", hooks=[watch], compute=compute)
    with tempfile.TemporaryDirectory() as folder:
        trainer.fit(folder, progress=False)


LOOPS = {
    "By hand": by_hand,
    "Lightning": with_lightning,
    "Defaults": with_onward,
    "`deterministic=False`": partial(with_onward, deterministic=False),
    "`tune`": partial(with_onward, tune=True),
    "`tune`, `capture`": partial(with_onward, tune=True, capture=True),
    "The same, not deterministic": partial(with_onward, tune=True, capture=True, deterministic=False),
}


def measure(job, loop, steps, device):
    """Seconds a step, and peak bytes."""
    on_cuda = device == "cuda"
    gc.collect()
    if on_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    with torch.device(device):
        model = job.model()
    some = [tuple(each.pin_memory() if on_cuda else each for each in job.batch()) for _ in range(8)]
    batches, watch = [some[step % 8] for step in range(WARM_UP + steps + 1)], Stopwatch(steps, device)
    loop(model, torch.optim.AdamW(model.parameters(), 1e-4), batches, job.bf16, watch)
    began, ended = watch.times
    return (ended - began) / steps, torch.cuda.max_memory_reserved() if on_cuda else float("nan")


def row(name, options):
    job, results = JOBS[name], {title: [] for title in LOOPS}
    for _ in range(1 if name == "GPT-160M" else options.rounds):  # each of its runs saves 2 GB
        for title, loop in LOOPS.items():
            results[title].append(measure(job, loop, options.steps or job.steps, options.device))
    seconds = {title: statistics.median(time for time, _ in each) for title, each in results.items()}
    hand, memory = seconds.pop("By hand"), results["`tune`, `capture`"][-1][1] / results["`tune`"][-1][1]
    return [name, f"{1e3 * hand:.2f} ms", *(f"{each / hand:.2f}" for each in seconds.values()), f"{memory:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="timed steps, in place of each model's own number")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the benchmark itself")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*not exact: deterministic kernels are turned off")
    header = ["Model", *LOOPS, "Memory"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for name in options.only:
        print("| " + " | ".join(row(name, options)) + " |", flush=True)
    print(f"\n{torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}, torch {torch.__version__}.")


if __name__ == "__main__":
    main()
