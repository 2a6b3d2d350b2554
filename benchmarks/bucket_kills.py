"""SIGKILL during uploads to a real S3 server, a restart on an empty disk, and a comparison with an unbroken run.

    python benchmarks/bucket_kills.py [--kills 200] [--server-kills 3]

It needs SeaweedFS's `weed` on the PATH. The jobs of tests/support/crashing.py take turns. In the first runs it is the
server that is killed, at a random moment of an upload, and started again. Weights, optimizer state, averages and
metrics.jsonl are compared byte for byte.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

JOBS = ["plain", "steered", "rolling_back", "curriculum", "frozen_base"]


def with_server_killed(job, url, server, scratch, seed):
    """The trainer must wait the outage out."""
    from tests.support import buckets, processes

    environment = server.environment | {"ONWARD_CACHE": str(scratch / "cache")}
    with processes.Job(buckets.train, job, url, environment, output=scratch / "output.txt") as trainer:
        processes.wait_until(lambda: "metrics.jsonl" in buckets.keys_at(url)[2])
        time.sleep(random.Random(seed).uniform(0, 0.1))
        server.kill()
        time.sleep(2)
        server.start()
        if trainer.wait(300) != 0:
            raise SystemExit(f"the trainer did not outlast the server's death; see {scratch}")
    return "tried again" in (scratch / "output.txt").read_text()


def main():
    from tests.support import buckets, crashing, outcome, processes
    from tests.support.s3 import S3Server

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--server-kills", type=int, default=3)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload([*processes.PRELOADED, "s3fs"])
    folder = Path(tempfile.mkdtemp(prefix="onward-bucket-kills-"))
    for job in JOBS:
        crashing.unbroken(job, folder / job)
    kills, outages, failed = 0, 0, []
    with S3Server(folder / "server") as server:
        os.environ.update(server.environment)
        for seed in count():
            if kills >= options.kills and seed >= options.server_kills:
                break
            job, url, scratch = JOBS[seed % len(JOBS)], server.url(), folder / f"run-{seed}"
            scratch.mkdir()
            if seed < options.server_kills:
                outages += with_server_killed(job, url, server, scratch, seed)
            else:
                kills += buckets.kill_until_done(job, url, server, scratch, seed)
            crashing.assert_restarts_agree(copy := buckets.download(url, scratch / "copy"))
            if outcome(copy) == outcome(folder / job):
                shutil.rmtree(scratch)
            else:
                failed.append(scratch)
            print(f"{kills} kills, {outages} outages, {seed + 1} runs finished, {len(failed)} different", flush=True)
    if failed:
        raise SystemExit(f"different from an unbroken run: {', '.join(map(str, failed))}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
