"""Carries checked bytes through a host buffer into tensors."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from asyncckpt.errors import CheckpointError, DamagedCheckpointError, HostMemoryError
from asyncckpt.format.dtypes import ITEMSIZE, WIDEST, carrier, torch_dtype
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.load.plan import (
    Span,
    batches,
    buffer_bytes,
    cut_spans,
    fit_window,
    in_buffer,
)
from asyncckpt.load.sources.base import REQUEST_BYTES, CheckpointSource, requests
from asyncckpt.log import size_text
from asyncckpt.staging import host_memory, pinning
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.threads import in_parallel

WINDOW_BYTES = 256 << 20  # of buffer, where not everything is held at once
IN_PLACE_HINT = (
    " An object's tensors are loaded into new ones, unless its class derives from "
    "torch.distributed.checkpoint.stateful.Stateful."
)
_BATCH_BYTES = 8 << 20
_Read = tuple[int, Any, int, memoryview]  # a span's number, its file, and a range


def window_bytes(spans: Sequence[Span]) -> int:
    largest = max((buffer_bytes([span]) for span in spans), default=0)
    return min(buffer_bytes(spans), max(WINDOW_BYTES, largest))


def fetch(
    reader: CheckpointSource,
    spans: Sequence[Span],
    buffer: Buffer,
    arrived: Callable[[int], None] = lambda number: None,
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """Read and check ``spans``. Call ``arrived`` for each, always on this thread.

    Before each of its own reads, when the others are under way, it calls ``meanwhile``.
    """
    buffer.plan = None  # a save must write its headers again
    reads = [
        (number, span.file, start, buffer.bytes[shift + start : shift + stop])
        for number, (span, shift) in enumerate(in_buffer(spans))
        for start, stop in requests(reader, span.start, span.stop)
    ]
    left = Counter(number for number, *_ in reads)
    done: deque[int] = deque()
    caller = threading.current_thread()

    def tell() -> None:
        while done:
            left[number := done.popleft()] -= 1
            if not left[number]:
                arrived(number)

    def read(batch: list[_Read]) -> None:
        if is_caller := threading.current_thread() is caller:
            meanwhile()
        reader.read_several([request[1:] for request in batch])
        done.extend(request[0] for request in batch)
        if is_caller:
            tell()

    # A bucket needs many requests in flight. A disk gains from fewer, larger calls.
    least = _BATCH_BYTES if reader.storage.location.is_local else 0
    in_parallel(read, _grouped(reads, least), reader.storage.read_concurrency)
    tell()


def _grouped(reads: list[_Read], least_bytes: int) -> Iterator[list[_Read]]:
    batch, size = [], 0
    for read in reads:
        batch.append(read)
        if (size := size + len(read[3])) >= least_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def receive(
    reader: CheckpointSource,
    spans: Sequence[Span],
    buffer: Buffer,
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """``fetch``, and fill the items that are not live while the rest is on its way.

    They are new memory, whose page faults take as long as the read. Only this thread
    copies, since the CUDA stream and torch's modes belong to the thread.
    """
    placed = list(in_buffer(spans))

    def arrived(number: int) -> None:
        _fill(*placed[number], buffer, gpus, live=False)

    with _awaiting_gpus() as gpus:
        fetch(reader, spans, buffer, arrived, meanwhile)


def fill(spans: Sequence[Span], buffer: Buffer) -> None:
    """Copy what ``fetch`` read into the live items."""
    with _awaiting_gpus() as gpus:
        for span, shift in in_buffer(spans):
            _fill(span, shift, buffer, gpus, live=True)


def read_whole(reader: CheckpointSource, tensors: Sequence[TensorInfo]) -> list[Tensor]:
    """Read whole tensors onto the CPU. Small neighbours are cheaper read together."""
    manifest, items = reader.manifest, []
    for tensor in tensors:
        if tensor.nbytes > manifest.nbytes:
            raise DamagedCheckpointError(
                f"{tensor.name} is larger than all that it holds"
            )
        data = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
        items.append(ReadItem(tensor, whole(tensor.shape), data, live=False))
    spans = reader.plan(items)
    unfilled = sum(item.data.nbytes for item in items)
    spans, size = fit_window(spans, window_bytes(spans), manifest.block_bytes, unfilled)
    buffer = pool.allocate(size)
    for batch in batches(spans, buffer.nbytes):
        receive(reader, batch, buffer)
    return [item.data for item in items]


@contextmanager
def _awaiting_gpus() -> Iterator[set[torch.device]]:
    """On the way out, wait for the GPUs in the set: they read from the buffer."""
    gpus: set[torch.device] = set()
    try:
        yield gpus
    finally:
        for device in gpus:
            torch.cuda.current_stream(device).synchronize()


def _fill(
    span: Span, shift: int, buffer: Buffer, gpus: set[torch.device], *, live: bool
) -> None:
    def typed(name: str) -> Tensor:
        return buffer.typed(torch_dtype(carrier(name)))

    for copy in span.copies:
        item, move = copy.item, copy.move
        # Pin now even for a later copy, while storage is still busy.
        if item.data.is_cuda:
            gpus.add(item.data.device)
            pinning.pin(buffer, item.data.device, shift + copy.start, shift + copy.stop)
        if item.live != live:
            continue
        name, data, size = item.tensor.dtype, item.data.detach(), move.size
        if carrier(name) != name:
            data = data.view(torch.uint8)
        if 0 in move.live_strides:  # an expanded tensor has each element once
            size = tuple(
                n if s else 1 for n, s in zip(size, move.live_strides, strict=True)
            )
        at = data.storage_offset() + item.at + move.live_start
        target = data.as_strided(size, move.live_strides, at)
        if span.lead % WIDEST:
            target = target.view(torch.uint8)
            source = typed("uint8")[shift + copy.start : shift + copy.stop]
        else:
            source = typed(name)
            at = source.storage_offset() + (shift + copy.start) // ITEMSIZE[name]
            source = source.as_strided(size, move.stored_strides, at)
        if target.is_cuda:
            for host, gpu in pinning.split(source, target):
                gpu.copy_(host, non_blocking=True)
        else:
            target.copy_(source)


def require_memory(
    nbytes: int, what: str, *, mapped: bool = False, hint: str = ""
) -> None:
    """Refuse new tensors that would not fit, since a checkpoint dictates their size.

    Tensors that are ``mapped`` already have passed the limits that ``ulimit`` sets.
    """
    if nbytes <= REQUEST_BYTES:
        return
    available = min(
        host_memory.available(), nbytes if mapped else host_memory.address_space()
    )
    if nbytes > available:
        raise HostMemoryError(
            f"{what} takes {size_text(nbytes)}, and only {size_text(available)} of "
            f"host memory is available. Raise the job's memory limit.{hint}"
        )


def fresh_bytes(items: Sequence[ReadItem]) -> int:
    """The host memory of the tensors that are made for this load."""
    sizes = {id(w.data): w.data.nbytes for w in items if not w.live and w.data.is_cpu}
    return sum(sizes.values())


def free_address_space(checkpoint_bytes: int) -> None:
    """Free the idle buffers if ``ulimit`` might leave none for a load's new tensors."""
    if host_memory.address_space() < checkpoint_bytes + host_memory.THREAD_BYTES:
        pool.clear()


def _split(spans: Sequence[Span], lets_pass: bool) -> tuple[list[Span], list[Span]]:
    """Return the spans to hold until the vote, and those that need only pass through.

    Those that serve no live tensor may pass, which spares faulting in a whole buffer.
    But our own spans are whole files, too few in a window to keep storage busy.
    """
    held, passing = list[Span](), list[Span]()
    for span in spans:
        passes = lets_pass and not any(copy.item.live for copy in span.copies)
        (passing if passes else held).append(span)
    return held, passing


class StagedLoad:
    """Holds a rank's share in a buffer, checked, until the ranks have voted.

    What the buffer cannot hold is checked, dropped, and read again after the vote.
    ``save_bytes`` is what a save will need, so that one buffer can serve both.
    """

    def __init__(
        self,
        reader: CheckpointSource,
        items: Sequence[ReadItem],
        save_bytes: int,
        limit: int | None = None,
    ) -> None:
        block = reader.manifest.block_bytes
        self._reader, self._save_bytes = reader, min(save_bytes, limit or save_bytes)
        fresh = fresh_bytes(items)
        if fresh and not host_memory.has_memory(0, fresh):
            pool.clear()  # The new tensors need the memory more than an idle buffer.
        require_memory(
            fresh,
            "The state that this job has no tensors for yet",
            mapped=True,
            hint=IN_PLACE_HINT,
        )
        spans = reader.plan(items)
        held, passing = _split(spans, reader.manifest.is_imported)
        total = size = max(buffer_bytes(held), window_bytes(passing))
        if limit and size > (most := max(limit // block, 2) * block):
            spans, size = cut_spans(spans, most, block), most
        buffer = pool.take(size)
        if buffer is None:
            # A later save fills this buffer with no further check, so its whole size
            # must fit now.
            sizes = (max(size, self._save_bytes), size)
            room = next((n for n in sizes if host_memory.has_memory(n, fresh)), None)
            if room is None:
                usual = min(window_bytes(spans), size)
                spans, room = fit_window(spans, usual, block, fresh)
            size, buffer = min(size, room), pool.allocate(room)
        self._buffer, self._is_used = buffer, False
        if size < total:
            held, passing = _split(spans, True)
        # Cut from the end, so that the batch which stays in the buffer is a full one.
        *dropped, self._kept = [b[::-1] for b in batches(held[::-1], size)][::-1]
        self._dropped, self._passing = dropped, list(batches(passing, size))

    def read_and_check(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Read and check everything. Fill only the memory that nothing uses yet.

        ``meanwhile`` runs once, on this thread, while the others go on reading.
        """
        once = cache(meanwhile)
        for batch in (*self._passing, *self._dropped, self._kept):
            receive(self._reader, batch, self._untouched_buffer(), once)
        once()

    def copy_to_live_tensors(self) -> None:
        fill(self._kept, self._buffer)
        for batch in self._dropped:
            try:
                fetch(self._reader, batch, self._untouched_buffer())
            except CheckpointError as error:
                raise CheckpointError(
                    "The checkpoint passed its check, but reading it again failed: "
                    f"{error} Part of the state has been overwritten, so load again "
                    "before you train."
                ) from error
            fill(batch, self._buffer)

    def _untouched_buffer(self) -> Buffer:
        """A read that was given up may yet land, on top of the next batch's bytes."""
        if self._is_used and self._reader.storage.abandoned:
            self._buffer.free()
            self._buffer = pool.allocate(self._buffer.nbytes)
        self._is_used = True
        return self._buffer

    def release(self) -> None:
        too_large = self._buffer.nbytes > 1.1 * self._save_bytes
        if too_large or self._reader.storage.abandoned:
            self._buffer.free()
        else:
            pool.give_back(self._buffer)
        self._kept, self._dropped, self._passing = [], [], []
        del self._buffer
