"""The Energy hook on the real codecarbon, with every way to the network blocked."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

# An audit hook cannot be taken out again, and has to be there before codecarbon is imported: hence a process.
SCRIPT = """
import json, socket, sys, time

attempts = []

def guard(event, arguments):
    if event.startswith(("socket.connect", "socket.send", "socket.getaddrinfo", "socket.gethostby", "socket.getname")):
        attempts.append(f"{event} {arguments[-1]}")
        raise PermissionError("the network is closed to this test")

assert "codecarbon" not in sys.modules
sys.addaudithook(guard)
try:
    socket.create_connection(("127.0.0.1", int(sys.argv[1])))
except PermissionError:
    guarded, attempts[:] = True, []

import threading
import onward
from tests.support import Crash, CrashAt, walker

class Slow(onward.Hook):
    def after_step(self, trainer):
        time.sleep(0.06)  # codecarbon measures at most every 0.05 s

def make(*more):
    return walker("6 steps", hooks=[onward.Energy("gbr", every="0 s"), Slow(), *more], save_every="2 steps")

try:
    make(CrashAt(5)).fit("run", progress=False)
except Crash:
    pass
trainer = make()
trainer.fit("run", progress=False)
walker("6 steps").fit("plain", progress=False)
findings = len(make().check().findings)
errors = []
try:
    onward.Energy("Germany")
except onward.UsageError as error:
    errors.append(str(error))
sys.modules["codecarbon"] = None
try:
    onward.Energy("DEU")
except onward.UsageError as error:
    errors.append(str(error))
threads = [each.name for each in threading.enumerate() if "codecarbon" in each.name]
kwh = trainer.hooks[0].kwh
print(json.dumps({name: globals()[name] for name in ("guarded", "attempts", "findings", "errors", "threads", "kwh")}))
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """One process, whose config file and environment ask for every upload that codecarbon knows."""
    folder = tmp_path_factory.mktemp("energy")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        asked = {
            "output_methods": "csv,api,prometheus",
            "save_to_api": "true",
            "save_to_prometheus": "true",
            "api_endpoint": url,
            "emissions_endpoint": url,
            "prometheus_url": url,
            "api_call_interval": "1",
            "live_output_file": "auto",
            "output_dir": "missing",
        }
        settings = "".join(f"{name} = {value}\n" for name, value in asked.items())
        (folder / ".codecarbon.config").write_text("[codecarbon]\n" + settings)
        environment = os.environ | {f"CODECARBON_{name.upper()}": value for name, value in asked.items()}
        environment |= {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", SCRIPT, str(port)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has called
            server.accept()
    assert done.returncode == 0, done.stderr
    timings = [json.loads(line) for line in (folder / "run/timings.jsonl").read_text().splitlines()]
    return json.loads(done.stdout) | {"folder": folder, "timings": timings, "stderr": done.stderr}


def test_no_attempt_on_the_network_and_nothing_left_behind(outcome):
    assert outcome["guarded"]
    assert outcome["attempts"] == []
    assert outcome["threads"] == []
    assert "codecarbon" not in outcome["stderr"]
    assert {path.name for path in outcome["folder"].iterdir()} - {".cache"} == {".codecarbon.config", "plain", "run"}


def test_sums_go_on_over_a_restart_with_the_lost_step(outcome):
    lines = [line for line in outcome["timings"] if line.get("event") == "energy"]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 5, 5, 6, 6]
    energy = [line["kwh"] for line in lines]
    assert energy == sorted(energy)
    assert 0 < energy[4] < energy[6] < energy[7] <= energy[8] == outcome["kwh"]


def test_emissions_follow_the_grid_of_the_country(outcome):
    from importlib.metadata import distribution

    table = distribution("codecarbon").locate_file("codecarbon/data/private_infra/global_energy_mix.json")
    grams = json.loads(Path(table).read_text(encoding="utf-8"))["GBR"]["carbon_intensity"]
    last = outcome["timings"][-1]
    assert last["kg_co2"] == pytest.approx(last["kwh"] * grams / 1000)


def test_metrics_do_not_depend_on_it(outcome):
    folder = outcome["folder"]
    assert (folder / "run/metrics.jsonl").read_bytes() == (folder / "plain/metrics.jsonl").read_bytes()
    assert outcome["findings"] == 0


def test_errors(outcome):
    country, extra = outcome["errors"]
    assert "'GERMANY' is not among the three-letter codes" in country
    assert "'.[energy]'" in extra
