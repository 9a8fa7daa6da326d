"""Adds golden checkpoints: ``python -m tests.release.make_golden FOLDER``.

Run it once for each released format, and never over an existing folder.
"""

import sys
from collections import Counter, deque
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from asyncckpt import AsyncCheckpointer
from tests.support import strategies
from tests.support.ranks import run_ranks

RECIPES = {
    "ddp": "fp16",
    "fsdp1": "no",
    "fsdp2": "no",
    "zero2": "fp16",
    "zero3": "bf16",
}
RANKS, STEP = 2, 5
METADATA = {"loss": 0.5, "shape": (1, 2), "text": "café"}
HOOK_FILE, HOOK_TEXT = "extra/note.txt", "from a hook"


class Tracker:
    """A registered object."""

    def __init__(self, filled):
        self.state = {}
        if filled:
            self.state = {
                "seen": Counter({3: 2}),
                "recent": deque([1.5, float("inf")], maxlen=4),
                "big": 1 << 80,
                "array": np.arange(3, dtype="int16"),
                "tensor": torch.arange(4, dtype=torch.bfloat16),
            }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def gathered(accelerator, model, optimizer):
    weights = strategies.full_weights(accelerator, model)
    state = strategies.full_optimizer_state(accelerator, model, optimizer)
    return {f"model/{name}": value for name, value in weights.items()} | {
        f"optimizer/model/{name}": value for name, value in state.items()
    }


def what_follows(accelerator, scheduler, batches):
    """The rank's next random numbers and batch, its learning rate and loss scale."""
    wrapper = getattr(accelerator, "deepspeed_engine_wrapped", None)
    engine = wrapper and wrapper.engine
    scaler = accelerator.scaler
    scale = (
        engine.optimizer.loss_scale if engine else scaler.get_scale() if scaler else 1
    )
    found = {
        "batch": next(batches).clone(),
        "random": torch.randint(1 << 30, (4,)),
        "lr": torch.tensor(scheduler.get_last_lr(), dtype=torch.float64),
        "scale": torch.tensor(float(scale)),
    }
    return {f"rank{accelerator.process_index}/{k}": v for k, v in found.items()}


def write_note(models, weights, folder):
    path = Path(folder, HOOK_FILE)
    path.parent.mkdir()
    path.write_text(HOOK_TEXT)


def make(folder, strategy):
    job = strategies.build(strategy, precision=RECIPES[strategy])
    accelerator, model, optimizer, scheduler, loader = job
    accelerator.register_for_checkpointing(Tracker(filled=True))
    accelerator.register_save_state_pre_hook(write_note)
    with AsyncCheckpointer(accelerator, folder / strategy, run_hooks=True) as saver:
        batches = saver.batches(loader)
        for _ in range(STEP):
            strategies.train_step(*job[:4], next(batches))
        saver.save(STEP, metadata=METADATA)
    follows = what_follows(accelerator, scheduler, batches)
    return follows | gathered(accelerator, model, optimizer)


def main(folder):
    folder.mkdir(parents=True)
    for strategy in RECIPES:
        first, second = run_ranks(RANKS, make, folder, strategy)
        tensors = {name: t.contiguous() for name, t in (second | first).items()}
        save_file(tensors, folder / f"{strategy}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
