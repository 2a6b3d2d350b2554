"""`--processes N`: the same command again, under torchrun."""

import logging
import os
import signal
import sys
import threading
import time

from onward.core.errors import UsageError, whole_number

_LAUNCHER = "ONWARD_LAUNCHER_PID"


def is_launcher(processes: int | None) -> bool:
    """False in the processes that it starts, which from here on end when it does."""
    if _LAUNCHER in os.environ:
        threading.Thread(target=_follow, args=(int(os.environ.pop(_LAUNCHER)),), daemon=True).start()
        return False
    if processes is None or whole_number("--processes", processes) == 1:
        return False
    if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise UsageError("torchrun or srun has started several processes already; leave out --processes")
    return True


def _follow(launcher: int) -> None:
    """torchrun gives each worker a session of its own, where it would outlive a kill and hold the folder."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


def launch(processes: int, arguments: list[str]) -> int:
    """Gives the exit status that one process would have had."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException, _terminate_process_handler
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from onward.compute.distributed.launch import usable_cores

    os.environ[_LAUNCHER] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    if os.path.exists("/sys/class/net/lo"):  # all on this machine, whose name need not even resolve
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the workers say what happened
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    if "--signals-to-handle" in torchrun.get_args_parser().format_usage():
        options += ["--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"]
    else:  # torch 2.9 handles only its own choice of signals, but in a way that serves for any
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, _terminate_process_handler)
    python_options = ["-u"]
    if not {"", os.getcwd()} & set(sys.path):
        python_options.append("-P")  # the workers search the working directory only if this process does
    parsed = torchrun.parse_args([*options, "--no-python", os.environ.get("PYTHON_EXEC", sys.executable)])
    # torchrun's parser would take some of these for its own.
    parsed.training_script_args = [*python_options, "-m", "onward", *arguments]
    try:
        torchrun.run(parsed)
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        code = error.get_first_failure()[1].exitcode
        return code if code > 0 else 128 - code
    return 0
