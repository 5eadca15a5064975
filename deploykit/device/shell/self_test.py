"""Tries a profile's instructions on a board, since what a kernel says of its CPU can be wrong."""

from collections.abc import Sequence

from deploykit.device.fit import misfit
from deploykit.device.shell.base import Shell
from deploykit.device.shell.placement import place_agent
from deploykit.profile.schema import Profile
from deploykit.runtime.self_test import build_self_test

# Not by exec: a shell turns a signal into a status, which every SSH server passes on.
_RUN = 'ulimit -c 0; "$@"; exit $?'


def run_self_test(
    shell: Shell, profile: Profile, folder: str | None, launcher: Sequence[str]
) -> None:
    path = place_agent(shell, build_self_test(profile), folder, launcher, "self-test")
    finished = shell.run(_RUN, *launcher, path)
    if finished.status == 0:
        return
    lines = finished.output.decode(errors="replace").splitlines()
    if not lines:
        cause = f"the self-test ended with status {finished.status}. {finished.errors}".strip()
        raise misfit(profile, shell.name, cause)
    core, _, needed = lines[-1].partition(" ")
    raise misfit(profile, shell.name, f"its core {core} cannot run {needed}")
