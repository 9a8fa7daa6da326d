"""What the names of the files in a tag folder tell. Nothing here opens one."""

from __future__ import annotations

import re
from collections.abc import Iterable

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.load.sources.archives import Archive
from asyncckpt.load.sources.deepspeed.errors import refusal, two_saves
from asyncckpt.load.sources.files import Files

_NUMBER = r"(\d{1,6})"
_MODEL = re.compile(rf"mp_rank_{_NUMBER}_model_states\.pt")
_MODEL_OF_RANK = re.compile(
    rf"zero_pp_rank_{_NUMBER}_mp_rank_{_NUMBER}_model_states\.pt"
)
_OPTIMIZER = re.compile(
    rf"(bf16_|)zero_pp_rank_{_NUMBER}_mp_rank_{_NUMBER}_?optim_states\.pt"
)
_LAYER = re.compile(rf"layer_{_NUMBER}(-\w+|)-model_states\.pt")
_EXPERT = re.compile(
    rf"layer_{_NUMBER}_expert_{_NUMBER}_mp_rank_{_NUMBER}_model_states\.pt"
)
UNIVERSAL_FOLDER = "zero"


def recognises(files: Files) -> bool:
    patterns = _MODEL, _MODEL_OF_RANK, _OPTIMIZER, _LAYER, _EXPERT
    if any(each.fullmatch(name) for name in files.entries for each in patterns):
        return True
    return files.has_folder(UNIVERSAL_FOLDER) and files.inside(
        UNIVERSAL_FOLDER
    ).has_file("optimizer_state.pt")


class TagFiles:
    """A *stage* is what DeepSpeed calls a model-parallel rank. Most jobs have one."""

    def __init__(self, files: Files) -> None:
        self.files = files
        if files.has_folder("offloaded_tensors"):
            raise refusal("its optimizer offloaded to NVMe")
        shared, own = self._matches(_MODEL), self._matches(_MODEL_OF_RANK)
        self._optimizers = self._matches(_OPTIMIZER)
        self._models = shared + own
        self.is_stage_3 = bool(own)
        self.is_universal = files.has_folder(UNIVERSAL_FOLDER) and not self._optimizers
        self.layers = self._matches(_LAYER)
        self.experts = self._matches(_EXPERT)
        if shared and own:
            raise two_saves(
                files.path(shared[0][0]),
                files.path(own[0][0]),
                "only one of them is of ZeRO-3",
            )
        by_prefix = {found[1]: files.path(found[0]) for found in self._optimizers}
        if len(by_prefix) > 1:
            one, other = by_prefix.values()
            raise two_saves(one, other, "only one of them is of bf16")
        self._prefix = next(iter(by_prefix), "")

    def model_name(self, stage: int, rank: int = 0) -> str:
        prefix = f"zero_pp_rank_{rank}_" if self.is_stage_3 else ""
        return f"{prefix}mp_rank_{stage:02d}_model_states.pt"

    def optimizer_name(self, stage: int, rank: int) -> str:
        return f"{self._prefix}zero_pp_rank_{rank}_mp_rank_{stage:02d}_optim_states.pt"

    def archive(self, name: str) -> Archive:
        return Archive(self.files.storage, self.files.blob(name))

    def expect(self, stages: int, ranks: int, witness: str) -> None:
        """Raise unless just the files of that many are here, as ``witness`` says."""
        models = [
            self.model_name(stage, rank)
            for stage in range(stages)
            for rank in range(ranks if self.is_stage_3 else 1)
        ]
        optimizers = [
            self.optimizer_name(stage, rank)
            for stage in range(0 if self.is_universal else stages)
            for rank in range(ranks)
        ]
        present = (found[0] for found in self._models + self._optimizers)
        self.expect_names(models + optimizers, present, witness)

    def expect_names(
        self, names: list[str], present: Iterable[str], witness: str
    ) -> None:
        for name in names:
            self.files.blob(name)
        if stale := sorted(set(present).difference(names)):
            raise DamagedCheckpointError(
                f"{self.files.path(stale[0])} is not of the save that wrote {witness}, "
                "which had no such file. If an earlier save left it, move it away"
            )

    def _matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return list(filter(None, map(pattern.fullmatch, sorted(self.files.entries))))
