"""What takes several ranks: a CRC that none can check alone, and stages."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from asyncckpt import AsyncCheckpointer, DamagedCheckpointError, MismatchError
from asyncckpt.storage.local import LocalBackend
from tests.support.dcp_loops import Models, Optimizers
from tests.support.ranks import run_ranks

MIB = 1 << 20


def wide(seed):
    torch.manual_seed(seed)
    return nn.Linear(1024, 3072, bias=False)  # 12 MiB


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))


def trained():
    optimizer = torch.optim.AdamW((model := layers(0)).parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return model, optimizer


def a_crc_is_checked_between_them(folder):
    model, sizes, read_into = fully_shard(wide(1)), [], LocalBackend.read_into
    checkpointer = AsyncCheckpointer({"model": model}, folder / "run")
    for path in ("flipped.pt", "parent"):
        with pytest.raises(DamagedCheckpointError, match=r"flipped\.pt .* its CRC"):
            checkpointer.load(folder / path)
    assert torch.equal(model.weight.full_tensor(), wide(1).weight)

    def counted(storage, name, offset, out, watchdog):
        sizes.append(len(out))
        read_into(storage, name, offset, out, watchdog)

    with mock.patch.object(LocalBackend, "read_into", counted):
        assert checkpointer.load(folder / "wide.pt").notes == ()
    assert torch.equal(model.weight.full_tensor(), wide(0).weight)
    assert 4 * MIB <= sum(sizes) < 5 * MIB


def each_stage_takes_its_own(folder):
    whole, old = trained()
    for is_wrapped in (False, True):
        stage = layers(1)[dist.get_rank() : dist.get_rank() + 1]
        optimizer = torch.optim.AdamW(stage.parameters())
        source = {"model": stage, "optimizer": optimizer}
        if is_wrapped:
            optimizers = Optimizers([stage], [optimizer])
            source = {"model": Models([stage]), "optimizer": optimizers}
        checkpointer = AsyncCheckpointer(source, folder / "run")
        with pytest.raises(
            MismatchError, match=r"checkpoint:\n  model/3\.bias \[3\]\n"
        ):
            checkpointer.load(folder / "longer.pt")
        checkpointer.load(folder / "layers.pt")
        for name, param in stage.named_parameters():
            saved = whole.get_parameter(name)
            assert torch.equal(param, saved)
            torch.testing.assert_close(
                optimizer.state[param], old.state[saved], rtol=0, atol=0
            )


def on_each_rank(folder):
    a_crc_is_checked_between_them(folder)
    each_stage_takes_its_own(folder)


def test_three_ranks_read_a_third_each_and_miss_nothing(tmp_path):
    torch.save(wide(0).state_dict(), tmp_path / "wide.pt")
    data = bytearray((tmp_path / "wide.pt").read_bytes())
    data[6 * MIB] ^= 1
    for folder in (tmp_path, tmp_path / "parent/step_1"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "flipped.pt").write_bytes(data)
    model, optimizer = get_state_dict(*trained())
    torch.save({"model": model, "optim": optimizer}, tmp_path / "layers.pt")
    model["3.bias"] = torch.ones(3)
    torch.save({"model": model, "optim": optimizer}, tmp_path / "longer.pt")
    run_ranks(3, on_each_rank, tmp_path)


def test_what_no_crc_could_guard_is_noted(tmp_path):
    flat = torch.ones(MIB)
    torch.save({"weight": flat[:4].view(2, 2)}, tmp_path / "view.pt")
    checkpointer = AsyncCheckpointer(
        {"model": nn.Linear(2, 2, False)}, tmp_path / "run"
    )
    (note,) = checkpointer.load(tmp_path / "view.pt").notes
    assert "CRCs in view.pt cover more than this job reads" in note
