"""Schedulers, short jobs, and file systems without locks."""

import errno
import fcntl
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import OnwardError, StoreError
from onward.compute import cores
from onward.compute.distributed import launch
from onward.data import workers
from onward.runs import lock
from onward.tools.report.page import write_report
from onward.tools.status import show_table, statuses
from tests.support import Noisy, assert_same_run, checkpoint_steps, classifier, crashing, processes, walker
from tests.support.cli import named, small


def hung_up(run_dir, ignored):
    if ignored:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    data = DataLoader(Noisy(), 8, num_workers=1)
    classifier(data=data, hooks=[crashing.At(lambda: os.killpg(0, signal.SIGHUP), 7)]).fit(run_dir, progress=False)


@pytest.mark.parametrize(("ignored", "status", "saved"), [(False, 129, 7), (True, 0, 15)])
def test_sighup_is_a_pause_unless_it_is_ignored(ignored, status, saved, run_dir):
    assert processes.run(hung_up, run_dir, ignored) == status
    assert checkpoint_steps(run_dir)[-1] == saved


def short_job(run_dir, steps, save_every=None):
    class Preempt(onward.Hook):
        def start(self, trainer):
            self.last = trainer.step + steps

        def after_step(self, trainer):
            if trainer.step == self.last:
                trainer.weights("last")  # waits for a save in progress
                os.kill(os.getpid(), signal.SIGKILL)

    classifier("60 steps", validate=None, hooks=[Preempt()], save_every=save_every).fit(run_dir, progress=False)


@pytest.mark.parametrize(("save_every", "warnings"), [(None, 0), ("5 min", 4)])
def test_jobs_that_are_killed_before_a_regular_save_still_finish(save_every, warnings, run_dir, tmp_path):
    reached = []
    while processes.run(short_job, run_dir, 20, save_every, output=tmp_path / "output") and len(reached) < 8:
        reached.append(checkpoint_steps(run_dir)[-1])
    assert reached == [0, 18, 36, 54]
    assert (tmp_path / "output").read_text().count("OnwardWarning: the last start was cut off") == warnings
    short_job(tmp_path / "unbroken", 99)
    assert_same_run(tmp_path / "unbroken", run_dir)


def no_flock(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def on_lustre(host, function, *arguments):
    fcntl.flock, socket.gethostname = no_flock, lambda: host
    function(*arguments)


def stopping(run_dir, number):
    hooks = [crashing.At(lambda: (trainer.weights("last"), os.kill(os.getpid(), number)), 6)] if number else []
    trainer = classifier(hooks=hooks, save_every=5)
    try:
        trainer.fit(run_dir, progress=False)
    except StoreError as error:
        sys.exit(42 if "taken over" in str(error) else 1)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGSTOP, 42)], ids=str)
def test_without_flock_a_run_resumes_on_another_host_and_an_older_trainer_stops(number, status, run_dir, tmp_path):
    with processes.Job(on_lustre, "first", stopping, run_dir, number) as older:
        if number == signal.SIGSTOP:
            processes.wait_until(lambda: ") T " in Path(f"/proc/{older.pid}/stat").read_text())
        else:
            assert older.wait() == status
        assert processes.run(on_lustre, "second", stopping, run_dir, None) == 0
        before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
        if number == signal.SIGSTOP:
            older.signal(signal.SIGCONT)
        assert older.wait() == status
    assert {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()} == before
    stopping(tmp_path / "unbroken", None)
    assert_same_run(tmp_path / "unbroken", run_dir)


def sweeping(folder, killed):
    from onward.tools.sweep.store import SweepStore

    lock.LEASE = 1.0
    if killed:  # with the lock of the sweep and that of a trial in hand
        SweepStore.publish = lambda self: os.kill(os.getpid(), signal.SIGKILL)
    rows = onward.sweep(named(small), folder, {"lr": [0.1, 0.2]}, parallel=0, progress=False)
    sys.exit([row["state"] for row in rows] != ["finished"] * 2)


def test_without_flock_a_sweep_takes_over_the_locks_of_a_killed_worker(tmp_path):
    assert processes.run(on_lustre, "first", sweeping, tmp_path, True) == -signal.SIGKILL
    assert {"sweep.lease", "trial-0000.lease"} <= {path.name for path in (tmp_path / ".locks").iterdir()}
    assert processes.run(on_lustre, "second", sweeping, tmp_path, False) == 0


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def test_without_flock_a_prediction_is_written_and_still_keeps_another_out(number, tmp_path, monkeypatch):
    def predict(batches):
        walker("1 step", predict=lambda model, batch, ctx: batch).predict(batches, tmp_path / "out.csv")

    def batches():
        yield torch.ones(1)
        with pytest.raises(StoreError, match="another prediction"), ThreadPoolExecutor() as pool:
            pool.submit(predict, [torch.zeros(1)]).result()

    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(number, os.strerror(number))))
    predict(batches())
    assert [(path.name, path.read_text().split()[1:]) for path in tmp_path.glob("*out.csv*")] == [
        ("out.csv", ["0,1.0"])
    ]


def test_a_trainer_that_gives_no_sign_of_life_shows_in_the_status(run_dir, monkeypatch):
    with processes.Job(stopping, run_dir, signal.SIGSTOP) as job:
        processes.wait_until(lambda: ") T " in Path(f"/proc/{job.pid}/stat").read_text())
        assert statuses([str(run_dir)])[0].state == "running"
        for name in (".lock", "run.json"):
            os.utime(run_dir / name, (time.time() - 600,) * 2)
        (status,) = statuses([str(run_dir)])
        assert (status.state, status.reason) == ("stalled", "its process has given no sign of life for 10.0 min")
        monkeypatch.setattr(fcntl, "flock", no_flock)
        assert statuses([str(run_dir)])[0].state == "interrupted"


def signalled_with_a_fork_server():
    """The processes here are bare ones, as a real worker would import torch again."""
    signal.signal(signal.SIGUSR1, lambda *_: None)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    worker, later = (context.Process(target=time.sleep, args=[60]) for _ in range(2))
    loader = DataLoader(range(1), num_workers=1, multiprocessing_context=context)
    loader._get_iterator = lambda: iter([worker.start()])
    workers.start(loader)
    os.killpg(0, signal.SIGUSR1)
    worker.join(0.5)
    assert worker.exitcode is None  # it would be 255 if its server had died
    worker.kill()
    later.start()
    later.terminate()
    later.join()
    assert later.exitcode == -signal.SIGTERM


def test_the_workers_fork_server_outlasts_a_signal_and_the_scripts_own_children_can_be_terminated():
    assert processes.run(signalled_with_a_fork_server) == 0


AS_A_CONTAINERS_COMMAND = {
    "told to stop in start-up": ("os.kill(os.getpid(), signal.SIGTERM)", 143),
    "hung with the GIL": (
        "from onward.resilience import sentinel; sentinel._MARGIN = 0; watcher = sentinel.Sentinel(os.pipe()[0])\n"
        "watcher.tell(0.1, 7, 0, lambda *_: {}); ctypes.PyDLL(None).sleep(20)",
        64,
    ),
}


@pytest.mark.parametrize("case", AS_A_CONTAINERS_COMMAND)
def test_the_first_process_of_a_container_can_be_ended(case):
    program, status = AS_A_CONTAINERS_COMMAND[case]
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("it needs PID namespaces")
    program = f"import ctypes, os, signal, onward; assert os.getpid() == 1\n{program}"
    assert subprocess.run([*container, sys.executable, "-c", program], timeout=60).returncode == status


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/pod\n0::/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cpu_quota_limits_the_cores_that_processes_share(membership, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.usable_cores(tmp_path) == expected


def test_a_script_in_an_interactive_shell_is_one_process():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "1"}
    step |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "4242"}
    assert launch.from_slurm(step) == {}
    for command, ranked in ((["bash", "-s"], False), (["bash", "-c", "read"], True)):
        with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
            processes.wait_until(Path(f"/proc/{task.pid}/cmdline").read_bytes)
            assert bool(launch.from_slurm(step | {"SLURM_TASK_PID": str(task.pid)})) == ranked
    assert launch.from_slurm(step | {"SLURM_TASK_PID": str(os.getpid())})["WORLD_SIZE"] == "8"
    assert launch.from_slurm(step | {"SLURM_PROCID": "3"})["RANK"] == "3"


def test_nodes_that_cannot_connect_are_told_of_the_interface(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused, remote=[127.0.1.1]:40233")

    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launch, "rendezvous", lambda _: iter([(launch.dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(launch.dist, "init_process_group", refuse)
    with pytest.raises(OnwardError, match=r"set GLOO_SOCKET_IFNAME .*127\.0\.1\.1"):
        walker("1 step").fit()


def test_a_time_limit_asks_for_the_requeue_that_torchrun_would_hide(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_REQUEUE_FILE", str(tmp_path / "requeue"))
    monkeypatch.chdir(tmp_path)  # where the paused run is saved
    walker("1 step").fit()
    assert not (tmp_path / "requeue").exists()
    with pytest.raises(SystemExit):
        walker("9 steps", hooks=[onward.TimeLimit("0.000001 s", per_job=True)]).fit()
    assert (tmp_path / "requeue").read_text() == "75\n"


@pytest.mark.parametrize(
    ("command", "array", "status", "requeued"),
    [
        ("exit 0", {}, 0, ""),
        ("exit 1", {}, 1, ""),
        ("exit 138", {}, 138, "requeue 7\n"),
        ("exit 75", {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, 75, "requeue 7_3\n"),
        ('echo 75 > "$ONWARD_REQUEUE_FILE"; exit 1', {}, 75, "requeue 7\n"),
    ],
)
def test_the_batch_script_requeues_its_own_task(command, array, status, requeued, tmp_path):
    for name, body in (("srun", 'exec "$@"'), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[2] / "examples" / "slurm.sh"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", **array}
    done = subprocess.run(["bash", script, "sh", "-c", command], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (status, requeued)
    assert not list(tmp_path.glob(".onward-*"))


def test_status_and_report_give_the_share_of_kept_steps_and_the_causes(run_dir, tmp_path):
    walker("1 step").fit(run_dir)

    def line(event, clock, seconds, step=0, **more):
        shares = {"samples_per_second": 1, "other": 1} if event in ("pause", "end") else {}
        when = {"time": f"2030-01-01T{clock}:00+00:00"} | ({} if seconds is None else {"seconds": seconds})
        return json.dumps({"step": step, "event": event, **when, **shares, **more})

    log = [
        line("start", "10:00", 0),  # killed
        line("resume", "10:10", 300),
        line("hang", "10:30", None, reason="no progress"),
        line("resume", "10:31", 600),
        line("pause", "10:41", 1200, reason="SIGTERM"),
        line("resume", "10:50", 1200),
        line("end", "11:00", 1800),
        line("resume", "20:00", 1800),  # extended in the evening
        line("end", "20:20", 3000, step=1),
    ]
    (run_dir / "timings.jsonl").write_text("\n".join(log) + "\n")
    (status,) = statuses([str(run_dir)])
    assert (status.wall_seconds, status.goodput) == (80 * 60, 50 / 80)
    assert status.causes == {"kill": 1, "hang": 1, "SIGTERM": 1, "extension": 1}
    write_report([str(run_dir)], tmp_path / "report.html")
    for text in (show_table([status]), (tmp_path / "report.html").read_text()):
        assert "62 %" in text and "1 kill, 1 hang, 1 SIGTERM, 1 extension" in text
