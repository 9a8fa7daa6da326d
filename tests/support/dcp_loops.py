"""The wrappers that loops written for torch.distributed.checkpoint have."""

from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

_FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


class AppState(Stateful):
    """One model and its optimizer, under two keys."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )


class Models(Stateful):
    """A rank's stages in one flat dict."""

    def __init__(self, stages):
        self.stages = stages

    def state_dict(self):
        return {k: v for m in self.stages for k, v in get_model_state_dict(m).items()}

    def load_state_dict(self, state):
        for stage in self.stages:
            set_model_state_dict(stage, state, options=StateDictOptions(strict=False))


class Optimizers(Optimizer, Stateful):
    """A rank's optimizers in one flat dict, passing for one as torchtitan's do."""

    def __init__(self, stages, optimizers):
        self.stages, self.optimizers = stages, optimizers
        super().__init__([p for stage in stages for p in stage.parameters()], {})

    def state_dict(self):
        pairs = zip(self.stages, self.optimizers, strict=True)
        states = (get_optimizer_state_dict(*pair, options=_FLAT) for pair in pairs)
        return {key: value for state in states for key, value in state.items()}

    def load_state_dict(self, state):
        for pair in zip(self.stages, self.optimizers, strict=True):
            set_optimizer_state_dict(*pair, state, options=_FLAT)
