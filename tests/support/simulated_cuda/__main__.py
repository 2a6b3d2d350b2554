"""Runs a command on a simulated CUDA device, with a CPU build of torch. See README.md in this folder."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
COMPILER = os.environ.get("CXX", "g++")
UNAVAILABLE = 77  # the exit code that test harnesses take for a skip


def missing_requirement():
    """The device is built on torch's internals, so it is known to work with one version alone."""
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    if version("torch") != f"{pins['torch']}+cpu":
        return f"torch {pins['torch']}+cpu, not {version('torch')}"
    if sys.platform != "linux" or not shutil.which(COMPILER):
        return f"Linux and {COMPILER}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers"
    return None


def build():
    """Compiles the native module, unless these sources have been compiled for this torch. Gives its folder."""
    torch = Path(find_spec("torch").origin).parent
    command = [COMPILER, "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", str(HERE / "native" / "module.cpp")]
    command += [f"-I{folder}" for folder in (torch / "include", sysconfig.get_path("include"))]
    command += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    sources = [file.read_text() for file in sorted((HERE / "native").iterdir())]
    digest = hashlib.sha256(repr([command, version("torch"), sources]).encode()).hexdigest()
    folder = ROOT / "build" / "simulated-cuda" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    module, partial = folder / "simulated_cuda_native.so", folder / "partial"
    with FileLock(folder / "lock"):
        if not module.exists():
            print("compiling the simulated CUDA device", file=sys.stderr)
            subprocess.run([*command, "-o", partial], check=True)
            partial.rename(module)
    return folder


def main():
    parser = argparse.ArgumentParser(prog="python tests/support/simulated_cuda", description=__doc__)
    parser.add_argument("--devices", type=int, default=4, choices=range(1, 9), help="how many there are (default: 4)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="looked for beside this Python first")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command, such as: pytest -m gpu")
    if missing := missing_requirement():
        parser.exit(UNAVAILABLE, f"skipped: the simulated CUDA device needs {missing}\n")

    def prepend(variable, *folders):
        os.environ[variable] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

    prepend("PYTHONPATH", HERE / "startup", build())
    prepend("PATH", Path(sys.executable).parent)
    os.environ["SIMULATED_CUDA_DEVICES"] = str(arguments.devices)
    os.execvp(arguments.command[0], arguments.command)


if __name__ == "__main__":
    main()
