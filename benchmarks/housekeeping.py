"""Seeded sequences of kills, changes of machine and housekeeping on a run in a bucket. None may lose anything.

    python benchmarks/housekeeping.py [--file 1000] [--s3 50] [--first-seed 0]

tests/support/housekeeping.py has the operations, and what is asked of each start and of the end. `--s3` needs
SeaweedFS's `weed` on the PATH. The folders of a sequence that fails are kept.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def report(place, ends, events, failures):
    print(f"{place}: {ends.total() + len(failures)} sequences, {len(failures)} lost something")
    print(*(f"  {count:5} end with: {end}" for end, count in ends.most_common()), sep="\n")
    print("  " + ", ".join(f"{count} {event}" for event, count in events.most_common()), flush=True)
    return failures


def main():
    from tests.support.housekeeping import play
    from tests.support.s3 import S3Server

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--file", type=int, default=1000)
    parser.add_argument("--s3", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    scratch, first, failures = Path(tempfile.mkdtemp(prefix="onward-housekeeping-")), options.first_seed, []
    if options.file:
        seeds = range(first, first := first + options.file)
        failures += report("file://", *play(seeds, lambda folder: f"file://{folder}/drive/run", scratch / "file"))
    if options.s3:
        with S3Server(scratch / "server") as server:
            os.environ.update(server.environment)
            failures += report("s3://", *play(range(first, first + options.s3), lambda _: server.url(), scratch / "s3"))
    if failures:
        raise SystemExit(f"see {scratch}")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
