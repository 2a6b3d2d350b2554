"""Mixed faults under `onward train --restarts`: no run may be lost, stuck, or different from an unbroken one.

    python benchmarks/chaos.py [--faults 300] [--processes 1 3] [--places local s3] [--timeout 5] [--forked] [--loop]

The faults are those of tests/support/chaos.py: SIGKILL, SIGSTOP, SIGHUP, SIGTERM, a hung or killed loader worker, a
disk that is full for a while, and a damaged newest checkpoint or log. A pause is followed by the same command, at a URL
half of the time on an empty disk. `s3` needs SeaweedFS's `weed` on the PATH; `file` is a file:// URL.

Each restart is a new Python unless `--forked` is given. With `--folder` on a file system of under 256 MB, such as a
tmpfs, the disk is really filled. A hang that nobody has injected counts as a false alarm.
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import count, product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=300, help="in all")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--places", nargs="+", choices=["local", "s3", "file"], default=["local", "s3"])
    parser.add_argument("--timeout", type=int, default=5, help="seconds")
    parser.add_argument("--forked", action="store_true", help="fork each start from a process that has torch")
    parser.add_argument("--loop", action="store_true", help="a loop under onward.Run, in place of a trainer")
    parser.add_argument("--folder", help="where the runs go (default: a temporary folder)")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def campaign(folder, new_url, wanted, draw, **settings):
    """Gives what went wrong."""
    from tests.support import chaos

    folder.mkdir()
    unbroken = chaos.Chaos(folder / "unbroken", url=new_url(), **settings).run([])
    injected, recoveries, false_alarms, failed = Counter(), [], unbroken.hangs(), []
    for number in count(1):
        run = chaos.Chaos(folder / f"run-{number}", seed=draw.random(), url=new_url(), **settings)
        try:
            run.run(draw.choices(chaos.FAULTS, k=wanted - injected.total()))
            assert not (names := run.differences(unbroken.run_dir)), f"{run.run_dir} differs in {names}"
            false_alarms += max(0, run.hangs() - sum(map(run.injected.count, chaos.HANGS)))
            shutil.rmtree(run.run_dir)
        except AssertionError as error:
            failed.append(str(error))
        injected.update(run.injected)
        recoveries += run.recoveries
        print(f"{folder.name}: {injected.total()} faults in {number} runs, {len(failed)} failed", flush=True)
        if injected.total() >= wanted or not run.injected:
            break
    print(f"  faults: {dict(injected)}\n  false alarms: {false_alarms}")
    if beyond := [seconds - settings["timeout"] for seconds in recoveries]:
        print(
            f"  from a hang to training again, beyond the timeout: median {statistics.median(beyond):.1f} s, at most "
            f"{max(beyond):.1f} s; the first start-up took {unbroken.start_up:.1f} s",
            flush=True,
        )
    return failed


def main():
    from tests.support.s3 import S3Server

    options = arguments()
    folder = Path(tempfile.mkdtemp(prefix="onward-chaos-", dir=options.folder))
    draw, failed = random.Random(options.seed), []
    kinds = list(product(options.places, options.processes))
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        urls = {"local": lambda: None, "file": lambda: f"file://{tempfile.mkdtemp(dir=store)}/run"}
        if "s3" in options.places:
            server = stack.enter_context(S3Server(store))
            os.environ.update(server.environment)
            urls["s3"] = server.url
        for place, size in kinds:
            settings = {"size": size, "steps": 400, "timeout": options.timeout, "forked": options.forked}
            settings["loop"] = options.loop
            failed += campaign(folder / f"{place}-{size}", urls[place], options.faults // len(kinds), draw, **settings)
    if failed:
        raise SystemExit("\n".join(failed))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
