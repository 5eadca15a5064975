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
    parser.addoption("--deploykit-device", metavar="D", help="as deploykit's --device")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "deploykit_profile" in metafunc.fixturenames:
        config = metafunc.config
        profiles = config.getoption("deploykit_profile") or config.getini("deploykit_profiles")
        metafunc.parametrize("deploykit_profile", profiles)


@pytest.fixture
def deploykit_session(
    deploykit_profile: str, pytestconfig: pytest.Config
) -> Iterator["ProfileSession"]:
    from deploykit.workflows.profile_session import profile_session

    with profile_session(deploykit_profile, pytestconfig.getoption("deploykit_device")) as session:
        yield session
