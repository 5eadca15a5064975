"""What the HTML pages need to draw boxes on pictures."""

import base64
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deploykit.workflows.results.measures import Box, Difference

_LONGEST_SIDE = 640


def picture_address(difference: "Difference") -> str | None:
    """One that holds the picture itself."""
    from deploykit.data.pictures import thumbnail

    if difference.picture is None:
        return None
    content = base64.b64encode(thumbnail(difference.picture, _LONGEST_SIDE))
    return f"data:image/jpeg;base64,{content.decode()}"


def caption(box: "Box") -> str:
    return f"{box.label} {'' if box.score is None else f'{box.score:.2f}'}".strip()


def summary(difference: "Difference") -> str:
    sides = {"lost": difference.theirs, "added": difference.ours}
    counts = {word: sum(not box.is_paired for box in boxes) for word, boxes in sides.items()}
    found = [f"{count} {word}" for word, count in counts.items() if count]
    return ", ".join(found) or "the same detections"
