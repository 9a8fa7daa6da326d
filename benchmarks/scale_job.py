"""The tensors of jobs too large to run, and which rank holds what of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd, prod

from asyncckpt.format.pieces import Component, Piece, State, TensorInfo
from asyncckpt.format.regions import Region, Shape, whole
from asyncckpt.format.rules import Rule

SHARDED = ("zero3", "fsdp2", "fsdp1")
STRATEGIES = (*SHARDED, "ddp", "pipeline")
_COMPONENTS = {"model": Component("model"), "optimizer": Component("optimizer")}
_MOST_STAGES = 16
_MOST_EXPERT_PARALLEL = 8


def job_for(strategy: str, ranks: int) -> Job:
    if strategy == "pipeline":  # at least four ranks in a stage, where there are enough
        return PipelineJob(ranks, stages=gcd(max(ranks // 4, 1), ranks, _MOST_STAGES))
    if strategy == "ddp":  # 70B does not fit on one GPU. This has 175 million weights.
        return DenseJob(strategy, ranks, layers=12, width=768, vocabulary=50_257)
    return DenseJob(strategy, ranks)


@dataclass(frozen=True)
class DenseJob:
    """By default Llama 3 70B, with fp32 weights and AdamW."""

    strategy: str
    ranks: int
    layers: int = 80
    width: int = 8192
    vocabulary: int = 128_256

    def state(self, rank: int) -> State:
        """What ``rank`` would capture."""
        pieces = []
        for name, shape, rule in self._weights():
            region = rule.held(shape, rank, self.ranks)
            pieces += _trained(name, shape, rule, region, self.strategy == "fsdp1")
        groups = [tuple(range(self.ranks))]
        return State(self.strategy, 1, groups, _COMPONENTS, pieces=pieces)

    def content(self, name: str) -> str:
        """Tensors have equal bytes only if this is equal."""
        return name

    def loaders(self) -> dict[str, DenseJob]:
        other = "zero3" if self.strategy == "fsdp1" else "fsdp1"
        return {
            "load": self,
            "load_on_half_the_ranks": replace(self, ranks=self.ranks // 2),
            f"load_into_{other}": replace(self, strategy=other),
        }

    def checked_ranks(self) -> list[int]:
        """The ranks whose load is planned: one in the middle."""
        return [self.ranks // 2]

    def read_ranks(self) -> set[int]:
        """The ranks whose files the checked ranks of the loaders may read."""
        if self.strategy == "ddp":  # The plan decides who writes what.
            return set(range(self.ranks))
        found = {0, *self.checked_ranks()}
        for loader in self.loaders().values():
            (rank,) = loader.checked_ranks()
            pairs = zip(self._weights(), loader._weights(), strict=True)
            for (_, shape, rule), (_, _, theirs) in pairs:
                if (region := theirs.held(shape, rank, loader.ranks)).numel:
                    found.update(rule.writers(shape, self.ranks, region))
        return found

    def _weights(self) -> Iterator[tuple[str, Shape, Rule]]:
        for unit in self._units():
            at, total = 0, sum(map(prod, unit.values()))
            for name, shape in unit.items():
                if self.strategy == "ddp":
                    rule = Rule(replicas=self.ranks)
                elif self.strategy == "fsdp2":
                    rule = Rule(cuts=((0, self.ranks),))
                elif self.strategy == "zero3":
                    rule = Rule(chunk=-(-prod(shape) // self.ranks))
                else:
                    rule = Rule(offset=at, chunk=-(-total // self.ranks))
                at += prod(shape)
                yield name, shape, rule

    def _units(self) -> Iterator[dict[str, Shape]]:
        width, inner, table = self.width, self.width * 7 // 2, self.vocabulary
        yield {
            "model.embed_tokens.weight": (table, width),
            "model.norm.weight": (width,),
            "lm_head.weight": (table, width),
        }
        layer = {
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (width // 8, width),
            "self_attn.v_proj": (width // 8, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
        }
        for n in range(self.layers):
            yield {f"model.layers.{n}.{k}.weight": shape for k, shape in layer.items()}


@dataclass(frozen=True)
class PipelineJob:
    """By default DeepSeek-V3, as transformers lists it, with fp32 weights and AdamW.

    FSDP2 shards a stage over its ranks. The fused experts are first divided among up to
    eight of them, and then sharded over the rest, as torchtitan does.
    """

    ranks: int
    stages: int
    layers: int = 61
    shrink: int = 1  # divides every width
    tied: bool = False  # whether the output layer is the embedding
    strategy = "pipeline"

    def state(self, rank: int) -> State:
        """What ``rank`` would capture."""
        size = self.ranks // self.stages
        stage, parallel = rank // size, gcd(size, _MOST_EXPERT_PARALLEL)
        members = tuple(range(stage * size, (stage + 1) * size))
        by_expert = tuple(r for n in range(parallel) for r in members[n::parallel])
        groups = list(dict.fromkeys((tuple(range(self.ranks)), members, by_expert)))
        dense = Rule(groups.index(members), ((0, size),))
        sparse = Rule(groups.index(by_expert), ((0, parallel), (0, size // parallel)))
        pieces = []
        for name, shape in self.tensors(stage).items():
            if name.endswith("e_score_correction_bias"):
                tensor = TensorInfo(f"model/{name}", "float32", shape, "buffer")
                pieces.append(Piece(tensor, whole(shape), 0))
            else:
                rule = sparse if ".experts." in name else dense
                region = rule.held(shape, groups[rule.group].index(rank), size)
                pieces += _trained(name, shape, rule, region)
        return State(self.strategy, 1, groups, _COMPONENTS, pieces=pieces)

    def content(self, name: str) -> str:
        """Tensors have equal bytes only if this is equal."""
        return name.replace("lm_head", "model.embed_tokens") if self.tied else name

    def loaders(self) -> dict[str, PipelineJob]:
        found, half = {"load": self}, self.ranks // 2
        for stages in (self.stages, self.stages // 2):
            if stages and not half % stages:
                loader = replace(self, ranks=half, stages=stages)
                found[f"load_on_half_the_ranks_in_{stages}_stages"] = loader
        return found

    def checked_ranks(self) -> list[int]:
        """The ranks whose load is planned: each stage's ends, and two in between."""
        size = self.ranks // self.stages
        places = sorted({n * (size - 1) // 3 for n in range(4)})
        return [stage * size + at for stage in range(self.stages) for at in places]

    def read_ranks(self) -> set[int]:
        return set(range(self.ranks))

    def tensors(self, stage: int) -> dict[str, Shape]:
        """The embedding and the output layer each take a layer's place in a stage."""
        table, width = 129_280, 7168
        units = [
            {"model.embed_tokens.weight": (table, width)},
            *(_deepseek_layer(number, width) for number in range(self.layers)),
            {"model.norm.weight": (width,), "lm_head.weight": (table, width)},
        ]
        return {
            name: tuple(length // self.shrink for length in shape)
            for number, unit in enumerate(units)
            if number * self.stages // len(units) == stage
            for name, shape in unit.items()
        }


Job = DenseJob | PipelineJob


def _deepseek_layer(number: int, width: int) -> dict[str, Shape]:
    def feed_forward(stem: str, inner: int) -> dict[str, Shape]:
        return {
            f"{stem}.gate_proj.weight": (inner, width),
            f"{stem}.up_proj.weight": (inner, width),
            f"{stem}.down_proj.weight": (width, inner),
        }

    experts, inner = 256, 2048
    sparse = {
        "mlp.experts.gate_up_proj": (experts, 2 * inner, width),
        "mlp.experts.down_proj": (experts, width, inner),
        "mlp.gate.weight": (experts, width),
        "mlp.gate.e_score_correction_bias": (experts,),
        **feed_forward("mlp.shared_experts", inner),
    }
    layer = {
        "self_attn.q_a_proj.weight": (1536, width),
        "self_attn.q_a_layernorm.weight": (1536,),
        "self_attn.q_b_proj.weight": (24_576, 1536),
        "self_attn.kv_a_proj_with_mqa.weight": (576, width),
        "self_attn.kv_a_layernorm.weight": (512,),
        "self_attn.kv_b_proj.weight": (32_768, 512),
        "self_attn.o_proj.weight": (width, 16_384),
        **(feed_forward("mlp", 18_432) if number < 3 else sparse),
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
    }
    return {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}


def _trained(
    name: str, shape: Shape, rule: Rule, region: Region, scattered: bool = False
) -> Iterator[Piece]:
    """Yield a weight and its AdamW state, all in source 0.

    If ``scattered``, as under FSDP1, only the ranks that hold some of it have state.
    """
    yield Piece(
        TensorInfo(f"model/{name}", "float32", shape, "weight", rule), region, 0
    )
    if scattered and not region.numel:
        return
    flags = {"scattered": scattered, "announces": scattered and not region.start}
    stem = f"optimizer/model/{name}"
    for key in ("exp_avg", "exp_avg_sq"):
        tensor = TensorInfo(f"{stem}/{key}", "float32", shape, "moment", rule)
        yield Piece(tensor, region, 0, **flags)
    tensor = TensorInfo(f"{stem}/step", "float32", (), "counter")
    yield Piece(tensor, whole(()), 0, **flags)
