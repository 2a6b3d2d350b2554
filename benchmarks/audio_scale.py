"""Time and memory of the audio recipe's data, on copies of FSDD.

    python benchmarks/audio_scale.py DATA [--times 1 10]

DATA holds fsdd/manifest.csv. Each measurement is a process of its own; memory is its peak above that of the imports.
"""

import argparse
import csv
import multiprocessing
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def copied(fsdd, folder, times):
    """A manifest without a split column, so that drawing the splits is measured too."""
    with (fsdd / "manifest.csv").open() as file:
        rows = list(csv.DictReader(file))
    with (folder / "manifest.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "label", "speaker"])
        for copy in range(times):
            shutil.copytree(fsdd / "recordings", folder / str(copy) / "recordings", copy_function=shutil.copyfile)
            (folder / str(copy) / "recordings").chmod(0o700)
            table.writerows([f"{copy}/{row['path']}", row["label"], row["speaker"]] for row in rows)
    return folder / "manifest.csv"


def measure(manifest, cache):
    import soundfile  # noqa: F401
    import torch._dynamo  # noqa: F401  (an optimizer imports it)

    from onward.recipes.audio import audio

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    base, began, cpu = peak(), time.perf_counter(), time.process_time()
    batches = audio(manifest, cache=cache).data()
    prepared, cpu = time.perf_counter(), time.process_time() - cpu
    for _ in batches:
        pass
    return prepared - began, cpu, time.perf_counter() - prepared, peak() - base


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    options = parser.parse_args()
    print("| Size | Cache | Preparing | Its CPU time | Loading an epoch | Peak memory | Cache size |")
    print("|---|---|---|---|---|---|---|")
    for times in options.times:
        with tempfile.TemporaryDirectory() as scratch:
            manifest, cache = copied(options.data / "fsdd", Path(scratch), times), Path(scratch, "cache")
            for state in ("empty", "filled"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    wall, cpu, epoch, memory = pool.submit(measure, manifest, cache).result()
                size = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) / 2**20
                times_taken = f"{wall:.1f} s | {cpu:.1f} s | {epoch:.1f} s"
                print(f"| {times}x | {state} | {times_taken} | {memory:.0f} MiB | {size:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
