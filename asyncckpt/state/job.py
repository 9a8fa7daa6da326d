"""The live objects of one rank, as found anew for each save and each load."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from asyncckpt import strategies
from asyncckpt.data import Positions
from asyncckpt.errors import UnsupportedStateError, UsageError, format_truncated
from asyncckpt.format.shards import replica_writers
from asyncckpt.state.held import Held
from asyncckpt.state.launch import is_scheduler
from asyncckpt.state.models import ModelView, place, view_model
from asyncckpt.state.sources import Member, Source
from asyncckpt.strategies.layout import Layout, OptimizerParam, Param
from asyncckpt.strategies.optimizers import (
    OptimizerView,
    slots_of,
)


class Job:
    """A rank's models, optimizers and objects. Building it involves no other rank."""

    @strategies.naming_tested_versions()
    def __init__(
        self, source: Source, positions: Positions, rank: int, ranks: Sequence[int]
    ) -> None:
        if not source.count():
            raise UsageError(
                "The Accelerator has no model, optimizer or registered object yet. "
                "Call accelerator.prepare before save or load."
            )
        self._source = source
        self.device, self.launch = source.device, source.launch
        self.state_pieces = source.state_pieces
        self.layout = Layout(rank, ranks)
        members = source.members()
        self.is_accumulating = members.is_accumulating()
        # The parts of a list each have an entry, under the same name.
        self.models: list[ModelView] = []
        self.optimizers: list[OptimizerView] = []
        self.objects: list[Member] = []
        # the weights that no model owns, by optimizer
        self.foreign: dict[str, list[Param]] = {}
        for member in members.all:
            if member.kind == "model":
                self.models.append(
                    view_model(member.name, member.obj, self.layout, member.part)
                )
            elif member.kind == "optimizer":
                self.add_optimizer(member)
            else:
                self.objects.append(member)
        self.has_parts = any(member.part for member in members.all)
        self.positions = positions
        self.prepared_loaders = source.loaders
        self.data_name = members.free_name("data")
        self.rng_name = members.free_name("rng")

    def again(self) -> Job:
        """Look once more, after a module's own code has replaced tensors."""
        return Job(self._source, self.positions, self.layout.rank, self.layout.ranks)

    def optimizer_of(self, scheduler: Any) -> OptimizerView | None:
        """Return the optimizer whose rates ``scheduler`` sets, if the job has it."""
        obj = scheduler
        while (inner := getattr(obj, "optimizer", obj)) is not obj:
            obj = inner
        return next((view for view in self.optimizers if view.inner is obj), None)

    def unstepped_optimizers(self) -> list[Any]:
        """Those inside objects, whose ``state_dict`` may take a dummy step."""
        objects = (member.obj for member in self.objects if member.kind == "object")
        held = (o for obj in objects for o in Held(obj, self.layout).optimizers)
        return [each for each in held if getattr(each, "state", None) == {}]

    def note_launch(self) -> None:
        """Remember the hyperparameters that the program has set."""
        objects = (member.obj for member in self.objects)
        self.launch.note(
            [view.inner for view in self.optimizers],
            list(filter(is_scheduler, objects)),
        )

    @property
    def params(self) -> list[Param]:
        """Every weight and buffer, and the parameters that only an optimizer has."""
        views, foreign = self.models, self.foreign.values()
        owned = [param for view in views for param in (*view.weights, *view.buffers)]
        return owned + [param for params in foreign for param in params]

    @property
    def optimizer_state(self) -> list[Tensor]:
        states = (
            s for v in self.optimizers for s in getattr(v.inner, "state", {}).values()
        )
        found = (value for s in states if isinstance(s, dict) for value in s.values())
        return [value for value in found if isinstance(value, Tensor)]

    @property
    def named_objects(self) -> list[tuple[str, object]]:
        return [
            *((view.name, view.root) for view in self.models),
            *((view.name, view.inner) for view in self.optimizers),
            *((member.name, member.obj) for member in self.objects),
        ]

    @property
    def registered(self) -> list[str]:
        """The name of each object given to ``register_for_checkpointing``, in order."""
        names = {id(obj): name for name, obj in self.named_objects}
        return [names.get(id(obj), "") for obj in self._source.registered]

    @property
    def roots(self) -> list[object]:
        """The objects that tell this job from another: its models, if it has any."""
        models: list[object] = [view.root for view in self.models]
        return models or [member.obj for member in self.objects]

    @property
    def kinds(self) -> dict[str, str]:
        """The components, in the order in which they load."""
        return {
            **{view.name: "model" for view in self.models},
            **{view.name: "optimizer" for view in self.optimizers},
            **{member.name: member.kind for member in self.objects},
            self.data_name: "data",
            self.rng_name: "rng",  # last, in case another's load draws random numbers
        }

    @property
    def strategy(self) -> str:
        labels = set(self.layout.labels)
        if "replicas" in labels:
            labels.remove("replicas")
            if "TP" not in labels:
                labels = {"HSDP" if label == "FSDP2" else label for label in labels}
        return "+".join(sorted(labels)) or "plain"

    @property
    def tensor_parallel(self) -> int:
        return len(self.layout.twins) or 1

    def add_optimizer(self, member: Member) -> None:
        layout, name = self.layout, member.name
        view: OptimizerView | None
        if member.engine:
            view = member.engine.optimizer_view(layout)
        else:
            view = OptimizerView(member.obj, slots_of(member.obj))
        if view is None:
            return
        view.family = strategies.family_of(view.inner)
        view.name, view.part = name, member.part
        foreign = self.foreign.setdefault(name, [])
        stem = f"{name}/part_{member.part}" if member.part else name
        counts = [0] * len(view.inner.param_groups)
        for slot in view.slots:
            holder = layout.holders.get(identity := id(slot.key))
            if holder is None:
                param = layout.params.get(identity)
                if param is None:
                    where = f"A parameter of {name}"
                    param = place(slot.key, where, layout.unproven, layout)
                    layout.params[identity] = param
                like = param.data if layout.lazy and is_lazy(slot.key) else slot.key
                holder = OptimizerParam([(param, 0)], like)
            view.holders.append(holder)
            if holder.members and holder.members[0][0].leaves is not None:
                view.family = None  # Its state may be of the weight's own class.
            for param, _ in holder.members:
                if not param.name:
                    param.name = f"{stem}/group_{slot.group}/param_{counts[slot.group]}"
                    if param.leaves is not None:
                        raise UnsupportedStateError(
                            f"{param.name} is sparse or a tensor subclass, and belongs "
                            "to no model. Add its module to the source."
                        )
                    foreign.append(param)
                counts[slot.group] += 1
        self.optimizers.append(view)


class PartialLoads:
    """Remembers the objects that a load began to overwrite, and refuses to save them.

    A program often saves on its way out, in a ``finally``. After a load that stopped
    half way, that would commit a mixture of two states as the newest checkpoint.
    """

    def __init__(self) -> None:
        # By identity, so that it holds for every path, but not for a model built anew.
        self._unfinished = weakref.WeakValueDictionary[int, object]()

    @contextmanager
    def overwriting(self, job: Job, only: Collection[str] | None) -> Iterator[None]:
        """Unless the block runs to its end, a save of the loaded objects is refused."""
        objects, kinds = job.named_objects, job.kinds
        for name, obj in objects:
            if only is None or name in only:
                with suppress(TypeError):  # Its class allows no weak reference.
                    self._unfinished[id(obj)] = obj
        yield
        # `only` is how a program goes on without an object that failed to load.
        for name, obj in objects:
            if only is None or name in only or kinds[name] != "model":
                self._unfinished.pop(id(obj), None)

    def refuse_save(self, job: Job) -> None:
        objects = job.named_objects
        if names := {name for name, obj in objects if id(obj) in self._unfinished}:
            raise UsageError(
                "A load was interrupted or failed while it overwrote "
                f"{format_truncated(sorted(names))}, which may now mix two states, so "
                "nothing was saved. Call load again, or restart."
            )


class Fence:
    """A hook that makes each optimizer's step wait for an overlapped copy."""

    def __init__(self, job: Job) -> None:
        owners = {id(s.owner): s.owner for v in job.optimizers for s in v.slots}
        self._optimizers = [weakref.ref(owner) for owner in owners.values()]
        self._hook: Callable[..., None] | None = None

    def install(self, wait: Callable[[], None]) -> None:
        self._hook = lambda *_: wait()
        for ref in self._optimizers:
            if (optimizer := ref()) is not None:
                optimizer.register_step_pre_hook(self._hook)

    def remove(self) -> None:
        """Search for the hooks and remove them. An interrupt can lose a handle."""
        for ref in self._optimizers:
            hooks = getattr(ref(), "_optimizer_step_pre_hooks", {})
            for key in [key for key, hook in hooks.items() if hook is self._hook]:
                del hooks[key]
        self._hook = None


_HEADER_BYTES = 256  # for each tensor, besides its name
_SMALL_STATE_BYTES = 1 << 20  # RNG, counters and the padding of files


def expected_bytes(job: Job) -> int:
    """Estimate the snapshot's size once the optimizers have stepped.

    If that is too low, the first save allocates a buffer of its own.
    """
    copies = [
        (param, 1) for param in job.params if not (param.stored_as or param.duplicate)
    ]
    total, ranks, replicated = 0, len(job.layout.ranks), {False: 0, True: 0}
    for view in job.optimizers:
        for slot, holder in zip(view.slots, view.holders, strict=True):
            if view.family:
                group = view.inner.param_groups[slot.group]
                count = len(view.family.moments_for(group))
                trained = [p for p, _ in holder.members if p.live.requires_grad]
                copies += [(param, count) for param in trained]
                total += len(trained) * _HEADER_BYTES  # for its step count
            else:
                state = slot.owner.state.get(slot.key, {}).values()
                tensors = (value for value in state if isinstance(value, Tensor))
                total += sum(map(strategies.local_bytes, tensors))
    for member in job.objects:
        if member.kind == "object":
            total += _held_bytes(Held(member.obj, job.layout), job.layout)
    for param, count in copies:
        total += count * (len(param.name) + _HEADER_BYTES)
        nbytes = count * param.region.numel * param.data.element_size()
        replicas = param.rule.replicas if param.rule else 1
        if replicas == ranks:
            replicated[param.frozen] += nbytes
        else:
            total += -(-nbytes // replicas)
    for nbytes in replicated.values():
        writers = replica_writers(nbytes, ranks)
        total += -(-nbytes // writers) if job.layout.rank < writers else 0
    return total + total // 500 + _SMALL_STATE_BYTES


def _held_bytes(held: Held, layout: Layout) -> int:
    """Estimate the weights and moments that the job has only inside an object."""
    counts = {param: 1 for module in held.modules for param in module.parameters()}
    for optimizer in held.optimizers:
        family = strategies.family_of(optimizer)
        for group in optimizer.param_groups if family else ():
            assert family
            for param in (param for param in group["params"] if param.requires_grad):
                counts[param] = counts.get(param, 0) + len(family.moments_for(group))
    total = 0
    for param, count in counts.items():
        if id(param) not in layout.params and not is_lazy(param):
            replica = held.replica_of(param)
            sharers = replica.rule.replicas if replica and replica.rule else 1
            total += count * (
                strategies.local_bytes(param) // sharers + 2 * _HEADER_BYTES
            )
    return total
