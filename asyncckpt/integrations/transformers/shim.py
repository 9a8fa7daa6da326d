"""The class that stands between ``Trainer`` and all of its subclasses.

An override's call of ``super()`` ends here, where ``Trainer`` would write or read its
own files. So overrides run as ever, on whichever side of the mixin they stand.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from transformers import Trainer

from asyncckpt.integrations.transformers.generators import kept_in_step
from asyncckpt.integrations.transformers.overrides import overriders

if TYPE_CHECKING:
    from asyncckpt.integrations.transformers.best_model import BestModel
    from asyncckpt.integrations.transformers.plain_place import PlainPlace
    from asyncckpt.integrations.transformers.resume import Resume
    from asyncckpt.integrations.transformers.saver import Saver


def put_before_trainer(cls: type) -> None:
    """Put ``TrainerShim`` just before ``Trainer`` in the order of ``cls``."""
    order = cls.__mro__
    if Trainer not in order or order[order.index(Trainer) - 1] is TrainerShim:
        return
    bases = [base for base in cls.__bases__ if base is not TrainerShim]
    last = max(n for n, base in enumerate(bases) if issubclass(base, Trainer))
    bases.insert(last + (bases[last] is not Trainer), TrainerShim)
    cls.__bases__ = tuple(bases)


class TrainerShim(Trainer):  # type: ignore[misc]
    _async_saver: Saver
    _async_resume: Resume | None
    _async_plain: PlainPlace | None
    _async_best: BestModel | None
    __is_building = __was_sharded_at_load = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__is_building = True
        try:
            super().__init__(*args, **kwargs)
        finally:
            self.__is_building = False

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """Whether ``from_pretrained(distributed_config=...)`` sharded the model.

        ``Trainer.__init__`` asks twice: to leave such a model on its devices, and then
        to refuse checkpoints, which it could not resume. The second time it is told no.
        """
        is_placed = "model_wrapped" in vars(self)
        return self.__was_sharded_at_load and not (self.__is_building and is_placed)

    @is_distributed_loading_by_transformers.setter
    def is_distributed_loading_by_transformers(self, value: bool) -> None:
        self.__was_sharded_at_load = value

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._async_saver.save()

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False
    ) -> None:
        # An override of `_save` needs Trainer to call it, with the gathered weights.
        saver = self._async_saver
        if (
            overriders(self, "_save")
            or not saver.replaces(output_dir)
            or saver.has_other_weights(None)
        ):
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        saver = self._async_saver
        if not saver.replaces(output_dir) or saver.has_other_weights(state_dict):
            super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.__unless_replaced(super()._save_optimizer_and_scheduler, output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        self.__unless_replaced(super()._save_scaler, output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        self.__unless_replaced(super()._save_rng_state, output_dir)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        resume = self.__resume_from(resume_from_checkpoint)
        prepared = super()._prepare_for_training(
            max_steps, train_dataloader, None if resume else resume_from_checkpoint
        )
        self._async_checkpoints.attach()
        if resume:
            resume.restore()
            for name in ("optimizer", "lr_scheduler"):  # an override may replace them
                setattr(self.callback_handler, name, getattr(self, name))
        return prepared

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: Any = None
    ) -> None:
        best = self._async_best
        if resume := self.__resume_from(resume_from_checkpoint):
            resume.load_weights()
        elif best and best.is_ours(resume_from_checkpoint):
            best.load()
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if resume := self.__resume_from(checkpoint):
            resume.load_all()
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if resume := self.__resume_from(checkpoint):
            resume.load_rng()
        else:
            plain = self._async_plain
            with kept_in_step(plain.ranks if plain else None, self.args.world_size):
                super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        best = self._async_best
        if best and best.is_ours(self.state.best_model_checkpoint):
            best.load()
        else:
            super()._load_best_model()

    def __unless_replaced(self, write: Any, folder: str) -> None:
        if not self._async_saver.replaces(folder):
            write(folder)

    def __resume_from(self, folder: str | None) -> Resume | None:
        resume = self._async_resume
        is_ours = resume and folder and os.path.normpath(folder) == resume.folder
        return resume if is_ours else None
