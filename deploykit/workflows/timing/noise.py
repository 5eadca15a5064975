"""Signs, in what a device says of itself before and after, that its times are disturbed."""

import re
from collections.abc import Mapping

from deploykit.device.connection import Connection
from deploykit.workflows.results.bench import Latency

State = Mapping[str, str]
_FACTS = "stat own_stat status resident governor frequency top_frequency temperature throttles"
_WIDE_SPREAD = 0.2
_BUSY_CORES = 0.25
_STOLEN_SHARE = 0.02
_HOT_MILLIDEGREES = 85_000


def read_state(session: Connection) -> State:
    values = session.read_facts(*_FACTS.split())
    return {
        n: v.decode(errors="replace").strip() for n, v in zip(_FACTS.split(), values, strict=True)
    }


def peak_memory(state: State, emulated: bool) -> int | None:
    """Under emulation it is what is resident after the runs, since the kernel's peak is QEMU's."""
    if emulated:
        return int(state["resident"] or 0) or None
    found = re.search(r"^VmHWM:\s*(\d+) kB", state["status"], re.M)
    return 1024 * int(found[1]) if found else None


def disturbances(before: State, after: State) -> list[str]:
    found = _load(before, after)
    if after["governor"] not in ("", "performance"):
        found.append(
            f"The CPU's governor is '{after['governor']}', so its clock varies. Set 'performance'."
        )
    now = _number(after["frequency"])
    top = _number(after["top_frequency"])
    if after["governor"] == "performance" and 0 < now < 0.7 * top:
        found.append(f"The CPU runs at {now // 1000} of {top // 1000} MHz: it may be throttled.")
    if _number(after["throttles"]) > _number(before["throttles"]):
        found.append("The CPU was throttled for heat during the run.")
    elif (heat := _number(after["temperature"])) >= _HOT_MILLIDEGREES:
        found.append(f"The CPU is at {heat // 1000} °C, where most throttle.")
    return found


def spread_warning(latency: Latency) -> list[str]:
    if latency.spread > _WIDE_SPREAD:
        return [f"The samples spread over {latency.spread:.0%} of their median."]
    return []


def _load(before: State, after: State) -> list[str]:
    """Warnings of other work on the device, from the change in /proc/stat."""
    try:
        pairs = zip(_cpu_ticks(before), _cpu_ticks(after), strict=True)
        ticks = [late - early for early, late in pairs]
        _user, _nice, _system, idle, iowait, _irq, _softirq, stolen = ticks
        own = _own_ticks(after) - _own_ticks(before)
        total = sum(ticks)
        cores = len(re.findall(r"^cpu\d", after["stat"], re.M))
        others = cores * (total - idle - iowait - stolen - own) / total
    except (ValueError, ZeroDivisionError):
        return []
    found = []
    if others > _BUSY_CORES:
        found.append(f"Other programs kept {others:.1f} of its {cores} cores busy.")
    if stolen > _STOLEN_SHARE * total:
        found.append(f"Other virtual machines took {stolen / total:.0%} of its time.")
    return found


def _cpu_ticks(state: State) -> list[int]:
    return [int(word) for word in state["stat"].split()[1:9]]


def _own_ticks(state: State) -> int:
    """The agent's utime and stime. They follow its name, which may hold spaces."""
    after_name = state["own_stat"].rpartition(")")[2].split()
    return sum(int(word) for word in after_name[11:13])


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
