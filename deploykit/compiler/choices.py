"""The parameters of the default schedules that tuning may set. 0 leaves one to the cost model."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

NOTE = "deploykit.choices"
EVERY_SITE = "*"
NO, YES = 1, 2


@dataclass(frozen=True)
class Choices:
    winograd: int = 0
    vectors: int = 0
    """Registers across a tile, and so the width of a panel of weights."""
    height: int = 0
    crosses_lines: int = 0
    piece_kb: int = 0
    """How much of a panel a block of rows uses before it goes on."""
    block_rows: int = 0
    panels_outside: int = 0
    prefetch: int = 0
    unroll: int = 0
    """Steps of the reduction to an iteration."""
    strip: int = 0
    """Neighbouring windows that share their loads."""
    strip_rows: int = 0
    threads_x: int = 0
    """This and the rest are for a GPU's matmul: its block of threads, and each thread's tile."""
    threads_y: int = 0
    tile_x: int = 0
    tile_y: int = 0
    tile_k: int = 0

    def given(self) -> dict[str, int]:
        return {name: value for name, value in asdict(self).items() if value}

    @property
    def notes(self) -> dict[str, Any]:
        """Carries them through fusion, from an operator's definition to its schedule."""
        return {NOTE: json.dumps(self.given())} if self.given() else {}

    @staticmethod
    def from_notes(notes: Mapping[str, Any]) -> "Choices":
        return Choices(**json.loads(str(notes.get(NOTE, "{}"))))


# Stored records hold these values, so none may be taken away.
VALUES = {
    "winograd": (0, NO, YES),
    "vectors": (0, 1, 2, 3, 4, 5, 6),
    "height": (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14),
    "crosses_lines": (0, NO, YES),
    "piece_kb": (0, 8, 16, 24, 48, 96),
    "block_rows": (0, 14, 28, 56, 112, 224, 448, 896),
    "panels_outside": (0, YES),
    "prefetch": (0, NO, YES),
    "unroll": (0, 2, 3, 4, 8),
    "strip": (0, 2, 3, 4, 6, 7, 8),
    "strip_rows": (0, 2, 3, 4),
    **dict.fromkeys(("threads_x", "threads_y", "tile_k"), (0, 4, 8, 16, 32)),
    **dict.fromkeys(("tile_x", "tile_y"), (0, 2, 4, 8)),
}


def decided(choice: int, default: bool) -> bool:
    return choice == YES if choice else default
