import ctypes
import mmap
import threading

import pytest
import torch
from safetensors.torch import load_file

from asyncckpt import AsyncCheckpointer
from asyncckpt.load import transfer
from asyncckpt.staging import host_memory
from asyncckpt.staging.buffers import Buffer, pool

CPU, MIB = torch.device("cpu"), 1 << 20


@pytest.fixture(autouse=True)
def mapped(monkeypatch):
    """Every buffer that is made, starting from none."""
    made, init = [], Buffer.__init__

    def recording(self, nbytes):
        init(self, nbytes)
        made.append(self)

    pool.stop_warming()
    pool.clear()
    monkeypatch.setattr(pool, "_last_saved", lambda: None)
    monkeypatch.setattr(Buffer, "__init__", recording)
    yield made
    pool.stop_warming()
    pool.clear()


def await_warming():
    pool._warming[1].join()


def is_resident(buffer):
    pages = (ctypes.c_ubyte * (buffer.nbytes // mmap.PAGESIZE))()
    address, size = buffer.tensor.data_ptr(), ctypes.c_size_t(buffer.nbytes)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), size, pages) == 0
    return all(page & 1 for page in pages)


def job(width=1024):
    model = torch.nn.Linear(width, width)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def step(source):
    source["model"].weight.sum().backward()
    source["optimizer"].step()


def test_one_buffer_is_faulted_in_before_the_first_step_and_serves_all(
    tmp_path, mapped
):
    source = job()
    with AsyncCheckpointer(source, tmp_path) as checkpointer:
        await_warming()
        assert is_resident(mapped[0])
        for number in range(3):
            step(source)
            checkpointer.save(number)
        checkpointer.load()
        checkpointer.save(3)
    assert len(mapped) == 1
    assert mapped[0].nbytes < 1.1 * 12 * MIB
    assert pool.idle_bytes == 0


def test_a_save_after_a_load_through_the_same_buffer_is_sound(tmp_path):
    source = job()
    with AsyncCheckpointer(source, tmp_path) as checkpointer:
        checkpointer.save(0).result()
        step(source)
        checkpointer.save(1).result()
        checkpointer.load(0, only=["model"])
        checkpointer.save(2)
    files = list(tmp_path.glob("step-00000002-*/*.safetensors"))
    tensors = {k: v for file in files for k, v in load_file(file).items()}
    assert torch.equal(tensors["model/weight"], source["model"].weight)


def test_warming_starts_afresh_when_the_job_turns_out_larger(monkeypatch):
    entered, run = threading.Event(), pool._touch

    def held(buffer, device, stop, then):
        while not (stop.is_set() or entered.is_set()):
            entered.wait(0.01)
        run(buffer, device, stop, then)

    monkeypatch.setattr(pool, "_touch", held)
    pool.warm(MIB, CPU)
    pool.warm(3 * MIB, CPU)
    entered.set()
    await_warming()
    assert pool.idle_bytes == 3 * MIB
    assert is_resident(pool.take(3 * MIB))


def test_another_handle_warms_no_second_buffer_beside_a_save_in_flight(mapped):
    pool.acquire(MIB).plan = "of the save"
    pool.warm(MIB, CPU)
    assert len(mapped) == 1


def test_a_load_that_needed_more_than_a_save_does_not_keep_it(tmp_path):
    source = job() | {"extra": Holder()}
    with AsyncCheckpointer(source, tmp_path) as checkpointer:
        source["extra"].data = torch.ones(8 * MIB)
        checkpointer.save(0)
    source["extra"].data = None
    with AsyncCheckpointer(source, tmp_path) as checkpointer:
        checkpointer.load()
        await_warming()
        assert source["extra"].data.eq(1).all()
        assert 12 * MIB < pool.idle_bytes < 14 * MIB


def test_a_share_that_does_not_fit_loads_through_a_window(
    tmp_path, monkeypatch, mapped
):
    monkeypatch.setattr("asyncckpt.format.shards.FILE_BYTES", MIB)
    monkeypatch.setattr(transfer, "WINDOW_BYTES", 2 * MIB)
    step(saved := job())
    with AsyncCheckpointer(saved, tmp_path) as checkpointer:
        checkpointer.save(0)
    mapped.clear()
    monkeypatch.setattr(host_memory, "available", lambda: 10 * MIB)
    with AsyncCheckpointer(loaded := job(), tmp_path) as checkpointer:
        checkpointer.load()
    assert [buffer.nbytes for buffer in mapped] == [2 * MIB]
    for name in saved:
        states = (source[name].state_dict() for source in (saved, loaded))
        one, other = (state.get("state", state) for state in states)
        torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_a_small_load_does_not_smuggle_in_a_buffer_too_large_for_the_node(
    tmp_path, monkeypatch, mapped
):
    step(source := job())
    with AsyncCheckpointer(source, tmp_path) as checkpointer:
        checkpointer.save(0)
    mapped.clear()
    monkeypatch.setattr(host_memory, "available", lambda: 11 * MIB)
    with AsyncCheckpointer(source, tmp_path) as checkpointer:
        checkpointer.load(only=["model"])
        checkpointer.save(1).result().verify()
    assert max(buffer.nbytes for buffer in mapped) < 11 * MIB


class Holder:
    data = None

    def state_dict(self):
        return {"data": self.data}

    def load_state_dict(self, state):
        self.data = state["data"]
