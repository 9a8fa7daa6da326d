"""One look at everything that a rank holds, made for each save and each load."""

from __future__ import annotations

from collections.abc import Sequence

from torch.nn.parameter import is_lazy

from asyncckpt.errors import UsageError
from asyncckpt.state import zero
from asyncckpt.state.data import Positions
from asyncckpt.state.launch import is_scheduler
from asyncckpt.state.models import ModelView, place, view_model
from asyncckpt.state.optimizers import OptimizerView, slots_of
from asyncckpt.state.params import Holder, Layout, Param
from asyncckpt.state.sources import Member, Source


class Job:
    """Looking changes nothing, and involves no other rank."""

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
        self.layout = Layout(rank, ranks)
        members = source.members()
        self.is_accumulating = members.is_accumulating()
        self.models: dict[str, ModelView] = {}
        self.optimizers: dict[str, OptimizerView] = {}
        self.objects: dict[str, Member] = {}
        self.foreign: dict[str, list[Param]] = {}  # by optimizer: owned by no model
        for name, member in members.named.items():
            if member.kind == "model":
                self.models[name] = view_model(name, member.obj, self.layout)
            elif member.kind == "optimizer":
                self._add_optimizer(name, member)
            else:
                self.objects[name] = member
        self.positions = positions
        self.prepared_loaders = source.loaders
        self.data_name = members.free_name("data")
        self.rng_name = members.free_name("rng")

    def again(self) -> Job:
        """Look once more, after a module's own code has replaced tensors."""
        return Job(self._source, self.positions, self.layout.rank, self.layout.ranks)

    def note_launch(self) -> None:
        """Remember the hyperparameters that the program has set."""
        objects = (member.obj for member in self.objects.values())
        self.launch.note(
            [view.inner for view in self.optimizers.values()],
            list(filter(is_scheduler, objects)),
        )

    @property
    def params(self) -> list[Param]:
        """Every weight and buffer, and the parameters that only an optimizer has."""
        views, foreign = self.models.values(), self.foreign.values()
        owned = [param for view in views for param in (*view.weights, *view.buffers)]
        return owned + [param for params in foreign for param in params]

    @property
    def kinds(self) -> dict[str, str]:
        """The components, in the order in which they load."""
        return {
            **dict.fromkeys(self.models, "model"),
            **dict.fromkeys(self.optimizers, "optimizer"),
            **{name: member.kind for name, member in self.objects.items()},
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

    def _add_optimizer(self, name: str, member: Member) -> None:
        layout = self.layout
        view: OptimizerView | None
        if zero.is_engine(member.obj):
            view = zero.optimizer_view(member.obj, layout)
        else:
            view = OptimizerView(member.obj, slots_of(member.obj))
        if view is None:
            return
        foreign = self.foreign[name] = []
        counts = [0] * len(view.inner.param_groups)
        for slot in view.slots:
            holder = layout.holders.get(id(slot.key))
            if holder is None:
                param = layout.params.get(id(slot.key))
                if param is None:
                    where = f"A parameter of {name}"
                    param = place(slot.key, where, layout.unproven, layout)
                    layout.params[id(slot.key)] = param
                like = param.data if is_lazy(slot.key) else slot.key
                holder = Holder([(param, 0)], like)
            view.holders.append(holder)
            for param, _ in holder.members:
                if not param.name:
                    param.name = f"{name}/group_{slot.group}/param_{counts[slot.group]}"
                    foreign.append(param)
                counts[slot.group] += 1
        self.optimizers[name] = view
