"""Latencies as people write them."""

import re

from deploykit.errors import InputError

_LATENCY = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(s|ms|[uµμ]s)")
_MILLISECONDS = {"s": 1000, "ms": 1}


def parse_milliseconds(latency: object, option: str) -> float:
    """From text such as 30ms, 0.5s or 200us. A bare number could be any of them, and is refused."""
    found = _LATENCY.fullmatch(str(latency).strip().lower())
    if not found or not float(found[1]):
        hint = "Write it with its unit, as 30ms, 0.5s or 200us."
        raise InputError(f"{option} {latency}: not a length of time", hint)
    return float(found[1]) * _MILLISECONDS.get(found[2], 0.001)
