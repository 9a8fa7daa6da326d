"""What we need to know of a loader, whoever made it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from asyncckpt.data import hub_streams, iterators, settings
from asyncckpt.data.schema import LoaderShape


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_accelerate(thing: Any, *names: str) -> bool:
    # Prepared loaders lie about their __class__, so ask their type.
    module = sys.modules.get("accelerate.data_loader")
    return any(module and issubclass(type(thing), getattr(module, n)) for n in names)


def _length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


class LoaderView:
    """A loader's sampler, dataset and settings, whatever wraps them."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # A wrapper such as tqdm can only be iterated, but its loader has the settings.
        candidates = [loader, *settings.attributes(loader).values()]
        self._front = next((c for c in candidates if isinstance(c, DataLoader)), None)
        self._inner = settings.attributes(self._front).get(
            "base_dataloader", self._front
        )
        self._accelerated = _is_accelerate(
            self._front, "DataLoaderShard", "DataLoaderDispatcher"
        )
        ours = self._front is loader and iterators.supports(self._inner)
        if self._inner is not self._front:
            ours = ours and self._accelerated and not loader.skip_batches

        #: The torch loader whose iterators we make ourselves, if there is one.
        self.base: Any = self._inner if ours else None
        #: accelerate reads one batch ahead, to know which is the last.
        self.looks_ahead = ours and self._accelerated
        self.dispatched = ours and _is_accelerate(loader, "DataLoaderDispatcher")
        #: How many of the base loader's batches make one that is yielded.
        self.group = 1
        if self.dispatched and not (loader.split_batches or loader.submesh_tp):
            self.group = loader.state.num_processes
        self.reads = not self.dispatched or loader.state.process_index == 0
        #: The last batch is filled up with samples of the first.
        self.pads = (
            self.dispatched and not loader._drop_last and loader.state.num_processes > 1
        )
        self.device: torch.device = torch.device(
            (self._accelerated and vars(self._front).get("device")) or "cpu"
        )

    @cached_property
    def loses_samples(self) -> bool:
        """Whether its ``state_dict`` cannot bring back the rest of an epoch."""
        data = self.loader if self._inner is None else self.dataset
        return hub_streams.has_shuffle_buffer(data)

    @property
    def replays(self) -> bool:
        """Whether there is no way into an epoch but to read up to the position."""
        return (
            self.base is not None
            and isinstance(self.loader.dataset, IterableDataset)
            and (self.loses_samples or not hasattr(self.base, "state_dict"))
        )

    def parts(self) -> dict[str, Any]:
        """Name every object that can hold a generator, a seed or an epoch."""
        parts = {"outer": self.loader} if self._front is not self.loader else {}
        if (inner := self._inner) is not None:
            parts |= {"front": self._front} if self._front is not inner else {}
            parts |= {"loader": inner, **self._samplers()}
            parts |= settings.dataset_parts(inner.dataset, inner.collate_fn)
        return parts

    @property
    def dataset(self) -> Any:
        return None if self._inner is None else self._inner.dataset

    def _samplers(self) -> dict[str, Any]:
        outermost = self._inner._index_sampler
        return settings.chain("sampler", outermost, "batch_sampler", "sampler")

    def shape(self) -> LoaderShape:
        world = dist.get_world_size() if _is_distributed() else 1
        shape = LoaderShape(
            kind="opaque",
            sampler="",
            samples=None,
            batches=None,
            batch_size=1,
            split=None,
            world=world,
            workers=0,
            dispatched=self.dispatched,
            in_order=True,
        )
        if (base := self.base) is None:
            shape["samples"] = _length(self.loader)
            if isinstance(self.loader, Sequence):
                shape.update({"kind": "sequence", "batches": shape["samples"]})
            return shape
        dataset, samplers = base.dataset, list(self._samplers().values())
        sizes = (settings.attributes(s).get("batch_size") for s in samplers)
        size = next((n for n in sizes if type(n) is int and n > 0), None)
        split = self.group if self._accelerated else None
        for part in [*samplers, dataset]:
            if _is_accelerate(part, "BatchSamplerShard") and not part.split_batches:
                split = (split or 1) * part.num_processes
            elif _is_accelerate(part, "IterableDatasetShard"):
                split, dataset = part.num_processes, part.dataset
            elif type(n := settings.attributes(part).get("num_replicas")) is int:
                split = (split or 1) * n
        if isinstance(base.dataset, IterableDataset):
            shape["kind"] = "stream"
            if split == 1 and not self.dispatched and world > 1:
                split = None  # Hugging Face datasets shard themselves
        else:
            shape["kind"], shape["sampler"] = "map", type(samplers[0]).__name__
            # A sampler that packs its batches may have to draw them to count them.
            if size or base.batch_sampler is None:
                shape["batches"] = _length(self.loader)
        shape["samples"], shape["split"] = _length(dataset), split
        shape["batch_size"], shape["workers"] = size or 1, base.num_workers
        shape["in_order"] = base.in_order or base.num_workers < 2
        return shape

    def samples_in_batch(self) -> int | None:
        """How many samples all ranks take in one step, if that is certain."""
        shape = self.shape()
        if shape["split"] is None:
            return None
        # A sampler that groups by length has a batch_size of its own, and one that
        # packs its batches has none.
        samplers = map(settings.attributes, self._samplers().values())
        if {own.get("batch_size") for own in samplers} - {None} != {
            shape["batch_size"]
        }:
            return None
        return shape["batch_size"] * shape["split"]

    def data_rank(self) -> int:
        """Which share of the data this rank reads. Tensor-parallel ranks read one."""
        rank = dist.get_rank() if _is_distributed() else 0
        if self.base is None or self.dispatched:
            return rank
        is_whole = self._accelerated and not isinstance(self.dataset, IterableDataset)
        for part in self._samplers().values():
            own = settings.attributes(part)
            if _is_accelerate(part, "BatchSamplerShard"):
                return int(part.process_index) if part.num_processes > 1 else rank
            if type(own.get("num_replicas")) is int and type(own.get("rank")) is int:
                return int(own["rank"]) if not self._accelerated else rank
        return 0 if is_whole else rank

    def set_epoch(self, epoch: int) -> None:
        """Do for any loader what accelerate does for those that it has prepared."""
        if not self._accelerated:
            for role, part in self.parts().items():
                # The dataset that holds a member sets its epoch.
                is_member = role.startswith("member")
                if callable(getattr(type(part), "set_epoch", None)) and not is_member:
                    part.set_epoch(epoch)

    def count_epoch(self) -> None:
        """Do what accelerate does after the last batch."""
        if self.looks_ahead:
            self.loader.iteration += 1

    def enter(self) -> None:
        """Make this accelerate's active loader, whose end synchronises gradients."""
        loader = self.loader
        if self.looks_ahead and loader.gradient_state.active_dataloader is not loader:
            loader.begin()

    def leave(self) -> None:
        if self.looks_ahead:
            with suppress(AttributeError):  # accelerate's singletons were reset
                self.loader.end()

    @contextmanager
    def reading(
        self, open_stream: Callable[[], Iterator[Any]], *, resumed: bool
    ) -> Iterator[None]:
        """Have the prepared loader's next epoch read ``open_stream()``."""
        own = vars(self.loader)
        changes: dict[str, Any] = {"base_dataloader": _StandIn(self, open_stream)}
        if resumed and "rng_types" in own:
            # The generators were synchronised when the epoch began. A rank that has
            # had its last batch would not take part in another broadcast.
            changes["rng_types"] = None
        before = {name: own[name] for name in changes}
        own.update(changes)
        try:
            yield
        finally:
            own.update(before)


class _StandIn:
    """Takes the base loader's place until accelerate has asked for an iterator."""

    def __init__(
        self, view: LoaderView, open_stream: Callable[[], Iterator[Any]]
    ) -> None:
        self._view, self._open_stream = view, open_stream

    def __iter__(self) -> Iterator[Any]:
        self._view.loader.base_dataloader = self._view.base
        return self._open_stream()

    def __len__(self) -> int:
        return len(self._view.base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view.base, name)
