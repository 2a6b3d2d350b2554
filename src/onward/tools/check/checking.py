"""The order of a check: straight through, the probes, and once more with pauses."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from onward.base.errors import UsageError, not_among
from onward.base.seeding import preserved_randomness
from onward.compute.tensors import copy_to
from onward.loop.start import FitOptions
from onward.loop.trainer import Trainer
from onward.loop.training import Training
from onward.runs.folder import RunFolder
from onward.tools.capture_trial import try_capture
from onward.tools.check.failures import failure, warned
from onward.tools.check.leaks import leaking_samples
from onward.tools.check.learning import idle_parameters, stray_backward, unchanged_losses, unjoined_batches
from onward.tools.check.randomness import unseeded_data, unsteady_evaluation
from onward.tools.check.rehearsal import Notes, Rehearsal
from onward.tools.check.report import KINDS, CheckReport, Finding, counted
from onward.tools.check.resume import inexact_resumes, resume_further_on
from onward.tools.check.stage import Stage, given_sets
from onward.tools.sandbox import ObjectSnapshot, ObjectWalker, running, sandboxed


def check(trainer: Trainer, *, ignore: Collection[str] = ()) -> CheckReport:
    """Rehearses the run from the weights as they stand. `ignore` names kinds of findings to leave out."""
    ignore = [ignore] if isinstance(ignore, str) else ignore
    for kind in ignore:
        if kind not in KINDS:
            raise not_among("ignore", kind, "the kinds of findings", KINDS)
    with sandboxed(trainer, "check") as untouched:
        findings = _iterators(trainer, untouched)
        scope = "nothing was rehearsed, as that would have moved the iterator on"
        if not findings:
            with (
                warnings.catch_warnings(record=True, action="always") as caught,
                preserved_randomness(),
                torch.compiler.set_stance("force_eager"),  # compiling would take longer than all the rest
            ):
                scope = _rehearse(trainer, untouched, findings)
            findings += warned(caught)
    kept = [finding for finding in dict.fromkeys(findings) if finding.kind not in ignore]
    return CheckReport(tuple(sorted(kept, key=lambda finding: not finding.fault)), scope)


def _iterators(trainer: Trainer, untouched: ObjectSnapshot) -> list[Finding]:
    if any(iterator.value is data for iterator in untouched.iterators for data in given_sets(trainer.data)):
        raise UsageError("a check would spend the training data, which is an iterator; give a function that builds it")
    return [
        Finding(
            "resume",
            f"{iterator.path} is an iterator ({type(iterator.value).__name__}), whose place no checkpoint can hold",
            "Work the value out from the step, or make it part of the training data, as batches of pairs.",
        )
        for iterator in untouched.iterators
    ]


def _rehearse(trainer: Trainer, untouched: ObjectSnapshot, findings: list[Finding]) -> str:
    """Rehearses the run and adds to `findings`. Gives the report's scope, which says how far it came."""
    notes, captures = Notes(), trainer.compute.capture
    trainer.compute = replace(trainer.compute, capture=False)  # a rehearsal looks into every step
    try:
        stage = Stage(trainer, untouched)
        straight = Rehearsal(stage)
        notes = straight.notes
        try:
            straight.perform()
        except Exception as error:
            if (finding := failure(error, trainer, notes)).fault or straight.plan is None:
                raise
            findings.append(finding)  # the leaps may be to blame, so the rest is checked on the steps before it
            straight = Rehearsal(stage, replace(straight.plan, steps=notes.steps[:-1]))
            notes = straight.notes
            straight.perform()
    except Exception as error:
        findings.append(failure(error, trainer, notes))
        return "the rehearsal ended there, so check again once that is mended"
    scope = f"rehearsed {counted(len(notes.steps), 'step')} of the first {max(notes.steps, default=0)}"
    findings += idle_parameters(trainer, stage.snapshot.parameters, notes)
    on_cuda = False
    weights = [weight for weight in stage.snapshot.parameters.values() if not is_lazy(weight)]
    trained = {id(weight): copy_to("cpu", weight) for weight in weights if id(weight) in notes.trained}
    try:
        stage.reset()
        with running(trainer, FitOptions(RunFolder())) as loop:
            on_cuda = loop.training.runtime.device.type == "cuda"
            findings.extend(_probes(loop.training, trained, notes))
    except Exception as error:
        findings.append(failure(error, trainer, Notes()))
    trained.clear()
    stage.snapshot.restore()
    findings += (unseeded := list(unseeded_data(stage.feeds, ObjectWalker(trainer))))

    broken = Rehearsal(stage, straight.plan, pausing=True)
    try:
        broken.perform()
        findings += inexact_resumes(notes, broken, Rehearsal(stage, straight.plan), bool(unseeded))
    except Exception as error:
        findings.append(failure(error, trainer, broken.notes, resumed=bool(broken.pauses)))
    scope += f", straight on and with {counted(len(broken.pauses), 'resume')}"
    if captures or on_cuda:
        trial = try_capture(trainer, stage.reset)
        advice = "The run is right without a graph, only slower. The manual's page on GPUs says what a graph can hold."
        findings += [Finding("capture", obstacle, advice, fault=False) for obstacle in trial.obstacles if captures]
        scope += f"; {trial.verdict if captures else trial}"
    return scope


def _probes(training: Training, trained: dict[int, Tensor], notes: Notes) -> Iterator[Finding]:
    for before_step in training.hooks.calls["before_step"]:
        before_step()
    while not (microbatches := training.stream.take()[:1]) and not training.stream.epoch:
        pass  # `tolerant` has left out every sample of this step
    if not training.stream.epoch:
        microbatches += training.stream.take()[:1]
    yield from stray_backward(training, microbatches[0])
    yield from unchanged_losses(training, microbatches, trained, notes)
    # With the trained weights: a layer that starts at zero would hide what comes before it.
    yield from unsteady_evaluation(training)
    yield from unjoined_batches(training, microbatches[0])
    yield from leaking_samples(training, microbatches[0])
    resume_further_on(training.stream)
