"""Puts `torch.cuda` on the simulated device, by filling in what the CPU build of torch leaves out."""

import warnings
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace

import simulated_cuda_native as native
import torch
import torch.distributed as dist


def install():
    native.register_kernels()
    _install_devices()
    _install_streams()
    _install_memory()
    _install_graphs()
    _install_recurrent_cells()
    _install_nccl()
    _install_compiler()
    _install_profiler()


@contextmanager
def pinning_refused():
    """For tests: within it, the driver pins no more memory, as under WSL2 beyond its limit."""
    native.refuse_pinning(True)
    try:
        yield
    finally:
        native.refuse_pinning(False)


def _replace(owner, **attributes):
    for name, value in attributes.items():
        setattr(owner, name, value)


def _index(device=None):
    return torch.cuda._get_device_index(device, optional=True)


def _install_devices():
    def initialise():
        if native.in_bad_fork():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def exchange_device(index):
        if index < 0:
            return -1
        before = native.current_device()
        native.set_device(index)
        return before

    def properties(device=None):
        return SimpleNamespace(
            name="Simulated GPU",
            uuid=f"simulated-{_index(device)}",
            total_memory=native.CAPACITY,
            major=9,
            minor=0,
            multi_processor_count=1,
        )

    _replace(
        torch._C,
        _cuda_getDevice=native.current_device,
        _cuda_setDevice=native.set_device,
        _cuda_hasPrimaryContext=lambda index: native.has_context(),
    )
    _replace(
        torch.cuda,
        _initialized=True,
        _lazy_init=initialise,
        _is_in_bad_fork=native.in_bad_fork,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),  # dynamo needs two distinct functions
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        device_count=native.device_count,
        get_device_properties=properties,
        default_generators=tuple(native.default_generator(index) for index in range(native.device_count())),
    )
    _replace(torch.cuda.random, _lazy_init=initialise, device_count=native.device_count)  # it has imported them
    torch.backends.cudnn.is_acceptable = lambda tensor: False


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return torch.Event("cuda", enable_timing=enable_timing)  # its elapsed_time takes no subclass


def _install_streams():
    def identity(index, stream_id=None):
        current = torch._C._accelerator_getStream(index)
        return current.stream_id if stream_id is None else stream_id, index, current.device_type

    _replace(
        torch._C,
        _cuda_getCurrentStream=identity,
        _cuda_getCurrentRawStream=lambda index: identity(index)[0],  # bitsandbytes looks it up on import
        _cuda_getDefaultStream=partial(identity, stream_id=0),
        _cuda_setStream=lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
        _cuda_synchronize=lambda: torch._C._accelerator_synchronizeDevice(native.current_device()),
        _cuda_get_sync_debug_mode=native.sync_debug_mode,
        _cuda_set_sync_debug_mode=native.set_sync_debug_mode,
    )
    _replace(torch.cuda, Stream=Stream, Event=Event)


def _install_memory():
    def statistics(index):
        use = {"all": {"current": native.bytes_in_use(), "peak": native.peak_bytes()}}
        return dict.fromkeys(("allocated_bytes", "active_bytes", "reserved_bytes"), use)

    def resize(storage, size, on_host=torch.UntypedStorage.resize_):
        if storage.device.type != "cuda":
            return on_host(storage, size)
        native.resize_storage(storage._cdata, size)
        return storage

    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: native.register_host_memory(address, size),
        cudaHostUnregister=lambda address: native.unregister_host_memory(address) or 0,
        cudaMemGetInfo=lambda index: (native.CAPACITY - native.bytes_in_use(), native.CAPACITY),
    )
    _replace(
        torch._C,
        _cuda_memoryStats=statistics,
        _cuda_resetPeakMemoryStats=lambda index: native.reset_peak(),
        _cuda_emptyCache=lambda: None,
        _cuda_hostMemoryStats=lambda: {"allocated_bytes": {"current": native.pinned_bytes()}},
        _host_emptyCache=lambda: None,
    )
    torch.cuda.cudart = lambda: runtime
    torch.UntypedStorage.resize_ = resize


class CUDAGraph(native.Graph):
    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        self._pool = pool or native.Pool()
        self.begin_capture(self._pool)

    def capture_end(self):
        self.end_capture()

    def pool(self):
        return self._pool


def _install_graphs():
    torch._C._cuda_endAllocateToPool = lambda index, pool: native.end_allocating_to_pool()
    torch._C._cuda_releasePool = lambda index, pool: None  # a pool ends with its last reference
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = native.is_capturing
    _replace(torch.cuda, CUDAGraph=CUDAGraph, graph_pool_handle=native.Pool)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, dim=1)
    cell = torch.sigmoid(keep) * cell + torch.sigmoid(admit) * torch.tanh(candidate)
    return torch.sigmoid(emit) * torch.tanh(cell), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    from_input = _biased(from_input, input_bias).unflatten(1, (3, -1))
    from_hidden = _biased(from_hidden, hidden_bias).unflatten(1, (3, -1))
    reset, update = torch.sigmoid(from_input[:, :2] + from_hidden[:, :2]).unbind(1)
    candidate = torch.tanh(from_input[:, 2] + reset * from_hidden[:, 2])
    return (1 - update) * candidate + update * hidden, from_input


_LIBRARY = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def _install_recurrent_cells():
    """Without cuDNN, recurrent layers on CUDA use fused cells that the CPU lacks. The last result is a workspace."""
    with warnings.catch_warnings(action="ignore"):  # of replacing their gradient formulas
        _LIBRARY.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
        _LIBRARY.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")


def _install_nccl():
    """Groups that ask for NCCL get gloo, and report NCCL."""
    init_process_group, get_backend_config = dist.init_process_group, dist.get_backend_config
    wants_nccl = False

    @wraps(init_process_group)
    def init_over_gloo(backend=None, *arguments, device_id=None, **options):
        nonlocal wants_nccl
        wants_nccl = backend is None or "nccl" in backend
        init_process_group("gloo" if wants_nccl else backend, *arguments, **options)

    dist.init_process_group = init_over_gloo
    dist.get_backend_config = lambda group=None: "cpu:gloo,cuda:nccl" if wants_nccl else get_backend_config(group)


def _install_compiler():
    """Inductor would need Triton, so a compiled model is traced as usual and then runs on torch's own operators."""
    compile_model = torch.compile

    @wraps(compile_model)
    def compile_without_inductor(*model, backend="inductor", mode=None, options=None, **more):
        return compile_model(*model, backend="aot_eager" if backend == "inductor" else backend, **more)

    torch.compile = compile_without_inductor


def _install_profiler():
    """The profiler sees only the host. Asked for the device, it would raise and catch an error in each operator."""
    initialise = torch.autograd.profiler.profile.__init__

    def initialise_for_host(self, *arguments, use_device=None, **options):
        initialise(self, *arguments, **options)

    torch.autograd.profiler.profile.__init__ = initialise_for_host
