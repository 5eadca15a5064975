"""Pauses a run after each kernel, to read or replace its results. Nothing else is fetched."""

from collections.abc import Iterator

from deploykit.data.tensors import Tensors
from deploykit.device.runners.base import PausedCall
from deploykit.device.session import LoadedModel, Session


def can_pause(session: Session) -> bool:
    return session.can_pause


def paused_calls(model: LoadedModel, inputs: Tensors) -> Iterator[PausedCall]:
    """Its session must be one that `can_pause`. The model can only be run so afterwards."""
    return model.paused_calls(inputs)
