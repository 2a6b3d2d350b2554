"""Each kind of child process ends with a parent that is really killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import pytest
from torch.utils.data import DataLoader

import onward
from onward.child import PAUSE_SIGNALS, Child
from onward.cli.main import main
from tests.integrations.tracked import offline  # noqa: F401
from tests.support import Noisy, classifier, processes, supervised


def dwell(marks, fork=True):
    """Says who has got here, and stays. The forked process, like one of a user's pool, inherits every descriptor."""
    bystander = os.fork() if fork else None
    if bystander != 0:
        (marks / "new").write_text(" ".join(map(str, filter(None, (os.getpid(), bystander)))))
        (marks / "new").rename(marks / "here")
    time.sleep(300)
    os._exit(1)


def dwelling(marks, **options):
    class Dwell(onward.Hook):
        def after_step(self, trainer):
            dwell(marks)

    return classifier(hooks=[Dwell()], validate=None, **options)


def recipe(marks: Path = Path(), lr: float = 0.1) -> onward.Trainer:
    return dwelling(marks)


def rank(marks):
    main(["train", f"{__name__}:recipe", "--run-dir", str(marks / "run"), "--marks", str(marks), "--restarts", "1"])


def sweep_worker(marks):
    onward.sweep(recipe, marks / "sweep", {"lr": [0.1]}, settings={"marks": str(marks)})


def sentinel(marks):
    dwelling(marks, compute=onward.Compute("cpu", timeout="1 h")).fit()


def loader_worker(marks):
    class Dwell(onward.Hook):
        def after_step(self, trainer):
            dwell(marks, fork=False)

    classifier(data=DataLoader(Noisy(), 8, num_workers=1), hooks=[Dwell()]).fit()


def sender(marks):
    class Blocked(onward.MLflow):
        """Its sender waits for a lock that the test holds, as one would for a tracker that hangs."""

        def _start_sender(self):
            (self._state / ".lock").hardlink_to(marks / "lock")
            return super()._start_sender()

    dwelling(marks).fit(marks / "run", writers=[Blocked(tracking_uri=f"sqlite:///{marks}/mlflow.db", timeout=0.5)])


@contextmanager
def parent_of_a(kind, marks):
    """Gives the parent, and its one child of that kind."""
    if kind is sender:
        pytest.importorskip("mlflow")
    started = []
    with filelock.FileLock(marks / "lock"), processes.Job(kind, marks, output=marks / "output") as parent:
        try:
            processes.wait_until(lambda: (marks / "here").exists() or parent.wait(0) is not None)
            assert parent.wait(0) is None, (marks / "output").read_text()
            started = supervised.descendants(parent.pid)
            bystanders = map(int, (marks / "here").read_text().split()[1:])
            (child,) = set(supervised.children(parent.pid)) - set(bystanders)
            yield parent, child
        finally:
            for pid in supervised.alive(started):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("kind", [rank, sweep_worker, sentinel, sender, loader_worker])
def test_a_child_ends_when_its_parent_is_killed(kind, tmp_path):
    with parent_of_a(kind, tmp_path) as (parent, child):
        family = [child, *supervised.descendants(child)] if kind is rank else [child]
        parent.signal(signal.SIGKILL)
        processes.wait_until(lambda: not supervised.alive(family), timeout=20)


@pytest.mark.parametrize("kind", [sentinel, sender, loader_worker])
def test_a_helper_outlasts_the_pause_signals(kind, tmp_path):
    with parent_of_a(kind, tmp_path) as (_, child):
        for number in PAUSE_SIGNALS:
            os.kill(child, number)
        time.sleep(1)
        assert supervised.alive([child]) == [child]


def test_messages_arrive_whole_and_what_a_child_prints_is_no_answer(tmp_path, monkeypatch):
    (tmp_path / "echoing.py").write_text(
        "def echo(parent):\n"
        "    print('noise', flush=True)\n"
        "    for message in iter(parent.receive, None):\n"
        "        parent.answer(str(len(message)))\n"
        "    raise SystemExit(3)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    child = Child.calling("echoing:echo", stdout=subprocess.PIPE)
    for message in ("a\nb", "é" * 10**6, None):
        child.send(message)
    assert child.process.stdout.read() == b"3\n1000000\n"
    child.process.wait()
    assert child.close().status == 3


def test_the_sentinel_imports_nothing_but_the_standard_library():
    program = (
        f"import sys; sys.path.append({str(Path(onward.__file__).parents[1])!r}); import onward.resilience.sentinel"
    )
    subprocess.run([sys.executable, "-IS", "-c", program], check=True)
