"""What `from_transformers` costs beside `trainer.train()`: in a step, and from a SIGTERM to the first new step.

    python benchmarks/from_transformers.py [tiny] [distilbert] [restart] [--cpu] [--rounds 15] [--late 5000]

`tiny` and `distilbert` have two processes take turns, and give the median of the paired ratios. The models have random
weights. `restart` uses real processes, early and late in an epoch; the trainer by itself has `enable_jit_checkpoint`
and `resume_from_checkpoint`, and trains on for 3 s after the signal. `--cpu` counts a step's CPU time, for a busy
machine.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

TINY = {"vocab_size": 100, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 16}
# The config's sizes, the batch's, the steps of each turn, and the target.
JOBS = {"tiny": (TINY, (8, 16), 10, 0.8), "distilbert": ({}, (4, 32), 1, 1.0)}
EARLY = 50


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows, length):
        self.tokens = torch.randint(1, 100, (rows, length))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "labels": index % 2}


class AtEachStep(transformers.TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_end(self, args, state, control, **_):
        self.function(state.global_step)


def built(folder, sizes, batch, steps, at_each_step, **arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(f"{folder}/output", batch[0], 1, **quiet, **arguments)
    trainer = transformers.Trainer(model, args, train_dataset=Rows(steps * batch[0], batch[1]))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(AtEachStep(at_each_step))
    return trainer


def fit(trainer, folder):
    import onward

    onward.from_transformers(trainer).fit(f"{folder}/run", progress=False)


def take_turns(job, ours, clock, rounds, pipe):
    """Takes some steps whenever it is told to, and sends back their time."""
    sizes, batch, turn, _ = JOBS[job]
    began = clock()

    def at_each_step(step):
        nonlocal began
        if step % turn == 0:
            pipe.send((clock() - began) / turn)
            pipe.recv()
            began = clock()

    with tempfile.TemporaryDirectory() as folder:
        trainer = built(folder, sizes, batch, turn * (rounds + 2), at_each_step)
        fit(trainer, folder) if ours else trainer.train()


def time_steps(job, clock, rounds):
    pipes, processes = [], []
    for ours in (False, True):
        pipe, theirs = multiprocessing.Pipe()
        processes.append(
            multiprocessing.get_context("fork").Process(target=take_turns, args=(job, ours, clock, rounds, theirs))
        )
        processes[-1].start()
        theirs.close()
        pipe.recv()  # its first turn is a warm-up, and so is the next
        pipes.append(pipe)

    def turn_of(pipe):
        pipe.send(None)
        return pipe.recv()

    pairs = [list(map(turn_of, pipes)) for _ in range(rounds + 1)][1:]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
    low, ratio, high = statistics.quantiles([ours / own for own, ours in pairs], n=4, method="inclusive")
    own = 1000 * statistics.median(own for own, _ in pairs)
    print(f"a step, {job}: {own:.1f} ms by itself; {ratio:.3f}x ({low:.3f} to {high:.3f}); target {JOBS[job][3]}x")


def one_start(folder, ours, pause_at, steps):
    """Prints when it had built its trainer, when its first step was done, and when it sent itself SIGTERM."""
    marks = os.environ  # in a dict they would be state, and come back at the next start

    def at_each_step(step):
        marks.setdefault("first", str(time.time()))
        if step >= pause_at and "signal" not in marks:
            marks["signal"] = "sent"
            print(ready, marks["first"], time.time(), flush=True)
            os.kill(os.getpid(), signal.SIGTERM)

    trainer = built(folder, TINY | {"n_layers": 0}, (8, 16), steps, at_each_step, enable_jit_checkpoint=not ours)
    ready = time.time()
    fit(trainer, folder) if ours else trainer.train(get_last_checkpoint(f"{folder}/output"))


def time_restarts(late, rounds):
    """Each start pauses again at once, so all lie close together in the epoch."""
    found = {}
    for pause_at in (EARLY, late):
        for ours in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                command = [
                    sys.executable,
                    __file__,
                    "--start",
                    folder,
                    str(int(ours)),
                    str(pause_at),
                    str(late + 20_000),
                ]
                outputs = [subprocess.run(command, capture_output=True, text=True) for _ in range(1 + rounds)]
            starts = [list(map(float, output.stdout.splitlines()[0].split())) for output in outputs]
            whole = statistics.median(after[1] - before[2] for before, after in pairwise(starts))
            found[pause_at, ours] = whole, statistics.median(first - ready for ready, first, _ in starts[1:])
        (own, own_part), (ours, our_part) = found[pause_at, False], found[pause_at, True]
        print(
            f"from SIGTERM to the first new step, at step {pause_at}: {own:.1f} s by itself; {ours / own:.2f}x; target "
            f"below 1. Of that, from the call of train or fit: {own_part:.2f} s and {our_part:.2f} s"
        )
    print(f"at step {late} over step {EARLY}: {found[late, True][0] / found[EARLY, True][0]:.2f}x; target 1.0x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*JOBS, "restart"])
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--late", type=int, default=5000)
    parser.add_argument("--start", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        return one_start(options.start[0], *map(int, options.start[1:]))
    clock = time.thread_time if options.cpu else time.perf_counter
    for part in options.parts:
        if part == "restart":
            time_restarts(options.late, options.restarts)
        else:
            time_steps(part, clock, options.rounds * (4 if part == "tiny" else 1))
    return None


if __name__ == "__main__":
    main()
