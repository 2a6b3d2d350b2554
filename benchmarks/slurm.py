"""examples/slurm.sh on a real SLURM of one node: a warning signal, then a preemption, and the same bytes.

It also runs an array whose last task meets a `TimeLimit` under torchrun, and a script in `srun --pty bash`.

    sudo unshare --net python benchmarks/slurm.py      # needs Debian's slurmctld, slurmd, slurm-client, munge, iproute2

The daemons are this script's own, with all their files in a temporary folder. `unshare` leaves them only loopback.
"""

import os
import pty
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import checkpoint_steps, lines, outcome

CONFIG = """\
ClusterName=onward
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes={host} Default=YES State=UP
"""
LIMITED = """
import os, onward
from tests.support import walker

task, restarts = os.environ["SLURM_ARRAY_TASK_ID"], os.environ.get("SLURM_RESTART_COUNT", "0")
open(f"started-{task}-{restarts}", "w").close()
hooks = [onward.TimeLimit("0.000001 s", per_job=True)] if (task, restarts) == ("1", "0") else []
walker("9 steps", hooks=hooks).fit(f"task-{task}")
"""
WORLD = "import os; from onward.compute.distributed.launch import from_slurm; print('is', bool(from_slurm(os.environ)))"
SCRIPT = Path(__file__).parents[1] / "examples" / "slurm.sh"


def call(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def events(run_dir, name):
    known = (run_dir / "timings.jsonl").exists()
    return [line for line in lines(run_dir, name="timings.jsonl") if line.get("event") == name] if known else []


def submit(run_dir):
    train = [sys.executable, "-m", "onward", "train", "digits", "--epochs", "40", "--run-dir", run_dir]
    return call("sbatch", "--parsable", "--ntasks=2", f"--output={run_dir}.txt", SCRIPT, *train)


def restart_soon(job):
    """SLURM would hold a requeued job back for two minutes."""
    wait_until(lambda: call("squeue", "--noheader", "--format=%T", "--job", job) == "PENDING")
    time.sleep(5)  # or the node takes the new start's credential for the one that it has just revoked
    call("scontrol", "update", f"JobId={job}", "StartTime=now")


def array_under_torchrun(folder):
    (folder / "limited.py").write_text(f"import sys; sys.path.insert(0, {sys.path[0]!r})\n{LIMITED}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "limited.py"]
    job = call("sbatch", "--parsable", "--array=0-1%1", f"--chdir={folder}", SCRIPT, *torchrun)
    wait_until(lambda: events(folder / "task-1", "pause"))
    restart_soon(f"{job}_1")
    wait_until(lambda: not call("squeue", "--noheader"))
    starts = sorted(path.name for path in folder.glob("started-*"))
    assert starts == ["started-0-0", "started-1-0", "started-1-1"] and events(folder / "task-1", "end"), starts
    print("an array's last task met its time limit under torchrun, and was requeued alone")


def interactive_shell(folder):
    """In the shell a script is one process; under an srun that is typed there, it is a rank."""
    (folder / "world.py").write_text(WORLD)
    python = f"{sys.executable} {folder}/world.py"
    typed = f"{python} > {folder}/alone; srun --overlap {python} > {folder}/ranks < /dev/null; exit\n"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed.encode())
    subprocess.run(["srun", "--ntasks=2", "--pty", "bash"], stdin=terminal, stdout=terminal, timeout=600, check=True)
    found = [(folder / name).read_text() for name in ("alone", "ranks")]
    assert found == ["is False\n", "is True\n" * 2], found
    print("in `srun -n 2 --pty bash` a script is one process, and two under another srun")


def main():
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        raise SystemExit("run this under `unshare --net`, so that the daemons can be reached from nowhere else")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # The resolver gives no IPv4 address, not even loopback's, to a machine that has no other.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    folder = Path(tempfile.mkdtemp(prefix="onward-slurm-"))
    folder.chmod(0o755)
    print(f"logs are in {folder}")
    (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
    os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    call("mungekey", "--create", f"--keyfile={folder}/munge.key")
    munge_files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge_files]
    with ExitStack() as stack:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = stack.enter_context(open(folder / f"{command[0]}.txt", "w"))
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            time.sleep(1)
        wait_until(lambda: call("sinfo", "--noheader", "--format=%T") == "idle")

        array_under_torchrun(folder)
        interactive_shell(folder)

        unbroken, broken = folder / "unbroken", folder / "broken"
        submit(unbroken)
        wait_until(lambda: not call("squeue", "--noheader"))
        job = submit(broken)
        wait_until(lambda: max(checkpoint_steps(broken), default=0) > 0)
        call("scancel", "--signal=USR1", job)  # what --signal sends ahead of the time limit
        restart_soon(job)
        wait_until(lambda: events(broken, "resume"))
        call("scontrol", "requeue", job)  # what a preemption does
        restart_soon(job)
        wait_until(lambda: not call("squeue", "--noheader"))
    pauses = [(line["reason"], line["step"]) for line in events(broken, "pause")]
    assert [reason for reason, _ in pauses] == ["SIGUSR1", "SIGTERM"], pauses
    assert outcome(broken) == outcome(unbroken), "the runs differ"
    print(f"{call('sinfo', '--version')}: paused by {pauses}, requeued twice, and ended with the same bytes")


if __name__ == "__main__":
    main()
