"""Takes each of Lightning's loggers back to a checkpoint, so that it has each step once across kills."""

import csv
import io
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onward.integrations.lightning.methods import is_a, lightning_part
from onward.runs.atomic import write_bytes, write_text


class Resumable:
    """A logger that cannot take a row back, and so is not sent again those that it has had.

    Args:
        note: A file of its own in the run folder, or None for a run in memory.
        stored: What `state_dict` gave at the checkpoint, or nothing for a new run.

    Attributes:
        held: The calls that wait, until the run has proved to be the stored one or a validation is complete.
        rows: How many it has been given in the run so far.
    """

    def __init__(self, logger: Any, note: Path | None, stored: Mapping[str, Any]) -> None:
        self.logger, self._note, self._stored = logger, note, stored
        self.held: list[Callable[[], object]] | None = []
        self.rows, self._had = stored.get("rows", 0), 0
        self._intercepted: list[tuple[Any, str]] = []
        self._connect()

    def _connect(self) -> None:
        """Points the logger at the place where the run's earlier attempts have logged."""
        if is_a(self.logger, "MLFlowLogger") and self.logger._run_id is None:
            self.logger._run_id = self._stored.get("id")
        if self._stored and self._note and self._note.exists():
            self._had = int(self._note.read_text())
        self._intercept(self.logger, "log_metrics")

    def _intercept(self, holder: Any, name: str, *, counted: bool = True) -> None:
        method = getattr(holder, name)

        def log(*arguments: Any, **keywords: Any) -> None:
            if self.held is not None:
                self.held.append(lambda: log(*arguments, **keywords))
            elif not counted:
                method(*arguments, **keywords)
            else:
                self.rows += 1
                if self.rows > self._had:
                    self._send(method, *arguments, **keywords)

        setattr(holder, name, log)
        self._intercepted.append((holder, name))

    def _send(self, method: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
        method(*arguments, **keywords)
        if self._note is not None:
            write_text(self._note, str(self.rows))

    def rewind(self) -> None:
        """Drops what the logger has beyond the checkpoint, if it can."""

    def state_dict(self) -> dict[str, Any]:
        self.logger.save()
        return {"rows": self.rows, "id": self.logger.run_id if is_a(self.logger, "MLFlowLogger") else None}

    def close(self) -> None:
        for holder, name in self._intercepted:
            delattr(holder, name)


class _InFolder(Resumable):
    """A logger whose files are cut back. It keeps the version that it had, where Lightning would take the next."""

    def _connect(self) -> None:
        logger = self.logger
        if (version := self._stored.get("version", logger.version)) != logger.version:
            logger.finalize("success")
            logger._version, logger._experiment = version, None
        self._folder = Path(logger.log_dir)
        self._intercept(logger, "log_metrics", counted=False)


class _Csv(_InFolder):
    """Copies the table at each save, since Lightning deletes one that it finds, and rewrites it for a new column."""

    def _connect(self) -> None:
        super()._connect()
        self._table, self._copy = self._folder / "metrics.csv", self._folder / ".metrics.csv.saved"
        if not self._stored:
            return
        if self._copy.exists() and len(self._read(self._table)) < max(self._stored["lines"], 1):
            write_bytes(self._table, self._copy.read_bytes())
        if self.logger._experiment is None:
            kind = lightning_part(self.logger, "loggers.csv_logs").ExperimentWriter
            sparing = type(kind.__name__, (kind,), {"_check_log_dir_exists": lambda _: None})
            self.logger._experiment = sparing(log_dir=str(self._folder))
        # A finished run is not rewound, and `predict` may yet add a row.
        self.logger.experiment.metrics_keys = sorted({name for row in self._read(self._table) for name in row if name})

    def rewind(self) -> None:
        if not self._stored:
            return
        rows = self._read(self._copy)[: self._stored["lines"]]
        names = self.logger.experiment.metrics_keys = sorted({name for row in rows for name in row if row[name]})
        if not rows:
            self._table.unlink(missing_ok=True)
            return
        writer = csv.DictWriter(text := io.StringIO(), names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
        write_bytes(self._table, text.getvalue().encode())

    def _read(self, path: Path) -> list[dict[str, str]]:
        return list(csv.DictReader(io.StringIO(path.read_text()))) if path.exists() else []

    def state_dict(self) -> dict[str, Any]:
        self.logger.save()
        if self._table.exists():
            write_bytes(self._copy, self._table.read_bytes())
        return {"version": self.logger.version, "lines": len(self._read(self._table))}


class _Events(_InFolder):
    """Cuts TensorBoard's files, which also takes back what was given to `experiment` itself."""

    def _connect(self) -> None:
        super()._connect()
        if self._stored:  # so that this attempt writes to files of its own
            self.logger.finalize("paused")
            self.logger._experiment = None
        self._earlier = self._sizes()

    def _sizes(self) -> dict[str, int]:
        files = self._folder.rglob("events.out.tfevents.*")
        return {file.relative_to(self._folder).as_posix(): file.stat().st_size for file in sorted(files)}

    def rewind(self) -> None:
        for name, size in self._earlier.items() if self._stored else ():
            if name not in self._stored["sizes"]:
                (self._folder / name).unlink()
            elif size > self._stored["sizes"][name]:
                os.truncate(self._folder / name, self._stored["sizes"][name])

    def state_dict(self) -> dict[str, Any]:
        self.logger.save()
        return {"version": self.logger.version, "sizes": self._sizes()}


class _WandB(Resumable):
    """Asks W&B how far it has got, and sends the numbers of the later rows again, which a kill has lost."""

    def _connect(self) -> None:
        logger, known = self.logger, self._stored.get("id")
        if known and logger._experiment is None and not logger._wandb_init.get("id"):
            logger._id = logger._wandb_init["id"] = known
        if not (run := logger.experiment).disabled:  # the rows of `log_metrics` go there too
            self._intercept(run, "log", counted=self._note is not None)

    def rewind(self) -> None:
        from onward.integrations.trackers.to_wandb import Journal, next_step_offline

        run = self.logger.experiment
        if self._note is None or run.disabled:
            return
        if not self._stored:
            self._note.unlink(missing_ok=True)
        journal = self._journal = Journal(self._note)
        file, rows = os.path.abspath(run.settings.sync_file) if run.offline else None, journal.rows
        if file is None or file != journal.file:  # or this process has it open still
            journal.add("open", step := next_step_offline(journal) if run.offline else run.step, file=file)
            for row in [row for row in rows if row["step"] >= step and row["of"] <= self.rows]:
                self._log(partial(type(run).log, run), row["of"], row["values"])
        self._had = max((row["of"] for row in journal.rows), default=0)

    def _send(self, method: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
        self._log(method, self.rows, *arguments, **keywords)

    def _log(self, log: Callable[..., None], number: int, data: Any, step: Any = None, commit: Any = None) -> None:
        commit = step is None if commit is None else commit
        step = max(self._journal.next_step, self.logger.experiment.step) if step is None else step
        if commit:
            numbers = {name: value for name, value in data.items() if isinstance(value, int | float)}
            self._journal.add("row", step, of=number, values=numbers)
        log(data, step=step, commit=commit)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "id": self.logger.version}


def resumable(logger: Any, note: Path | None, stored: Mapping[str, Any]) -> Resumable:
    kind: type[Resumable] = _WandB if is_a(logger, "WandbLogger") else Resumable
    for name, in_folder in (("CSVLogger", _Csv), ("TensorBoardLogger", _Events)):
        if is_a(logger, name) and "://" not in str(logger.save_dir):
            kind = in_folder
    return kind(logger, note, stored)
