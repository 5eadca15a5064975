"""Transfers beside stock TVM and scp, and the device's peak memory: `transfer.py MODEL.onnx...`."""

import gc
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tvm
from tvm import rpc

import deploykit
from deploykit.package.bundle.folder import PARAMS, open_bundle
from deploykit.workflows.shared.cases import recorded_case
from deploykit.workflows.shared.programs import program_of

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from boards import running_board
from helpers import open_session, service

MB = 2**20
DATA = np.random.default_rng(0).random(16 * MB, np.float32)


def seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ours_both_ways(device: str) -> tuple[float, float]:
    with open_session("host", device) as session:
        client = session.client
        tensor = client.put(DATA)
        assert np.array_equal(client.get(tensor), DATA)
        return seconds(lambda: client.release(client.put(DATA))), seconds(
            lambda: client.get(tensor)
        )


def stock_both_ways() -> tuple[float, float]:
    server = rpc.Server(host="127.0.0.1")
    device = rpc.connect("127.0.0.1", server.port).cpu()
    tensor = tvm.runtime.tensor(DATA, device)
    times = seconds(lambda: tvm.runtime.tensor(DATA, device)), seconds(tensor.numpy)
    tensor = device = None
    gc.collect()
    server.terminate()
    return times


def compare_with_stock() -> None:
    stock = stock_both_ways()
    with service("serve", "--profile", "host", "--port", 0) as served:
        rows = {"Stock TVM": stock, "deploykit, local": ours_both_ways("local")}
        rows["deploykit, through `serve`"] = ours_both_ways(served.info["device"])
    print("| 64 MB on loopback | To the device | From it |\n|---|---|---|")
    for name, times in rows.items():
        cells = [f"{64 / t:,.0f} MB/s ({s / t:.1f}x)" for t, s in zip(times, stock, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |")


def compare_with_scp(folder: Path) -> None:
    """Both times include logging in."""
    DATA.tofile(folder / "data")
    with running_board(folder / "board", "openssh") as board:
        # scp's server side is not among BusyBox's applets.
        (board.folder / "bin/scp").symlink_to("/usr/bin/scp")
        login = board.folder / "login"
        login.write_text(login.read_text().replace("echo Welcome\n", ""))

        def push() -> None:
            with open_session("host", board.address, ssh=board.ssh) as session:
                session.client.put(DATA)

        push()
        options = [
            "-O",
            "-P",
            str(board.port),
            "-i",
            board.key,
            f"-oUserKnownHostsFile={board.ssh.known_hosts}",
        ]
        scp = ["scp", *options, folder / "data", f"board@127.0.0.1:{board.folder}/tmp"]
        theirs, ours = seconds(lambda: subprocess.run(scp, check=True)), seconds(push)
    print(f"\n64 MB by SSH: scp {theirs:.2f} s, deploykit {ours:.2f} s ({ours / theirs:.2f}x)")


def peak_memory(model: Path, folder: Path) -> None:
    bundle = open_bundle(deploykit.build(model, profile="host", output=folder / model.stem).bundle)
    with open_session("host") as session:
        loaded = session.load(program_of(bundle))
        for _ in range(3):
            loaded.run(recorded_case(bundle).inputs)
        peak = int(re.search(rb"VmHWM:\s*(\d+)", session.read_facts("status")[0])[1]) / 1024
    weights = (bundle.path / PARAMS).stat().st_size / MB
    activations = live_activations(model, recorded_case(bundle).inputs) / MB
    bound = 1.2 * (weights + activations) + 8
    print(f"| {model.stem} | {weights:.1f} | {activations:.1f} | {peak:.1f} | {bound:.1f} |")


def live_activations(model: Path, inputs: dict[str, np.ndarray]) -> int:
    """The most bytes that are needed at once, when the ONNX nodes run one by one."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    graph = onnx.load(model)
    values = ReferenceEvaluator(graph).run(None, dict(inputs), intermediate=True)
    nodes, computed = graph.graph.node, set(inputs)
    last_use = {name: index for index, node in enumerate(nodes) for name in node.input}
    peak = 0
    for index, node in enumerate(nodes):
        computed |= set(node.output) if computed & set(node.input) else set()
        peak = max(peak, sum(values[n].nbytes for n in computed if last_use.get(n, index) >= index))
    return peak


def main(models: list[str]) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        compare_with_stock()
        compare_with_scp(folder)
        print("\n| MB | Weights | Activations | Peak | Bound |\n|---|---|---|---|---|")
        for model in models:
            peak_memory(Path(model), folder)


if __name__ == "__main__":
    main(sys.argv[1:])
