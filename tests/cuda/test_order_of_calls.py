"""The CUDA path against a stand-in, for machines without a GPU."""

import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from asyncckpt import AsyncCheckpointer, CheckpointError, UsageError
from asyncckpt.format.pieces import Piece, State, TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.format.rules import Rule
from asyncckpt.save import pipeline
from asyncckpt.save.plan import Planner
from asyncckpt.staging import pinning
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.staging.whole_share import WholeShare
from tests.cuda.stand_in import DEVICE, Event, OnGpu, Pinned
from tests.staging.test_buffers import await_warming
from tests.staging.test_stagers import contents
from tests.support.staging import files_of, staged

SHAPE = 129, 131  # large enough to be copied beside training


class Job:
    """A weight and a buffer on the GPU, and an offloaded moment."""

    def __init__(self, gpu):
        self.gpu, self.planner, self.before_step = gpu, Planner(), None
        self.memory = {
            "weight": torch.zeros(SHAPE[::-1]).t(),
            "buffer": torch.zeros(SHAPE),
            "moment": torch.zeros(SHAPE),
        }

    def write(self, name, value):
        def fill():  # through NumPy: a kernel that runs does not count as a change
            self.memory[name].numpy()[:] = value

        fill() if name == "moment" else self.gpu.enqueue(fill)

    def state(self, overlap=False):
        state = State(groups=[(0,)])
        for number, (name, data) in enumerate(self.memory.items()):
            tensor = TensorInfo(name, "float32", SHAPE, name, Rule())
            fenced = overlap and name == "weight"
            state.pieces.append(Piece(tensor, whole(SHAPE), number, fenced=fenced))
            state.sources.append(data if name == "moment" else data.as_subclass(OnGpu))
        if overlap:
            state.watched = [("weight", self.memory["weight"])]
        return state

    def save(self, overlap=False, **options):
        snapshot = staged(self.state(overlap), planner=self.planner, **options)
        self.before_step = snapshot.fence if overlap else None
        return snapshot


def stored(snapshot):
    """The one value that each tensor has in the buffer, once the writer may read it."""
    files, values = files_of(snapshot), {}
    for name, pieces in snapshot.plan.pieces.items():
        data = b"".join(files[p.file][p.at : p.at + 4 * p.region.numel] for p in pieces)
        (values[name],) = set(memoryview(data).cast("f"))
    snapshot.release()
    return values


def run_copies(snapshot):
    for number in snapshot.order:
        next(snapshot.read(number, 0, 0))


def test_the_copy_takes_its_place_on_the_training_stream_and_the_host_goes_on(gpu):
    job = Job(gpu)
    for name in job.memory:
        job.write(name, 1)
    snapshot = job.save()
    assert [call for call in gpu.calls if call != "pin"] == [
        "record on training",
        "copy on training",
        "record on training",
    ] * 2  # for each file
    assert gpu.training.done == 0
    for name in job.memory:
        job.write(name, 2)
    assert stored(snapshot) == {"weight": 1, "buffer": 1, "moment": 1}
    assert snapshot.stall == 0.5  # the stream's time counts


def test_with_overlap_the_side_stream_follows_the_last_step_and_precedes_the_next(gpu):
    job = Job(gpu)
    job.write("weight", 1)
    job.write("buffer", 1)
    snapshot = job.save(overlap=True)
    assert gpu.calls[-4:] == [
        "side waits for training",
        "record on side",
        "copy on side",
        "record on side",
    ]
    job.write("buffer", 2)  # a forward pass
    job.before_step()
    job.write("weight", 2)
    assert not any(call.startswith("host waits") for call in gpu.calls)
    gpu.training.synchronize()
    assert stored(snapshot) == {"weight": 1, "buffer": 1, "moment": 0}


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("place", [slice(None), (64, 77), (-1, -1)])
def test_a_change_that_beats_the_copy_fails_the_save_though_it_is_undone(
    gpu, place, contiguous
):
    job = Job(gpu)
    if contiguous:
        job.memory["weight"] = torch.zeros(SHAPE)
    weight = job.memory["weight"].numpy()
    snapshot = job.save(overlap=True)
    gpu.enqueue(lambda: weight.__setitem__(place, 2))
    gpu.training.synchronize()
    run_copies(snapshot)
    weight[:] = 0
    with pytest.raises(UsageError, match=r"^weight changed after save"):
        files_of(snapshot)


def test_a_change_that_comes_after_the_copy_is_harmless(gpu):
    job = Job(gpu)
    snapshot = job.save(overlap=True)
    job.write("weight", 2)
    run_copies(snapshot)
    gpu.training.synchronize()
    assert stored(snapshot)["weight"] == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_copies_keep_within_a_pinned_range_and_a_bounded_temporary(
    gpu, small_ranges, overlap
):
    job = Job(gpu)
    for data in job.memory.values():
        data.normal_()
    snapshot = job.save(overlap)
    torch.testing.assert_close(contents(snapshot), job.memory, rtol=0, atol=0)
    assert sum(gpu.pinned.values()) == snapshot.buffer.nbytes
    assert max(gpu.pinned.values()) == pinning.RANGE_BYTES
    assert 0 < gpu.largest_temporary <= pinning.TEMPORARY_BYTES
    assert gpu.pageable_copies == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_view_that_torch_negates_lazily_is_resolved_on_the_gpu(gpu, overlap):
    job = Job(gpu)
    job.memory["weight"] = torch.full(SHAPE, 1j).conj().imag
    assert stored(job.save(overlap))["weight"] == -1


def test_the_fence_stays_out_of_a_step_that_is_being_captured(gpu):
    job = Job(gpu)
    snapshot = job.save(overlap=True)
    gpu.is_capturing, calls = True, gpu.calls[:]
    job.before_step()
    assert gpu.calls == calls
    stored(snapshot)


def test_no_thread_of_ours_breaks_a_graph_capture(gpu):
    gpu.is_capturing = True
    pool.warm(1 << 20, DEVICE)
    await_warming()
    gpu.is_capturing = False
    snapshot = Job(gpu).save(overlap=True)
    gpu.is_capturing = True

    def background():
        files_of(snapshot)
        snapshot.release(in_use=True)

    thread = threading.Thread(target=background)
    thread.start()
    thread.join()
    assert {"pin", "unpin"} <= set(gpu.calls)
    assert not gpu.capture_is_broken


def test_the_training_thread_gets_its_capture_mode_back(gpu):
    stored(Job(gpu).save())
    gpu.is_capturing = True
    with pinning.torch.cuda.device(DEVICE):
        gpu.make_unsafe_call()
    assert gpu.capture_is_broken


def test_a_buffer_that_is_dropped_is_unpinned_before_it_is_unmapped(gpu):
    pinning.pin(buffer := Buffer(1 << 20), DEVICE)
    assert gpu.pinned
    del buffer
    assert not gpu.pinned


def test_the_buffer_is_pinned_once_and_unpinned_before_it_is_freed(gpu):
    job = Job(gpu)
    for _ in range(3):
        stored(job.save())
    assert gpu.calls.count("pin") == len(gpu.pinned)
    assert sum(gpu.pinned.values()) == pool.idle_bytes
    pool.clear()
    assert not gpu.pinned


def test_warming_pins_off_the_training_thread(gpu, small_ranges):
    pool.warm(1 << 20, DEVICE)
    await_warming()
    assert sum(gpu.pinned.values()) == 1 << 20
    gpu.calls.clear()
    stored(Job(gpu).save())
    assert "pin" not in gpu.calls


def test_a_failure_to_pin_is_cleared_and_warned_of_once(gpu, caplog):
    gpu.refuses_to_pin = True
    job = Job(gpu)
    for value in (1, 2):
        job.write("weight", value)  # would raise an error that was left standing
        assert stored(job.save())["weight"] == value
    assert caplog.text.count("Cannot pin") == 1
    pool.clear()
    assert "unpin" not in gpu.calls


def test_a_stuck_gpu_fails_the_save_and_its_buffer_is_never_handed_on(gpu):
    gpu.stuck = True
    snapshot = Job(gpu).save(timeout=0.01)
    with pytest.raises(CheckpointError, match="GPU is stuck"):
        files_of(snapshot)
    snapshot.release()
    assert pool.idle_bytes == 0
    assert gpu.pinned


def test_a_dropped_snapshot_keeps_its_buffer_pinned_until_its_copies_end(gpu):
    job = Job(gpu)
    gpu.stuck = True
    dropped = weakref.ref(job.save().buffer)
    later = job.save()
    assert dropped().pins
    gpu.stuck = False
    stored(later)
    for _ in range(2):  # the stand-in's events end only when asked a few times
        stored(job.save())
    assert dropped() is None
    assert sum(gpu.pinned.values()) == pool.idle_bytes


def test_an_offload_that_is_still_on_the_stream_is_waited_for(gpu):
    job = Job(gpu)
    offloaded = job.memory["moment"].numpy()
    job.memory["moment"] = job.memory["moment"].as_subclass(Pinned)
    gpu.enqueue(lambda: offloaded.fill(1))
    assert stored(job.save())["moment"] == 1
    assert gpu.calls[0] == "host waits for training"


def save_through(job, path):
    """A real save of this job's memory."""
    checkpointer = AsyncCheckpointer({"model": nn.Linear(1, 1)}, path)
    pool.stop_warming()
    with mock.patch.object(pipeline, "capture", return_value=job.state()):
        return checkpointer, checkpointer.save(1)


def test_a_call_that_fails_half_way_gives_its_buffer_back(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(WholeShare, "copy_rest", mock.Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        save_through(Job(gpu), tmp_path)
    AsyncCheckpointer({"model": nn.Linear(1, 1)}, tmp_path).wait()
    assert "copy on training" in gpu.calls
    assert sum(gpu.pinned.values()) == pool.idle_bytes > 0
    assert not gpu.training.queue


def test_a_lasting_cuda_error_fails_the_save(gpu, monkeypatch, tmp_path):
    error = RuntimeError("CUDA error: uncorrectable ECC error encountered")
    monkeypatch.setattr(Event, "query", mock.Mock(side_effect=error))
    _, pending = save_through(Job(gpu), tmp_path)
    with pytest.raises(CheckpointError, match="ECC error"):
        pending.result(60)
    assert pool.idle_bytes == 0


WINDOW = 32 << 10


def through_window(job, overlap):
    """Save as training would: enqueue more work as soon as the stager lets it."""
    stager, found = job.save(overlap, window=WINDOW), []
    writer = threading.Thread(target=lambda: found.append(stored(stager)))
    writer.start()
    stager.await_urgent()
    for name in ("buffer", "moment"):
        job.write(name, 2)
    job.gpu.training.synchronize()
    if overlap:
        job.before_step()
    job.write("weight", 2)
    job.gpu.training.synchronize()
    writer.join()
    return found


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("contiguous", [True, False])
def test_a_window_follows_the_last_step_and_precedes_the_next(
    gpu, small_ranges, overlap, contiguous
):
    job = Job(gpu)
    if contiguous:
        job.memory["weight"] = torch.zeros(SHAPE)
    for name in job.memory:
        job.write(name, 1)
    assert through_window(job, overlap) == [dict.fromkeys(job.memory, 1)]
    assert sum(gpu.pinned.values()) == pool.idle_bytes < 4 * WINDOW
    assert gpu.pageable_copies == 0


def test_a_windows_copies_break_no_graph_capture(gpu):
    stager = Job(gpu).save(overlap=True, window=WINDOW)
    gpu.is_capturing = True
    writer = threading.Thread(target=stored, args=(stager,))
    writer.start()
    writer.join()
    assert gpu.calls.count("copy on side") > 8
    assert not gpu.capture_is_broken


def test_a_change_that_beats_a_windows_copy_fails_the_save(gpu):
    job = Job(gpu)
    stager = job.save(overlap=True, window=WINDOW)
    gpu.enqueue(lambda: job.memory["weight"].numpy().__setitem__((-1, -1), 2))
    gpu.training.synchronize()
    with pytest.raises(UsageError, match=r"^weight changed after save"):
        files_of(stager)


def test_a_file_that_has_no_slot_yet_is_read_from_the_gpu(gpu):
    job = Job(gpu)
    weight = job.memory["weight"]
    gpu.enqueue(lambda: weight.copy_(torch.arange(weight.numel()).view(SHAPE)))
    stager = job.save(window=WINDOW)
    stager.fill_ahead()
    tensor = TensorInfo("weight", "float32", SHAPE, "weight")
    data = b"".join(map(bytes, stager.plan.bytes_of(tensor, stager)))
    assert memoryview(data).cast("f").tolist() == list(range(weight.numel()))
    stager.release()
