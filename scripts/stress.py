"""Runs many jobs through a pool while killing its parts at random.

A job may fail with a named error, and is then tried again. It may not hang or be wrong, and
afterwards every device must be free and no long-lived process may have grown.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import deploykit
from deploykit.reference.onnx_runtimes import Reference

MODEL = Path(__file__).parents[1] / "examples/digits.onnx"
KEY, DEVICES = "stress", 4
JOB_SECONDS, HANG_SECONDS = 30, 300
MOST_GROWTH_KB = 4096


def client(bundle: str, device: str) -> None:
    """Answers each seed on standard input with a line of JSON."""
    reference = Reference(MODEL, ["probabilities"])
    for line in sys.stdin:
        inputs = {"image": np.random.default_rng(int(line)).random((3, 1, 8, 8), np.float32)}
        try:
            found = deploykit.run(bundle, inputs, device=device, threads=1, timeout=JOB_SECONDS)
            wanted = reference.run(inputs)["probabilities"]
            outcome = (
                "right"
                if np.allclose(found.outputs["probabilities"], wanted, atol=1e-5)
                else "WRONG"
            )
        except deploykit.DeviceError:
            outcome = "named error"
        print(json.dumps(outcome), flush=True)


def spawn(*command: object) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([str(word) for word in command], text=True, **pipes)


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, listing.read_text().split())
    return found + [grandchild for child in found for grandchild in descendants(child)]


def resident_kb(pid: int) -> int:
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") // 1024
    )


class Lab:
    """Half the devices are behind `serve`, and half are agents that register by themselves."""

    def __init__(self, bundle: Path, agent: Path, clients: int) -> None:
        tool = [sys.executable, "-m", "deploykit"]
        with deploykit.tracker(port=0) as probe:
            self.address, port = probe.address, probe.port
        joining = ["--tracker", self.address, "--key", KEY]
        self.commands = {"tracker": [*tool, "tracker", "--port", port]}
        for index in range(DEVICES):
            start = [agent] if index % 2 else [*tool, "serve", "--profile", "host"]
            self.commands[f"device {index}"] = [*start, *joining]
        for index in range(clients):
            device = f"tracker://{self.address}/{KEY}"
            self.commands[f"client {index}"] = [
                sys.executable,
                __file__,
                "--client",
                bundle,
                device,
            ]
        self.parts: dict[str, subprocess.Popen[str]] = {}
        for name in self.commands:
            self.restart(name)

    def restart(self, name: str) -> None:
        if name in self.parts:
            self.parts[name].kill()
            self.parts[name].wait()
        self.parts[name] = spawn(*self.commands[name])
        if not name.startswith("client"):
            self.parts[name].stdout.readline()

    def free_devices(self) -> int:
        return sum(entry.free for entry in deploykit.devices(tracker=self.address).devices)


def work(lab: Lab, name: str, jobs: list[int], outcomes: Counter[str]) -> None:
    with suppress(IndexError):
        while True:
            seed, deadline, outcome = jobs.pop(), time.monotonic() + HANG_SECONDS, ""
            while outcome not in ("right", "WRONG", "HANG"):
                process = lab.parts[name]
                try:
                    print(seed, file=process.stdin, flush=True)
                    outcome = json.loads(process.stdout.readline())
                except (OSError, ValueError):
                    outcome = "client killed" if process.wait() < 0 else "HANG"
                    lab.restart(name)
                outcome = "HANG" if time.monotonic() > deadline else outcome
                outcomes[outcome] += 1
                time.sleep(0.2 * (outcome == "named error"))


def disturb(lab: Lab, seeded: random.Random, spare_tracker: bool) -> str:
    """Devices 0 and 1 lose only their children, so that their memory can be watched."""
    kind = seeded.choices(["session", "client", "device", "tracker"], [8, 3, 2, not spare_tracker])[
        0
    ]
    if kind == "session":
        for pid in seeded.sample(
            found := descendants(lab.parts[f"device {seeded.randrange(DEVICES)}"].pid),
            min(1, len(found)),
        ):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    elif kind == "client":
        lab.parts[seeded.choice([name for name in lab.parts if name.startswith("client")])].kill()
    else:
        lab.restart(f"device {seeded.randrange(2, DEVICES)}" if kind == "device" else "tracker")
    return kind


def stress(lab: Lab, count: int) -> bool:
    jobs, outcomes, kills, seeded = (
        list(range(count)),
        Counter[str](),
        Counter[str](),
        random.Random(0),
    )
    clients = [name for name in lab.parts if name.startswith("client")]
    threads = [
        threading.Thread(target=work, args=(lab, n, jobs, outcomes), daemon=True) for n in clients
    ]
    for thread in threads:
        thread.start()
    memory: dict[str, list[int]] = {"tracker": [], "device 0": [], "device 1": []}
    last_progress, done = time.monotonic(), 0
    while any(thread.is_alive() for thread in threads):
        time.sleep(0.05)
        if outcomes["right"] >= done + 10:
            last_progress, done = time.monotonic(), outcomes["right"]
            # The tracker lives through the second half, so that its memory can be watched too.
            kills[disturb(lab, seeded, spare_tracker=done > count / 2)] += 1
            for name, samples in memory.items():
                samples += [resident_kb(lab.parts[name].pid)] * (done > count / 2 + 20)
        if time.monotonic() - last_progress > HANG_SECONDS:
            outcomes["HANG"] += 1
            break
    deadline = time.monotonic() + JOB_SECONDS
    while lab.free_devices() < DEVICES and time.monotonic() < deadline:
        time.sleep(0.5)
    growth = {n: statistics.median(s[-3:]) - statistics.median(s[:3]) for n, s in memory.items()}
    print(f"Jobs: {dict(outcomes)}\nKilled: {dict(kills)}\nFree devices: {lab.free_devices()}")
    print(f"Growth in KB over the second half: {growth}")
    sound = outcomes["right"] == count and not outcomes["HANG"] and lab.free_devices() == DEVICES
    return sound and max(growth.values()) <= MOST_GROWTH_KB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.client:
        return client(*options.client)
    with tempfile.TemporaryDirectory() as folder:
        built = deploykit.build(MODEL, profile="host", output=Path(folder, "bundle"))
        lab = Lab(built.bundle, deploykit.build(profile="host").agent, options.clients)
        try:
            passed = stress(lab, options.jobs)
        finally:
            for process in lab.parts.values():
                process.kill()
    sys.exit(0 if passed else "FAILED")


if __name__ == "__main__":
    main()
