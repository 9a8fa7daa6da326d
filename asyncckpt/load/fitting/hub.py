"""transformers' conversions, which have yet to be written."""

from collections.abc import Callable, Collection, Mapping

from asyncckpt.format.conversion import Step
from asyncckpt.format.regions import Shape
from asyncckpt.state.models import ModelView


def convert_keys(
    view: ModelView, shapes: Mapping[str, Shape]
) -> dict[str, Step] | None:
    return None


def may_lack(view: ModelView, present: Collection[str]) -> set[str]:
    return set()


def missing_buffers(view: ModelView) -> Callable[[], None] | None:
    return None
