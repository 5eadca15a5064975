"""What it means when a signal ends a program on a device."""

import re

from deploykit.device.link import LinkError

_HINTS = {
    "SIGILL": "The profile asks for instructions that this CPU does not have. "
    "'deploykit probe' writes one that fits.",
    "SIGKILL": "It was killed, probably because the device ran out of memory.",
    "SIGALRM": "It ran, or waited for a request, past its time limit. Raise --timeout.",
    "SIGSEGV": "It touched memory that is not its own.",
    "SIGBUS": "It probably made an unaligned access, which this CPU cannot. If the bundle is from "
    "an earlier release of deploykit, build it again.",
    "SIGFPE": "The model divided an integer by zero.",
}
# Those whose numbers are the same on every architecture.
_SIGNALS = {4: "SIGILL", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV"}


def hint_for(signal: str, printed: str) -> str | None:
    if re.search(r"^qemu-\w+: .*Assertion", printed, re.M):
        return "The emulator itself failed. Name a newer QEMU as the profile's emulator.program."
    return _HINTS.get(signal)


def crash_of(program: str, signal: int) -> LinkError | None:
    """For a program with no supervisor to report it. None if the number is no such signal."""
    if signal not in _SIGNALS:
        return None
    name = _SIGNALS[signal]
    crash = LinkError(f"{program} crashed: {name}", _HINTS[name])
    crash.device_lost = name == "SIGKILL"
    return crash
