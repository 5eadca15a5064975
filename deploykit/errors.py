"""Every error that deploykit raises on purpose, with its exit status."""

import difflib
from collections.abc import Iterable

CHECK_FAILED = 1


class DeploykitError(Exception):
    """Says what happened and where. `hint` says what to try."""

    exit_status = 3
    device_lost = False
    """Whether the device went away or was killed, so that another might do."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class InputError(DeploykitError):
    """The user's input is wrong or unsupported."""

    exit_status = 2


class Unsupported(InputError):
    """The compiler refuses a node, on purpose. The message continues "cannot compile the node:"."""


class ToolError(DeploykitError):
    """A compiler, linker or emulator is missing or failed."""


class DeviceError(DeploykitError):
    """A device, or the link to it, failed."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint that offers the nearest known name, or lists them."""
    by_folded = {choice.casefold(): choice for choice in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded)
    # The commonest slip is to swap two letters.
    nearest.sort(key=lambda choice: sorted(choice) != sorted(name.casefold()))
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    choices = sorted(by_folded.values())
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}."
