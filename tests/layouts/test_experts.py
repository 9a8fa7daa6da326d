"""Experts, packed weights and stages load into one another, in a plain loop."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import functional as F

from asyncckpt import AsyncCheckpointer, open_checkpoint
from tests.layouts import titan
from tests.support import moe
from tests.support.ranks import run_ranks
from tests.support.versions import trains_experts

pytestmark = [pytest.mark.timeout(1800), trains_experts]

STEPS, GLOBAL_BATCH = 2, 12
# No model's own plan cuts a packed weight, so these do.
PACKED_MLP = {
    "model.layers.*.mlp.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.down_proj": "rowwise",
}
PACKED_EXPERTS = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}
# By model, the sizes of each layout. Qwen3-MoE has tied embeddings here.
LAYOUTS = {
    "qwen": {
        "dense": {},
        "fsdp2": {"fsdp_size": 2},
        "fsdp3": {"fsdp_size": 3},
        "fsdp2_ep2": {"fsdp_size": 2, "ep_size": 2},
        "fsdp4_ep2": {"fsdp_size": 4, "ep_size": 2},
        "fsdp4_ep4": {"fsdp_size": 4, "ep_size": 4},
        "hsdp": {"dp_replicate_size": 2, "fsdp_size": 2},
        "hsdp_ep2": {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2},
        "tp2": {"tp_size": 2},
        "tp2_ep2": {"tp_size": 2, "ep_size": 2},
        "ep2": {"tp_size": 2, "ep_size": 2, "tp_plan": {}},
        "fsdp2_tp2": {"fsdp_size": 2, "tp_size": 2},
        "fsdp2_tp2_ep2": {"fsdp_size": 2, "tp_size": 2, "ep_size": 2},
        "fsdp2_tp2_ep4": {"fsdp_size": 2, "tp_size": 2, "ep_size": 4},
        "packed": {"tp_size": 2, "tp_plan": PACKED_EXPERTS},
        "fsdp2_packed": {"fsdp_size": 2, "tp_size": 2, "tp_plan": PACKED_EXPERTS},
        "pp2": {"pp_size": 2},
        "pp3": {"pp_size": 3},
    },
    "packed": {
        "dense": {},
        "fsdp2": {"fsdp_size": 2},
        "unpacked_tp2": {"tp_size": 2},
        "tp2": {"tp_size": 2, "tp_plan": PACKED_MLP},
        "tp4": {"tp_size": 4, "tp_plan": PACKED_MLP},
        "fsdp2_tp2": {"fsdp_size": 2, "tp_size": 2, "tp_plan": PACKED_MLP},
    },
    "titan": {
        "dense": {},
        "fsdp2_ep2": {"fsdp_size": 2, "ep_size": 2},
        "fsdp3": {"fsdp_size": 3},
        "fsdp4": {"fsdp_size": 4},
        "fsdp4_ep2": {"fsdp_size": 4, "ep_size": 2},
        "hsdp_ep2": {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2},
    },
}
# Each layout loads the checkpoint of the one before it, and the first the last's.
RINGS = {
    "qwen": ["dense", "fsdp2_tp2_ep4", "pp2", "hsdp_ep2", "tp2_ep2"],
    "packed": ["dense", "tp2", "fsdp2_tp2"],
    "titan": ["dense", "fsdp4_ep2", "fsdp2_ep2"],
}
SHORT = [
    (family, ring[at - 1], ring[at])
    for family, ring in RINGS.items()
    for at in range(len(ring))
] + [("titan", "fsdp4_ep2", "fsdp4_ep2"), ("qwen", "pp2", "pp2")]


def all_pairs(family):
    pairs = [(family, a, b) for a in LAYOUTS[family] for b in LAYOUTS[family]]
    return pytest.param(pairs, id=family, marks=pytest.mark.long)


def ranks_of(family, layout):
    sizes = LAYOUTS[family][layout]
    axes = ("dp_replicate_size", "fsdp_size", "tp_size", "pp_size")
    return int(torch.tensor([sizes.get(axis, 1) for axis in axes]).prod())


def batch_at(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(moe.VOCAB, (GLOBAL_BATCH, 5), generator=generator)


def logits_of(model, ids):
    output = model(ids)
    return getattr(output, "logits", output)


def loss_of(model, ids):
    return F.cross_entropy(logits_of(model, ids[:, :-1]).mT, ids[:, 1:])


def is_packed_under_fsdp(tensor):
    """``from_pretrained`` and ``full_tensor`` both misplace such a weight's rows."""
    placements = getattr(tensor, "placements", ())
    return [type(each) for each in placements] == [_StridedShard] * 2


def own_rows(tensor):
    """Tensor parallelism takes its part of each half, and FSDP cuts the result."""
    mesh, rows = tensor.device_mesh, torch.arange(len(tensor))
    fsdp, tp = mesh.get_coordinate()
    return rows.view(2, mesh.size(1), -1)[:, tp].flatten().chunk(mesh.size(0))[fsdp]


def gather(tensor):
    if not is_packed_under_fsdp(tensor):
        return moe.whole(tensor)
    whole = torch.zeros(tensor.shape)
    whole[own_rows(tensor)] = tensor.detach().to_local()
    dist.all_reduce(whole)
    return whole


class Job:
    def __init__(self, folder, family, layout, seed):
        self.sizes, self._origin = (
            LAYOUTS[family][layout],
            Path(folder, f"{family}{seed}"),
        )
        if family == "titan":
            self.model = titan.build(seed, **self.sizes)
        else:
            self.model = moe.from_pretrained(self._origin, **self.sizes)
        for name, param in self.model.named_parameters():
            if is_packed_under_fsdp(param):
                whole = load_file(self._origin / "model.safetensors")[name]
                param.detach().to_local().copy_(whole[own_rows(param)])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, eps=1e-4)

    def checkpointer(self, *path):
        objects = {"model": self.model, "optimizer": self.optimizer}
        return AsyncCheckpointer(objects, Path(*path))

    def train(self, step):
        if "pp_size" in self.sizes:
            self._take_gradients_of_the_whole_model(batch_at(step))
        else:
            shares = self.sizes.get("dp_replicate_size", 1) * self.sizes.get(
                "fsdp_size", 1
            )
            share = dist.get_rank() // self.sizes.get("tp_size", 1) if shares > 1 else 0
            loss = loss_of(self.model, batch_at(step).chunk(shares)[share])
            # torchtitan has FSDP add the gradients up, and not average them.
            (loss / shares if isinstance(self.model, titan.Model) else loss).backward()
        for module in self.model.modules():
            if isinstance(module, titan.Block):
                module.balance()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _take_gradients_of_the_whole_model(self, ids):
        """transformers' stages have no backward pass."""
        dense, state = moe.from_pretrained(self._origin), self.state()
        dense.load_state_dict({name: state[name] for name in dense.state_dict()})
        loss_of(dense, ids).backward()
        for name, param in self.model.named_parameters():
            grad = dense.get_parameter(name).grad
            if isinstance(param, DTensor):
                spec = param.device_mesh, param.placements
                grad = distribute_tensor(grad, *spec, src_data_rank=None)
            param.grad = grad

    def state(self):
        """The whole state, of all stages."""
        state = moe.whole_state(self.model, self.optimizer, gather)
        if "pp_size" in self.sizes:
            stages = [None] * dist.get_world_size()
            dist.all_gather_object(stages, state)
            for stage in stages:
                shared = stage.keys() & state.keys()
                assert all(stage[name].equal(state[name]) for name in shared)
                state |= stage
        return state

    @torch.no_grad()
    def logits(self):
        return logits_of(self.model, batch_at(100))

    def shards(self):
        moe.reshard(self.model)
        return {
            name: (p.to_local() if isinstance(p, DTensor) else p).detach().clone()
            for name, p in self.model.named_parameters()
        }


def save(folder, family, layout):
    job = Job(folder, family, layout, seed=0)
    with job.checkpointer(folder, family, layout) as checkpointer:
        if family == "packed":
            checkpointer.save(0)
        for step in range(STEPS):
            job.train(step)
        checkpointer.save(STEPS)
        result = {"loaded": job.state(), "logits": job.logits()}
        job.train(STEPS)
    return result | {"trained": job.state()}


def load(folder, family, source, target):
    job = Job(folder, family, target, seed=1)
    with job.checkpointer(folder, family, source) as checkpointer:
        notes = checkpointer.load().notes
        result = {"loaded": job.state(), "logits": job.logits(), "notes": list(notes)}
        job.train(STEPS)
        result |= {"trained": job.state(), "held": moe.share_held(job.model)}
        if family == "packed":
            checkpointer.load(open_checkpoint(checkpointer.path, 0).path)
            original = Job(folder, family, target, seed=0)
            result["shards"] = job.shards(), original.shards()
    return result


def run_each(function, folder, cases):
    return {case: function(folder, *case) for case in cases}


def launch(function, folder, cases):
    """Run all cases with as many ranks in one launch. Returns each case's ranks."""
    results = {}
    for count in sorted({ranks_of(case[0], case[-1]) for case in cases}):
        own = [case for case in cases if ranks_of(case[0], case[-1]) == count]
        call = moe.with_shared_groups, run_each, function, folder, own
        ranks = run_ranks(count * (count > 1), *call, timeout=1500)
        results |= {case: [rank[case] for rank in ranks] for case in own}
    return results


def make_models(folder):
    for seed in (0, 1):
        # from_pretrained fails on a rank with no expert, as the third would be of four.
        # Its FSDP computes with stale rows of a tied weight that is cut unevenly.
        sizes = {"num_experts": 8, "vocab_size": 36, "num_hidden_layers": 3}
        moe.save_qwen3_moe(
            folder / f"qwen{seed}", seed, tie_word_embeddings=True, **sizes
        )
        moe.save_phi3(folder / f"packed{seed}", seed)


@pytest.fixture(
    scope="module", params=[pytest.param(SHORT, id="short"), *map(all_pairs, LAYOUTS)]
)
def matrix(request, tmp_path_factory):
    """Its folder, and for each case what rank 0 saved and what each rank loaded."""
    folder, cases = tmp_path_factory.mktemp("experts"), request.param
    run_ranks(0, make_models, folder)
    saved = launch(save, folder, list(dict.fromkeys(case[:2] for case in cases)))
    loaded = launch(load, folder, cases)
    return folder, [(c, saved[c[:2]][0], rank) for c in cases for rank in loaded[c]]


def assert_close(ours, theirs, case, tolerance=0):
    def named(text):
        return f"{case}: {text}"

    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=named)


def test_a_load_matches_the_frameworks_own_gather(matrix):
    for case, saved, loaded in matrix[1]:
        assert any(name.endswith("/exp_avg_sq") for name in saved["loaded"])
        assert_close(loaded["loaded"], saved["loaded"], case)
        assert all("RNG" in note for note in loaded["notes"]), (case, loaded["notes"])


def test_the_loaded_model_gives_the_same_logits(matrix):
    for case, saved, loaded in matrix[1]:
        assert_close(loaded["logits"], saved["logits"], case, 1e-4)


def test_training_goes_on_as_in_the_saved_layout(matrix):
    for case, saved, loaded in matrix[1]:
        tolerance = 0 if case[1] == case[2] else 1e-4
        assert_close(loaded["trained"], saved["trained"], case, tolerance)
        assert (loaded["held"] < 1) == (case[2] != "dense") or "pp" in case[2], case


def test_packed_weights_match_the_original_files(matrix):
    """Neither direction relies on a gather."""
    folder, results = matrix
    original = load_file(folder / "packed0" / "model.safetensors")
    for case, _, loaded in results:
        if case[0] == "packed":
            assert_close(*loaded["shards"], case)
            stored = open_checkpoint(folder / "packed" / case[1], 0)
            read = {name: stored.read(f"model/{name}") for name in original}
            assert_close(read, original, case)


def test_the_expert_bias_changes_in_training(matrix):
    for case, saved, _ in matrix[1]:
        if case[0] == "titan":
            biases = (
                saved[key]["layers.0.expert_bias"] for key in ("loaded", "trained")
            )
            assert not torch.equal(*biases)


def placements_of_experts():
    model = titan.build(0, fsdp_size=4, ep_size=2)
    return [layer.experts.w2.placements for layer in model.layers]


@pytest.mark.long
def test_the_plain_torch_model_is_sharded_as_by_torchtitan():
    many, few = run_ranks(4, placements_of_experts)[0]
    assert ([placement.dim for placement in many], few) == (
        [0, 0],
        (Shard(1), Shard(0)),
    )
