"""Stock TVM drives our agent, and we drive its server."""

import gc
import sys

import numpy as np
import pytest
import tvm
from boards import free_port, is_listening
from helpers import normal, service, wait_until
from tvm import relax, rpc

import deploykit
from deploykit.data.params import read_params
from deploykit.support.processes import Command, started


def run_by_stock_client(remote, library, arrays):
    remote.upload(str(library))
    device = remote.cpu()
    machine = relax.VirtualMachine(remote.load_module(library.name), device)
    machine.set_input("main", *(tvm.runtime.tensor(np.array(a), device) for a in arrays))
    machine.invoke_stateful("main")
    outputs = machine.get_outputs("main")
    seconds = machine.time_evaluator("invoke_stateful", device, number=2, repeat=2)("main").results
    assert all(1e-9 < sample < 600 for sample in seconds)
    return (outputs[0] if isinstance(outputs, tuple) else outputs).numpy()


@pytest.mark.parametrize("pooled", [False, True], ids=["connect", "connect_tracker"])
def test_stock_client_runs_a_bundle_on_big_endian(digits_bundle, pooled):
    inputs, weights, (expected,) = (
        read_params(digits_bundle / name).values()
        for name in ("test/inputs.params", "model.params", "test/outputs.params")
    )
    with deploykit.tracker(port=0) as tracker:
        place = ["--tracker", tracker.address, "--key", "armeb"] if pooled else ["--port", 0]
        # Not in this process: the stock client holds Python's lock while it waits.
        with service("serve", "--profile", "armeb", *place) as served:
            for _ in range(2):
                if pooled:
                    pool = rpc.connect_tracker("127.0.0.1", tracker.port)
                    remote = pool.request("armeb", session_timeout=60)
                    assert "server:armeb" in pool.text_summary()
                else:
                    remote = rpc.connect("127.0.0.1", served.info["port"])
                actual = run_by_stock_client(
                    remote, digits_bundle / "model.so", [*inputs, *weights]
                )
                np.testing.assert_allclose(actual, expected, atol=1e-5)
                # A stock session holds its device until it is collected.
                del remote
                gc.collect()


def test_a_library_that_gcc_linked_against_glibc_loads_in_the_static_agent(tmp_path):
    x, w = normal(4, 300), normal(300, 5)
    builder, data = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4, 300], "float32"))
    with builder.function("main", [data]):
        product = relax.op.matmul(relax.op.tanh(data), relax.const(w))
        builder.emit_func_output(relax.op.nn.softmax(product))
    tvm.compile(builder.get(), "llvm").export_library(str(tmp_path / "stock.so"))
    assert b"GLIBC_" in (tmp_path / "stock.so").read_bytes()
    port, agent = free_port(), deploykit.build(profile="host").agent
    with started(Command("starting the agent", [agent, "--port", str(port)])):
        wait_until(lambda: is_listening(port))
        actual = run_by_stock_client(rpc.connect("127.0.0.1", port), tmp_path / "stock.so", [x])
    scores = np.exp(np.tanh(x) @ w)
    np.testing.assert_allclose(actual, scores / scores.sum(1, keepdims=True), atol=1e-5)


def test_the_agent_has_what_stock_sorting_and_tuning_call():
    port, agent = free_port(), deploykit.build(profile="host").agent
    with started(Command("starting the agent", [agent, "--port", str(port)])):
        wait_until(lambda: is_listening(port))
        remote = rpc.connect("127.0.0.1", port)
        values, ordered = (tvm.runtime.tensor(np.zeros(99, "float32"), remote.cpu()) for _ in "ab")
        remote.get_function("tvm.contrib.random.random_fill_for_measure")(values)
        remote.get_function("tvm.contrib.sort.sort")(values, ordered, 0, True)
        assert len(set(values.numpy())) > 50
        np.testing.assert_array_equal(ordered.numpy(), np.sort(values.numpy()))


@pytest.mark.parametrize("pooled", [False, True], ids=["rpc", "tracker"])
def test_we_drive_a_stock_python_server(cli, host_bundle, digits_bundle, pooled):
    port = free_port()
    with deploykit.tracker(port=0) as tracker:
        command = [
            sys.executable,
            "-m",
            "tvm.exec.rpc_server",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        command += ["--port-end", str(port + 1)]
        command += ["--tracker", tracker.address, "--key", "stock"] if pooled else []
        device = f"tracker://{tracker.address}/stock" if pooled else f"rpc://127.0.0.1:{port}"
        with started(Command("starting TVM's server", command)):
            if pooled:
                wait_until(lambda: deploykit.devices(tracker=tracker.address).devices)
            else:
                wait_until(lambda: is_listening(port))
            assert cli("verify", digits_bundle, "--device", device).status == 3
            assert cli("verify", host_bundle, "--device", device).status == 0
            assert cli("bench", host_bundle, "--device", device).status == 0
