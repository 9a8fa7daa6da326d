"""A tiny job whose whole state is a function of one number, and what a run holds."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from asyncckpt import AsyncCheckpointer, CheckpointError, list_checkpoints

LONG = os.environ.get("ASYNCCKPT_LONG") == "1"
UNTOUCHED = 999  # a step that no test saves


class Notes:
    def __init__(self):
        self.state = {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Job:
    """With ``hooks`` it has an Accelerator, so build that one inside ``run_ranks``."""

    def __init__(self, *, hooks=False, width=24, **options):
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
        self.model[0].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model[1].parameters())
        self._options = options  # of every checkpointer
        self.has_window = "host_memory" in options
        self.notes, self.hooked, self._hooks = Notes(), None, hooks
        self.source = {
            "model": self.model,
            "optimizer": self.optimizer,
            "notes": self.notes,
        }
        if hooks:
            self._accelerate()
        self._steps = {}
        self.become(UNTOUCHED)

    def checkpointer(self, path, **options):
        options |= self._options
        return AsyncCheckpointer(self.source, path, run_hooks=self._hooks, **options)

    def become(self, step):
        seeds = int(step == UNTOUCHED), step  # the first layer is frozen
        for layer, seed in zip(self.model, seeds, strict=True):
            generator = torch.Generator().manual_seed(seed)
            for weight in layer.parameters():
                weight.data.normal_(generator=generator)
                if weight.requires_grad:
                    weight.grad = torch.randn(weight.shape, generator=generator)
        self.optimizer.state.clear()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.notes.state = {"at": (step, self.rank), "t": torch.full((3,), step)}
        self.hooked = f"step {step} of rank {self.rank}" if self._hooks else None
        self._steps[self._fingerprint()] = step

    def step_held(self):
        """The step whose state it has in every bit, or None for any mixture."""
        return self._steps.get(self._fingerprint())

    def save(self, checkpointer, step, **metadata):
        self.become(step)
        try:
            return checkpointer.save(step, metadata=metadata).result()
        finally:
            checkpointer.wait()

    def run(self, path, steps, **options):
        """Save each of ``steps``, and return their folders."""
        with self.checkpointer(path, **options) as checkpointer:
            return [self.save(checkpointer, step).path for step in steps]

    def load(self, path, which=None, **options):
        """The checkpoint, None or the error. It checks that the state agrees."""
        self.become(UNTOUCHED)
        with self.checkpointer(path, **options) as checkpointer:
            found = outcome_of(checkpointer.load, which)
        assert self.step_held() == getattr(found, "step", UNTOUCHED), found
        return found

    def _fingerprint(self):
        tensors = list(self.model.parameters())
        for weight in self.model[1].parameters():
            tensors += [v for _, v in sorted(self.optimizer.state[weight].items())]
        contents = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
        return contents, repr(self.notes.state), self.hooked

    def _accelerate(self):
        from accelerate import Accelerator

        def write(models, weights, folder):
            Path(folder, "extra").mkdir()
            Path(folder, "extra", "note.txt").write_text(self.hooked)

        def read(models, folder):
            self.hooked = Path(folder, "extra", "note.txt").read_text()

        self.source = accelerator = Accelerator(cpu=True)
        accelerator.prepare(self.model, self.optimizer)
        accelerator.register_for_checkpointing(self.notes)
        accelerator.register_save_state_pre_hook(write)
        accelerator.register_load_state_pre_hook(read)


def outcome_of(function, *args, **kwargs):
    """Any error but ours goes through."""
    try:
        return function(*args, **kwargs)
    except CheckpointError as error:
        return error


def whole_steps(path, **options):
    """The steps of a run's checkpoints, each of which must be sound."""
    checkpoints = list_checkpoints(path, **options)
    for checkpoint in checkpoints:
        checkpoint.verify()
    return [checkpoint.step for checkpoint in checkpoints]


def contents_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def copy_run(source, target):
    """A process knows nothing about a new path, so a copy stands for a restart."""
    on_rank_0(shutil.copytree, source, target, symlinks=True)
    return target


def on_rank_0(function, *args, **kwargs):
    from_all(None)
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    return from_all(function(*args, **kwargs) if is_first else None)[0]


def from_all(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
