"""Tells from the names in a folder what accelerate or Trainer saved there."""

from __future__ import annotations

import re

from asyncckpt.errors import DamagedCheckpointError, UnsupportedStateError
from asyncckpt.load.sources.files import Files

TRAINER_STATE = "trainer_state.json"
_NUMBER = r"(?:_([0-9]{1,9}))?"
_ACCELERATES_RNG = re.compile(r"random_states_([0-9]{1,9})\.pkl")
_TRAINERS_RNG = re.compile(rf"rng_state{_NUMBER}\.pth")
_WEIGHTS = re.compile(rf"model{_NUMBER}\.safetensors|pytorch_model{_NUMBER}\.bin")
_FSDP = re.compile(rf"pytorch_model_fsdp{_NUMBER}(?:\.bin)?")
_ENGINE = re.compile(rf"pytorch_model{_NUMBER}")
_TRAINERS_ENGINE = re.compile(r"global_step[0-9]+")
_OPTIMIZER = re.compile(rf"optimizer{_NUMBER}\.bin|optimizer_([0-9]{{1,9}})")
_SCHEDULER = re.compile(rf"scheduler{_NUMBER}\.bin")
_REGISTERED = re.compile(r"custom_checkpoint_([0-9]{1,9})\.pkl")
_LOADER = re.compile(rf"(?:sampler|dl_state_dict){_NUMBER}\.bin")
_BY_RANK = re.compile(
    rf"(?:pytorch_model_fsdp|optimizer){_NUMBER}_rank[0-9]+\.bin"
    r"|rank[0-9]+-of-[0-9]+-optimizer\.pt"
)
# Trainer's output_dir, or a model on the Hub, may hold a trainer_state.json too.
_OF_A_RUN = re.compile(r"checkpoint-[0-9]+|(?:all|train)_results\.json")


def recognises(files: Files) -> bool:
    signs = (_ACCELERATES_RNG, _FSDP, _OPTIMIZER, _SCHEDULER, _REGISTERED, _BY_RANK)
    return _is_trainers(files) or any(_matching(files, sign) for sign in signs)


def _is_trainers(files: Files) -> bool:
    if _matching(files, _ACCELERATES_RNG):
        return False
    has_state = any(map(files.has_file, ("optimizer.pt", "scheduler.pt")))
    if files.has_file(TRAINER_STATE):
        has_state = has_state or bool(_matching(files, _TRAINERS_ENGINE))
        if has_state or not _matching(files, _OF_A_RUN):
            return True
    is_numbered = bool(re.fullmatch(r"checkpoint-[0-9]+", files.name))
    return bool(_matching(files, _TRAINERS_RNG)) or (
        files.has_file("training_args.bin") and (has_state or is_numbered)
    )


def _matching(files: Files, pattern: re.Pattern[str]) -> list[tuple[int, str]]:
    """Return the names that match, each after its number, which is 0 if it has none."""
    matches = filter(None, map(pattern.fullmatch, files.entries))
    return sorted((int(next(filter(None, m.groups()), 0)), m[0]) for m in matches)


class AccelerateFiles:
    """Each list holds names in the folder, in the order of the saved objects."""

    def __init__(self, files: Files) -> None:
        self.files, self.is_trainer = files, _is_trainers(files)
        if by_rank := _matching(files, _BY_RANK):
            raise UnsupportedStateError(
                f"{files.path(by_rank[0][1])} holds one rank's objects of FSDP, which "
                "only the same layout can put together. Resume it there, and save it "
                "again with asyncckpt or as a SHARDED_STATE_DICT."
            )
        self.fsdp = self._series(_matching(files, _FSDP))
        engines = [e for e in _matching(files, _ENGINE) if files.has_folder(e[1])]
        optimizers = _matching(files, _OPTIMIZER)
        schedulers = _matching(files, _SCHEDULER)
        if self.is_trainer:
            engines += self._trainers_engine()
            optimizers += [(0, n) for n in ["optimizer.pt"] if files.has_file(n)]
            schedulers += [(0, n) for n in ["scheduler.pt"] if files.has_file(n)]
        self.engines = self._series(engines)
        self.optimizers = self._series(optimizers)
        self.schedulers = self._series(schedulers)
        self.registered = self._series(_matching(files, _REGISTERED))
        self.scalers = list(filter(files.has_file, ["scaler.pt"]))
        self.loaders = [name for _, name in _matching(files, _LOADER)]
        self.plain_models = max(
            (n + 1 for n, _ in _matching(files, _WEIGHTS)), default=0
        )
        if self.engines and (others := [*self.fsdp, *self.optimizers]):
            raise self._two_saves(self.engines[0], others[0])
        if self.fsdp and self.optimizers:
            weights, optimizer = self.fsdp[0], self.optimizers[0]
            if files.has_folder(weights) != files.has_folder(optimizer):
                raise self._two_saves(weights, optimizer)
        found = _matching(files, _TRAINERS_RNG if self.is_trainer else _ACCELERATES_RNG)
        self.generators = self._by_number(found)
        self.world_size = max(self.generators, default=0) + 1
        if self.generators.get(0) == "rng_state_0.pth":  # One rank's has no number.
            self.world_size = max(self.world_size, 2)

    def generators_name(self, rank: int) -> str:
        name = (
            f"rng_state_{rank}.pth" if self.is_trainer else f"random_states_{rank}.pkl"
        )
        return self.generators.get(rank, name)

    def optimizer_name(self) -> str:
        """Return what the first optimizer's file or folder would be called."""
        if self.is_trainer and self.files.has_file("latest"):
            return self.files.tag()
        if self.fsdp and self.files.has_folder(self.fsdp[0]):
            return "optimizer_0"
        return "optimizer.pt" if self.is_trainer and not self.fsdp else "optimizer.bin"

    def _trainers_engine(self) -> list[tuple[int, str]]:
        tags = _matching(self.files, _TRAINERS_ENGINE)
        tags = [tag for tag in tags if self.files.has_folder(tag[1])]
        if tags and self.files.has_file("latest"):
            return [(0, self.files.tag())]
        return tags

    def _by_number(self, found: list[tuple[int, str]]) -> dict[int, str]:
        names: dict[int, str] = {}
        for number, name in found:
            if names.setdefault(number, name) != name:
                raise self._two_saves(names[number], name)
        return names

    def _series(self, found: list[tuple[int, str]]) -> list[str]:
        names = self._by_number(found)
        for expected, (number, name) in enumerate(sorted(names.items())):
            if number != expected:
                has_zero = self.files.has_folder(name) and not _ENGINE.fullmatch(name)
                has_number = expected or has_zero or _REGISTERED.fullmatch(name)
                lost = re.sub(r"_[0-9]+", f"_{expected}" if has_number else "", name)
                raise DamagedCheckpointError(f"{self.files.path(lost)} is missing")
        return [names[number] for number in range(len(names))]

    def _two_saves(self, one: str, other: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"{self.files.path(one)} and {self.files.path(other)} are from two "
            "different saves, since no save writes both. Move the older one away"
        )
