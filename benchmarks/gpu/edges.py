"""Checks in one process: graph capture, GPU memory, and the machine's own limits.

Each raises where the library falls short, and may return figures. Without a GPU they
run all but the CUDA calls.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import xxhash
from torch import nn

from asyncckpt import AsyncCheckpointer, CheckpointError
from benchmarks.gpu.bare import host_buffer, pin, timed
from benchmarks.gpu.pinned import Pinned
from benchmarks.gpu.sizes import Size
from benchmarks.meters import PeakMemory
from benchmarks.spec import allowance_for, window_for

MIB, GIB = 1 << 20, 1 << 30
_MOST_EXTRA_MIB = 256


def capture_while_the_buffer_is_pinned(size: Size, folder: str) -> str:
    with AsyncCheckpointer(_job(size), folder) as checkpointer:
        graphs = _capture_for(size, seconds=6)
        checkpointer.save(1).result()
    return _on_gpu_only(size, f"{graphs} graphs captured")


def capture_during_saves(size: Size, folder: str) -> str:
    graphs, job = 0, _job(size)
    for step, overlap in enumerate((False, True)):
        with AsyncCheckpointer(
            job, folder, overlap=overlap, keep_last=1
        ) as checkpointer:
            pending = checkpointer.save(step)
            graphs += _capture_for(size, seconds=2)
            pending.result()
    return _on_gpu_only(size, f"{graphs} graphs captured")


def a_change_through_data_is_never_committed(size: Size, folder: str) -> str:
    job = _job(size)
    expected = job["model"][-1].detach().to("cpu", copy=True)
    with AsyncCheckpointer(job, folder, overlap=True) as checkpointer:
        pending = checkpointer.save(1)
        job["model"][-1].data.zero_()
        try:
            saved = pending.result().read(f"model/{len(job['model']) - 1}")
        except CheckpointError as error:
            if "overlap" not in str(error):
                raise
            return "the save failed, as it should"
    assert torch.equal(saved, expected), "the changed weights were committed"
    return "the state at the call was committed"


def gpu_memory_of_a_save_and_a_load(size: Size, folder: str) -> str:
    """Weights that are not contiguous would each be copied through a temporary."""
    job = _job(size)
    _step_with_transposed_weights(job)

    def save(step: int, overlap: bool) -> None:
        with AsyncCheckpointer(
            job, folder, overlap=overlap, keep_last=1
        ) as checkpointer:
            checkpointer.save(step)

    extra = {
        "save": _peak_mebibytes(size, lambda: save(1, overlap=False)),
        "overlap": _peak_mebibytes(size, lambda: save(2, overlap=True)),
        "load": _peak_mebibytes(size, AsyncCheckpointer(job, folder).load),
    }
    text = ", ".join(f"{name} {mebibytes} MiB" for name, mebibytes in extra.items())
    assert max(extra.values()) <= _MOST_EXTRA_MIB, text
    return _on_gpu_only(size, f"beside {2 * size.edge_mebibytes} MiB of state: {text}")


def memory_with_a_window(size: Size, folder: str) -> str:
    """The window is an eighth of the state, which is the size of one tensor."""
    job = _job(size)
    _step_with_transposed_weights(job)
    window = window_for(2 * size.edge_mebibytes * MIB)
    momenta = (state["momentum_buffer"] for state in job["optimizer"].state.values())
    tensors = [*job["model"].parameters(), *momenta]
    expected = [tensor.detach().clone() for tensor in tensors]

    def save_and_load(step: int, overlap: bool) -> None:
        with AsyncCheckpointer(
            job, folder, overlap=overlap, host_memory=window, keep_last=1
        ) as checkpointer:
            checkpointer.save(step).result()
            for tensor in tensors:
                tensor.detach().zero_()
            checkpointer.load(step)

    pinned, resident, on_gpu = Pinned(), PeakMemory(), 0
    is_cuda = size.device == "cuda"
    with pinned.watching(torch.cuda.cudart()) if is_cuda else nullcontext():
        for step, overlap in enumerate((False, True)):
            peak = _peak_mebibytes(size, partial(save_and_load, step, overlap))
            on_gpu = max(on_gpu, peak)
            assert all(map(torch.equal, tensors, expected)), "the load gave other bits"
    text = (
        f"with a window of {window // MIB} MiB: pinned {pinned.peak // MIB} MiB, "
        f"resident {resident.extra_bytes() // MIB} MiB, on the GPU {on_gpu} MiB"
    )
    assert pinned.peak <= allowance_for(window), text
    assert on_gpu <= _MOST_EXTRA_MIB, text
    return _on_gpu_only(size, text)


def rates_of_this_machine(size: Size, folder: str) -> str:
    nbytes = size.edge_mebibytes * MIB
    device = torch.ones(nbytes, dtype=torch.uint8, device=size.device)
    host = host_buffer(nbytes)
    actions = {
        "first touch": host.zero_,
        "to pageable memory": lambda: host.copy_(device),
        "from it": lambda: device.copy_(host),
        "pinning": lambda: pin(host, size.device),
        "to pinned memory": lambda: host.copy_(device),
        "and back": lambda: device.copy_(host),
        "one thread's hash": lambda: xxhash.xxh3_128_digest(host.numpy()),
    }
    rates = (
        f"{k} {nbytes / GIB / timed(v, size.device):.1f}" for k, v in actions.items()
    )
    return _on_gpu_only(size, "GiB/s: " + ", ".join(rates))


CHECKS = [
    capture_while_the_buffer_is_pinned,
    capture_during_saves,
    gpu_memory_of_a_save_and_a_load,
    memory_with_a_window,
    a_change_through_data_is_never_committed,
]


def _on_gpu_only(size: Size, figures: str) -> str:
    return figures if size.device == "cuda" else "rehearsed, and not checked"


def _job(size: Size) -> dict:
    elements = size.edge_mebibytes * MIB // 4 // 4
    model = nn.ParameterList(
        torch.randn(elements, device=size.device) for _ in range(4)
    )
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9),
    }


def _step_with_transposed_weights(job: dict) -> None:
    for weight in job["model"]:
        weight.data = weight.data.view(256, -1).t()
        weight.grad = torch.ones_like(weight)
    job["optimizer"].step()
    job["optimizer"].zero_grad()


def _capture_for(size: Size, seconds: float) -> int:
    """Capture and replay one graph after another, in torch's default mode."""
    if size.device != "cuda":
        return 0
    count, end = 0, time.monotonic() + seconds
    counter, stream = torch.zeros((), device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        while time.monotonic() < end:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()  # torch.cuda.graph would first wait for our copies
            counter += 1
            time.sleep(0.1)
            graph.capture_end()
            graph.replay()
            count += 1
        assert counter.item() == count
    return count


def _peak_mebibytes(size: Size, action: Callable[[], object]) -> int:
    if size.device != "cuda":
        action()
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return (torch.cuda.max_memory_allocated() - before) // MIB
