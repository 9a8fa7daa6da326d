"""Tiny models of the Hub's libraries, and loads of their folders."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from asyncckpt import AsyncCheckpointer
from tests.exporting.helpers import moe, scramble
from tests.exporting.test_original_format import dinov2
from tests.exporting.test_transformers import SMALL, bert, llava, t5


def llama(**changes):
    config = transformers.LlamaConfig(**SMALL | {"tie_word_embeddings": True} | changes)
    return transformers.LlamaForCausalLM(config)


MODELS = {
    "llama": llama,
    "mixtral": lambda: moe("Mixtral", experts=12).bfloat16(),
    "qwen3-moe": lambda: moe(experts=6, moe_intermediate_size=8),
    "gpt-oss": lambda: moe("GptOss"),
    "llava": llava,
    "dinov2": dinov2,
    "bert": bert,
    "t5": t5,
}


def publish(model, folder, **options):
    """Save it with weights that no fresh model has, and load it the usual way."""
    transformers.logging.disable_progress_bar()
    scramble(model).save_pretrained(folder, **options)
    return type(model).from_pretrained(folder)


def fresh(like):
    return type(like)._from_config(like.config, dtype=like.dtype).eval()


def on_meta(like):
    with torch.device("meta"):
        return fresh(like)


def emptied(model):
    """Give it storage that holds what old memory might, with no write on record."""
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(-3)
    model.tie_weights()
    return model


def load(model, path, **options):
    """Return the notes, but for the one that safetensors has no checksums."""
    with AsyncCheckpointer({"model": model}, f"{path}.run") as checkpointer:
        notes = checkpointer.load(path, **options).notes
    return [note for note in notes if "no checksum" not in note]


def edit(file, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})


def everything(model):
    return model.state_dict() | dict(model.named_buffers(remove_duplicate=False))


def assert_same(ours, theirs):
    torch.testing.assert_close(
        everything(ours), everything(theirs), rtol=0, atol=0, equal_nan=True
    )
