"""Starting, resuming and reading on a mix, the index of `packed`, and what large iterables cost (Linux).

    python benchmarks/corpora.py [--only NAME ...] [--small]

Each figure that involves memory comes from a process of its own. With --cpu-time the clock is the process's own, which
other load disturbs less.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, SubsetRandomSampler

from onward import Compute, Hook, Objective, Review, Trainer, mixed, packed

WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter


def seconds(function):
    began = clock()
    function()
    return clock() - began


def medians(*functions, repeats=7):
    """They take turns, so that a change in the machine's load meets all alike."""
    rounds = [[seconds(function) for function in functions] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def megabytes(file, field):
    return int(Path("/proc/self", file).read_text().partition(f"{field}:")[2].split()[0]) / 1000


def peak_megabytes():
    return megabytes("status", "VmHWM")


def private_megabytes():
    return megabytes("smaps_rollup", "Private_Dirty")


def apart(function, *arguments):
    """Calls a function of this file in a new process."""
    flags = ["--call", json.dumps([function.__name__, *arguments]), *({"--cpu-time"} & set(sys.argv))]
    return json.loads(subprocess.run([sys.executable, __file__, *flags], stdout=subprocess.PIPE, check=True).stdout)


def trainer(data, steps, **options):
    model = nn.Linear(1, 1)
    objective = Objective(lambda model, batch, ctx: Review(model.bias.sum()), torch.optim.SGD(model.parameters()))
    return Trainer(model, objective, data, until=f"{steps} steps", seed=0, compute=Compute("cpu"), **options)


def virtual_mix(size):
    return mixed({name: range(int(share * size)) for name, share in WEIGHTS.items()}, WEIGHTS, size=size)


def fit_anew(data, steps):
    with tempfile.TemporaryDirectory() as folder:
        trainer(data, steps).fit(folder, progress=False)


def first_step(size):
    fit_anew([torch.ones(1)], 1)  # for the imports
    return seconds(lambda: fit_anew(DataLoader(virtual_mix(size), 10), 1)), peak_megabytes()


def starting(small):
    (few, little), (many, much) = (apart(first_step, size) for size in (10**4, 10**12))
    return f"a run on 1e12 samples takes {many - few:+.3f} s and {much - little:+.1f} MB over one on 1e4"


def resuming(small):
    """A run's place in its data is moved to each sample, since training up to 1e9 would take days."""

    class Moves(Hook):
        def __init__(self, sample):
            self.sample = sample

        def after_step(self, trainer):
            if trainer.step == 1:
                trainer._fit_state.run._training.stream.readers[0].position.batch = self.sample // 10

    class Confirms(Moves):
        def after_batch(self, trainer, batch, review, split):
            assert batch[0] == trainer.data.dataset[self.sample]

    def resume(sample):
        trainer(DataLoader(virtual_mix(10**12), 10), 2, hooks=[Confirms(sample)]).fit(
            copies[sample].pop(), progress=False
        )

    with tempfile.TemporaryDirectory() as folder:
        copies = {}
        for sample in (10, 10**9):
            first = Path(folder, str(sample))
            trainer(DataLoader(virtual_mix(10**12), 10), 1, hooks=[Moves(sample)]).fit(first, progress=False)
            copies[sample] = [shutil.copytree(first, f"{first}-{number}") for number in range(15)]
        early, late = medians(lambda: resume(10), lambda: resume(10**9), repeats=15)
    return f"at sample 1e9 it takes {late / early:.2f}x the time at sample 10 ({1000 * early:.0f} ms)"


class Rows(Dataset):
    def __init__(self, length):
        self.tokens = torch.randint(50_000, (length, 1024))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return self.tokens[index]


def epoch(small):
    size = 5000 if small else 100_000
    sources = {name: Rows(int(share * size)) for name, share in WEIGHTS.items()}
    plain, ours = medians(
        lambda: deque(DataLoader(ConcatDataset(sources.values()), 32, shuffle=True), maxlen=0),
        lambda: deque(DataLoader(mixed(sources, WEIGHTS, size=size), 32), maxlen=0),
    )
    return f"{ours / plain:.2f}x a DataLoader that shuffles a ConcatDataset ({1e6 * plain / size:.1f} us a sample)"


def random_access(small):
    mix, positions = virtual_mix(10**12), random.sample(range(10**12), 10_000)
    (spent,) = medians(lambda: [mix[position] for position in positions])
    return f"{1e6 * spent / len(positions):.1f} us for a sample at a random position among 1e12"


def worker_memory(_):
    """In a worker, once it has read a batch from all over the index."""
    return private_megabytes()


def index_of(folder):
    import datasets

    documents = datasets.load_from_disk(folder)
    deque(packed(documents.select(range(9999)), 64), maxlen=0)  # for the imports
    before, began = private_megabytes(), clock()
    windows = packed(documents, 64, separator=0)
    spent, size = clock() - began, private_megabytes() - before

    def in_worker(dataset):
        everywhere = [list(range(0, len(dataset), len(dataset) // 200))]
        return next(iter(DataLoader(dataset, batch_sampler=everywhere, num_workers=1, collate_fn=worker_memory)))

    return spent, size, in_worker(windows) - in_worker(packed(documents.select(range(9999)), 64, separator=0))


def index(small):
    import datasets
    import pyarrow as pa

    count = 10**6 if small else 10**7
    offsets = np.cumsum(np.random.default_rng(0).integers(0, 12, count + 1), dtype=np.int32)
    column = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint16))
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        datasets.Dataset(pa.table({"input_ids": column}), fingerprint="random").save_to_disk(folder)
        spent, size, in_worker = apart(index_of, folder)
    return (
        f"{1e6 * size / count:.1f} bytes for each of {count:,} Arrow documents, in {spent:.2f} s; "
        f"a worker adds {1e6 * in_worker / count:.2f}"
    )


class Stateless(IterableDataset):
    def __init__(self):
        self.buffer = [list(range(row, row + 128)) for row in range(2000)]

    def __iter__(self):
        while True:
            yield torch.tensor(random.choice(self.buffer))


class Buffered(Stateless):
    def state_dict(self):
        return {"buffer": self.buffer}

    def load_state_dict(self, state):
        self.buffer = state["buffer"]


def step_seconds(data, steps):
    """Without the start, and without the saves at both ends."""

    class Times(Hook):
        def before_step(self, trainer):
            marks.append(clock())

    marks = []
    trainer(data, steps, hooks=[Times()]).fit(progress=False)
    return (marks[-1] - marks[1]) / (len(marks) - 2)


def large_state(small):
    plain, ours = (step_seconds(kind(), 500 if small else 5000) for kind in (Stateless, Buffered))
    return f"{1000 * ours:.2f} ms a step with a state of 2,000 x 128 tokens, and {1000 * plain:.2f} ms without"


def subset_start(count, by_hand):
    fit_anew([torch.ones(1)], 1)
    loader = DataLoader(range(count), 32, sampler=SubsetRandomSampler(list(range(count))))
    before = peak_megabytes()
    return seconds(lambda: next(iter(loader)) if by_hand else fit_anew(loader, 1)), peak_megabytes() - before


def subset_sampler(small):
    count = 10**6 if small else 10**7
    ours, torchs = (apart(subset_start, count, by_hand) for by_hand in (False, True))
    return (
        f"over {count:,} indices, a run of one step and two saves takes {ours[0]:.2f} s and {ours[1]:.0f} MB; "
        f"torch's first batch {torchs[0]:.2f} s and {torchs[1]:.0f} MB"
    )


def main():
    benchmarks = [starting, resuming, epoch, random_access, index, large_state, subset_sampler]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[each.__name__ for each in benchmarks])
    parser.add_argument("--small", action="store_true", help="only to see that they work")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.call:
        print(json.dumps(globals()[options.call[0]](*options.call[1:])))
        return
    for benchmark in benchmarks:
        if benchmark.__name__ in (options.only or [benchmark.__name__]):
            print(f"{benchmark.__name__}: {benchmark(options.small)}", flush=True)


if __name__ == "__main__":
    main()
