import gc

import pytest
import safetensors.torch
import torch

from asyncckpt.errors import UsageError
from asyncckpt.save.plan import Planner
from asyncckpt.staging.buffers import pool
from asyncckpt.threads import collector_paused
from tests.save.worlds import state_of
from tests.support.staging import files_of, staged


@pytest.fixture(autouse=True)
def empty_pool():
    pool.clear()


def take(state, planner=None):
    return staged(state, planner=planner)


def contents(stager):
    found = {}
    for file in files_of(stager):
        found |= safetensors.torch.load(file)
    return found


def overlapped(weight):
    """A stager whose copy is put off."""
    state = state_of({"w": weight}, fenced=True)
    state.watched = [("w", weight)]
    return take(state)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x[1:],
        lambda x: x.t(),
        lambda x: x[::2, 1::2],
        lambda x: x[0].expand(3, 4),
        lambda x: x[2, 1],
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x.requires_grad_(),
    ],
)
def test_it_holds_the_values_of_any_view_as_they_were(make):
    live = make(torch.arange(16.0).view(4, 4))
    expected = live.detach().clone().resolve_conj().resolve_neg()
    snapshot = take(state_of({"w": live}))
    live.untyped_storage().fill_(0)
    assert torch.equal(contents(snapshot)["w"], expected)


def test_the_next_snapshot_refills_the_same_memory_from_the_new_tensors():
    planner = Planner()
    first = take(state_of({"w": torch.zeros(9)}), planner)
    buffer = first.buffer
    first.release()
    second = take(state_of({"w": torch.ones(9)}), planner)
    assert second.buffer is buffer
    assert contents(second)["w"].eq(1).all()


def test_a_buffer_that_served_another_plan_gets_this_plans_headers():
    planner = Planner()
    take(state_of({"a": torch.zeros(9)}), planner).release()
    take(state_of({"b": torch.ones(3)})).release()
    assert list(contents(take(state_of({"a": torch.zeros(9)}), planner))) == ["a"]


def test_memory_that_an_abandoned_request_reads_is_never_refilled():
    first = take(state_of({"w": torch.ones(9)}))
    request = first.buffer.bytes[:]
    sent = bytes(request)
    first.release(in_use=True)
    take(state_of({"w": torch.zeros(9)}))
    assert bytes(request) == sent


def test_one_taken_in_inference_mode_leaves_a_buffer_that_training_can_use():
    planner = Planner()
    with torch.inference_mode():
        take(state_of({"w": torch.zeros(9)}), planner).release()
    assert contents(take(state_of({"w": torch.ones(9)}), planner))["w"].eq(1).all()


def test_the_fence_holds_a_step_back_until_the_copy_is_made():
    stager = overlapped(weight := torch.ones(99))
    stager.fill_ahead()
    stager.fence()
    weight.add_(1)
    assert contents(stager)["w"].eq(1).all()


def test_a_change_ahead_of_the_fence_fails_the_save():
    stager = overlapped(weight := torch.ones(9))
    weight.add_(1)
    stager.fence()
    with pytest.raises(UsageError, match="w changed after save"):
        stager.check()


def test_new_data_for_a_weight_does_not_redirect_a_copy_that_is_put_off():
    stager = overlapped(weight := torch.ones(99))
    weight.data = torch.zeros(99)
    assert contents(stager)["w"].eq(1).all()


def test_a_late_fence_leaves_alone_the_buffer_that_a_failed_save_gave_up():
    failed = overlapped(torch.ones(99))
    buffer = failed.buffer
    failed.release()
    later = take(state_of({"w": torch.zeros(99)}))
    failed.fence()
    assert later.buffer is buffer
    assert contents(later)["w"].eq(0).all()


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_even_after_an_error(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError), collector_paused():
            1 / gc.isenabled()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
