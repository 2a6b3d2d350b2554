"""A real S3 server on loopback, for tests and benchmarks: SeaweedFS, whose `weed` must be on the PATH.

    with S3Server(folder) as server:
        os.environ.update(server.environment)
        trainer.fit(server.url("run"))

In tests, the fixture `s3` gives one that they all share, with its environment set.
"""

import ctypes
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

BUCKET = "runs"
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def is_installed():
    return shutil.which("weed") is not None and find_spec("s3fs") is not None


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _die_with_parent():
    """So that a test run that is killed leaves no server behind."""
    if _LIBC is not None:
        _LIBC.prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


class S3Server:
    """What it has acknowledged survives `kill`. After `start` it has the same address, keys and content.

    Attributes:
        environment: The variables that lead a client to this server, and nowhere else.
    """

    def __init__(self, folder):
        self._folder, self._ports = Path(folder), dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self._process = None
        self.key, self.secret = f"KEY{secrets.token_hex(6)}", secrets.token_hex(16)
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "3",  # a new server fails a request now and then, and a dead one must not take long
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        self._sockets = tempfile.mkdtemp()  # their paths must be short
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._sockets)

    def url(self, name="run"):
        """A new one at each call."""
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/{name}"

    def file_system(self):
        import s3fs

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        options = {"use_listings_cache": False, "skip_instance_cache": True}
        config = {"retries": {"total_max_attempts": 1}, "proxies": {}, "region_name": "us-east-1"}
        return s3fs.S3FileSystem(
            key=self.key, secret=self.secret, endpoint_url=self.endpoint, config_kwargs=config, **options
        )

    def start(self):
        """Returns once it takes writes."""
        self._folder.mkdir(parents=True, exist_ok=True)
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *("weed", "server", f"-dir={self._folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.electionTimeout=500ms", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=100", "-volume.preStopSeconds=0", "-volume.minFreeSpace=100MiB"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.iam=false"),
            *(f"-{part}.localSocket={self._sockets}/{part}" for part in ("filer", "s3")),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        with (self._folder / "log.txt").open("ab") as log:
            self._process = subprocess.Popen(
                command, cwd=self._folder, stdout=log, stderr=log, preexec_fn=_die_with_parent
            )
        file_system, deadline = self.file_system(), time.monotonic() + 180
        while True:
            try:
                return file_system.pipe_file(f"{BUCKET}/ready", bytes(2**16))  # which also makes the bucket
            except Exception:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"weed did not start; see {self._folder}/log.txt") from None
                time.sleep(0.2)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
