"""``original_format=True``, against transformers' own ``save_pretrained``."""

from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import core_model_loading as ops
from transformers.core_model_loading import WeightConverter, WeightRenaming
from typer.testing import CliRunner

from asyncckpt import DamagedCheckpointError, UnsupportedStateError, export
from asyncckpt.cli.app import app
from asyncckpt.exporting.convert import Converter
from asyncckpt.format import hashes
from asyncckpt.format.conversion import Weight, shape_of
from asyncckpt.format.regions import whole
from asyncckpt.load import windows
from asyncckpt.load.sources.ours import Reader
from asyncckpt.state.describe_trace import traced
from tests.exporting.helpers import (
    assert_same_files,
    change_description,
    gpt2,
    moe,
    saved,
    scramble,
    tensors_in,
)
from tests.exporting.test_transformers import SMALL, llava, t5

DEEPSEEK = {"first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8}


def dinov2():
    config = transformers.Dinov2Config(
        **SMALL, image_size=8, patch_size=4, use_swiglu_ffn=True
    )
    return transformers.Dinov2Model(config)


MODELS = {
    "qwen3": lambda: moe(experts=12, tie_word_embeddings=True),
    "mixtral": lambda: moe("Mixtral").bfloat16(),
    "deepseek": lambda: moe("DeepseekV3", **DEEPSEEK),
    "gpt-oss": lambda: moe("GptOss"),
    "dinov2": dinov2,
    "llava": llava,
    "t5": t5,
}


def assert_exports_as_saved(model, folder, **options):
    export(saved(model, folder / "run"), folder / "a", original_format=True, **options)
    if "dtype" in options:
        model.to(options["dtype"])
    model.save_pretrained(folder / "b")
    assert_same_files(folder / "a", folder / "b")


@pytest.mark.parametrize("name", MODELS)
def test_the_files_are_those_of_save_pretrained(name, tmp_path, caplog):
    assert_exports_as_saved(scramble(MODELS[name]()), tmp_path)
    assert "save_original_format" not in caplog.text


def test_a_loaded_model_in_shards_of_another_dtype(tmp_path):
    scramble(moe("Mixtral")).save_pretrained(tmp_path / "hub")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub")
    assert_exports_as_saved(model, tmp_path, dtype=torch.bfloat16, max_shard_size=5000)
    assert "model.layers.1.block_sparse_moe.experts.2.w3.weight" in tensors_in(
        tmp_path / "a"
    )


def test_the_command_has_a_flag_for_it(tmp_path):
    saved(moe(), tmp_path / "run")
    arguments = ["export", str(tmp_path / "run"), str(tmp_path / "out")]
    assert CliRunner().invoke(app, [*arguments, "--original-format"]).exit_code == 0
    assert "model.layers.0.mlp.experts.2.up_proj.weight" in tensors_in(tmp_path / "out")


def converting(steps, **shapes):
    """A model with these further weights, as if it had been loaded by ``steps``."""
    model = gpt2(unpadded_vocab_size=50)
    model.more = torch.nn.ParameterDict({k: torch.randn(*v) for k, v in shapes.items()})
    model._weight_conversions = steps
    return model


def test_every_operation_of_transformers_through_a_small_window(tmp_path, monkeypatch):
    fuse = [ops.MergeModulelist(0), ops.Concatenate(1)]
    steps = [
        WeightRenaming("old", "more"),
        WeightConverter("a0", "aa", [ops.Transpose(1, 2)]),
        WeightConverter("bb", "bb", [ops.Transpose(1, 2, check_dims=True)]),
        WeightConverter("c0", ["c1", "c2"], [ops.Interleave(1), ops.Chunk(1)]),
        WeightConverter(
            "qkv",
            ["qq", "kk", "vv"],
            [ops.Chunk(0), ops.PermuteForRope(permute_layer_names=["qq", "kk"])],
        ),
        WeightConverter(["d1", "d2", "d3"], "dd", [ops.Concatenate(0)]),
        WeightConverter(["e.*.gate", "e.*.up"], "ee", fuse),
        WeightConverter("f0", "ff", [ops.Conv3dToLinear(2, (1, 2, 3))]),
        WeightConverter("g0", "gg", [ops.Inkling2UnpadVocab()]),
        WeightConverter(["h1", "h2"], "hh", [ops.Inkling2LoopMergeMessageQueries()]),
        WeightConverter(
            ["i.*.gate", "i.*.up"],
            ["text", "vision"],
            [ops.ErnieFuseAndSplitTextVisionExperts()],
        ),
    ]
    shapes = {"aa": (3, 5, 7), "bb": (2, 3, 4), "c1": (2, 9, 3), "c2": (2, 9, 3)}
    shapes |= {"qq": (16, 5), "kk": (8, 5), "vv": (8, 5), "dd": (11, 1, 4)}
    shapes |= {"ee": (11, 2, 1), "ff": (5, 12), "gg": (50, 3), "hh": (3, 4, 5)}
    model = converting(steps, **shapes, text=(3, 4, 5), vision=(3, 6, 5))
    monkeypatch.setattr(windows, "window_for", lambda *_: 172)
    assert_exports_as_saved(model, tmp_path)
    written = {name.removeprefix("old.") for name in tensors_in(tmp_path / "a")}
    assert written >= {"a0", "c0", "qkv", "d3", "e.10.up", "f0", "g0", "h2", "i.5.up"}


@settings(max_examples=150)
@given(st.data())
def test_any_box_of_any_chain_of_steps_is_what_torch_gives(data):
    def pick(count):
        return data.draw(st.integers(0, count - 1))

    source = real = torch.arange(120.0).view(4, 6, 5)
    trace = traced(Weight("w", (4, 6, 5)), (4, 6, 5))
    for _ in range(pick(5) + 1):
        dim, other, part = pick(real.ndim), pick(real.ndim), -pick(2)
        rows = data.draw(st.sampled_from([1, 2, 3, 5]))
        rows = rows if real.numel() % rows == 0 else 1
        change = [
            lambda t: t.transpose(dim, other),  # noqa: B023
            lambda t: t.chunk(2, dim)[part],  # noqa: B023
            lambda t: torch.cat([t, t.chunk(3, dim)[part]], dim),  # noqa: B023
            lambda t: t.reshape(-1, rows),  # noqa: B023
            lambda t: t.reshape(rows, 1, -1),  # noqa: B023
        ][pick(5)]
        real, trace = change(real), change(trace)
    assert shape_of(trace.step) == real.shape

    def part_of(tensor, box):
        return tensor[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))]

    converter = Converter(lambda _, box: lambda: part_of(source, box), real.dtype)
    start = pick(real.numel())
    region = whole(tuple(real.shape)).between(
        start, real.numel() - pick(real.numel() - start)
    )
    for box in region.boxes():
        assert torch.equal(converter.box(trace.step, box)(), part_of(real, box))


@pytest.mark.parametrize(
    ("source", "operations"),
    [
        (["e.*.gate", "e.*.up"], [ops.MergeModulelist(0), ops.Concatenate(1)]),
        (["gate", "up"], [ops.Concatenate(1)]),
        ("turned", [ops.Transpose(1, 2)]),
        ("woven", [ops.Interleave(1)]),
    ],
)
def test_each_byte_is_read_about_once(source, operations, tmp_path, monkeypatch):
    monkeypatch.setattr(hashes, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(windows, "window_for", lambda *_: 200_000)
    model = converting([WeightConverter(source, "ee", operations)], ee=(12, 256, 128))
    checkpoint, sizes, read = saved(model, tmp_path / "run"), [], Reader.read_blocks

    def counted(reader, file, start, out):
        sizes.append(len(out))
        read(reader, file, start, out)

    monkeypatch.setattr(Reader, "read_blocks", counted)
    export(checkpoint, tmp_path / "a", original_format=True)
    assert model.more.ee.nbytes < sum(sizes) < 1.15 * model.more.ee.nbytes
    model.save_pretrained(tmp_path / "b")
    assert_same_files(tmp_path / "a", tmp_path / "b")


def test_the_manifest_does_not_grow_with_the_experts(tmp_path):
    few, many = (saved(moe(experts=n), tmp_path / str(n)) for n in (3, 200))
    sizes = [Path(c.path, "manifest.json").stat().st_size for c in (few, many)]
    assert sizes[1] < sizes[0] + 100


def test_a_change_of_the_config_traces_nothing_again(tmp_path, monkeypatch):
    model = moe()
    saved(model, tmp_path / "run", 1)
    model.config.use_cache = False
    monkeypatch.setattr(ops, "revert_weight_conversion", None)
    export(saved(model, tmp_path / "run", 2), tmp_path / "out", original_format=True)


class Negate(ops.ConversionOps):
    reverse_op = property(lambda self: self)

    def convert(self, tensors, target_patterns, **_):
        return {target_patterns[0]: -next(iter(tensors.values()))[0]}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (WeightConverter("a0", "aa", [Negate()]), "calls neg on a weight"),
        (WeightRenaming("bb", "aa"), r"leaves out more\.bb"),
    ],
)
def test_a_conversion_that_does_more_than_move_is_refused(step, message, tmp_path):
    checkpoint = saved(converting([step], aa=(2,), bb=(2,)), tmp_path / "run")
    with pytest.raises(UnsupportedStateError, match=message):
        export(checkpoint, tmp_path / "out", original_format=True)
    assert not (tmp_path / "out").exists()
    export(checkpoint, tmp_path / "out")


def test_a_hook_that_changes_the_keys_is_refused(tmp_path):
    model = gpt2()

    def drop(module, state, prefix, metadata):
        del state[f"{prefix}bias"]

    model.transformer.ln_f.register_state_dict_post_hook(drop)
    with pytest.raises(UnsupportedStateError, match=r"renames transformer\.ln_f\.bias"):
        export(saved(model, tmp_path / "run"), tmp_path / "out", original_format=True)


def test_a_checkpoint_without_the_record_is_refused_where_that_matters(tmp_path):
    for name, model in ("dense", llava()), ("experts", moe()):
        checkpoint = saved(model, tmp_path / name)
        change_description(checkpoint, lambda old: old | {"original": None})
        model.save_pretrained(tmp_path / f"{name}-theirs")
    export(tmp_path / "dense", tmp_path / "out", original_format=True)
    assert_same_files(tmp_path / "out", tmp_path / "dense-theirs")
    with pytest.raises(UnsupportedStateError, match="an earlier asyncckpt saved it"):
        export(tmp_path / "experts", tmp_path / "out", original_format=True)


WEIGHT = ["weight", "transformer.ln_f.bias", [12]]


@pytest.mark.parametrize(
    "series",
    [
        {"first": ["narrow", WEIGHT, 0, 10, 3]},
        {"first": ["narrow", WEIGHT, 0, 0, 5, 5], "count": 3, "part": 1},
        {"first": ["reshape", WEIGHT, 0, 1, [5, 2]]},
        {"first": ["transpose", WEIGHT, 0, 1]},
        {"first": ["cat", [WEIGHT, ["zeros", [1 << 50]]], 0]},
        {"first": ["narrow", WEIGHT, 0, 0, 0], "count": 1 << 50, "part": 1},
        {"first": WEIGHT, "count": 2, "part": 7},
        {"first": ["zeros", [1]]},
        {"first": ["eval", "1"]},
    ],
)
def test_a_malformed_record_is_damage(series, tmp_path):
    checkpoint = saved(gpt2(), tmp_path / "run")
    record = {"original": {"converted": {"a.0": series}}}
    change_description(checkpoint, lambda old: old | record)
    with pytest.raises(DamagedCheckpointError, match="description of model"):
        export(tmp_path / "run", tmp_path / "out", original_format=True)
