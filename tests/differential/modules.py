"""Layers, hooks and objects whose state is more than their tensors."""

import copy

import torch
from torch import nn
from torch.ao import quantization
from torch.nn import utils
from torch.nn.utils import parametrizations, prune

WIDTH = 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Derives(nn.Linear):
    """Keeps the inverse of a buffer, and renews it as ``how`` says."""

    def __init__(self, how=None):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("spread", torch.rand(WIDTH) + 0.5)
        self.register_buffer("inverse", 1 / self.spread, persistent=False)
        if how == "pre-hook":
            self.register_load_state_dict_pre_hook(_renew_from_state)
        elif how == "post-hook":
            self.register_load_state_dict_post_hook(lambda module, _: module.renew())

    def renew(self):
        self.inverse = 1 / self.spread

    def forward(self, x):
        return super().forward(x * self.inverse)


def _renew_from_state(module, state, prefix, *_):
    module.inverse = 1 / state[prefix + "spread"]


class DerivesInItsMethod(Derives):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.renew()


class Counting(nn.Linear):
    """Its output depends on a number that is no tensor."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / (1 + self.calls / 10)


class CountsInExtraState(Counting):
    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class CountsInItsMethods(Counting):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "calls"] = torch.tensor(self.calls)

    def _load_from_state_dict(self, state, prefix, *args):
        self.calls = int(state.pop(prefix + "calls"))
        super()._load_from_state_dict(state, prefix, *args)


def counts_in_hooks():
    def write(module, state, prefix, _):
        state[prefix + "calls"] = module.calls

    def read(module, state, prefix, *_):
        module.calls = state.pop(prefix + "calls")

    layer = Counting()
    layer.register_state_dict_post_hook(write)
    layer.register_load_state_dict_pre_hook(read)
    return layer


def flushes_before_a_save():
    def flush(module, *_):
        module.stored.fill_(module.calls)

    layer = Counting()
    layer.register_buffer("stored", torch.tensor(0))
    layer.register_state_dict_pre_hook(flush)
    layer.register_load_state_dict_post_hook(
        lambda module, _: setattr(module, "calls", int(module.stored))
    )
    return layer


def renamed():
    def write(module, state, prefix, _):
        state[prefix + "kernel"] = state.pop(prefix + "weight")

    def read(module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "kernel")

    layer = linear()
    layer.register_state_dict_post_hook(write)
    layer.register_load_state_dict_pre_hook(read)
    return layer


def stored_as(convert, convert_back):
    def write(module, state, prefix, _):
        state[prefix + "weight"] = convert(state[prefix + "weight"])

    def read(module, state, prefix, *_):
        state[prefix + "weight"] = convert_back(state[prefix + "weight"])

    layer = linear()
    layer.register_state_dict_post_hook(write)
    layer.register_load_state_dict_pre_hook(read)
    return layer


class Versioned(nn.Linear):
    """Converts a state that it takes for an old one."""

    _version = 3

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 3:
            state[prefix + "bias"] = state[prefix + "bias"] + 1
        super()._load_from_state_dict(state, prefix, metadata, *args)


class Growing(nn.Module):
    """A memory bank, which is longer after each batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, WIDTH))

    def forward(self, x):
        self.bank = torch.cat([self.bank, x.detach()[:1]])
        return x + self.bank.mean(0)

    def _load_from_state_dict(self, state, prefix, *args):
        self.bank = torch.empty_like(state[prefix + "bank"])
        super()._load_from_state_dict(state, prefix, *args)


class Late(nn.Module):
    """Its buffer is None until the first batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.detach().mean(0)
        return x - self.centre

    def _load_from_state_dict(self, state, prefix, *args):
        if prefix + "centre" in state:
            self.centre = state[prefix + "centre"].clone()
        super()._load_from_state_dict(state, prefix, *args)


class OwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(int(torch.randint(99, ())))

    def forward(self, x):
        return x + torch.rand(WIDTH, generator=self.generator) / 10

    def get_extra_state(self):
        return self.generator.get_state()

    def set_extra_state(self, state):
        self.generator.set_state(state)


class Renormed(nn.Embedding):
    """Its forward pass changes the rows that it looks up."""

    def __init__(self):
        super().__init__(20, WIDTH, max_norm=1.0)

    def forward(self, x):
        return x + super().forward(torch.randint(20, x.shape[:1]))


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x)[0]


class LeavesOutItsBase(nn.Sequential):
    """As adapter libraries do, since each launch builds the same base."""

    def __init__(self):
        super().__init__(linear().requires_grad_(False), linear())
        for weight in self[0].parameters():
            weight.copy_(torch.linspace(-1, 1, weight.numel()).view_as(weight))
        self.register_load_state_dict_post_hook(self._forgive)

    def state_dict(self, *args, prefix="", **kwargs):
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        del state[prefix + "0.weight"], state[prefix + "0.bias"]
        return state

    @staticmethod
    def _forgive(module, keys):
        keys.missing_keys.clear()


def observed():
    layer = nn.Sequential(linear())
    layer.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(layer.train())


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, second)


def used_twice():
    layer = DerivesInItsMethod()
    return nn.Sequential(layer, nn.Tanh(), layer)


LAYERS = {
    "linear": linear,
    "dropout": lambda: nn.Dropout(0.2),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "recurrent": Recurrent,
    "tied": tied,
    "used twice": used_twice,
    "max_norm": Renormed,
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "lazy norm": nn.LazyBatchNorm1d,
    "observed": observed,
    "growing": Growing,
    "late": Late,
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral norm": lambda: utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.random_unstructured(linear(), "weight", 0.3),
    "derives in a method": DerivesInItsMethod,
    "derives in a pre-hook": lambda: Derives("pre-hook"),
    "derives in a post-hook": lambda: Derives("post-hook"),
    "extra state": CountsInExtraState,
    "counts in methods": CountsInItsMethods,
    "counts in hooks": counts_in_hooks,
    "flushes": flushes_before_a_save,
    "own generator": OwnGenerator,
    "renamed": renamed,
    "transposed": lambda: stored_as(torch.t, torch.t),
    "negated": lambda: stored_as(torch.neg, torch.neg),
    "as doubles": lambda: stored_as(torch.Tensor.double, torch.Tensor.float),
    "versioned": Versioned,
    "leaves out its base": LeavesOutItsBase,
}


class Tempered(nn.Sequential):
    """A root that sets an attribute from its weights as it loads."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.register_buffer("heat", torch.rand(()) + 0.5)
        self.scale = float(self.heat)

    def forward(self, x):
        return super().forward(x) * self.scale

    def load_state_dict(self, state, strict=True):
        self.scale = float(state["heat"])
        return super().load_state_dict(state, strict)


class Nests(Tempered):
    """A root with a ``state_dict`` of its own form."""

    def state_dict(self, *args, **kwargs):
        return {"inner": super().state_dict(*args, **kwargs), "scale": self.scale}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


def prefixed(*layers):
    """Its hooks rename every key, as a wrapper's do."""

    def move(state, old, new):
        for key in [key for key in state if key.startswith(old)]:
            state[new + key.removeprefix(old)] = state.pop(key)

    root = nn.Sequential(*layers)
    root.register_state_dict_post_hook(lambda _, s, p, m: move(s, p, p + "net."))
    root.register_load_state_dict_pre_hook(lambda _, s, p, *m: move(s, p + "net.", p))
    return root


ROOTS = {
    "plain": nn.Sequential,
    "load_state_dict": Tempered,
    "own form": Nests,
    "prefixed": prefixed,
}


class Holder:
    """A plain object around a model, as pipeline and DCP recipes have."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])


class Remembers(torch.optim.SGD):
    """An optimizer with state beside its groups and moments."""

    updates = 0

    def step(self):
        self.updates += 1
        if self.updates % 3:
            super().step()

    def state_dict(self):
        return {**super().state_dict(), "updates": self.updates}

    def load_state_dict(self, state):
        state = copy.copy(state)
        self.updates = state.pop("updates")
        super().load_state_dict(state)


def counts_in_its_hooks(groups):
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    optimizer.updates = 0

    def count(*_):
        optimizer.updates += 1
        for group in optimizer.param_groups:
            group["weight_decay"] = optimizer.updates / 100

    def read(_, state):
        optimizer.updates = state["updates"]

    optimizer.register_step_pre_hook(count)
    optimizer.register_state_dict_post_hook(
        lambda _, state: {**state, "updates": optimizer.updates}
    )
    optimizer.register_load_state_dict_pre_hook(read)
    return optimizer


def packs_its_moments(groups):
    def negated(_, state):
        moments = {
            key: {name: -value for name, value in entries.items()}
            for key, entries in state["state"].items()
        }
        return {**state, "state": moments}

    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    optimizer.register_state_dict_post_hook(negated)
    optimizer.register_load_state_dict_pre_hook(negated)
    return optimizer
