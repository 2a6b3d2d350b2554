"""One run in MLflow, which is found by a tag and is asked what it has."""

import json
import os
import re
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from onward.integrations.trackers.backlog import Media, Row, Say, Sent, discard

_STATUS = {"finished": "FINISHED", "failed": "FAILED"}
_MOST_METRICS, _MOST_PARAMS, _LONGEST_NAME, _LONGEST_VALUE = 1000, 100, 240, 6000  # MLflow's limits


class Names(dict[str, str]):
    """Names as MLflow allows them: "acc@5" becomes "acc_5". Two that would fall together are numbered."""

    def __missing__(self, name: str) -> str:
        parts = re.sub(r"[^/\w.\- :]", "_", name)[:_LONGEST_NAME].split("/")
        allowed = base = "/".join("_" + part if part.startswith("..") or part in ("", ".") else part for part in parts)
        taken, number = set(self.values()), 1
        while allowed in taken:
            number += 1
            allowed = f"{base}_{number}"
        self[name] = allowed
        return allowed


class MLflowRun:
    """The `Tracker` for MLflow."""

    whole_steps = False

    def __init__(self, run: Mapping[str, Any], options: Mapping[str, Any], say: Say) -> None:
        # By default it retries in silence for minutes, and gives a server two minutes to answer.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
        self._client, self._names = MlflowClient(options.get("tracking_uri")), Names()
        self._say = say
        self._uploads: deque[tuple[str, int, Media]] = deque()
        found = self._open(run, options)
        self._id = found.info.run_id
        self._describe(run, options, found.data.params)
        self._sent: dict[str, dict[int, Sent]] = {}
        for name in found.data.metrics:
            history = sorted(self._client.get_metric_history(self._id, name), key=lambda point: point.timestamp)
            self._sent[name] = {point.step: Sent(point.value, point.timestamp / 1000) for point in history}
            say("")

    def _open(self, run: Mapping[str, Any], options: Mapping[str, Any]) -> Run:
        client = self._client
        if given := os.environ.get("MLFLOW_RUN_ID"):
            found = client.get_run(given)
        else:
            experiment, name = self._experiment(options), options.get("name", run["name"])
            found = self._find(experiment, run["id"]) or client.create_run(
                experiment, tags={"onward.id": run["id"]}, run_name=name
            )
        if run["status"] == "running" and found.info.status != "RUNNING":
            client.update_run(found.info.run_id, "RUNNING")
        if run["parent"] and (parent := self._find(found.info.experiment_id, run["parent"]["id"])):
            client.set_tag(found.info.run_id, "mlflow.parentRunId", parent.info.run_id)
        return found

    def _experiment(self, options: Mapping[str, Any]) -> str:
        name = options.get("experiment") or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _find(self, experiment: str, onward_id: str) -> Run | None:
        return next(iter(self._client.search_runs([experiment], f"tags.`onward.id` = '{onward_id}'")), None)

    def _describe(self, run: Mapping[str, Any], options: Mapping[str, Any], stored: Mapping[str, str]) -> None:
        """Sends the parameters and tags. A parameter cannot change, so a later value of one becomes a tag."""
        names = Names()
        settings = run["config"] | {f"trainer.{name}": value for name, value in run["settings"].items()}
        params = {names[name]: str(value)[:_LONGEST_VALUE] for name, value in settings.items()}
        tags = {f"changed.{name}"[:250]: value for name, value in params.items() if stored.get(name, value) != value}
        tags |= {"onward.id": run["id"], "onward.status": run["status"], "mlflow.source.name": run["program"]}
        tags |= {f"onward.parent.{name}": value for name, value in (run["parent"] or {}).items()}
        if commit := (run["info"].get("git") or {}).get("commit"):
            tags["mlflow.source.git.commit"] = commit
        tags |= {names[name]: value for name, value in options.get("tags", {}).items()}
        new_params = [Param(name, value) for name, value in params.items() if name not in stored]
        new_tags = [RunTag(name, str(value)) for name, value in tags.items()]
        for start in range(0, len(new_params), _MOST_PARAMS):
            self._client.log_batch(self._id, params=new_params[start : start + _MOST_PARAMS], synchronous=True)
        for start in range(0, len(new_tags), _MOST_PARAMS):
            self._client.log_batch(self._id, tags=new_tags[start : start + _MOST_PARAMS], synchronous=True)

    def sent(self, name: str, step: int) -> Sent | None:
        """Knows of numbers alone: media that are sent again replace their own files."""
        return self._sent.get(self._names[name], {}).get(step)

    def send(self, rows: Mapping[int, Row]) -> None:
        now = time.time()
        points = [(self._names[name], step, value) for step, row in rows.items() for name, value in row.items()]
        metrics = [
            Metric(name, float(value), int(now * 1000), step)
            for name, step, value in points
            if not isinstance(value, Media)
        ]
        for start in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(self._id, metrics[start : start + _MOST_METRICS], synchronous=True)
        for name, step, value in points:
            if not isinstance(value, Media):
                self._sent.setdefault(name, {})[step] = Sent(value, now)
            elif value.kind == "histogram":  # MLflow has no way to show one
                discard(value)
            else:
                self._uploads.append((name, step, value))
        self._upload()

    def _upload(self) -> None:
        """Uploads the waiting media. Their store's trouble must not keep the metrics back, so it only warns."""
        while self._uploads:
            name, step, media = self._uploads[0]
            try:
                if media.path.exists():  # a redone step queues it twice
                    with tempfile.TemporaryDirectory() as scratch:
                        named = shutil.copy(media.path, Path(scratch, f"step-{step:08d}{media.path.suffix}"))
                        self._client.log_artifact(self._id, str(named), name)
            except Exception as error:
                self._say(f"could not upload media ({type(error).__name__}); they wait in the run folder")
                return
            discard(self._uploads.popleft()[2])

    def finish(self, outcome: Mapping[str, Any]) -> None:
        self._upload()
        best = (outcome["result"] or {}).get("best")
        tags = {
            "status": outcome["status"],
            "reason": outcome["reason"] or "",
            "best": json.dumps(best) if best else "",
        }
        listed = [RunTag(f"onward.{name}", value[:_LONGEST_VALUE]) for name, value in tags.items()]
        self._client.log_batch(self._id, tags=listed, synchronous=True)
        self._client.set_terminated(self._id, _STATUS.get(outcome["status"], "KILLED"))
