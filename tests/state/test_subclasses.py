"""Tensor subclasses and sparse tensors resume as the uninterrupted run goes on."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from asyncckpt import (
    AsyncCheckpointer,
    DamagedCheckpointError,
    MismatchError,
    UnsupportedStateError,
    export,
    open_checkpoint,
)
from tests.cli.conftest import cli
from tests.load.forgery import forging
from tests.support.dcp_loops import AppState
from tests.support.ranks import run_ranks
from tests.support.versions import is_older

WIDTH = 96  # A third of a weight is still large enough for 8-bit moments.


def mlp():
    return nn.Sequential(
        nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH)
    )


def float8():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(mlp(), config=config)


def nf4(block_size=16):
    if is_older("torchao", "0.16"):
        from torchao.dtypes import to_nf4
    else:
        from torchao.quantization import to_nf4

    model = mlp()
    model[0].weight = nn.Parameter(
        to_nf4(model[0].weight.detach(), block_size, 8), False
    )
    model[0].forward = lambda x: (
        x @ model[0].weight.get_original_weight().T + model[0].bias
    )
    return model


def int8_training():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model := mlp(), int8_weight_only_quantized_training())
    return model


class Graph(nn.Module):
    """Its sparse buffers gain an entry at each step."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()
        self.register_buffer("edges", torch.rand(16, 16).round().to_sparse())
        self.register_buffer("rows", torch.rand(16, 16).round().to_sparse_csr())

    def forward(self, x):
        self.edges += torch.sparse_coo_tensor([[0], [1]], [0.5], (16, 16))
        grown = self.rows.to_dense().flatten()
        grown[grown.argmin()] = 0.25
        self.rows = grown.view(16, 16).to_sparse_csr()
        return (self.rows @ (self.edges @ self.inner(x))) / 16


class SparseWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16, 16).round().to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.weight, x)


def adamw(params):
    return torch.optim.AdamW(params, 0.01)


def torchaos(name):
    def make(params):
        import torchao.optim

        return getattr(torchao.optim, name)(params, 0.01)

    return make


CASES = {
    "float8": (float8, adamw),
    "8-bit Adam": (mlp, torchaos("AdamW8bit")),
    "4-bit Adam": (mlp, torchaos("AdamW4bit")),
    "float8 Adam": (mlp, torchaos("AdamWFp8")),
    "int8 training": (int8_training, torchaos("_AdamW")),
    "sparse buffers": (Graph, adamw),
    "nf4": (nf4, adamw),
    "sparse weight": (SparseWeight, lambda p: torch.optim.SGD(p, 0.01, momentum=0.9)),
}
SHARDED = list(CASES)[:6]


class Job:
    def __init__(self, case, seed, *, sharded=False, wrapped=False):
        torch.compiler.set_stance("force_eager")  # torchao compiles its optimizers.
        torch.manual_seed(seed)
        self.model = CASES[case][0]()
        if sharded:
            fully_shard(
                self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))
            )
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = CASES[case][1](trained)
        self.source = {"model": self.model, "optimizer": self.optimizer}
        if wrapped:
            self.source = {"app": AppState(self.model, self.optimizer)}
        self._has_scales = sharded and case == "float8"

    def train(self, steps):
        losses = []
        for step in steps:
            x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(step))
            loss = self.model(x).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self._has_scales:
                from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

                precompute_float8_dynamic_scale_for_fsdp(self.model)
            losses.append(loss.item())
        return losses

    def gather(self):
        found = {}
        for name, param in self.model.named_parameters():
            for key, value in {"": param, **self.optimizer.state[param]}.items():
                whole = value.full_tensor() if isinstance(value, DTensor) else value
                found[name, key] = getattr(whole, "_tensor", whole).tolist()
        return found


def resumes(root, cases, **options):
    for case in cases:
        job = Job(case, 0, **options)
        job.train(range(2))
        with AsyncCheckpointer(job.source, root / case) as checkpointer:
            checkpointer.save(2).result().verify()
        wanted = job.train(range(2, 5))
        # Once in a new job, and once over the state and scales of later steps.
        for again in (Job(case, 1, **options), job):
            notes = AsyncCheckpointer(again.source, root / case).load().notes
            assert (case, notes, again.train(range(2, 5))) == (case, (), wanted)


def test_each_resumes_exactly(tmp_path):
    run_ranks(0, resumes, tmp_path, list(CASES))
    folder = Path(open_checkpoint(tmp_path / "8-bit Adam").path)
    assert json.loads((folder / "manifest.json").read_bytes())["requires"] == [
        "composites"
    ]
    assert cli("diff", folder, folder).code == 0
    for case in ("nf4", "sparse buffers"):
        with pytest.raises(UnsupportedStateError, match="subclass or a sparse"):
            export(tmp_path / case, tmp_path / "exported")
    (file,) = export(tmp_path / "float8", tmp_path / "exported")
    mlp().load_state_dict(load_file(file))


def all_sharded(root):
    resumes(root / "plain", SHARDED, sharded=True)
    # torch cannot load a compressed sparse buffer that has grown.
    resumes(root / "wrapped", SHARDED[:-1], sharded=True, wrapped=True)
    job = Job("float8", 2, sharded=True)
    AsyncCheckpointer(job.source, root / "plain" / "float8").load()
    return job.gather()


def in_another_layout(root, sharded):
    found = []
    for form in ("plain", "wrapped"):
        job = Job("float8", 3, sharded=sharded, wrapped=form == "wrapped")
        AsyncCheckpointer(job.source, root / form / "float8").load()
        found.append(job.gather())
        job.train([2])
        for case in ("8-bit Adam", "int8 training"):
            job = Job(case, 3, sharded=sharded, wrapped=form == "wrapped")
            with pytest.raises(MismatchError, match=r"only in the layout|another form"):
                AsyncCheckpointer(job.source, root / form / case).load()
    job = Job("8-bit Adam", 3, sharded=sharded)  # It has no float8 at all.
    AsyncCheckpointer(job.source, root / "plain" / "float8").load(only="model")
    assert job.gather().items() <= found[0].items()
    return found


def test_under_fsdp2_each_resumes_and_float8_weights_are_cut_anew(tmp_path):
    wanted = run_ranks(2, all_sharded, tmp_path)[0]
    assert run_ranks(3, in_another_layout, tmp_path, True)[0] == [wanted] * 2
    assert run_ranks(0, in_another_layout, tmp_path, False)[0] == [wanted] * 2
    checkpoint = open_checkpoint(tmp_path / "plain" / "float8")
    assert checkpoint.read("model/0.weight").tolist() == wanted["0.weight", ""]
    manifest = json.loads(Path(checkpoint.path, "manifest.json").read_bytes())
    assert manifest["requires"] == []


class Scaled(torch.Tensor):
    """It wraps one tensor, whose values mean nothing without its scale."""

    def __new__(cls, inner, scale):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(parts, scale, size, stride):
        return Scaled(parts["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Scaled(args[0].inner, args[0].scale)
        return func(
            *tree_map_only(cls, lambda t: t.inner * t.scale, args), **kwargs or {}
        )


def scaled(scale):
    return nn.ParameterList([nn.Parameter(Scaled(torch.rand(3), scale), False)])


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (lambda: scaled(2.0), lambda: scaled(3.0)),
        (lambda: scaled(2), lambda: scaled(3)),
        (lambda: nf4(16), lambda: nf4(32)),
    ],
    ids=["scale", "whole scale", "block size"],
)
def test_other_settings_of_a_subclass_are_refused(tmp_path, saved, live):
    AsyncCheckpointer({"model": saved()}, tmp_path).save(1).result()
    AsyncCheckpointer({"model": saved()}, tmp_path).load()
    with pytest.raises(MismatchError, match=r"Stored in another form:\n  model/0"):
        AsyncCheckpointer({"model": live()}, tmp_path).load()


class Box:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_class_comes_from_the_live_object_and_is_never_imported(tmp_path):
    saved = Box(Scaled(torch.rand(3), 2.0))
    AsyncCheckpointer({"box": saved}, tmp_path).save(1).result()
    box = Box(Scaled(torch.zeros(3), 1.0))
    AsyncCheckpointer({"box": box}, tmp_path).load()
    assert (type(box.value), (box.value + 0).tolist()) == (
        Scaled,
        (saved.value + 0).tolist(),
    )
    with pytest.raises(MismatchError, match="no such tensor to take the class from"):
        AsyncCheckpointer({"box": Box(None)}, tmp_path).load()


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_every_sparse_layout_comes_back_and_bad_indices_do_not(tmp_path, layout):
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    value = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    folder = AsyncCheckpointer({"box": Box(value)}, tmp_path).save(1).result().path
    AsyncCheckpointer({"box": (box := Box(None))}, tmp_path).load()
    torch.testing.assert_close(box.value, value, rtol=0, atol=0)
    with forging(Path(folder)) as (_, index):
        index["values"]["box"]["tensors"][0]["composite"]["shape"] = [2, 2]
    with pytest.raises(DamagedCheckpointError, match="no valid sparse tensor"):
        AsyncCheckpointer({"box": Box(None)}, tmp_path).load()
