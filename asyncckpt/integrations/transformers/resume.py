"""Resumes through our loader, calling each load method when ``Trainer`` would.

The methods get a private folder. It has ``trainer_state.json``, and links to the files
that subclasses and callbacks wrote.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME

from asyncckpt.integrations.interface import format_truncated, rng
from asyncckpt.integrations.transformers import overrides, trl_state
from asyncckpt.integrations.transformers.checkpoints import Checkpoints, Found
from asyncckpt.integrations.transformers.folders import folder_name, is_extra
from asyncckpt.integrations.transformers.generators import kept_in_step
from asyncckpt.integrations.transformers.overrides import WeightMarks, overriders

_WEIGHTS, _OPTIMIZER, _SCALER, _RNG = overrides.LOAD_METHODS


class Resume:
    """A resume from the checkpoint at ``which``, or else from the run's newest."""

    def __init__(self, trainer: Any, checkpoints: Checkpoints, which: str | None):
        self._trainer, self._checkpoints, self._which = trainer, checkpoints, which
        self.folder = ""
        self.init_state: Callable[[], tuple[int, int]]
        self.epoch = self.skip = 0
        self._found: Found
        self._best: str | None = None  # as the checkpoint names it
        self._weights: WeightMarks | None = None
        self._rng: dict[str, Any] | None = None
        self._is_prepared = self._is_loaded = self._fell_back = False
        self._warned: set[str] = set()

    def __index__(self) -> int:
        # Trainer asks for its first epoch before there is a model to load into, and
        # only the load tells which checkpoint is sound. It needs the number later.
        return self.epoch

    @property
    def plain_ranks(self) -> int | None:
        """How many ranks saved it, if the plain ``Trainer`` did."""
        return self._found.checkpoint.world_size if self._found.is_plain else None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Make ``folder``, which ``Trainer.train`` reads before there is a model."""
        trainer, found = self._trainer, self._checkpoints.peek(self._which)
        with ExitStack() as stack:
            top = stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncckpt-"))
            self.folder = str(Path(top, folder_name(found.checkpoint.step)))
            self._lay_out(found)
            calls = (_WEIGHTS, self._call_weights), (_RNG, self._call_rng)
            for name, around in calls:
                call = partial(around, name)
                stack.enter_context(overrides.intercepted(trainer, name, call))
            asked = trainer.args.resume_from_checkpoint
            if isinstance(asked, str) and asked:  # callbacks find the folder there
                stack.callback(setattr, trainer.args, "resume_from_checkpoint", asked)
                trainer.args.resume_from_checkpoint = self.folder
            yield

    def restore(self) -> None:
        """Load everything, once the model and the optimizer are prepared."""
        trainer = self._trainer
        self._is_prepared, self._is_loaded, self._fell_back = True, False, False
        if trainer.is_fsdp_enabled:
            trainer._load_from_checkpoint(self.folder, trainer.model_wrapped)
        elif trainer.is_distributed_loading_by_transformers:
            trainer._load_from_checkpoint(self.folder)
        elif trainer.is_deepspeed_enabled:
            self.load_all()
        self._call_late_methods()
        if self._fell_back:
            self._read_files_again()
        self._warn_of_losses()

    def load_weights(self) -> None:
        """Stand in for ``Trainer._load_from_checkpoint``.

        The weights come with the rest, unless an override may need them earlier.
        """
        trainer = self._trainer
        if self._is_prepared:
            if overriders(trainer, _WEIGHTS, trl=False):
                self.load_all()
        elif overriders(trainer, _WEIGHTS, _OPTIMIZER, trl=False) and (
            self._found.progress.ran_overrides and not overrides.is_sharded(trainer)
        ):
            self._checkpoints.load_weights_early(self._which)
            self._weights = WeightMarks(trainer.model)

    def load_all(self) -> None:
        """Stand in for ``Trainer._load_optimizer_and_scheduler``."""
        if self._is_loaded:
            return
        self._is_loaded = True
        trainer, checkpoints = self._trainer, self._checkpoints
        weights, self._weights = self._weights, None
        # An override's changes to the weights since their early load are kept.
        changed = weights.changed().values() if weights else ()
        kept = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in changed]
        device, ranks = trainer.args.device, trainer.args.world_size
        at_launch = rng.capture(device)
        with kept_in_step(self._found.checkpoint.world_size, ranks):
            found = checkpoints.load(self._which, self._found)
        # Other code may draw random numbers before training starts.
        self._rng = rng.capture(device)
        if found.is_plain:  # Trainer's skip repeats the first shuffle from the seed.
            rng.restore(at_launch, device)
        if found.checkpoint.path == self._found.checkpoint.path:
            with torch.no_grad():
                for tensor, values in kept:
                    tensor.copy_(values)
        else:
            self._fell_back = True
            self._lay_out(found)
            self.epoch, self.skip = self.init_state()
        best = checkpoints.find_best(found, self._best)
        trainer.state.best_model_checkpoint = best
        trainer.control.should_save = False

    def load_rng(self) -> None:
        """Stand in for ``Trainer._load_rng_state``."""
        state, self._rng = self._rng, None
        if state:
            rng.restore(state, self._trainer.args.device)

    def _lay_out(self, found: Found) -> None:
        self._found, folder = found, Path(self.folder)
        state = found.progress.loaded_state()
        self._best = state.pop("best_model_checkpoint", None)  # Trainer drops a URL
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            path.unlink()
        (folder / TRAINER_STATE_NAME).write_text(json.dumps(state))
        for path in found.files.glob("*"):
            # An override must not load another layout's state over what was fitted.
            is_fitted = found.is_plain and not is_extra(path.name)
            if path.name != TRAINER_STATE_NAME and not is_fitted:
                (folder / path.name).symlink_to(path)

    def _call(self, name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a load method, unless it would find none of the files that it reads."""
        if not self._is_given(args, kwargs):
            return method(*args, **kwargs)
        if self._found.progress.ran_overrides:
            with overrides.warn_if_file_is_missing(
                self._trainer, self.folder, self._warned, name
            ):
                return method(*args, **kwargs)
        return None

    def _call_weights(self, name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Put off the call for a model that is sharded already, as under FSDP.

        Else an override would see unloaded weights, and its changes would be lost.
        """
        is_early = not self._is_prepared and self._is_given(args, kwargs)
        if is_early and self._trainer.is_distributed_loading_by_transformers:
            return None
        return self._call(name, method, *args, **kwargs)

    def _is_given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a load method's arguments name this resume's folder."""
        return self.folder in map(str, (*args[:1], *kwargs.values()))

    def _call_rng(self, name: str, method: Any, *args: Any, **kwargs: Any) -> None:
        """Restore the RNG only once, though the mixin and ``Trainer`` both ask."""
        if self._rng:
            self._call(name, method, *args, **kwargs)
            self.load_rng()

    def _call_late_methods(self) -> None:
        trainer = self._trainer
        self._call(_OPTIMIZER, trainer._load_optimizer_and_scheduler, self.folder)
        methods = format_truncated(overriders(trainer, _OPTIMIZER))
        if not (
            self._is_loaded
            or methods in self._warned
            or not self._found.progress.ran_overrides
            or trainer.optimizer.state
        ):
            self._checkpoints.warn(
                "%s did not call super(), but the optimizer and the schedule were "
                "restored. To start them afresh, reset them after calling it.",
                methods,
            )
        self.load_all()
        self._call(_SCALER, trainer._load_scaler, self.folder)

    def _read_files_again(self) -> None:
        trainer = self._trainer
        early = (_WEIGHTS, _OPTIMIZER, "_inner_training_loop")
        if methods := overriders(trainer, *early, trl=False):
            path = self._found.checkpoint.path
            self._checkpoints.warn(
                "%s first got the files of a checkpoint that was then passed over. If "
                "that matters, start again with resume_from_checkpoint=%r.",
                format_truncated(methods),
                path,
            )
            if not trainer.is_deepspeed_enabled:
                trainer._load_from_checkpoint(self.folder)
            self._call_late_methods()

    def _warn_of_losses(self) -> None:
        trainer, warn = self._trainer, self._checkpoints.warn
        # TRL's overrides restore nothing else.
        trl = getattr(trainer, "use_adaptive_entropy", False)
        methods = overriders(trainer, *overrides.LOAD_METHODS, trl=trl)
        if methods and not self._found.progress.ran_overrides:
            warn(
                "%s was saved without the trainer's own save methods, so %s was not "
                "called, and what it restores starts afresh.",
                self._found.checkpoint.path,
                format_truncated(methods),
            )
        if callbacks := trl_state.forgetful_callbacks(trainer):
            warn(
                "%s keeps its average outside the checkpoint, so that starts afresh.",
                format_truncated(callbacks),
            )
