"""Whether the parameters learn, and whether the loss follows them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from onward.base.errors import listed
from onward.base.review import Context
from onward.base.seeding import reseed
from onward.compute.optimizers import parameters_of
from onward.compute.tensors import copy_to, overwrite, same_values
from onward.compute.weights import SavedBuffers, strip_compile_prefix
from onward.data.reader import MicroBatch
from onward.loop.trainer import Trainer
from onward.loop.training import Training
from onward.step.additivity import parts_add_up
from onward.step.objective import optimizers_of
from onward.step.train_step import TrainStep
from onward.tools.check.rehearsal import Notes
from onward.tools.check.report import Finding


def idle_parameters(trainer: Trainer, parameters: Mapping[str, Tensor], notes: Notes) -> Iterator[Finding]:
    """Finds parameters that do not learn. Call it right after a rehearsal, while uncleared gradients remain."""
    optimized = {id(weight) for optimizer in optimizers_of(trainer.objectives) for weight in parameters_of(optimizer)}
    paths = {id(parameter): strip_compile_prefix(path) for path, parameter in parameters.items()}
    if unreached := [path for key, path in paths.items() if key in notes.trained and key not in notes.gradients]:
        yield Finding(
            "gradient",
            f"no gradient ever reached {listed(unreached)}",
            "Look for a layer that forward leaves out, for detach(), .data or no_grad on the way to the loss, or for "
            "an optimizer made for another model. If they are not to be trained, call requires_grad_(False) on them.",
        )
    # A single parameter may rightly have none, as a bias before a normalisation does.
    alive = {paths[key].rpartition(".")[0] for key, non_zero in notes.gradients.items() if non_zero and key in paths}
    if flat := [path for key, path in paths.items() if key in notes.gradients and path.rpartition(".")[0] not in alive]:
        advice = "Look for a factor of zero, a dead or saturated activation, or a step such as round or sign."
        yield Finding("gradient", f"the gradient of {listed(flat)} was always zero", advice, fault=False)

    left_out = [
        (strip_compile_prefix(path), parameter)
        for path, parameter in parameters.items()
        if id(parameter) not in optimized
    ]
    fed = [path for path, parameter in left_out if parameter.requires_grad and parameter.grad is not None]
    advice = (
        "Give them to an optimizer, made after the last change to the model; layers in a plain list or dict belong "
        "in an nn.ModuleList or nn.ModuleDict. If they are to stay as they are, call requires_grad_(False) on them."
    )
    for in_model in (True, False):
        if names := [path for path in fed if path.startswith("model.") == in_model]:
            yield Finding("optimizer", f"no optimizer holds {listed(names)}, which the loss uses", advice, in_model)


def _automatic_steps(training: Training) -> list[TrainStep]:
    """Lists the steps that are not manual: a manual objective's review cannot be called without training."""
    return [train_step for train_step in training.train_steps if not train_step.objective.manual]


def stray_backward(training: Training, microbatch: MicroBatch) -> Iterator[Finding]:
    for train_step in _automatic_steps(training):
        for optimizer in train_step.optimizers:
            optimizer.zero_grad()
        _losses(training, train_step, [microbatch])
        if any(weight.grad is not None and weight.grad.to_dense().any() for weight in train_step.parameters()):
            yield Finding(
                "gradient",
                f"the {train_step.prefix}review leaves gradients of its own, which are added to those of its loss",
                "Take out its backward(): the trainer calls that. For a gradient that the review needs, use "
                "torch.autograd.grad.",
                fault=False,
            )


def unjoined_batches(training: Training, microbatch: MicroBatch) -> Iterator[Finding]:
    """Finds a loss for which accumulation does not give the update of the joined batch."""
    accumulate = training.experiment.accumulate
    for train_step in _automatic_steps(training) if accumulate > 1 else ():
        verdict = None
        with suppress(Exception):  # a review need not take every size
            verdict = parts_add_up(train_step.forward, microbatch, Context(training=True, split=training.stream.split))
        if verdict is False:
            yield Finding(
                "accumulation",
                f"the samples of a batch affect each other's {train_step.prefix}loss, so accumulate={accumulate} does "
                "not give the update of the joined batch",
                "BatchNorm, mixup and a contrastive loss see one micro-batch at a time, and a loss that is a sum is "
                "taken for a mean. If the whole batch matters, make it fit with Compute(recompute=True) instead.",
                fault=False,
            )


def _losses(training: Training, train_step: TrainStep, microbatches: list[MicroBatch]) -> list[float]:
    buffers, forward = SavedBuffers(training.model), train_step.forward
    forward.carry, losses = None, []
    for microbatch in microbatches:
        reseed(microbatch.index, training.runtime.generators)
        review = forward.run(microbatch, Context(training=True, split=training.stream.split))
        if (given := train_step.losses.read(review, microbatch, 1)) is not None:
            losses += [float(term.loss.detach()) for term in given.terms]
    buffers.restore()
    return losses


@torch.no_grad()
def _exchange(parameters: list[Tensor], others: dict[int, Tensor]) -> bool:
    """Swaps each parameter's values with those under its id in `others`. Tells whether any of them differed."""
    moved = False
    for parameter in parameters:
        own = copy_to("cpu", parameter)
        moved |= not same_values(own, others[id(parameter)])
        overwrite(parameter, others[id(parameter)])
        others[id(parameter)] = own
    return moved


def unchanged_losses(
    training: Training, microbatches: list[MicroBatch], trained: dict[int, Tensor], notes: Notes
) -> Iterator[Finding]:
    """Reviews the same batches alike with the first weights and with the `trained` ones, which it leaves in place."""
    for train_step in _automatic_steps(training):
        parameters = [weight for weight in train_step.parameters() if id(weight) in trained]
        if train_step.every is not None and not any(id(weight) in notes.trained for weight in parameters):
            continue
        before = _losses(training, train_step, microbatches)
        moved = _exchange(parameters, trained)
        after = _losses(training, train_step, microbatches)
        _exchange(parameters, trained)
        if before and before == after:
            yield Finding(
                "loss",
                f"{len(notes.steps)} steps of training did not change the {train_step.prefix}loss of the first batches "
                f"({before[0]:.6g}), " + ("although the weights moved" if moved else "nor any weight"),
                "The loss hardly depends on what the optimizer trains: see that it is computed from the model's output."
                if moved
                else "Look for a learning rate, schedule or gradient of zero, or an optimizer of another model.",
            )
    _exchange([weight for weight in dict.fromkeys(training.parameters()) if id(weight) in trained], trained)
