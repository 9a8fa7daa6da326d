"""Averaged weights as the model, against ``copy_to`` and ``save_pretrained``."""

import pytest
import torch
import transformers
from diffusers.training_utils import EMAModel
from torch import nn
from torch.optim.swa_utils import AveragedModel

from asyncckpt import UnsupportedStateError, export
from tests.exporting.helpers import assert_same_files, moe, save, scramble, tensors_in
from tests.exporting.test_diffusers import adapted, lora, output, unet
from tests.exporting.test_files import Odd


def averaged(model):
    average = AveragedModel(model)
    for _ in range(3):
        average.update_parameters(scramble(model))
    return average


@pytest.mark.parametrize("build", [lambda: moe(tie_word_embeddings=True), unet])
def test_an_averaged_model_exports_as_the_model_in_it(build, tmp_path):
    average = averaged(model := build())
    checkpoint = save({"model": model, "swa": average}, tmp_path / "run")
    export(checkpoint, tmp_path / "ours", model="swa", original_format=True)
    average.module.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_averaged_plain_module_keeps_its_buffers_and_extra_state(tmp_path):
    average = averaged(Odd())
    export(save({"swa": average}, tmp_path / "run"), tmp_path / "out", model="swa")
    expected = dict(average.module.state_dict())
    torch.testing.assert_close(tensors_in(tmp_path / "out"), expected, rtol=0, atol=0)
    average.head = nn.Linear(2, 2)
    export(save({"swa": average}, tmp_path / "more"), tmp_path / "all", model="swa")
    assert tensors_in(tmp_path / "all").keys() == average.state_dict().keys()


def ema_of(model, params, **options):
    ema = EMAModel(params, **options)
    for _ in range(4):
        scramble(model)
        ema.step(params)
    return ema


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def partly_frozen():
    model = unet()
    model.down_blocks.requires_grad_(False)
    return model


def with_statistics():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[2])
    model = transformers.ResNetModel(config)
    model(torch.randn(2, 3, 8, 8))
    return model


@pytest.mark.parametrize(
    ("build", "choose"),
    [
        (partly_frozen, lambda model: list(model.parameters())),
        (partly_frozen, trainable),
        (lambda: moe(tie_word_embeddings=True), trainable),
        (with_statistics, trainable),
    ],
)
def test_an_ema_exports_as_the_model_that_it_follows(build, choose, tmp_path):
    model, teacher = build(), build().requires_grad_(False)
    ema = ema_of(model, params := choose(model))
    objects = {"teacher": teacher, "ema": ema, "unet": model, "other": nn.Linear(2, 2)}
    checkpoint = save(objects, tmp_path / "run")
    export(checkpoint, tmp_path / "ours", model="ema", original_format=True)
    assert not torch.equal(ema.shadow_params[0], params[0])
    ema.copy_to(params)
    model.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_float32_shadows_take_the_models_dtype_unless_asked(tmp_path):
    model = unet()
    ema = ema_of(model, trainable(model))
    checkpoint = save({"model": model.bfloat16(), "ema": ema}, tmp_path / "run")
    for dtype in None, torch.float32:
        export(checkpoint, tmp_path / "ours", model="ema", dtype=dtype, overwrite=True)
        ema.copy_to(nn.Module.to(model, dtype).parameters())
        model.save_pretrained(tmp_path / "theirs")
        assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_ema_of_a_lora_exports_as_that_lora(tmp_path):
    model = adapted(unet(), lora())
    ema = ema_of(model, trainable(model))
    export(save({"model": model, "ema": ema}, tmp_path / "run"), tmp_path, model="ema")
    loaded, before = unet(), output(model)
    loaded.load_lora_adapter(tmp_path, use_safetensors=True, prefix="unet")
    ema.copy_to(trainable(model))
    assert torch.equal(output(loaded), output(model))
    assert not torch.equal(output(loaded), before)


def test_a_pairing_that_could_be_wrong_is_refused(tmp_path):
    def layers():
        return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))

    model, switched = layers(), adapted(adapted(unet(), lora(), "b"), lora(), "a")
    params = trainable(model)
    of_adapter = ema_of(switched, trainable(switched))
    switched.set_adapter("b")
    cases = [
        ({"a": model, "b": layers()}, ema_of(model, params), "fit each of a, b"),
        ({"a": model}, ema_of(model, params[:2]), "fit neither"),
        ({"a": layers().requires_grad_(False)}, ema_of(model, params), "fit neither"),
        ({"a": switched}, of_adapter, r"lora_.\.b\.weight follows .*lora_.\.a\."),
        ({"a": model}, ema_of(model, params[::-1]), r"0\.weight follows 2\.weight"),
    ]
    for number, (models, ema, message) in enumerate(cases):
        checkpoint = save(models | {"ema": ema}, tmp_path / str(number))
        with pytest.raises(UnsupportedStateError, match=f"{message}.* copy_to"):
            export(checkpoint, tmp_path / "out", model="ema")
    assert not (tmp_path / "out").exists()
