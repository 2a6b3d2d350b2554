"""What a run leaves behind when it fails."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.compute.distributed.world import is_from_peer
from onward.compute.weights import weights_of
from onward.core.errors import NonFiniteError, OnwardError
from onward.evaluation.evaluator import Evaluator
from onward.loop.loop import Run
from onward.store.failure import write_failure


def add_replay_command(error: NonFiniteError, folder: str, config: Mapping[str, Any] | None) -> None:
    if config and "recipe" in config:
        command = f"onward replay {shlex.quote(folder)} --step {error.step} --out replay-{error.step} --debug"
    else:
        command = f"print(onward.replay({folder!r}, {error.step}, trainer=trainer, debug=True))"
    error.args = (f"{error}. To find the cause: {command}",)


def keep_evidence(run: Run, test: Evaluator | None, error: Exception, folder: Path) -> None:
    """The traceback; and unless onward has found the fault itself, between batches, the weights and gradients."""
    if is_from_peer(error):
        return
    evaluators = [each.evaluator for each in run.validator.validations] + ([test] if test else [])
    evidence: dict[str, Any] = {}
    for some in (*(each.evidence for each in run.learners), *(each.evidence for each in evaluators)):
        evidence |= some
    if evidence or not isinstance(error, OnwardError):
        evidence["weights"] = weights_of(run.model)
        evidence["gradients"] = {name: each.grad for name, each in run.model.named_parameters()}
    write_failure(folder / ("failure" if run.world.is_main else f"failure-rank-{run.world.rank}"), error, evidence)
