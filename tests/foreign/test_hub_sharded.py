"""Hub models load into sharded ones, and each rank reads only its share."""

from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from asyncckpt import AsyncCheckpointer
from asyncckpt.storage.local import LocalBackend
from tests.exporting.helpers import logits, moe, scramble
from tests.foreign.hub_models import MODELS, fresh, load, on_meta, publish
from tests.layouts.test_experts import LAYOUTS
from tests.support import moe as experts
from tests.support import strategies
from tests.support.ranks import run_ranks


def pretrained(folder):
    unset_hf_deepspeed_config()  # or an earlier job's ZeRO-3 would shard this too
    transformers.logging.disable_progress_bar()
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder)


def fsdp2(model):
    for module in reversed(list(model.modules())):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module)
    fully_shard(model).to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.data.fill_(-3)
    return model


def assert_weights(ours, theirs):
    expected = {name: theirs.get_parameter(name).float() for name in ours}
    assert len(ours) >= len(list(theirs.parameters()))
    ours = {name: weight.float() for name, weight in ours.items()}
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def into_fsdp2(folder):
    theirs = pretrained(folder)
    ours = fsdp2(on_meta(theirs))
    assert load(ours, folder) == []
    assert_weights({n: experts.whole(p) for n, p in ours.named_parameters()}, theirs)
    if theirs.main_input_name == "input_ids" and not theirs.config.is_encoder_decoder:
        assert torch.equal(logits(ours), logits(theirs))


def into_accelerate(folder, strategy, zero_init=False):
    theirs = pretrained(folder)
    accelerator, model, *_ = strategies.build(
        strategy, make_model=lambda: fresh(theirs).train(), zero_init=zero_init
    )
    with AsyncCheckpointer(accelerator, f"{folder}.run") as checkpointer:
        checkpointer.load(folder)
    assert_weights(strategies.full_weights(accelerator, model), theirs)


def into_parallel(folder, sizes):
    theirs, ours = pretrained(folder), experts.from_pretrained(folder, **sizes)
    for weight in ours.parameters():
        weight.detach().zero_()
    load(ours, folder)
    held = {name: experts.whole(weight) for name, weight in ours.named_parameters()}
    if "pp_size" in sizes:
        dist.all_gather_object(stages := [None] * dist.get_world_size(), held)
        held = {name: weight for stage in stages for name, weight in stage.items()}
    if "tp_plan" not in sizes:  # A packed weight is gathered in another order.
        assert_weights(held, theirs)
    again = experts.from_pretrained(folder, **sizes)
    for mine, other in zip(ours.parameters(), again.parameters(), strict=True):
        assert torch.equal(experts.whole(mine), experts.whole(other))


def into_adapters(folder, adapter):
    theirs = peft.PeftModel.from_pretrained(pretrained(folder), adapter)
    with torch.device("meta"):
        ours = peft.get_peft_model(
            fresh(theirs.get_base_model()), theirs.peft_config["default"]
        )
    load(fsdp2(ours), folder, strict=False)
    load(ours, adapter)
    assert torch.equal(logits(ours), logits(theirs))


def share_read(folder):
    ours, sizes, read = fsdp2(on_meta(pretrained(folder))), [], LocalBackend.read_into

    def counted(storage, name, at, out, *args, **options):
        sizes.append(len(out))
        return read(storage, name, at, out, *args, **options)

    with mock.patch.object(LocalBackend, "read_into", counted):
        load(ours, folder)
    share = sum(sizes) / (folder / "model.safetensors").stat().st_size
    assert 0.9 < share * dist.get_world_size() < 1.15


def run_all(calls):
    for function, *args in calls:
        try:
            experts.with_shared_groups(function, *args)
        except BaseException as error:
            error.add_note(f"in {function.__name__}{args}")
            raise


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    for name, build in MODELS.items():
        publish(build(), folder / name, max_shard_size=20_000)
    publish(moe(experts=6, hidden_size=256, moe_intermediate_size=256), folder / "wide")
    experts.save_qwen3_moe(folder / "parallel", num_hidden_layers=3, num_experts=12)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"])
    adapted = peft.get_peft_model(pretrained(folder / "qwen3-moe"), config)
    scramble(adapted).save_pretrained(folder / "adapter")
    return folder


def test_on_two_ranks(hub):
    calls = [
        (into_fsdp2, hub / "llama"),
        (into_adapters, hub / "qwen3-moe", hub / "adapter"),
        (into_parallel, hub / "parallel", LAYOUTS["qwen"]["fsdp2_ep2"]),
        (into_parallel, hub / "parallel", LAYOUTS["qwen"]["packed"]),
        (into_parallel, hub / "parallel", LAYOUTS["qwen"]["pp2"]),
        (share_read, hub / "wide"),
        (into_accelerate, hub / "qwen3-moe", "fsdp1"),
        (into_accelerate, hub / "qwen3-moe", "zero3"),
        (into_accelerate, hub / "llava", "zero3"),
    ]
    run_ranks(2, run_all, calls)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_model_in_every_layout(hub, ranks):
    calls = [(into_fsdp2, hub / name) for name in MODELS]
    calls += [(into_adapters, hub / "qwen3-moe", hub / "adapter")]
    calls += [(share_read, hub / "wide")] * (ranks < 4)
    for sizes in LAYOUTS["qwen"].values():
        keys = "dp_replicate_size", "fsdp_size", "tp_size", "pp_size"
        if torch.tensor([sizes.get(key, 1) for key in keys]).prod() == ranks:
            calls.append((into_parallel, hub / "parallel", sizes))
    for strategy in ("ddp", "fsdp1", "fsdp1_flat", "fsdp2", "zero1", "zero3"):
        for name in ("llama", "qwen3-moe", "llava") if ranks < 4 else ():
            calls.append((into_accelerate, hub / name, strategy))
    calls.append((into_accelerate, hub / "qwen3-moe", "zero3", True))
    run_ranks(ranks, run_all, calls, timeout=400)
