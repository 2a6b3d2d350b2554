"""Warnings reach log.txt, wherever they are raised."""

import warnings
from pathlib import Path

import pytest

import onward
from onward.extras import keeps_warnings
from tests.support import walker
from tests.support.cli import cli  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::onward.OnwardWarning")


def warn(text):
    warnings.warn(text, onward.OnwardWarning, stacklevel=1)


def logged_warnings(run_dir):
    return [
        line.partition("warning: ")[2] for line in (run_dir / "log.txt").read_text().splitlines() if "warning: " in line
    ]


def test_every_warning_reaches_the_log_of_its_own_run_once(tmp_path):
    class Closing(onward.Writer):
        def write(self, record):
            pass

        def close(self):
            warn("as a writer closes")

    def review(model, batch, ctx):
        warn("in a step")
        return onward.Review(model.w + 0)

    @keeps_warnings
    def recipe(name):
        warn(f"in building {name}")
        return walker("3 steps", review=review)

    warn("of no run")
    for name, trainer in {name: recipe(name) for name in "ab"}.items():
        trainer.fit(tmp_path / name, writers=[Closing()], progress=False)
        assert logged_warnings(tmp_path / name) == [f"in building {name}", "in a step", "as a writer closes"]


def test_the_warnings_of_a_recipes_file_and_function_reach_the_log(cli):  # noqa: F811
    Path("warns.py").write_text(
        f"from {__name__} import walker, warn\n"
        "warn('on import')\n"
        "def recipe():\n"
        "    warn('in building')\n"
        "    return walker('1 step')\n"
    )
    assert cli("train", "warns.py:recipe", "--run-dir", "run").status == 0
    assert logged_warnings(Path("run")) == ["on import", "in building"]
