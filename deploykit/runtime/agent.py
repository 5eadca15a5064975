"""Cross-builds the agent, or finds it in the cache."""

from collections.abc import Sequence
from pathlib import Path

from deploykit.runtime.objects import build_program, product_path
from deploykit.runtime.patches import PATCHES, Patch
from deploykit.runtime.sources import core_unit, own_unit, runtime_units, tvm_unit
from deploykit.runtime.units import Unit
from deploykit.toolchain.base import Toolchain

AGENT_NAME = "deploykit-agent"


def agent_path(toolchain: Toolchain, patches: Sequence[Patch] = PATCHES) -> Path:
    """Where the agent is once it is built."""
    return product_path(toolchain, _units(toolchain, patches), AGENT_NAME)


def build_agent(toolchain: Toolchain, patches: Sequence[Patch] = PATCHES) -> Path:
    return build_program(toolchain, _units(toolchain, patches), patches, AGENT_NAME, "the agent")


def _units(toolchain: Toolchain, patches: Sequence[Patch]) -> list[Unit]:
    shared = runtime_units(patches, toolchain.is_static)
    own = [own_unit("agent"), core_unit("files", "machine", "crc32")]
    return [*shared, *own, tvm_unit("rpc", patches), tvm_unit("contrib", patches)]
