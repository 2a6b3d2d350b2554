"""Mixed faults under `onward train --restarts`: no run may be lost, stuck, or different from an unbroken one.

    python benchmarks/chaos.py [--faults 300] [--processes 1 3] [--timeout 5] [--forked] [--folder DIR]

The faults are those of tests/support/chaos.py: SIGKILL, SIGSTOP, SIGHUP, SIGTERM, a hung or killed loader worker, a
disk that is full for a while, and a damaged newest checkpoint or log. A pause is followed by the same command. Each
restart is a new Python unless `--forked` is given. In a folder on a file system of under 256 MB, such as a tmpfs, the
disk is really filled. It also counts the hangs that nobody has injected, which are false alarms.
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=300, help="in all")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--timeout", type=int, default=5, help="seconds")
    parser.add_argument("--forked", action="store_true", help="fork each start from a process that has torch")
    parser.add_argument("--folder", help="where the runs go (default: a temporary folder)")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main():
    from tests.support import chaos

    options = arguments()
    folder = Path(tempfile.mkdtemp(prefix="onward-chaos-", dir=options.folder))
    draw, failed = random.Random(options.seed), []
    for size in options.processes:
        settings = {"size": size, "steps": 400, "timeout": options.timeout, "forked": options.forked}
        unbroken = chaos.Chaos(folder / f"unbroken-{size}", **settings).run([])
        wanted = options.faults // len(options.processes)
        injected, recoveries, false_alarms = Counter(), [], unbroken.hangs()
        for number in count():
            if injected.total() >= wanted:
                break
            run = chaos.Chaos(folder / f"run-{size}-{number}", seed=draw.random(), **settings)
            try:
                run.run(draw.choices(chaos.FAULTS, k=wanted - injected.total()))
                assert not (names := run.differences(unbroken.run_dir)), f"{run.run_dir} differs in {names}"
                false_alarms += max(0, run.hangs() - sum(map(run.injected.count, chaos.HANGS)))
                shutil.rmtree(run.run_dir)
            except AssertionError as error:
                failed.append(str(error))
            injected.update(run.injected)
            recoveries += run.recoveries
            print(f"{size} processes: {injected.total()} faults in {number + 1} runs, {len(failed)} failed", flush=True)
        print(f"  faults: {dict(injected)}\n  false alarms: {false_alarms}")
        if recoveries:
            beyond = [seconds - options.timeout for seconds in recoveries]
            print(
                f"  from a hang to training again, beyond the timeout: median {statistics.median(beyond):.1f} s, "
                f"at most {max(beyond):.1f} s, of which a start-up takes {unbroken.start_up:.1f} s"
            )
    if failed:
        raise SystemExit("\n".join(failed))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
