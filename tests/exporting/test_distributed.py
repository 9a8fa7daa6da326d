"""Experts, stages, wrappers and averages that real ranks saved."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from asyncckpt import UnsupportedStateError, export
from asyncckpt.load import windows
from tests.exporting.helpers import (
    assert_same_files,
    moe,
    read_json,
    save,
    scramble,
    tensors_in,
)
from tests.exporting.test_files import Odd
from tests.exporting.test_wrappers import AppState, Holder, flat, stage_of
from tests.support.ranks import run_ranks

NATIVE = {
    "experts": {"fsdp_size": 2, "ep_size": 2},
    "tensors": {"tp_size": 2},
    "pipeline": {"pp_size": 2},
}


def build(tied=False):
    return scramble(moe("Mixtral", experts=4, tie_word_embeddings=tied))


def sharded(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def ema_of(model):
    from diffusers.training_utils import EMAModel

    ema = EMAModel(model.parameters())
    for _ in range(3):
        for param in model.parameters():
            param.detach().mul_(1.25)
        ema.step(model.parameters())
    return ema


def save_all(root):
    from accelerate import Accelerator
    from transformers import AutoModelForCausalLM, conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter
    from transformers.distributed import DistributedConfig

    rank = dist.get_rank()
    for name, sizes in NATIVE.items():
        model = AutoModelForCausalLM.from_pretrained(
            root / "tied", distributed_config=DistributedConfig(**sizes)
        )
        is_cut = any(isinstance(param, DTensor) for param in model.parameters())
        assert is_cut or len(model.state_dict()) < len(build().state_dict())
        save({"model": model}, root / name)
        if name == "experts":
            model.save_pretrained(root / "experts-theirs")
    save({"model": sharded(build())}, root / "fsdp2")
    with mock.patch.dict(conversion_mapping._checkpoint_conversion_mapping_cache):
        turn = WeightConverter("o_proj.weight", "o_proj.weight", [Transpose(0, 1)])
        conversion_mapping.register_checkpoint_conversion_mapping(
            "MixtralForCausalLM", [turn]
        )
        save({"model": sharded(build())}, root / "transposed")
    save({"model": AppState(sharded(build(tied=True)))}, root / "app-fsdp2")
    ddp = nn.parallel.DistributedDataParallel(build(tied=True))
    save({"model": Holder(flat, ddp)}, root / "app-ddp")
    save({"model": Holder(flat, stage_of(build(), rank))}, root / "app-stages")
    save({"model": stage_of(build(tied=True), rank)}, root / "stages")
    save({"model": nn.ModuleDict({str(rank): Odd(rank)})}, root / "extras")
    stage = stage_of(build(), rank)
    save({"model": stage, "ema": ema_of(stage)}, root / "ema-stages")
    model = sharded(build())
    save({"app": AppState(model), "ema": ema_of(model)}, root / "ema-fsdp2")
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(ema_of(accelerator.prepare(build())))
    save(accelerator, root / "ema-ddp")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("distributed")
    build().save_pretrained(root / "untied")
    build(tied=True).save_pretrained(root / "tied")
    run_ranks(2, save_all, root, timeout=280)
    return root


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        *((name, "tied") for name in (*NATIVE, "app-fsdp2", "app-ddp", "stages")),
        ("fsdp2", "untied"),
        ("app-stages", "untied"),
    ],
)
def test_the_original_format_of_any_layout(root, name, theirs, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "window_for", lambda *_: 1000)
    export(root / name, tmp_path, original_format=True)
    assert_same_files(tmp_path, root / theirs)


def test_the_config_is_that_of_the_sharded_models_save_pretrained(root, tmp_path):
    export(root / "experts", tmp_path)
    for name in "config.json", "generation_config.json":
        assert read_json(tmp_path / name) == read_json(root / "experts-theirs" / name)


def test_the_ordinary_export_of_a_pipeline(root, tmp_path):
    export(root / "pipeline", tmp_path / "ours")
    build(tied=True).save_pretrained(tmp_path / "theirs", save_original_format=False)
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_fsdp2_does_not_hide_that_a_load_would_convert_twice(root, tmp_path):
    with pytest.raises(UnsupportedStateError, match=r"o_proj.* Pass original_format"):
        export(root / "transposed", tmp_path)


def test_the_extra_state_of_every_rank_is_exported(root, tmp_path):
    export(root / "extras", tmp_path)
    expected = flat(nn.ModuleDict({"0": Odd(0), "1": Odd(1)}))
    torch.testing.assert_close(tensors_in(tmp_path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("run", "name"), [("ema-fsdp2", "ema"), ("ema-ddp", "object")])
def test_an_ema_of_a_distributed_model(root, run, name, tmp_path):
    export(root / run, tmp_path / "ours", model=name, original_format=True)
    model = build()
    ema_of(model).copy_to(model.parameters())
    model.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_ema_of_each_stage_is_refused(root, tmp_path):
    with pytest.raises(UnsupportedStateError, match="copy_to"):
        export(root / "ema-stages", tmp_path, model="ema")
