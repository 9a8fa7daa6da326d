"""With overlap, a checkpoint holds the state at the call, or its save fails by name."""

import re
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch import nn

from asyncckpt import AsyncCheckpointer, UsageError, list_checkpoints
from asyncckpt.format.pieces import Piece, State, TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.format.rules import Rule
from asyncckpt.staging import changes
from asyncckpt.staging.stager import Stager
from tests.resume.harness import Job, Launch, digests
from tests.save.worlds import worlds
from tests.support.staging import files_of, staged


@contextmanager
def ahead_of_the_copy():
    """The background copies only after this block, and has done so when it returns."""
    go_on, copied, fill_ahead = threading.Event(), threading.Event(), Stager.fill_ahead

    def held(stager):
        assert go_on.wait(100)
        fill_ahead(stager)
        stager._filler.join()
        copied.set()

    with mock.patch.object(Stager, "fill_ahead", held):
        try:
            yield
        finally:
            go_on.set()
        assert copied.wait(100)


def swap_storage_and_change_the_old(tensor):
    old, tensor.data = tensor.data, tensor.data.clone()
    old.mul_(2)


CHANGES = {
    "copy_": lambda t: t.data.copy_(torch.randn_like(t)),
    "lerp_": lambda t: t.data.lerp_(torch.zeros_like(t), 1e-4),
    "clamp_": lambda t: t.data.clamp_(max=t.quantile(0.995).item()),
    "neg_": lambda t: t.data.neg_(),
    "numpy": lambda t: t.detach().numpy().fill(0),
    "a column": lambda t: t.data[:, 300].zero_(),
    "some rows": lambda t: t.data[700:720].zero_(),
    "the last element": lambda t: t.data[-1, -1].zero_(),
    "the old storage": swap_storage_and_change_the_old,
}


@pytest.fixture
def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 1024)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("name", ["model/1.weight", "optimizer/model/1.weight/exp_avg"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_beats_the_copy_fails_the_save_though_it_is_undone(
    trained, tmp_path, change, name
):
    tensor = trained["model"][1].weight
    if name.startswith("optimizer"):
        tensor = trained["optimizer"].state[tensor]["exp_avg"]
    before = tensor.detach().clone()
    with AsyncCheckpointer(trained, tmp_path, overlap=True) as checkpointer:
        with ahead_of_the_copy():
            pending = checkpointer.save(1)
            CHANGES[change](tensor)
        tensor.data.copy_(before)
        trained["optimizer"].step()
        with pytest.raises(UsageError, match=f"^{name} changed after save"):
            pending.result()
        assert not list_checkpoints(tmp_path)
        assert torch.equal(checkpointer.save(2).result().read(name), tensor)


def test_a_swap_that_is_undone_before_the_copy_or_by_assignment_does_no_harm(
    trained, tmp_path
):
    first, second = (layer.weight for layer in trained["model"])
    expected = [first.detach().clone(), second.detach().clone()]
    with AsyncCheckpointer(trained, tmp_path, overlap=True) as checkpointer:
        with ahead_of_the_copy():
            pending = checkpointer.save(1)
            first.data.zero_().copy_(expected[0])
            second.data = torch.zeros_like(second)
        for number, weight in enumerate(expected):
            assert torch.equal(pending.result().read(f"model/{number}.weight"), weight)


@pytest.mark.parametrize(
    "data",
    [
        torch.ones(()),
        torch.ones(40, 30).t(),
        torch.full((40,), 1j).conj(),
        torch.ones(33, dtype=torch.bfloat16),
    ],
    ids=["scalar", "transposed", "conjugate", "odd size"],
)
def test_no_kind_of_weight_is_committed_as_changed(tmp_path, data):
    model = nn.ParameterList([data])
    source = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    expected = data.clone()
    with AsyncCheckpointer(source, tmp_path, overlap=True) as checkpointer:
        with ahead_of_the_copy():
            pending = checkpointer.save(1)
            model[0].data.zero_()
        if data.dtype == torch.bfloat16:
            with pytest.raises(UsageError, match=r"^model/0 changed"):
                pending.result()
        else:
            assert torch.equal(pending.result().read("model/0"), expected)


@given(st.integers(64, 4096), st.integers(0, 63), st.data())
def test_any_one_byte_of_a_small_weight_is_seen_and_none_beside_it(size, offset, data):
    memory = torch.zeros(offset + size + 64, dtype=torch.int8)
    tensor = TensorInfo("weight", "int8", (size,), "weight", Rule())
    state = State(groups=[(0,)])
    state.pieces.append(Piece(tensor, whole((size,)), 0, fenced=True))
    state.sources.append(memory[offset : offset + size])
    stager = staged(state)
    at = data.draw(st.sampled_from([-1, 0, size - 1, size]) | st.integers(0, size - 1))
    memory.numpy()[offset + at] = 1
    with pytest.raises(UsageError) if 0 <= at < size else nullcontext():
        files_of(stager)
    stager.release()


@given(worlds(), st.data())
def test_an_unchanged_state_passes_in_any_layout(world, data):
    rank = data.draw(st.integers(0, world.size - 1))
    state = world.state(rank)
    state.pieces = [replace(piece, fenced=True) for piece in state.pieces]
    stager = staged(state, rank, window=data.draw(st.sampled_from([None, 16 << 10])))
    assert len(files_of(stager)) == len(stager.plan.files)
    stager.release()


def checksum_differences(before, after):
    """Those of a GPU's checksums of ``before``, if the buffer got ``after``."""
    width = changes.word_bytes(before)
    file = torch.zeros(after.itemsize + after.nbytes, dtype=torch.uint8)
    file.view(after.dtype)[1:].copy_(after)  # aligned only to its elements
    part = changes.Words(after.itemsize, after.nbytes, width)
    sums = changes.checksums(before, width).numpy()
    return changes.checksum_differences(sums, [part], file.numpy(), 0)


@given(
    st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.complex128]),
    st.integers(1, 40) | st.integers(1 << 12, 1 << 17),
    st.integers(0, 3),
    st.data(),
)
def test_checksums_show_any_one_bit_and_nothing_else(dtype, length, offset, data):
    generator = torch.Generator().manual_seed(length)
    before = torch.randn(offset + length, generator=generator).mul(9).to(dtype)[offset:]
    after = before.clone()
    assert not checksum_differences(before, after)
    ends = st.sampled_from([0, after.nbytes - 1])
    at = data.draw(ends | st.integers(0, after.nbytes - 1))
    after.view(torch.uint8)[at] ^= 1 << data.draw(st.integers(0, 7))
    found = checksum_differences(before, after)
    assert found
    assert all(start <= after.itemsize + at < stop for start, stop in found)


@pytest.mark.parametrize("length", [1 << 8, 1 << 16, (1 << 16) + 64])
def test_checksums_show_a_change_of_every_sign(length):
    before = torch.ones(length, dtype=torch.float64)
    assert checksum_differences(before, -before)


def change_masters(job, params):
    """As a program would that reaches the weights which the optimizer steps."""
    if job.strategy == "zero3":
        from deepspeed.utils import safe_get_local_fp32_param, safe_set_local_fp32_param

        for param in params:
            safe_set_local_fp32_param(param, safe_get_local_fp32_param(param) + 1)
    elif job.strategy in ("zero1", "zero2"):
        from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

        for param in params:
            safe_set_full_fp32_param(param, safe_get_full_fp32_param(param) + 1)
    else:
        for param in params:
            param.data.add_(1)


def swap_under(case, root):
    """For each change, the error, or whether the save holds the state at the call."""
    strategy, precision = case.split("-")
    outcomes = []
    for kind in ("data", "master", "gate"):
        job = Job(strategy, precision=precision)
        job.train(2)
        expected = job.weights()
        named = dict(job.model.named_parameters())
        path = root / f"{case}-{kind}"
        with job.checkpointer(path, overlap=True) as checkpointer:
            with ahead_of_the_copy():
                pending = checkpointer.save(2)
                if kind == "data":
                    for param in named.values():
                        getattr(param, "ds_tensor", param).data.add_(1)
                elif kind == "master":
                    change_masters(job, named.values())
                else:  # a single element, amid the others in a flat buffer
                    change_masters(job, [p for n, p in named.items() if "gate" in n])
            try:
                saved = pending.result()
            except UsageError as error:
                outcomes.append(str(error))
            else:
                found = {name: saved.read(f"model/{name}") for name in expected}
                outcomes.append(digests(found) == expected)
    return outcomes


CASES = [
    "ddp-no", "fsdp1-no", "fsdp1-bf16", "fsdp1_flat-no", "fsdp2-no", "zero0-no",
    "zero1-no", "zero2-bf16", "zero3-no", "zero3-bf16",
]  # fmt: skip


@pytest.fixture(scope="module")
def swaps(tmp_path_factory):
    return Launch(2, swap_under, CASES, tmp_path_factory.mktemp("swaps"))


@pytest.mark.parametrize("case", CASES)
def test_under_every_strategy_changed_weights_are_never_committed(swaps, case):
    for outcomes in swaps[case]:
        for outcome in outcomes:
            assert outcome is not False
            assert outcome is True or re.search(r"model/.* changed after save", outcome)
