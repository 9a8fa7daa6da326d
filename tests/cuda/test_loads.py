"""A load's copies to the GPU, against the stand-in."""

import pytest
import torch
from torch import nn

from asyncckpt import AsyncCheckpointer
from asyncckpt.format.pieces import ReadItem
from asyncckpt.format.regions import Region, whole
from asyncckpt.load import transfer
from asyncckpt.load.checkpoint import reader_of
from asyncckpt.staging import pinning
from asyncckpt.staging.buffers import Buffer
from tests.cuda.stand_in import OnGpu

SHAPE = 129, 131
TARGETS = {
    "contiguous": (whole(SHAPE), lambda: torch.zeros(SHAPE)),
    "transposed": (whole(SHAPE), lambda: torch.zeros(SHAPE[::-1]).t()),
    "columns": (Region((0, 0), (129, 70), 0, 129 * 70), lambda: torch.zeros(129, 70)),
}


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("kind", TARGETS)
def test_it_goes_through_pinned_ranges_and_ends_before_the_buffer_is_reused(
    gpu, small_ranges, tmp_path, kind, live
):
    model = nn.Linear(*SHAPE[::-1])
    with AsyncCheckpointer({"model": model}, tmp_path) as checkpointer:
        reader = reader_of(checkpointer.save(0).result())
    region, make = TARGETS[kind]
    memory, tensor = make(), reader.saved.tensors["model/weight"]
    spans = reader.plan(
        [ReadItem(tensor, region, memory.as_subclass(OnGpu), live=live)]
    )
    buffer = Buffer(transfer.buffer_bytes(spans))
    transfer.receive(reader, spans, buffer)
    assert gpu.pinned  # by the time that the reads have ended
    if live:
        assert not memory.any()
        transfer.fill(spans, buffer)
    buffer.tensor.zero_()
    gpu.training.synchronize()
    assert torch.equal(memory, model.weight[:, : memory.shape[1]])
    assert gpu.pageable_copies == 0
    assert gpu.largest_temporary <= pinning.TEMPORARY_BYTES
    assert gpu.calls.count("copy on training") == 1  # one run of them, with no wait
