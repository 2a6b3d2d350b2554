"""The short form of benchmarks/chaos.py."""

import pytest

from onward.tools.status import statuses
from tests.support import chaos


@pytest.mark.parametrize(
    ("size", "faults", "causes"),
    [
        (
            1,
            ["SIGKILL", "hung worker", "SIGHUP", "killed worker", "damaged checkpoint", "full disk", "damaged log"],
            {"kill", "hang", "SIGHUP", "failure"},
        ),
        (3, ["SIGKILL", "SIGSTOP", "SIGTERM to a rank"], {"kill", "hang", "SIGTERM"}),
    ],
    ids=["one process", "three"],
)
@pytest.mark.long
def test_a_run_gets_over_mixed_faults_and_ends_with_the_same_bytes(size, faults, causes, tmp_path):
    settings = {"size": size, "steps": 30 * len(faults) + 30}
    chaos.Chaos(tmp_path / "unbroken", pace=0, **settings).run([])
    run = chaos.Chaos(tmp_path / "run", **settings).run(faults)
    assert run.injected == faults
    assert run.differences(tmp_path / "unbroken") == []
    (status,) = statuses([str(run.run_dir)])
    assert causes <= status.causes.keys() <= causes | {"storage error"}
    assert status.differed == 0 and 0 < status.goodput < 1


def test_a_loop_of_the_users_own_gets_over_them_too(tmp_path):
    chaos.Chaos(tmp_path / "unbroken", pace=0, steps=120, loop=True).run([])
    run = chaos.Chaos(tmp_path / "run", steps=120, loop=True).run(faults := ["hung worker", "SIGKILL", "SIGHUP"])
    assert run.injected == faults and run.differences(tmp_path / "unbroken") == []
