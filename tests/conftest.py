import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import DIGITS
from hypothesis import HealthCheck, settings

import deploykit
from deploykit.cli.main import app

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["host", "armeb"], scope="session")
def profile(request):
    return request.param


@pytest.fixture(scope="session")
def digits_bundle(tmp_path_factory):
    """For armeb. Copy it before changing it."""
    output = tmp_path_factory.mktemp("bundle") / "digits"
    return deploykit.build(DIGITS, profile="armeb", output=output).bundle


@pytest.fixture
def shared_model():
    """Finds a file in the optional folder of outside models."""

    def find(name):
        folder = os.environ.get("DEPLOYKIT_TEST_MODELS")
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"DEPLOYKIT_TEST_MODELS has no {name}")
        return Path(folder) / name

    return find


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process, which saves importing TVM each time."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        handlers = [signal.getsignal(number) for number in numbers]
        capfd.readouterr()
        try:
            with pytest.raises(SystemExit) as exited:
                app([str(argument) for argument in arguments], prog_name="deploykit")
        finally:
            for number, handler in zip(numbers, handlers, strict=True):
                signal.signal(number, handler)
        outcome = Outcome(exited.value.code or 0, *capfd.readouterr())
        assert "Traceback" not in outcome.err
        assert "internal error" not in outcome.err
        return outcome

    return invoke
