"""Cross-builds the agent, or finds it in the cache."""

from collections.abc import Sequence
from pathlib import Path

from deploykit.runtime.objects import Unit, build_objects, link_flags, object_path, own_files
from deploykit.runtime.patches import PATCHES, Patch
from deploykit.runtime.sources import TVM_UNITS
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.processes import run_commands
from deploykit.toolchain.base import Arguments, Toolchain
from deploykit.toolchain.checks import check_artefact

AGENT_NAME = "deploykit-agent"


def agent_path(toolchain: Toolchain, patches: Sequence[Patch] = PATCHES) -> Path:
    """Where the agent is once it is built."""
    objects = [object_path(toolchain, unit, patches).parent.name for unit in _units()]
    key = content_key(objects, link_flags(toolchain))
    return cache_path("agents", f"{toolchain.profile.architecture.name}-{key}", AGENT_NAME)


def build_agent(toolchain: Toolchain, patches: Sequence[Patch] = PATCHES) -> Path:
    def link(scratch: Path) -> Path:
        objects, agent = build_objects(toolchain, _units(), patches, scratch), scratch / AGENT_NAME
        arguments: Arguments = [*objects, *link_flags(toolchain), "-o", agent]
        run_commands([toolchain.cxx("linking the agent", arguments)])
        check_artefact(agent, toolchain)
        return agent

    return ensure_cached(agent_path(toolchain, patches), link)


def _units() -> list[Unit]:
    return [*TVM_UNITS, *own_files("agent", "loader")]
