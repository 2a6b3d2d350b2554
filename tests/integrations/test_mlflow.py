"""The real library, on SQLite and against its own server on loopback."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import warnings
from collections import Counter
from contextlib import suppress

import pytest

import onward
from onward import OnwardWarning, UsageError
from onward.integrations.trackers.sender import Sender
from tests.integrations.tracked import OFFLINE, KillAt, free_port, job, offline, recorded  # noqa: F401
from tests.support import Crash, CrashAt, processes, walker
from tests.support.crashing import At


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def client(database, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)  # artifacts go to ./mlruns
    return MlflowClient(database)


def runs(client, experiment):
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id], order_by=["start_time"]) if found else []


def points(client, run):
    return Counter(
        (name.replace("top_1", "top@1"), point.step, None if math.isnan(point.value) else point.value)
        for name in run.data.metrics
        if name.startswith(("train/", "val/", "test/"))
        for point in client.get_metric_history(run.info.run_id, name)
    )


class InProcess(onward.MLflow):
    """Runs the sender in this process once `fit` is over, which spares a test the seconds of importing MLflow."""

    def onward_describe(self, run):
        self.run = {**run, "program": "test"}

    def onward_outcome(self, outcome):
        from onward.integrations.trackers.to_mlflow import MLflowRun

        said, folder = [], self.run["folder"]
        sender = Sender(lambda: MLflowRun(self.run, self._options, said.append), folder, folder / "none", said.append)
        sender.end(outcome)
        assert sender.run(), said


def test_a_failure_an_extension_and_an_accepted_change(client, database, run_dir):
    def fit(trainer, **options):
        trainer.fit(run_dir, writers=[InProcess("ends", tracking_uri=database)], progress=False, **options)
        (run,) = runs(client, "ends")
        return run

    def losses(run):
        history = client.get_metric_history(run.info.run_id, "train/loss")
        return [(each.step, each.value) for each in sorted(history, key=lambda each: (each.timestamp, each.step))]

    with pytest.raises(Crash):
        fit(walker("9 steps", hooks=[CrashAt(4)], save_every=3), config={"note": "x" * 7000, "a/../b?": 1})
    (run,) = runs(client, "ends")
    assert (run.info.status, run.data.tags["onward.reason"]) == ("FAILED", "Crash: ")
    assert (run.data.params["a/_../b_"], len(run.data.params["note"])) == ("1", 6000)
    # Step 4 is redone at another rate. Its loss is still the same, and stays single.
    with pytest.raises(Crash):
        fit(walker("9 steps", hooks=[CrashAt(5)], save_every=3))
    run = fit(walker("5 steps", lr=2.0), accept_changes=True)
    assert losses(run) == [(1, 0), (2, -1), (3, -2), (4, -3), (5, -4), (5, -5)]
    assert (run.data.params["trainer.optimizer.lr"], run.data.tags["changed.trainer.optimizer.lr"]) == ("1.0", "2.0")
    run = fit(walker("6 steps", lr=2.0, test=[walker("1 step").data[0]]))
    assert losses(run)[5:] == [(5, -5), (6, -7)]
    assert (run.info.status, run.data.metrics["test/loss"]) == ("FINISHED", -9)


def test_a_redone_step_that_differs_by_chance_stays_single(client, database, run_dir):
    def fit(*hooks):
        def review(model, batch, ctx):
            return onward.Review(model.w * 1, scalars={"seconds": time.perf_counter()})

        writers = [InProcess("chance", tracking_uri=database)]
        walker("4 steps", review=review, hooks=list(hooks)).fit(run_dir, writers=writers, progress=False)

    with pytest.raises(Crash):
        fit(CrashAt(3))
    fit()
    (run,) = runs(client, "chance")
    assert sorted(each.step for each in client.get_metric_history(run.info.run_id, "train/seconds")) == [1, 2, 3, 4]


def test_a_fork_is_a_new_run_that_names_its_parent(client, database, tmp_path):
    writers = [InProcess("forks", tracking_uri=database)]
    job("2 epochs").fit(tmp_path / "parent", writers=writers, progress=False)
    job("2 epochs", lr=0.1).fit(
        tmp_path / "fork", writers=writers, progress=False, fork_from=tmp_path / "parent", fork_step=4
    )
    parent, fork = runs(client, "forks")
    named = [fork.data.tags[name] for name in ("mlflow.parentRunId", "onward.parent.name", "onward.parent.step")]
    assert named == [parent.info.run_id, "parent", "4"]
    assert (
        points(client, parent) == recorded(tmp_path / "parent") != recorded(tmp_path / "fork") == points(client, fork)
    )


def test_a_run_at_a_url_is_one_run_from_any_machine(client, database, tmp_path, monkeypatch):
    def fit(machine, *hooks):
        monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / machine))
        writers = [InProcess("bucket", tracking_uri=database)]
        job("2 epochs", hooks=list(hooks)).fit(f"file://{tmp_path}/bucket/run", writers=writers, progress=False)

    (tmp_path / "bucket").mkdir()
    with pytest.raises(Crash):
        fit("first", CrashAt(7))
    fit("second")
    (run,) = runs(client, "bucket")
    assert (points(client, run), run.info.run_name) == (recorded(tmp_path / "bucket/run"), "run")


def test_a_run_in_memory_on_sqlite(client, database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "memory")
    walker("2 steps").fit(writers=[onward.MLflow(tags={"team": "a"})], progress=False)
    (run,) = runs(client, "memory")
    assert (run.info.status, run.data.tags["team"], run.data.metrics["train/loss"]) == ("FINISHED", "a", -1)
    assert run.data.metrics["timings/samples_per_second"] > 0


class Server:
    def __init__(self, database, folder):
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._arguments = ["--host=127.0.0.1", f"--port={self.port}", "--workers=1"]
        self._arguments += [f"--backend-store-uri={database}", f"--artifacts-destination={folder}/artifacts"]
        self._process = None

    def start(self):
        quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *self._arguments],
            env=os.environ | quiet | {"MLFLOW_MODEL_CATALOG_URI": ""},
            start_new_session=True,
        )

    def is_up(self):
        assert self._process.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=10):
            return True
        time.sleep(0.1)
        return False

    def stop(self):
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def killed_once_the_server_has_caught_up(folder, uri):
    os.environ.update(OFFLINE)
    warnings.simplefilter("ignore")

    def await_the_first_failure():
        processes.wait_until(lambda: b"could not" in next(folder.glob("run/trackers/*/messages.txt")).read_bytes())

    def ready():
        (folder / "trained").touch()
        processes.wait_until((folder / "arrived").exists)

    trainer = job(hooks=[At(await_the_first_failure, 3), KillAt(11, ready)])
    trainer.fit(folder / "run", writers=[onward.MLflow("served", tracking_uri=uri)], progress=False)


@pytest.mark.long
def test_an_outage_a_kill_and_a_move_against_the_server(client, database, tmp_path):
    from mlflow import MlflowClient

    def has_step_10():
        time.sleep(0.1)
        found = runs(client, "served")
        return found and any(step == 10 for _, step, _ in points(client, found[0]))

    server = Server(database, tmp_path)
    try:
        with processes.Job(killed_once_the_server_has_caught_up, tmp_path, server.uri) as trainer:
            processes.wait_until((tmp_path / "trained").exists)  # with no server at all
            server.start()
            processes.wait_until(server.is_up)
            processes.wait_until(has_step_10)
            (tmp_path / "arrived").touch()
            assert trainer.wait() == -signal.SIGKILL
        (tmp_path / "run").rename(tmp_path / "moved")
        job().fit(tmp_path / "moved", writers=[onward.MLflow("served", tracking_uri=server.uri)], progress=False)

        served = MlflowClient(server.uri)
        (run,) = runs(served, "served")
        assert points(served, run) == recorded(tmp_path / "moved")
        speeds = served.get_metric_history(run.info.run_id, "timings/samples_per_second")
        assert sorted(each.step for each in speeds) == list(range(2, 21, 2))
        assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    finally:
        server.stop()
    for name, suffix in {"map": "png", "sound": "wav", "note": "txt", "rows": "json"}.items():
        files = sorted(each.name for each in tmp_path.glob(f"artifacts/**/val/{name}/*"))
        assert files == [f"step-{step:08d}.{suffix}" for step in (5, 10, 15, 20)]


def test_a_server_that_never_answers_holds_up_nothing_and_a_finished_run_catches_up(client, database, run_dir):
    threads = threading.active_count()
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        writer = onward.MLflow("late", tracking_uri=f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.2)
        with pytest.warns(OnwardWarning, match="MLflow: it does not have the whole run; start the run again"):
            assert job().fit(run_dir, writers=[writer], progress=False).step == 20
    assert threading.active_count() == threads
    job().fit(run_dir, writers=[InProcess("late", tracking_uri=database)], progress=False)
    (run,) = runs(client, "late")
    assert (points(client, run), run.info.status) == (recorded(run_dir), "FINISHED")


def test_a_folder_that_cannot_take_the_trackers_files_gets_a_warning(run_dir):
    walker("1 step").fit(run_dir, progress=False)
    (run_dir / "trackers").touch()
    with pytest.warns(OnwardWarning, match="could not hand records"):
        assert walker("2 steps").fit(run_dir, writers=[onward.MLflow()], progress=False).step == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: onward.MLflow(timeout="1 min"), "number of seconds"),
        (lambda: onward.MLflow(tags=["a"]), "tags are a dict"),
        (lambda: onward.WandB(notes=object()), "takes text"),
        (lambda: onward.WandB(config={}), r"fit\(config="),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(UsageError, match=message):
        make()
