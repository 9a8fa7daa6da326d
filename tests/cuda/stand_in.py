"""A GPU in Python that records its calls and does all work as late as CUDA may.

So a copy that nothing orders behind a write, or a write that nothing orders behind a
copy, gives wrong bytes. Every call must also fit the installed torch's signature.
"""

import inspect
import threading
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from asyncckpt.load import transfer
from asyncckpt.staging import cuda as save_cuda
from asyncckpt.staging import pinning

DEVICE = torch.device("cuda", 1)  # not the one that a new thread starts on
GLOBAL, RELAXED = 0, 2  # capture modes


class OnGpu(torch.Tensor):
    """Host memory that says it is on the GPU, as do its views.

    The operations that read or write it are enqueued on ``OnGpu.gpu``.
    """

    gpu = None
    is_cpu, is_cuda = False, True

    @property
    def device(self):
        return DEVICE

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in ("copy_", "cat", "to"):
            with torch._C.DisableTorchFunctionSubclass():
                return getattr(cls.gpu, name)(*args, **kwargs or {})
        if name in ("sum", "long", "contiguous", "resolve_conj", "resolve_neg"):
            with torch._C.DisableTorchFunctionSubclass():
                return cls.gpu.compute(function, *args, **kwargs or {})
        assert name in _WITHOUT_KERNEL, f"the stand-in cannot put off {name}"
        return super().__torch_function__(function, types, args, kwargs)


_WITHOUT_KERNEL = {
    "__get__", "__getitem__", "as_strided", "detach", "is_conj",
    "is_contiguous", "is_inference", "is_neg", "narrow", "numel", "storage_offset",
    "stride", "view",
}  # fmt: skip


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


class Pinned(torch.Tensor):
    def is_pinned(self):
        return True


def fits(real, *args, **kwargs):
    inspect.signature(real).bind(*args, **kwargs)


class Stream:
    def __init__(self, gpu, name):
        self.gpu, self.name, self.queue, self.done = gpu, name, deque(), 0

    def mark(self):
        with self.gpu.running:
            return self, self.done + len(self.queue)

    def run(self, until):
        with self.gpu.running:
            while self.done < until:
                self.queue[0]()
                self.queue.popleft()
                self.done += 1

    def wait_event(self, event):
        fits(torch.cuda.Stream.wait_event, self, event)
        self.gpu.calls.append(f"{self.name} waits for event")
        self._wait(*event.mark)

    def wait_stream(self, stream):
        fits(torch.cuda.Stream.wait_stream, self, stream)
        self.gpu.calls.append(f"{self.name} waits for {stream.name}")
        self._wait(*stream.mark())

    def synchronize(self):
        self.gpu.calls.append(f"host waits for {self.name}")
        self.run(self.mark()[1])

    def _wait(self, stream, until):
        self.queue.append(lambda: stream.run(until))


class Event:
    def __init__(self, gpu, **options):
        fits(torch.cuda.Event.__new__, self, **options)
        self.gpu, self.timed, self.polls = gpu, options.get("enable_timing"), 0
        self.mark = None

    def record(self, stream):
        fits(torch.cuda.Event.record, self, stream)
        self.gpu.calls.append(f"record on {stream.name}")
        self.mark = stream.mark()

    def query(self):
        self.gpu.make_unsafe_call()
        if self.mark is None:
            return True
        self.polls += 1
        if self.polls < 3 or self.gpu.stuck:
            return False
        self.mark[0].run(self.mark[1])
        return True

    def elapsed_time(self, end):
        fits(torch.cuda.Event.elapsed_time, self, end)
        assert self.timed
        assert end.timed
        assert None not in (self.mark, end.mark)
        self.gpu.make_unsafe_call()
        return 250.0


class Gpu:
    """``install`` puts it in the place of CUDA in the modules that call that."""

    def __init__(self):
        self.calls, self.pinned = [], {}
        self.stuck = self.refuses_to_pin = self.has_error = False
        self.is_capturing = self.capture_is_broken = False
        self.largest_temporary = self.pageable_copies = 0
        self.training = Stream(self, "training")
        self._thread, self.running = threading.local(), threading.RLock()
        runtime = SimpleNamespace(
            cudaHostRegister=self._register,
            cudaHostUnregister=self._unregister,
            cudaGetErrorString=lambda error: "out of memory",
        )
        cuda = SimpleNamespace(
            is_initialized=lambda: True,
            cudart=lambda: runtime,
            device=self._device,
            current_stream=self._current_stream,
            set_stream=self._set_stream,
            Stream=lambda device: Stream(self, "side"),
            is_current_stream_capturing=lambda: self.is_capturing,
            Event=lambda **options: Event(self, **options),
        )
        assert all(hasattr(torch.cuda, name) for name in vars(cuda))
        self._torch = SimpleNamespace(
            **vars(torch)
            | {"cuda": cuda, "ones": self._launch, "_foreach_copy_": self._foreach_copy}
        )

    @property
    def _current(self):
        return getattr(self._thread, "stream", self.training)

    def install(self, monkeypatch):
        for module in (pinning, save_cuda, transfer):
            monkeypatch.setattr(module, "torch", self._torch)
        monkeypatch.setattr(pinning, "capture_mode_exchange", lambda: self._exchange)
        monkeypatch.setattr(save_cuda, "_side_streams", {})
        monkeypatch.setattr(OnGpu, "gpu", self)

    def enqueue(self, work):
        """What training's kernels do."""
        self._launch()
        self.training.queue.append(work)

    def require_device(self):
        assert getattr(self._thread, "device", None) == DEVICE, "a call went to GPU 0"

    def make_unsafe_call(self):
        """One that a thread in global mode may not make during any capture."""
        self.require_device()
        if self.is_capturing and getattr(self._thread, "mode", GLOBAL) != RELAXED:
            self.capture_is_broken = True

    def _launch(self, *args, **kwargs):
        if self.has_error:
            self.has_error = False
            raise RuntimeError("CUDA error: out of memory")

    def _register(self, address, size, flags):
        self.make_unsafe_call()
        self.calls.append("pin")
        if self.refuses_to_pin:
            self.has_error = True
            return 2
        assert not (address | size) % 4096
        assert all(
            a + n <= address or address + size <= a for a, n in self.pinned.items()
        )
        self.pinned[address] = size
        return 0

    def _unregister(self, address):
        self.make_unsafe_call()
        self.calls.append("unpin")
        self.has_error = self.pinned.pop(address, None) is None
        return 713 * self.has_error

    def _exchange(self, pointer):
        self.require_device()
        before = getattr(self._thread, "mode", GLOBAL)
        self._thread.mode, pointer[0] = pointer[0], before

    def copy_(self, target, source, non_blocking=False):
        stream, host = self._current, source if isinstance(target, OnGpu) else target
        to, data = plain(target), plain(source)
        if isinstance(host, OnGpu):
            stream.queue.append(lambda: to.copy_(data))
            return target
        if self.calls[-1:] != [f"copy on {stream.name}"]:
            self.calls.append(f"copy on {stream.name}")
        if not (target.is_contiguous() and source.is_contiguous()):
            self.largest_temporary = max(self.largest_temporary, host.nbytes)
            if threading.current_thread() is not threading.main_thread():
                self.make_unsafe_call()  # The temporary may need a cudaMalloc.
        if host is target:  # torch would mend these on the host, too early
            assert not source.is_conj()
            assert not source.is_neg()
        is_pinned = self._is_pinned(host)
        self.pageable_copies += not is_pinned
        stream.queue.append(lambda: to.copy_(data))
        if not (non_blocking and is_pinned):
            stream.synchronize()
        return target

    def _foreach_copy(self, targets, sources, non_blocking):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=non_blocking)

    def compute(self, function, tensor, *args, **kwargs):
        data = plain(tensor)
        if (result := function(data, *args, **kwargs)) is data:
            return tensor
        self.largest_temporary = max(self.largest_temporary, result.nbytes)
        return self._kernel(lambda: function(data, *args, **kwargs)).as_subclass(OnGpu)

    def cat(self, tensors):
        return self._kernel(lambda: torch.cat([*map(plain, tensors)])).as_subclass(
            OnGpu
        )

    def to(self, tensor, device, non_blocking=False):
        assert (device, non_blocking) == ("cpu", True)
        return self._kernel(plain(tensor).clone)

    def _kernel(self, compute):
        """The result holds nothing of use until the stream gets to it."""
        result = torch.full_like(compute(), -1)
        self._current.queue.append(lambda: result.copy_(compute()))
        return result

    def _is_pinned(self, tensor):
        start = tensor.data_ptr()
        last = zip(tensor.shape, tensor.stride(), strict=True)
        stop = start + (sum((n - 1) * step for n, step in last) + 1) * tensor.itemsize
        for at, size in self.pinned.items():
            if at < stop and start < at + size:
                assert at <= start, "a copy begins outside its pinned range"
                assert stop <= at + size, "a copy ends outside its pinned range"
                return True
        return False

    def _current_stream(self, device=DEVICE):
        fits(torch.cuda.current_stream, device)
        assert device == DEVICE
        return self._current

    @contextmanager
    def _device(self, device):
        before, self._thread.device = getattr(self._thread, "device", None), device
        try:
            yield
        finally:
            self._thread.device = before

    def _set_stream(self, stream):
        fits(torch.cuda.set_stream, stream)
        self._thread.stream = stream
