"""The long form of the crash harness: SIGKILL, restart, and compare with an unbroken run.

    python benchmarks/kills.py [--kills 1000] [--processes 1]

The jobs of tests/support/crashing.py take turns. Half of the kills fall at a random time, half just before a random
change to a file. Weights, optimizer state, averages and metrics.jsonl are compared byte for byte.
"""

import argparse
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def main():
    from tests.support import crashing, outcome

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    wanted, size = options.kills, options.processes
    folder = Path(tempfile.mkdtemp(prefix="onward-kills-"))
    jobs = (
        [job for job in crashing.JOBS if job != "sharded"]
        if size == 1
        else ["curriculum", "composed", "sharded", "corpus", *(["meta_in_groups"] if size % 2 == 0 else [])]
    )
    jobs += ["own_loop", "own_loop_stopping" if size == 1 else "own_loop_sharded"]
    seconds = {job: crashing.unbroken(job, folder / job, size)[0] for job in jobs}
    kills, runs, failed = dict.fromkeys(seconds, 0), 0, []
    for seed in count():
        if sum(kills.values()) >= wanted:
            break
        job = min(kills, key=kills.get)
        run_dir, runs = folder / f"{job}-{seed}", runs + 1
        kills[job] += crashing.kill_until_done(job, run_dir, seconds[job], seed, size)
        if outcome(run_dir) == outcome(folder / job):
            shutil.rmtree(run_dir)
        else:
            failed.append(run_dir)
        print(f"{sum(kills.values())} kills, {runs} runs finished, {len(failed)} different", flush=True)
    print("kills by job:", kills)
    if failed:
        raise SystemExit(f"different from an unbroken run: {', '.join(map(str, failed))}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
