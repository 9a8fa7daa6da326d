"""Exports of diffusers models and their LoRAs, against diffusers' own saving."""

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    SD3Transformer2DModel,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from peft import IA3Config, LoraConfig

from asyncckpt import UnsupportedStateError, UsageError, export
from tests.exporting.helpers import (
    assert_same_files,
    names_in,
    saved,
    scramble,
    tensors_in,
)

FILE = "pytorch_lora_weights.safetensors"


def unet():
    torch.manual_seed(0)
    return UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=6,
        attention_head_dim=2,
    )


def transformer():
    torch.manual_seed(0)
    return SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        joint_attention_dim=6,
        caption_projection_dim=8,
        pooled_projection_dim=5,
        pos_embed_max_size=4,
    )


def vae():
    return AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)


def output(model):
    torch.manual_seed(1)
    inputs = {"timestep": torch.ones(1), "encoder_hidden_states": torch.randn(1, 3, 6)}
    if isinstance(model, SD3Transformer2DModel):
        inputs["pooled_projections"] = torch.randn(1, 5)
    with torch.no_grad():
        return model.eval()(torch.randn(1, 4, 4, 4), **inputs).sample


def lora(**changes):
    options = {"r": 2, "lora_alpha": 7, "target_modules": ["to_q", "to_v", "to_out.0"]}
    return LoraConfig(**options | changes)


def adapted(model, config, name="default"):
    model.add_adapter(config, name)
    return scramble(model)


@pytest.mark.parametrize("build", [unet, transformer, vae])
def test_the_files_are_those_of_save_pretrained(build, tmp_path):
    model, ours = scramble(build()), tmp_path / "ours"
    export(saved(model, tmp_path / "run"), ours, original_format=build is vae)
    model.save_pretrained(tmp_path / "theirs")
    assert names_in(ours) == names_in(tmp_path / "theirs")
    assert_same_files(ours, tmp_path / "theirs")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_dora": True},
        {"rank_pattern": {"to_q": 3}, "alpha_pattern": {"to_v": 1}},
    ],
)
def test_a_pipeline_loads_a_unets_lora_with_its_alpha(changes, tmp_path):
    model = adapted(unet(), lora(**changes), "style")
    export(saved(model, tmp_path / "run"), tmp_path / "out")
    assert names_in(tmp_path / "out") == [FILE]
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = StableDiffusionPipeline(
        None, None, None, unet(), scheduler, None, None, None, False
    )
    pipeline.load_lora_weights(tmp_path / "out")
    assert torch.equal(output(pipeline.unet), output(model))
    assert not torch.equal(output(unet()), output(model))


@pytest.mark.parametrize(("build", "prefix"), [(unet, "unet"), (transformer, None)])
def test_a_model_loads_its_active_lora(build, prefix, tmp_path, caplog):
    model = adapted(adapted(build(), lora(r=3), "old"), lora(use_rslora=True))
    export(saved(model, tmp_path / "run"), tmp_path / "out")
    assert "inactive adapters old" in caplog.text
    loaded, options = build(), {"prefix": prefix} if prefix else {}
    loaded.load_lora_adapter(tmp_path / "out", use_safetensors=True, **options)
    assert torch.equal(output(loaded), output(model))
    model.save_lora_adapter(tmp_path / "theirs")
    ours = {k.partition(".")[2]: v for k, v in tensors_in(tmp_path / "out").items()}
    torch.testing.assert_close(ours, tensors_in(tmp_path / "theirs"), rtol=0, atol=0)
    with pytest.raises(UsageError, match="already holds"):
        export(tmp_path / "run", tmp_path / "out")


def test_what_a_lora_file_cannot_hold_is_refused(tmp_path):
    trained = adapted(unet(), lora())
    trained.conv_in.requires_grad_()
    both = adapted(adapted(unet(), lora(), "a"), lora(), "b")
    both.set_adapter(["a", "b"])
    other = adapted(unet(), IA3Config(target_modules=["to_q"], feedforward_modules=[]))
    cases = {"also trained conv_in": trained, "2 active": both, "IA3": other}
    for message, model in cases.items():
        with pytest.raises(UnsupportedStateError, match=message):
            export(saved(model, tmp_path / message), tmp_path / "out")
