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

DEVICE = torch.device("cuda", 1)  # not the one that a new thread starts on


class OnGpu(torch.Tensor):
    """Host memory that says it is on the GPU, as do its views."""

    @property
    def device(self):
        return DEVICE

    is_cpu = False


class Pinned(torch.Tensor):
    def is_pinned(self):
        return True


def fits(real, *args, **kwargs):
    inspect.signature(real).bind(*args, **kwargs)


class Stream:
    def __init__(self, gpu, name):
        self.gpu, self.name, self.queue, self.done = gpu, name, deque(), 0

    def mark(self):
        return self, self.done + len(self.queue)

    def run(self, until):
        while self.done < until:
            self.queue.popleft()()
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

    def record(self, stream):
        fits(torch.cuda.Event.record, self, stream)
        self.gpu.calls.append(f"record on {stream.name}")
        self.mark = stream.mark()

    def query(self):
        self.gpu.require_device()
        self.polls += 1
        if self.polls < 3 or self.gpu.stuck:
            return False
        self.mark[0].run(self.mark[1])
        return True

    def elapsed_time(self, end):
        fits(torch.cuda.Event.elapsed_time, self, end)
        assert self.timed
        assert end.timed
        return 250.0


class Gpu:
    """``gpu.torch`` takes the place of torch in ``asyncckpt.save.cuda``."""

    def __init__(self):
        self.calls, self.pinned = [], {}
        self.stuck = self.refuses_to_pin = self.has_error = False
        self.training = self._current = Stream(self, "training")
        self._thread = threading.local()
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
            stream=self._stream,
            Stream=lambda device: Stream(self, "side"),
            Event=lambda **options: Event(self, **options),
        )
        assert all(hasattr(torch.cuda, name) for name in vars(cuda))
        self.torch = SimpleNamespace(
            cuda=cuda, _foreach_copy_=self._copy, ones=self._launch
        )

    def enqueue(self, work):
        """What training's kernels do."""
        self._launch()
        self.training.queue.append(work)

    def require_device(self):
        assert getattr(self._thread, "device", None) == DEVICE, "a call went to GPU 0"

    def _launch(self, *args, **kwargs):
        if self.has_error:
            self.has_error = False
            raise RuntimeError("CUDA error: out of memory")

    def _register(self, address, size, flags):
        self.require_device()
        self.calls.append("pin")
        if self.refuses_to_pin:
            self.has_error = True
            return 2
        assert address not in self.pinned
        self.pinned[address] = size
        return 0

    def _unregister(self, address):
        self.require_device()
        self.calls.append("unpin")
        del self.pinned[address]
        return 0

    def _copy(self, targets, sources, non_blocking=False):
        stream = self._current
        self.calls.append(f"copy on {stream.name}")
        assert all(isinstance(source, OnGpu) for source in sources)
        assert all(target.is_contiguous() for target in targets)  # or torch would block
        plain = [source.as_subclass(torch.Tensor) for source in sources]
        stream.queue.append(lambda: torch._foreach_copy_(targets, plain))
        if not (non_blocking and all(map(self._is_pinned, targets))):
            stream.synchronize()

    def _is_pinned(self, tensor):
        start = tensor.data_ptr()
        return any(
            at <= start and start + tensor.nbytes <= at + size
            for at, size in self.pinned.items()
        )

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

    @contextmanager
    def _stream(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before
