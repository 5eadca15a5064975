"""Tries a board's CPU, and its kernel if that is old, since what they say can be wrong."""

from collections.abc import Sequence

from deploykit.device.fit import misfit
from deploykit.device.shell.base import Shell
from deploykit.device.shell.facts import collect_facts
from deploykit.device.shell.placement import place_agent
from deploykit.errors import DeviceError, InputError
from deploykit.profile.limits import has_nan2008_programs
from deploykit.profile.schema import Profile
from deploykit.runtime.self_test import build_self_test

# Not by exec: a shell turns a signal into a status, which every SSH server passes on.
_RUN = 'ulimit -c 0; "$@"; exit $?'
# The oldest that musl promises to work on.
_TRUSTED_KERNEL = (2, 6, 39)
_NAN2008_HINT = (
    "Its programs encode NaN as IEEE 754-2008 does. Its kernel runs those of the older kind, "
    "as ours are, if it is booted with ieee754=relaxed."
)


def run_self_test(
    shell: Shell, profile: Profile, folder: str | None, launcher: Sequence[str]
) -> None:
    facts = collect_facts(shell)
    is_old = bool(facts.kernel_version) and facts.kernel_version < _TRUSTED_KERNEL
    program = build_self_test(profile, tries_kernel=is_old)
    try:
        path = place_agent(shell, program, folder, launcher, "self-test")
    except DeviceError as error:
        if has_nan2008_programs(facts) and "does not run" in error.message:
            error.hint = _NAN2008_HINT
        raise
    finished = shell.run(_RUN, *launcher, path)
    if finished.status == 0:
        return
    lines = finished.output.decode(errors="replace").splitlines()
    if not lines:
        cause = f"the self-test ended with status {finished.status}. {finished.errors}".strip()
        raise misfit(profile, shell.name, cause)
    part, _, needed = lines[-1].partition(" ")
    if part == "kernel":
        raise InputError(
            f"{shell.name} runs Linux {facts.kernel}, which fails the self-test of {needed}",
            "It needs a kernel that is configured with that, or a newer one.",
        )
    raise misfit(profile, shell.name, f"its core {part} cannot run {needed}")
