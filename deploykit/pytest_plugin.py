"""Gives users' own tests `deploykit_session`: a session on a device, for each profile."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from deploykit.workflows.profile_session import ProfileSession


def pytest_addoption(parser: pytest.Parser) -> None:
    description = "the profiles on which tests that take deploykit_session run"
    parser.addini("deploykit_profiles", description, "args", ["armeb"])
    parser.addoption("--deploykit-profile", action="append", metavar="P", help=description)
    parser.addoption(
        "--deploykit-device", action="append", metavar="D", help="as deploykit's --device"
    )


def pytest_configure(config: pytest.Config) -> None:
    devices = config.getoption("deploykit_device") or []
    if len(devices) > 1:
        raise pytest.UsageError(
            f"--deploykit-device takes one value, and is given {len(devices)} times"
        )
    for flag in ("--deploykit-device", "--deploykit-profile"):
        if not all(value.strip() for value in config.getoption(flag) or []):
            raise pytest.UsageError(f"{flag} is blank, as an unset variable leaves it")
    # With nothing to parametrize them, pytest would skip the tests, and pass.
    if not _profiles(config):
        raise pytest.UsageError("deploykit_profiles is blank: name a profile, or remove the key")


def _profiles(config: pytest.Config) -> list[str]:
    return list(config.getoption("deploykit_profile") or config.getini("deploykit_profiles"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "deploykit_profile" in metafunc.fixturenames:
        metafunc.parametrize("deploykit_profile", _profiles(metafunc.config))


@pytest.fixture
def deploykit_session(
    deploykit_profile: str, pytestconfig: pytest.Config
) -> Iterator["ProfileSession"]:
    from deploykit.workflows.profile_session import profile_session

    (device,) = pytestconfig.getoption("deploykit_device") or [None]
    with profile_session(deploykit_profile, device) as session:
        yield session
