"""What the cache holds, as plain text."""

from deploykit.report import layout
from deploykit.workflows.cache import CacheResult

_MEANINGS = {
    "products": "agents, runners and the SDK's libraries",
    "objects": "compiled parts of those",
    "models": "what was compiled for bundles",
    "zig": "C libraries that zig built",
    "llvm": "lists of CPUs and features",
    "weights": "copies kept for emulated devices",
    "reproducers": "small models that show a fault",
    "scratch": "the compiler's temporary files",
}


def cache_text(result: CacheResult) -> str:
    if not result.contents:
        return f"{result.folder} is empty."
    rows = [("target", "kind", "entries", "size", "")]
    for use in result.contents:
        target, size = use.target or "any", layout.size(use.bytes)
        rows.append((target, use.kind, str(use.entries), size, _MEANINGS[use.kind]))
    return layout.lines(
        *layout.table(rows),
        f"{result.folder} holds {layout.size(result.bytes)}.",
        "'deploykit cache prune --max 200M' or 'deploykit cache clear' gives the space back.",
    )


def freed_text(result: CacheResult) -> str:
    freed, left = layout.size(result.freed_bytes or 0), layout.size(result.bytes)
    text = f"Freed {freed}. {result.folder} holds {left}."
    if result.in_use_bytes:
        text += f" Running commands still need {layout.size(result.in_use_bytes)} of that."
    return text
