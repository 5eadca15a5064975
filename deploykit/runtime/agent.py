"""Cross-builds the agent, or finds it in the cache."""

from collections.abc import Sequence
from pathlib import Path

from deploykit.runtime.objects import Unit, build_program, own_files, product_path
from deploykit.runtime.patches import PATCHES, Patch
from deploykit.runtime.sources import TVM_UNITS
from deploykit.toolchain.base import Toolchain

AGENT_NAME = "deploykit-agent"


def agent_path(toolchain: Toolchain, patches: Sequence[Patch] = PATCHES) -> Path:
    """Where the agent is once it is built."""
    return product_path(toolchain, _units(), patches, AGENT_NAME)


def build_agent(toolchain: Toolchain, patches: Sequence[Patch] = PATCHES) -> Path:
    return build_program(toolchain, _units(), patches, AGENT_NAME)


def _units() -> list[Unit]:
    return [*TVM_UNITS, *own_files("agent", "formats", "loader")]
