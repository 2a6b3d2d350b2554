"""How a run uses its hardware."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from onward.base.durations import Duration, wall_time
from onward.base.errors import OnwardWarning, UsageError, not_among
from onward.base.host_work import noting_labels
from onward.base.seeding import borrowing_generators, preserved_randomness, seeding_devices
from onward.compute.compilation import MODES, WITHOUT_GRAPHS, compiled
from onward.compute.determinism import deterministic_where_possible, strict_kernels, switches_against_exactness
from onward.compute.devices import available, generators_of, move_companions, refuse_float64, resolve
from onward.compute.distributed.ddp import IdleRankMask, broadcast_buffers, broadcast_tensors
from onward.compute.distributed.gpus import refuse_shared_gpu
from onward.compute.distributed.launch import local_gpu, reduces_in_switch
from onward.compute.distributed.world import current_world
from onward.compute.dtensor import is_sharded
from onward.compute.graphs import BY_DEVICE, GraphsFactory
from onward.compute.meta_model import allocate, note_meta_tensors
from onward.compute.quantised import without_repacking
from onward.compute.switches import assigned, forks_keeping_garbage, tf32_unless_chosen

if TYPE_CHECKING:
    from onward.compute.distributed.fsdp import Sharded

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_noting = threading.Lock()  # autograd's threads find reasons against exactness too


@dataclass
class Compute:
    """Sets the device, mixed precision (AMP), compilation, CUDA graphs and multi-GPU sharding.

    By default the model trains in its own dtype on the best device there is, with the arithmetic of a hand-written
    loop. Under `torchrun` or SLURM, training is data parallel (DDP) unless `shard` is set.

    Attributes:
        device: "cpu", "cuda", "cuda:1", "mps" or "xpu". By default a model that is already on an accelerator, or
            spread over several devices, stays where it is; any other goes to the best device.
        precision: Automatic mixed precision (AMP): "bf16", or "fp16" with loss scaling. Trained weights that came in 16
            bits are converted to float32.
        compile: True, or one of torch.compile's modes, to compile the model while it is in onward's hands.
        tune: Use fused optimizers, channels-last convolutions and TF32 where they apply. Rounding may change.
        shard: With several processes, spread the parameters, gradients and optimizer state over them (FSDP2),
            rather than keep a copy in each (DDP). A number N above 1 shards within groups of N processes, and
            keeps a copy in each group (HSDP). The model stays sharded afterwards.
        capture: Replay the training step as a CUDA graph, which spares the host the launch of each kernel. A step
            that cannot be captured runs eagerly, and a warning says why.
        recompute: Activation checkpointing, or gradient checkpointing: each of the model's blocks keeps only its
            inputs, and runs again in the backward pass. That costs one more forward pass, and changes no number.
        split_batches: Whether a batch that does not fit into memory is cut into parts. By default it is if a trial
            shows that the parts give the loss of the whole. True does so in any case, and False never.
        sync_batch_norm: With several processes, BatchNorm takes its statistics over all their batches.
        deterministic: Whether kernels give the same bits each time, as exact resuming needs. By default they do on
            CUDA wherever torch has such a kernel; any other operator runs, and the run is recorded as not exact.
            True makes that an error, on any device. False leaves torch its fastest kernels.
        timeout: The longest time without progress, such as "15 min". After it, the run says what hangs, saves what
            it can, and exits with 75. Without one, a stall only gets a warning.
        move: `move(batch, device)` in place of the built-in way of bringing a batch to the device.

    Example:
        >>> trainer.compute = onward.Compute(device="cpu", precision="bf16")
        >>> result = trainer.fit()
    """

    device: str | torch.device | None = None
    precision: str | None = None
    compile: bool | str = False
    tune: bool = False
    shard: bool | int = False
    _: KW_ONLY
    capture: bool = False
    recompute: bool = False
    split_batches: bool | None = None
    sync_batch_norm: bool = False
    deterministic: bool | None = None
    move: Callable[[Any, torch.device], Any] | None = None
    timeout: str | Duration | None = None

    def __post_init__(self) -> None:
        timeout_seconds(self.timeout)
        if self.precision is not None and self.precision not in _PRECISIONS:
            raise not_among("precision", self.precision, "the mixed precisions", _PRECISIONS)
        if self.compile not in (True, False, *MODES):
            raise not_among("compile", self.compile, "True, False and torch.compile's modes", MODES)
        if not isinstance(self.shard, int | None) or (self.shard or 0) < 0:
            raise UsageError(f"shard is {self.shard!r}; give True, or the number of processes that share one copy")
        if self.device == "auto":
            self.device = None

    @property
    def rank(self) -> int:
        """This is the global rank: the number of this process among those of the job, from 0."""
        return current_world().rank

    @property
    def processes(self) -> int:
        """This is the world size: the number of processes in the job."""
        return current_world().size


def timeout_seconds(timeout: object, name: str = "Compute's timeout") -> float | None:
    seconds = None if timeout is None else wall_time(timeout, name)
    if seconds is not None and seconds < 1:
        raise UsageError(f"{name} is '{timeout}', but it must be at least 1 s; leave it out to wait for ever")
    return seconds


class Runtime:
    """A `Compute`, resolved for one model, which is put on its device.

    Args:
        graphs: Takes the place of the device's own kind of graphs.
        placed: If the caller has placed everything, so that nothing is moved: the tensors beside the model's.

    Attributes:
        device: Where batches go.
        dtype: What autocast computes in, or None without mixed precision.
        generators: The random generators of the accelerators in use.
        graphs: Makes the device's graphs, or is None where steps are not captured.
        compiles_graphs: Whether the compiled model runs as CUDA graphs of torch's own making.
        sharded: The model, if it is under FSDP2.
        in_lockstep: The setting that makes the model's passes communicate, if there is one.
    """

    def __init__(
        self,
        compute: Compute,
        model: nn.Module,
        graphs: GraphsFactory | None = None,
        *,
        placed: list[torch.Tensor] | None = None,
    ) -> None:
        self.compute, self.world, self._model = compute, current_world(), model
        tensors = [*model.parameters(), *model.buffers(), *(placed or ())]
        devices = list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_meta))
        accelerators = [device for device in devices if device.type != "cpu"]
        on_one_gpu = [device.type for device in devices] == ["cuda"]
        if placed is not None:
            self.device = next(iter(accelerators), torch.device("cpu"))
        elif compute.device is not None:
            self.device = resolve(compute.device)
        elif self.world.size > 1 and on_one_gpu and not any(map(is_sharded, tensors)):
            self.device = resolve(f"cuda:{local_gpu()}")  # model.cuda() has put every process on the first GPU
        elif accelerators:
            self.device = devices[0]
        elif self.world.size > 1:
            self.device = resolve(f"cuda:{local_gpu()}" if torch.cuda.is_available() else "cpu")
        else:
            self.device = resolve(available()[0])
        self.dtype = _PRECISIONS.get(compute.precision or "")
        self._inexact: list[str] = []
        self._watches_switches = False
        self.sharded: Sharded | None = None
        self.idle_mask, self._sources = IdleRankMask(), set[torch.device]()
        if self.world.size > 1 and self.device.type == "cuda":
            self._check_gpu()
        if placed is None and self._place(tensors, devices):
            accelerators = []
        self._accelerators = {device for device in (self.device, *accelerators) if device.type != "cpu"}
        self._default_generators = {device.type: generators_of(device.type) for device in self._accelerators}
        self.generators = [
            generators[device.index]
            for device in self._accelerators
            if (generators := self._default_generators[device.type])
        ]
        for kind in self._default_generators.keys() - {"cuda"}:
            self.not_exact(f"its kernels on {kind} are not known to be deterministic")
        captures = compute.capture and self.world.size == 1
        self.graphs = (graphs or BY_DEVICE.get(self.device.type)) if captures else None
        mode = compute.compile if isinstance(compute.compile, str) else None
        self._compile_mode = WITHOUT_GRAPHS.get(mode, mode) if mode and self.graphs else mode  # graphs do not nest
        self.compiles_graphs = self._compile_mode in WITHOUT_GRAPHS
        self.syncs_batch_norm = compute.sync_batch_norm and self.world.size > 1
        self.in_lockstep = "shard=True" if self.sharded else "sync_batch_norm=True" if self.syncs_batch_norm else ""

    def _place(self, tensors: list[torch.Tensor], devices: list[torch.device]) -> bool:
        """Puts the model where it trains. Tells whether it has been moved there as a whole."""
        model, compute = self._model, self.compute
        refuse_float64(tensors, self.device, "the model")
        if self.world.size > 1:
            self._check_for_several_processes(tensors)
        note_meta_tensors(model)
        shards = any(map(is_sharded, tensors)) or (compute.shard and self.world.size > 1)
        self.sharded = self._shard() if shards else None
        allocate(model, self.device)
        if self.sharded:
            self.idle_mask = self.sharded.idle_mask
        # Of a model that is spread over several devices, only the user knows where the outputs are.
        self._sources = {torch.device("cpu"), *devices} - {self.device} if len(devices) <= 1 or shards else set()
        if moved := len(devices) == 1 and devices != [self.device] and not self.sharded:
            model.to(self.device)
        if self.world.size > 1:  # a script need not have seeded its weights
            broadcast_tensors(() if self.sharded else model.parameters())
            broadcast_buffers(model)
        return moved

    @property
    def inexact(self) -> list[str]:
        """Lists why this run cannot be repeated bit for bit, each reason once, to follow "this run is not exact: ".

        It grows during the run, from any thread.
        """
        self._note_switches()  # a hook may set one at any time
        return self._inexact

    def not_exact(self, reason: str) -> None:
        with _noting:
            if reason not in self._inexact:
                self._inexact.append(reason)

    def _note_switches(self) -> None:
        if self._watches_switches:
            for reason in switches_against_exactness():
                self.not_exact(reason)

    def _check_gpu(self) -> None:
        torch.cuda.set_device(self.device)
        refuse_shared_gpu(self.device, self.world)
        if reduces_in_switch(self.device, wanted=self.compute.deterministic is False):
            self.not_exact("NCCL may reduce with NVLS, whose order varies; start the job with NCCL_ALGO=^NVLS")

    def _check_for_several_processes(self, tensors: list[torch.Tensor]) -> None:
        model = self._model
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise UsageError(
                "the model is wrapped in DistributedDataParallel; give the plain model, as onward does that"
            )
        if any(map(is_lazy, tensors)):
            raise UsageError("lazy modules cannot be combined with several processes; run a batch through them first")
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise UsageError(
                "SyncBatchNorm would hang on an idle process; use BatchNorm and Compute(sync_batch_norm=True)"
            )

    def _shard(self) -> "Sharded":
        from onward.compute.distributed import fsdp  # FSDP takes a second to import

        if self.dtype is torch.float16:
            raise UsageError("shard=True cannot be combined with fp16; use bf16")
        shards = self.compute.shard if (self.compute.shard or 0) > 1 else self.world.size
        sharded = fsdp.sharded(self._model, self.device, shards, bf16=self.dtype is torch.bfloat16)
        if sharded.gathers_in_bf16 and self.dtype is None:
            warnings.warn("the model was sharded for bf16, and goes on computing in bf16", OnwardWarning, stacklevel=1)
            self.dtype = torch.bfloat16
        return sharded

    def bring(self, reviews: Iterable[Any], optimizers: Iterable[Optimizer]) -> None:
        """Moves the reviews' modules, and all that is trained, to the model's device. Call it before loading state."""
        if self._sources:
            move_companions(reviews, optimizers, self._sources, self.device)

    def scaler(self) -> torch.amp.GradScaler | None:
        return torch.amp.GradScaler(self.device.type) if self.dtype is torch.float16 else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Sets torch's process-wide switches and compiles the model. Afterwards they, and the generators, are back."""
        with ExitStack() as undo:
            undo.enter_context(seeding_devices(chain.from_iterable(self._default_generators.values())))
            undo.enter_context(preserved_randomness())
            undo.enter_context(noting_labels(needed=self.device.type != "cpu" or self.graphs is not None))
            undo.enter_context(forks_keeping_garbage())
            undo.enter_context(without_repacking(self._model))
            self._choose_kernels(undo)
            if self.compute.tune and self.device.type == "cuda":
                undo.enter_context(tf32_unless_chosen())
            if self.compute.compile:
                undo.enter_context(compiled(self._model, self._compile_mode, self.not_exact))
            yield

    def _choose_kernels(self, undo: ExitStack) -> None:
        on_cuda = "cuda" in self._default_generators
        if self.compute.deterministic:
            undo.enter_context(strict_kernels())
        elif self.compute.deterministic is None and on_cuda:
            replicated = any(isinstance(module, nn.DataParallel) for module in self._model.modules())
            several_gpus = len(self._accelerators) > 1 or (replicated and torch.cuda.device_count() > 1)
            undo.enter_context(deterministic_where_possible(self.not_exact, several_gpus=several_gpus))
        undo.enter_context(assigned(self, "_watches_switches", on_cuda))
        undo.callback(self._note_switches)


@contextmanager
def activated(compute: Compute, model: nn.Module) -> Iterator[Runtime]:
    """Applies a runtime for work outside a run, or within one and unknown to it."""
    runtime = Runtime(compute, model)
    with runtime.world.failing_together(), borrowing_generators(), runtime.applied():
        yield runtime
