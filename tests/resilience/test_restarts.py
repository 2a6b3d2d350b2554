"""`onward train --restarts`: what is started again, and what is not."""

import atexit
import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import onward
from onward import Trainer
from onward.base.errors import Cause
from onward.checkpoints import tensor_files
from onward.child import Ending
from onward.resilience.attempt import SLOT_BYTES, Slot, ending_of
from onward.resilience.processes import Outcome
from onward.resilience.supervisor import RestartPolicy
from onward.runs.remote.object_store import UnreachableError
from onward.tools.status import statuses
from tests.support import assert_same_run, checkpoint_steps, classifier, processes, supervised, walker
from tests.support.cli import cli as cli
from tests.support.cli import received


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def troubled(trouble: str = "", marks: Path = Path()) -> Trainer:
    """Something happens after step 7: in every attempt, or in as many as the word before it says."""
    times, _, what = trouble.rpartition(" ")
    attempt = len(list(marks.glob("attempt-*")))
    (marks / f"attempt-{attempt}").touch()

    class Trouble(onward.Hook):
        def after_step(self, trainer):
            if trainer.step != 7 or attempt >= {"once": 1, "thrice": 3, "": 99}[times]:
                return
            if what == "raise":
                (marks / "orphan").write_text(str(subprocess.Popen(["sleep", "300"]).pid))
                raise KeyError("mine")
            if what == "usage":
                raise onward.UsageError("a mistake")
            if what == "disk":
                tensor_files.save_file = full_disk
            if what == "hang":
                time.sleep(300)
            if what == "kill":
                os.kill(os.getpid(), signal.SIGKILL)

    hooks = [Trouble(), *([onward.TimeLimit("0.001 s", per_job=True)] if what == "limit" else [])]
    return classifier(hooks=hooks, save_every=4, validate=None)


def train(tmp_path, trouble, *more, name="run"):
    """Gives the exit status, the number of attempts, and the output."""
    (marks := tmp_path / f"{name}-marks").mkdir(exist_ok=True)
    arguments = ["train", f"{__name__}:troubled", "--run-dir", tmp_path / name, "--trouble", trouble, "--marks", marks]
    status = processes.run(supervised.command_line, [*arguments, *more], 0.1, output=marks / "output")
    return status, len(list(marks.glob("attempt-*"))), (marks / "output").read_text()


@pytest.mark.parametrize(
    ("trouble", "causes"), [("once raise", {"failure": 1}), ("thrice disk", {"storage error": 3})], ids=str
)
def test_a_passing_failure_is_got_over_and_leaves_no_process(trouble, causes, tmp_path):
    status, attempts, said = train(tmp_path, trouble, "--restarts", 3)
    assert (status, attempts) == (0, 1 + sum(causes.values())), said
    assert ("restart 1 of 3, in 0.1 s" in said) == ("disk" in trouble)
    assert statuses([str(tmp_path / "run")])[0].causes == causes
    orphans = [int(path.read_text()) for path in tmp_path.glob("*/orphan")]
    assert len(orphans) == ("raise" in trouble) and supervised.alive(orphans) == []
    classifier(save_every=4, validate=None).fit(tmp_path / "unbroken")
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.parametrize(
    ("trouble", "status", "attempts", "said"),
    [
        ("raise", 1, 2, "a failure after step 6 (KeyError: 'mine') has come back"),
        ("kill", 137, 2, "That is a bug"),
        ("hang", 1, 2, "That is a bug"),
        ("disk", 1, 4, "all 3 restarts are used up"),
        ("usage", 2, 1, "a mistake"),
        ("limit", 75, 1, "paused by the job's time limit"),
    ],
)
def test_what_no_restart_will_cure_ends_it(trouble, status, attempts, said, tmp_path):
    found = train(tmp_path, trouble, "--restarts", 3, "--timeout", "1 s" if trouble == "hang" else "1 h")
    assert found[:2] == (status, attempts) and said in found[2], found[2]


def test_resume_takes_restarts_too(tmp_path):
    assert train(tmp_path, "thrice disk")[0] == 1
    assert processes.run(supervised.command_line, ["resume", tmp_path / "run", "--restarts", 2], 0.1) == 0
    assert checkpoint_steps(tmp_path / "run")[-1] == 15


@pytest.mark.parametrize(
    ("error", "cause", "restarted"),
    [
        (onward.StoreError("the disk is asleep", Cause.STORAGE), Cause.STORAGE, True),
        (UnreachableError("no answer"), Cause.STORAGE, True),
        (OSError(errno.ESTALE, "anything"), Cause.STORAGE, True),
        (onward.StoreError("could not write: another trainer is running"), Cause.REFUSAL, False),
        (onward.UsageError("could not read the config"), Cause.REFUSAL, False),
        (OSError(errno.ENOENT, "could not write"), Cause.FAILURE, True),
    ],
)
def test_a_restart_goes_by_the_cause_of_an_error_whatever_its_words(error, cause, restarted):
    with tempfile.TemporaryFile() as page:
        page.truncate(SLOT_BYTES)
        Slot(page.fileno(), 0).ending = ending_of(error)
        ending = Slot(page.fileno(), 0).ending  # as the supervisor reads it
    policy = RestartPolicy(9)
    assert (ending.cause, policy.goes_on(Outcome(ending, 5))) == (cause, restarted)
    assert policy.goes_on(Outcome(ending, 5)) == bool(policy.delay) == (cause is Cause.STORAGE)  # it is never a bug


def test_the_delay_doubles_until_the_run_gets_further(capsys):
    policy, delays = RestartPolicy(99), []
    for step in (5, 5, None, 4, 5, 5, 5, 5, 9):
        assert policy.goes_on(Outcome(Ending("storage error"), step))
        delays.append(policy.delay)
    assert delays == [10, 20, 40, 80, 160, 320, 600, 600, 10]
    assert all(policy.goes_on(Outcome(Ending("kill"), step)) for step in (None, None, 3, 4))
    assert policy.delay == 0 and "restart 13 of 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (Ending.of_error(KeyError("a")), Ending.of_error(KeyError("b")), True),
        (Ending.of_error(KeyError("a")), Ending.of_error(ValueError("a")), False),
        (Ending.of_exit(-signal.SIGSEGV), Ending.of_exit(-signal.SIGSEGV), True),
        (Ending.of_exit(-signal.SIGSEGV), Ending.of_exit(-signal.SIGABRT), False),
    ],
)
def test_a_failure_has_come_back_if_it_is_of_the_same_kind_however_it_is_worded(first, second, same):
    policy = RestartPolicy(9)
    assert policy.goes_on(Outcome(first._replace(detail="one wording"), 3))
    assert policy.goes_on(Outcome(second._replace(detail="another"), 3)) != same
    assert policy.bug == same


def own_settings(restarts: int = 0) -> Trainer:
    return walker("1 step")


def test_a_recipe_cannot_take_the_name_of_these_options(cli):
    cli("train", f"{__name__}:own_settings").refused("the setting 'restarts'", "rename it")
    assert all("--restarts N" in cli(*words, "--help").out for words in (["train"], ["train", "digits"], ["resume"]))


def with_compute(compute: onward.Compute = onward.Compute("cpu")) -> Trainer:  # noqa: B008
    received.update(timeout=compute.timeout)
    return walker("1 step", compute=compute)


def test_a_recipe_that_takes_a_compute_may_resume_with_another_timeout(cli):
    for timeout in ("15 min", "1 h"):
        assert cli("train", f"{__name__}:with_compute", "--compute.timeout", timeout).status == 0
        assert received["timeout"] == timeout


def test_bad_options_are_refused(cli, monkeypatch):
    cli("train", "digits", "--restarts", "-1").refused("--restarts must be a whole number")
    cli("train", "digits", "--restarts").refused("--restarts: expected one argument")
    cli("train", "digits", "--timeout", "9 steps").refused("--timeout", "wall time")
    monkeypatch.setenv("WORLD_SIZE", "2")
    cli("train", "digits", "--restarts", "1").refused("--max-restarts")


def gloo_threads():
    return sum("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))


def exiting():
    atexit._clear()
    classifier("1 step").fit(progress=False)
    before = gloo_threads()
    atexit._run_exitfuncs()
    sys.exit(0 if 3 * gloo_threads() <= before > 0 else 1)  # of three groups, the default one may stay


def test_no_thread_of_the_last_exchange_outlives_the_exit_handlers():
    """One that asks for the GIL while the interpreter shuts down aborts the process, with 134."""
    assert processes.run_ranks(2, exiting) == [0, 0]
