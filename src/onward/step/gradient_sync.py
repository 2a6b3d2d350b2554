"""Makes the update of several processes the one that a single process would make of all their batches."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from onward.base.errors import UsageError
from onward.base.review import Context, Review
from onward.compute.compute import Runtime
from onward.compute.distributed.ddp import broadcast_buffers, broadcast_tensors, digest_of_resizable_buffers
from onward.compute.distributed.reducer import Reducer
from onward.compute.distributed.sync_batch_norm import synchronised_batch_norm
from onward.compute.optimizers import non_model_parameters
from onward.data.reader import MicroBatch
from onward.data.stream import Stream
from onward.data.uneven import padding_batch
from onward.step.accumulation import Accumulation
from onward.step.forward import ForwardPass
from onward.step.losses import Term
from onward.step.optimizer import OptimizerState, all_parameters

_NOTHING = nullcontext()
_LOCKSTEP_PATIENCE = timedelta(seconds=30)  # for processes that have just taken a forward pass together


class GradientSync:
    """What the processes exchange in a step. With one process there is nothing to exchange.

    A step goes in rounds of one micro-batch for each process. Beside the gradients there is one small exchange, on
    the host, before the last backward pass: it adds up the counts, and carries all else that they must agree on.

    Args:
        gather: Makes that exchange, and gives every process's value.
        late_hooks: Whether hooks of the user's, which may resize a buffer, run between it and the update.
    """

    def __init__(
        self,
        model: nn.Module,
        runtime: Runtime,
        gather: Callable[[Any], list[Any]],
        stream: Stream,
        *,
        late_hooks: bool,
    ) -> None:
        self._model, self._runtime, self._gather = model, runtime, gather
        self._stream, self._late_hooks = stream, late_hooks
        self._alone = runtime.world.size == 1
        self._optimizers: list[OptimizerState] = []
        self._common_total: float | None = None
        self._rounds_to_estimate = 0
        self._buffers_alike = False
        self._reducer = Reducer()

    def admit(self, optimizers: Sequence[OptimizerState]) -> None:
        """Takes on one objective's optimizers, or refuses them."""
        self._optimizers += optimizers
        if self._alone:
            return
        if any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse for layer in self._model.modules()):
            raise UsageError("sparse gradients cannot be combined with several processes")
        if any(optimizer.step.closure_first for optimizer in optimizers):
            raise UsageError(
                "an optimizer that needs a closure, such as LBFGS, cannot be combined with several processes"
            )
        orders = self._runtime.world.all_gather([optimizer.names_and_dtypes() for optimizer in optimizers])
        if any(order != orders[0] for order in orders):
            raise UsageError(
                "an optimizer has its parameters in another order on each process; give it a list, not a set"
            )
        for state in optimizers:
            broadcast_tensors(non_model_parameters(state.optimizer, self._model))

    def accumulating(self, rounds: int) -> AbstractContextManager[object]:
        """Gives the context for the forward and backward passes of one objective's step."""
        if self._alone:
            return _NOTHING
        runtime = self._runtime
        for optimizer in self._optimizers:  # the reducer sends all, and must not meet another objective's gradients
            optimizer.zero_grad()
        if runtime.sharded is None:
            self._reducer.watch(all_parameters(self._optimizers))
        # Where each backward pass mixes the processes' gradients, all must weight alike before they know the counts.
        self._common_total = 1.0 if runtime.in_lockstep and rounds > 1 else None
        self._rounds_to_estimate = rounds if self._common_total and runtime.dtype is torch.float16 else 0
        return synchronised_batch_norm(runtime.idle_mask) if runtime.syncs_batch_norm else _NOTHING

    def idle_forward(self, own: MicroBatch | None, forward: ForwardPass, context: Context) -> Review | None:
        """Reviews another's micro-batch in a process without its `own`. Only for processes in lockstep."""
        runtime = self._runtime
        if self._stream.evenly_dealt:
            return None
        borrowed = padding_batch(own, runtime.world)
        if own is not None or borrowed is None:
            return None
        carry, runtime.idle_mask.forward = forward.carry, True
        try:
            return forward.run(replace(borrowed, starts_sequence=True), replace(context, snapshot=False))
        finally:
            forward.carry, runtime.idle_mask.forward = carry, False

    def weigh(self, review: Review | None, terms: Sequence[Term], accumulation: Accumulation, *, last: bool) -> bool:
        """Gives the accumulation this round's counts. Tells whether a backward pass is due, if only an idle one."""
        runtime, counts = self._runtime, {term.name: term.count for term in terms}
        if self._alone:
            accumulation.expect(counts)
            return bool(terms)
        if runtime.in_lockstep and counts.keys() - {None}:
            raise UsageError(f"a dict of counts cannot be combined with {runtime.in_lockstep}")
        if self._rounds_to_estimate:  # a sum of losses in place of their mean would overflow in fp16
            largest = max(runtime.world.all_gather(counts.get(None, 1.0)))
            self._common_total, self._rounds_to_estimate = largest * self._rounds_to_estimate, 0
        accumulation.expect(counts, self._common_total)
        sharded = runtime.sharded
        if sharded is not None:
            sharded.reduce_across_replicas(last)
        if last:
            any_terms = self._exchange(accumulation, has_terms=bool(terms))
            if accumulation.separate_sums <= 1 and not runtime.in_lockstep:  # or they must be weighted first
                self._reducer.overlap()
            return any_terms or (sharded is not None and sharded.has_replicas and self._common_total is not None)
        if runtime.in_lockstep and not terms and not _losses_with_gradient(review):
            self._wait_until_all_lack_a_loss()
            return False
        return True

    def _exchange(self, accumulation: Accumulation, *, has_terms: bool) -> bool:
        """Makes the step's one exchange. Tells whether any process has a loss in this round."""
        runtime = self._runtime
        order = runtime.sharded.order if runtime.sharded else 0
        own = (accumulation.totals, has_terms, digest_of_resizable_buffers(self._model), order)
        counts, with_terms, digests, orders = zip(*self._gather(own), strict=True)
        if len(set(orders)) > 1:
            raise UsageError(
                "under shard=True, the processes have run different blocks of the model. Keep layers that only some "
                "batches use in a ModuleDict whose keys have no number, so that they are not taken for blocks"
            )
        self._buffers_alike = len(set(digests)) == 1 and not (self._late_hooks and any(digests))
        totals: Counter[str | None] = Counter()
        for of_one_process in counts:
            totals.update(of_one_process)
        accumulation.adopt({name: total / len(counts) for name, total in totals.items()}, self._common_total)
        return any(with_terms)

    def _wait_until_all_lack_a_loss(self) -> None:
        """Raises if another process has a loss: that one waits in its backward pass for this one."""
        try:
            self._runtime.world.all_gather(None, _LOCKSTEP_PATIENCE)
        except RuntimeError:
            raise self._lack_of_loss() from None

    def _lack_of_loss(self) -> UsageError:
        return UsageError(f"with {self._runtime.in_lockstep}, a review must give a loss even where its count is 0")

    def idle_backward(self, review: Review, weights: Mapping[str, float] | None, *, borrowed: bool) -> None:
        """Runs a backward pass that adds zero gradients, since the others' passes wait for this one's messages."""
        runtime = self._runtime
        if not runtime.in_lockstep:
            return
        if not (losses := _losses_with_gradient(review, weights) or _losses_with_gradient(review)):
            raise self._lack_of_loss()
        runtime.idle_mask.forward, runtime.idle_mask.backward = borrowed, True  # checkpointing repeats the forward pass
        try:
            if runtime.sharded is None:  # as backward(), but the gradients are thrown away
                trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
                torch.autograd.grad(losses, trainable, allow_unused=True)
            else:
                torch.autograd.backward(losses)
        finally:
            runtime.idle_mask.forward = runtime.idle_mask.backward = False

    def average_gradients(self, accumulation: Accumulation) -> None:
        """Averages the gradients over the processes. The last backward pass may have begun that."""
        sharded = self._runtime.sharded
        if sharded is not None:
            sharded.reshard()  # the last round may have had no backward pass
        if self._alone or not accumulation.has_loss:
            return
        if accumulation.separate_sums > 1:
            accumulation.finish()  # which joins them
        if sharded is None:
            self._reducer.finish()

    def share_buffers(self) -> None:
        if not self._alone:
            broadcast_buffers(self._model, known_alike=self._buffers_alike)

    def close(self) -> None:
        self._reducer.watch([])


def _losses_with_gradient(review: Review | None, weights: Mapping[str, float] | None = None) -> list[Tensor]:
    if review is None:
        return []
    named = [loss for name, loss in (review.losses or {}).items() if (weights or {}).get(name, 1)]
    return [loss for loss in (review.loss, *named) if isinstance(loss, Tensor) and loss.requires_grad]
