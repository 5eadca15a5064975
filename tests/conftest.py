import gc
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from boards import running_board
from helpers import DIGITS, compile_library, model_of, normal, saved
from hypothesis import HealthCheck, settings

import deploykit
from deploykit.cli.main import main
from deploykit.support.cache import cache_root
from deploykit.support.signals import STOP_SIGNALS

# For tests that import ONNX Runtime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Tests share their cores, so idle workers should soon sleep.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "1000")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A worker takes one file at a time. These come first, so that quick ones are left to fill the end.
SLOWEST_FIRST = ["real_kernels", "test_docs.py", "targets", "shipping", "compiler", "workflows"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def rank(item):
        part = os.path.relpath(item.path, Path(__file__).parent).partition("/")[0]
        return SLOWEST_FIRST.index(part) if part in SLOWEST_FIRST else len(SLOWEST_FIRST)

    items.sort(key=rank)
    # All that has been imported stays, so no collection need search it again.
    gc.freeze()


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
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)

    def invoke(*arguments):
        handlers = [signal.getsignal(number) for number in STOP_SIGNALS]
        capfd.readouterr()
        try:
            with pytest.raises(SystemExit) as exited:
                main([str(argument) for argument in arguments])
        finally:
            for number, handler in zip(STOP_SIGNALS, handlers, strict=True):
                signal.signal(number, handler)
        outcome = Outcome(exited.value.code or 0, *capfd.readouterr())
        assert "Traceback" not in outcome.err
        assert "internal error" not in outcome.err
        return outcome

    return invoke


@pytest.fixture
def board(tmp_path, home):
    with running_board(tmp_path / "board") as running:
        yield running


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Keeps the user's own SSH files and agent out of a test."""
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(cache_root()))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for variable in ("SSH_AUTH_SOCK", "DEPLOYKIT_SSH_PASSWORD", "DEPLOYKIT_PROJECT"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "home/.ssh").mkdir(parents=True)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def host_bundle(tmp_path_factory):
    output = tmp_path_factory.mktemp("bundle") / "digits"
    return deploykit.build(DIGITS, profile="host", output=output).bundle


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory):
    """For host, and for tests that any model suits. Its host twin is quick to compile."""
    folder = tmp_path_factory.mktemp("tiny")
    model = model_of("y = Mul(x, w)", {"x": normal(4)}, w=normal(4, seed=1))
    path = saved(model, folder / "tiny.onnx")
    return deploykit.build(path, profile="host", output=folder / "bundle").bundle


@pytest.fixture(scope="session")
def heavy_bundle(tmp_path_factory):
    """For host, with 8 MB of weights."""
    folder = tmp_path_factory.mktemp("heavy")
    model = model_of("y = MatMul(x, w)", {"x": normal(1, 1024)}, w=normal(1024, 2048))
    path = saved(model, folder / "heavy.onnx")
    return deploykit.build(path, profile="host", output=folder / "bundle").bundle


@pytest.fixture(scope="session")
def mischief(tmp_path_factory):
    """A library for host whose functions hang or crash."""
    source = """
        #define EXPORT extern "C" int
        volatile int forever = 1;
        static void say(const char* text, long size) {
          long call = 1;
          asm volatile("syscall" : "+a"(call) : "D"(2), "S"(text), "d"(size) : "rcx", "r11");
        }
        EXPORT __tvm_ffi_hang() { while (forever) {} return 0; }
        EXPORT __tvm_ffi_trap() { say("last words", 10); __builtin_trap(); }
        // With the flag AC, x86 too traps an unaligned access.
        EXPORT __tvm_ffi_misalign() {
          asm volatile("pushf; orl $0x40000, (%%rsp); popf; movl 1(%%rsp), %%eax" ::: "eax");
          return 0;
        }
    """
    folder = tmp_path_factory.mktemp("mischief")
    compile_library("host", folder, source)
    return folder / "library.so"
