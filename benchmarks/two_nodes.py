"""Two torchrun nodes in network namespaces. One dies, comes back, and the run ends as an unbroken one does.

sudo python benchmarks/two_nodes.py      # needs Linux and iproute2; it makes and removes two namespaces
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import checkpoint_steps, lines, outcome
from tests.support.processes import wait_until

NAMES = [f"onward-{os.getpid()}-{node}" for node in range(2)]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]  # they exist only inside the two namespaces


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def start(node, run_dir, stack):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--rdzv-id={run_dir.name}"]
    torchrun += [f"--local-addr={ADDRESSES[node]}", f"--rdzv-conf=is_host={int(node == 0)},keep_alive_interval=1"]
    command = ["ip", "netns", "exec", NAMES[node], *torchrun, "-m", "--", "onward", "train", "digits"]
    log = stack.enter_context(open(f"{run_dir}-node-{node}.txt", "a"))  # noqa: SIM115
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or torchrun never tells a new node where the store is
    agent = subprocess.Popen([*command, "--run-dir", run_dir], env=environment, stdout=log, stderr=log)
    stack.callback(kill, agent)
    return agent


def kill(agent):
    """The agent and its workers at once, as when a machine loses power."""
    if agent.poll() is None:
        tasks = Path(f"/proc/{agent.pid}/task").glob("*/children")
        for pid in [agent.pid, *(int(child) for task in tasks for child in task.read_text().split())]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        agent.wait()


def main():
    folder = Path(tempfile.mkdtemp(prefix="onward-nodes-"))
    print(f"logs are in {folder}")
    with ExitStack() as stack:
        for name in NAMES:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", "name", "wire", "netns", NAMES[0], "type", "veth", "peer", "name", "wire", "netns", NAMES[1])
        for name, address in zip(NAMES, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", "dev", device, "up")

        unbroken, broken = folder / "unbroken", folder / "broken"
        assert [agent.wait(600) for agent in [start(node, unbroken, stack) for node in range(2)]] == [0, 0]
        agents = [start(node, broken, stack) for node in range(2)]
        wait_until(lambda: max(checkpoint_steps(broken), default=0) > 30, timeout=600)
        kill(agents[1])
        agents[1] = start(1, broken, stack)
        assert [agent.wait(600) for agent in agents] == [0, 0]
    resumed = [line["step"] for line in lines(broken, name="timings.jsonl") if line.get("event") == "resume"]
    assert resumed, "the run was done before the node died"
    assert outcome(broken) == outcome(unbroken), "the runs differ"
    print(f"node 1 died; torchrun restarted node 0's worker, and the run went on from step {resumed} to the same bytes")


if __name__ == "__main__":
    main()
