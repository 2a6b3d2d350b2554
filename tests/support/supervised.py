"""Runs the command line in a job, and has its supervisor fork the children, which saves 3 s a start."""

import os
import signal
import subprocess
import sys
import traceback
import types
from contextlib import suppress
from pathlib import Path

import onward.child
from onward.child import PAUSE_SIGNALS
from onward.cli.main import main
from onward.resilience import attempt, supervisor


def _fork(command, env, **_):
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return types.SimpleNamespace(pid=pid, returncode=None, stdout=None, kill=int, wait=int)
    status = 1
    try:
        os.setsid()
        onward.child.subprocess = subprocess
        for number in (*PAUSE_SIGNALS, signal.SIGTSTP):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.environ.clear()
        os.environ.update(env)
        attempt.supervised.cache_clear()
        status = main(command[command.index("onward") + 1 :])
    except SystemExit as exit:
        status = exit.code
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stderr.flush()
        os._exit(status)


def command_line(arguments, first_delay=0.5):
    """For `processes.Job`."""
    onward.child.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": _fork})
    supervisor.FIRST_DELAY = first_delay
    sys.exit(main([str(each) for each in arguments]))


def _processes():
    """The state and the parent of each."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
            found[int(stat.parent.name)] = state, int(parent)
    return found


def children(pid):
    return sorted(child for child, (state, parent) in _processes().items() if parent == pid and state != "Z")


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def alive(pids):
    states = _processes()
    return [pid for pid in pids if states.get(pid, "Z")[0] != "Z"]
