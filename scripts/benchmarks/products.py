"""The cost of one matrix product in each quantized form, beside float32: `products.py PROFILE...`.

Each cell has the cost of a multiply-add with the rows fixed, and then with them free. That is in
estimated cycles, or in instructions for a CPU with no model. Inputs and outputs are in the form's
own type, so a dynamic product pays for rounding its input.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deploykit.device.counting import count_instructions
from deploykit.device.estimating import estimate_run
from deploykit.estimate.cores import find_core
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

DEPTH, COLUMNS, BLOCK = 384, 384, 32
ROWS = (1, 128)
PATIENCE_SECONDS = 600

_QDQ = """
    real = DequantizeLinear(x, small, zero)
    weights = DequantizeLinear<axis=1>(bytes, scales)
    product = MatMul(real, weights)
    y = QuantizeLinear(product, large, zero)
"""
# The input's type, and the nodes.
FORMS = {
    "float32": ("float32", "y = MatMul(x, floats)"),
    "int8": ("int8", _QDQ),
    "dynamic": (
        "float32",
        """
        codes, scale, point = DynamicQuantizeLinear(x)
        sums = MatMulInteger(codes, bytes, point)
        real = Cast<to=1>(sums)
        both = Mul(scale, scales)
        y = Mul(real, both)
        """,
    ),
    "int16": ("int16", _QDQ),
    "4-bit": (
        "float32",
        f"y = com.microsoft.MatMulNBits<K={DEPTH}, N={COLUMNS}, bits=4, block_size={BLOCK}, "
        "accuracy_level=4>(x, nibbles, block_scales)",
    ),
}


def model_of(form: str, rows: int | str) -> onnx.ModelProto:
    dtype, nodes = FORMS[form]
    random, blocks = np.random.default_rng(0), DEPTH // BLOCK
    floats = random.standard_normal((DEPTH, COLUMNS), np.float32)
    stored = {
        "floats": floats,
        "bytes": (30 * floats).clip(-127, 127).astype(np.int8),
        "scales": random.uniform(0.01, 0.02, COLUMNS).astype(np.float32),
        "nibbles": random.integers(0, 256, (COLUMNS, blocks, BLOCK // 2), np.uint8),
        "block_scales": random.uniform(0.01, 0.02, COLUMNS * blocks).astype(np.float32),
        "small": np.float32(0.02),
        "large": np.float32(0.5),
        "zero": np.zeros((), dtype),
    }
    graph = onnx.parser.parse_graph(f"product () => () {{ {nodes} }}")
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in stored.items() if n in used)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph.input.append(helper.make_tensor_value_info("x", kind, [rows, DEPTH]))
    graph.output.append(helper.make_tensor_value_info("y", kind, [rows, COLUMNS]))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def costs_of(profile: Profile, form: str, rows: int | str) -> dict[int, float]:
    """For each count of rows that the model takes."""
    values = 30 * np.random.default_rng(1).standard_normal((max(ROWS), DEPTH))
    x = values.clip(-127, 127).astype(FORMS[form][0])
    counts = [rows] if isinstance(rows, int) else ROWS
    options = {} if isinstance(rows, int) else {"max_shapes": {"x": x.shape}}
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model_of(form, rows), path := Path(scratch, "product.onnx"))
        with temporary_bundle(path, profile, options, {"x": x[: counts[0]]}, aot=True) as compiled:
            for count in counts:
                run = profile, program_of(compiled.bundle), {"x": x[:count]}, PATIENCE_SECONDS, True
                cost = estimate_run(*run).cycles if find_core(profile) else count_instructions(*run)
                costs[count] = cost / (count * DEPTH * COLUMNS)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", nargs="+")
    parser.add_argument("--form", action="append", choices=FORMS, help="all, if none is given")
    options = parser.parse_args()
    forms = options.form or list(FORMS)
    print(f"| Profile | Unit | Rows | {' | '.join(forms)} |\n" + "|---" * (len(forms) + 3) + "|")
    for name in options.profiles:
        profile = load_profile(name)
        unit = "cycles" if find_core(profile) else "instructions"
        free = {form: costs_of(profile, form, "rows") for form in forms}
        for rows in ROWS:
            cells = (f"{costs_of(profile, f, rows)[rows]:.3g} / {free[f][rows]:.3g}" for f in forms)
            print(f"| `{name}` | {unit} | {rows} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
