"""Reads runs at URLs without onward's help, and kills trainers on machines that lose their disk."""

import json
import os
import random
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import fsspec

import onward
from tests.support import crashing, processes


def keys_at(url):
    file_system, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
    return file_system, root, {path.removeprefix(f"{root}/") for path in file_system.find(root)} - {".lock"}


def index_at(url):
    file_system, root, _ = keys_at(url)
    return json.loads(file_system.cat_file(f"{root}/mirror.json"))


def steps_at(url):
    return sorted(
        int(key[17:25]) for key in keys_at(url)[2] if re.fullmatch(r"checkpoints/step-\d+/manifest.json", key)
    )


def files_at(url):
    """Gives the key of each file of each checkpoint, by its path in a run folder, as docs/buckets.md has the layout."""
    (file_system, root, keys), places = keys_at(url), {}
    for folder in (f"checkpoints/step-{step:08d}" for step in steps_at(url)):
        places[f"{folder}/manifest.json"] = f"{folder}/manifest.json"
        for name, sha in json.loads(file_system.cat_file(f"{root}/{folder}/manifest.json"))["files"].items():
            options = [f"shared/{sha}.safetensors", f"{folder}/{name}.{sha[:12]}", f"{folder}/{name}"]
            places[f"{folder}/{name}"] = next((key for key in options if key in keys), None)
    return places


def download(url, folder):
    """Makes an ordinary run folder of it."""
    file_system, root, keys = keys_at(url)
    places = {key: key for key in keys if not key.startswith(("checkpoints/", "shared/", "mirror.json"))}
    for name, key in (places | files_at(url)).items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(file_system.cat_file(f"{root}/{key}"))
    return Path(folder)


def stray_keys(url):
    """The files of checkpoints that no manifest names, but for one copy of the log in each."""
    stray = {key for key in keys_at(url)[2] if re.match(r"checkpoints/step|shared/.*tensors", key)}
    logs = {key.partition("lines-")[0]: key for key in stray if "/lines-" in key and int(key[17:25]) in steps_at(url)}
    return stray - {*files_at(url).values(), *logs.values()}


class Paced(onward.Hook):
    """Or a tiny job would be over before its first upload."""

    def after_step(self, trainer):
        time.sleep(0.03)


def train(job, url, environment, kill_at_write=None, delay=0.0):
    """Runs in the child. It kills itself some seconds after its n-th write to S3 has set out."""
    from s3fs import S3FileSystem

    os.environ.update(environment)
    call, writes = S3FileSystem._call_s3, []

    async def counting(self, method, *arguments, **keywords):
        if not method.startswith(("get", "head", "list")):
            writes.append(method)
            if len(writes) == kill_at_write:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return await call(self, method, *arguments, **keywords)

    S3FileSystem._call_s3 = counting
    trainer = crashing.JOBS[job]()
    trainer.hooks.append(Paced())
    trainer.fit(url, progress=False)


def kill_until_done(job, url, server, scratch, seed, most=500):
    """Each start is on an empty disk, and the first `most` are killed during uploads. Gives the number of kills."""
    draw, cache, output = random.Random(seed), Path(scratch, "cache"), Path(scratch, "output.txt")
    environment, newest = server.environment | {"ONWARD_CACHE": str(cache)}, -1
    for kills in range(most + 1):
        shutil.rmtree(cache, ignore_errors=True)
        when = (draw.randint(1, 12 + 2 * kills), draw.uniform(0, 0.01)) if kills < most else ()
        code = processes.run(train, job, url, environment, *when, output=output)
        if code == 0:
            return kills
        assert code == -signal.SIGKILL, f"exit code {code}:\n{output.read_text()[-3000:]}"
        before, newest = newest, max(steps_at(url), default=-1)
        assert newest >= before, "the bucket has lost a checkpoint"
    raise AssertionError("the run never finished")
