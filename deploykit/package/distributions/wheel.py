"""A wheel: the shared library, the module in module/, and what that must know of the model."""

import json
import keyword
import sys
import time
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deploykit.compiler.backends.aot.plan import Port
from deploykit.data.quantization import Quantization
from deploykit.errors import InputError
from deploykit.package.bundle import folder
from deploykit.package.distributions.architectures import wheel_platforms
from deploykit.package.distributions.product import Product

_MODULE = Path(__file__).with_name("module")


def write_wheel(product: Product, output: Path) -> Path:
    from wheel.wheelfile import WheelFile

    name = product.library.name
    if name in (*sys.stdlib_module_names, "numpy") or keyword.iskeyword(name):
        raise InputError(f"--name {name} cannot be imported, or would hide a module of Python's")
    platforms = [product.architecture] if product.architecture else wheel_platforms(product.profile)
    stem = f"{'_'.join(filter(None, name.lower().split('_')))}-{product.version}"
    info = f"{stem}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {stem.partition('-')[0]}"]
    metadata += [f"Version: {product.version}", f"Summary: The {product.summary}"]
    metadata += ["Requires-Python: >=3.7", "Requires-Dist: numpy"]
    marks = ["Wheel-Version: 1.0", f"Generator: deploykit {version('deploykit')}"]
    marks += ["Root-Is-Purelib: false", *(f"Tag: py3-none-{each}" for each in platforms)]
    files = {f"{name}/{path.name}": path.read_bytes() for path in sorted(_MODULE.glob("*.py"))}
    files[f"{name}/{product.shared_library.name}"] = product.shared_library.read_bytes()
    files[f"{name}/model.json"] = json.dumps(_facts(product), indent=1).encode()
    files |= {f"{info}/licenses/{title}": text for title, text in product.licences.items()}
    for title, lines in (("METADATA", metadata), ("WHEEL", marks)):
        files[f"{info}/{title}"] = "".join(f"{line}\n" for line in lines).encode()
    path = output / f"{stem}-py3-none-{'.'.join(sorted(platforms))}.whl"
    with WheelFile(path, "w") as wheel:
        for title, content in files.items():
            entry = zipfile.ZipInfo(title, time.gmtime(product.time)[:6])
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return path


def _facts(product: Product) -> dict[str, Any]:
    # Imported here, so that other exports do not wait for ONNX.
    from deploykit.frontend.quantized_ends import quantized_ends
    from deploykit.frontend.translated import SIGNATURE, TENSOR_NAMES, metadata_of

    manifest, plan = product.bundle.manifest, product.library.plan
    graph = product.bundle.read_onnx(folder.GRAPH)
    ends, own_names = quantized_ends(graph), json.loads(metadata_of(graph).get(TENSOR_NAMES, "{}"))
    shapes = {
        "input": {spec.name: spec.shape for spec in manifest.inputs},
        "output": {spec.name: spec.shape for spec in manifest.outputs},
    }

    def described(port: Port) -> dict[str, Any]:
        if port.dtype == "bfloat16":
            raise InputError(f"'{port.name}' is bfloat16, which NumPy has no type for")
        first, *others = ends.get(port.name) or [Quantization((), (), port.dtype)]
        quantization = Quantization((), (), port.dtype) if others else first
        is_free = port.varies and port.role in shapes
        return {
            "name": port.name,
            "dtype": port.dtype,
            "shape": shapes[port.role][port.name] if is_free else port.max_shape,
            "max_shape": port.max_shape,
            "room": port.count,
            "varies": port.varies,
            "tensor_name": own_names.get(port.name, port.name),
            "scales": quantization.scales,
            "zero_points": quantization.zero_points,
            "axis": quantization.axis,
        }

    return {
        "name": product.library.name,
        "library": product.shared_library.name,
        "model": manifest.model,
        "sha256": manifest.model_sha256,
        "signature": json.loads(metadata_of(graph).get(SIGNATURE, "null")),
        "frozen": manifest.frozen_inputs,
        "workspace_bytes": plan.workspace_bytes,
        "thread_bytes": plan.thread_bytes,
        "inputs": [described(port) for port in plan.inputs],
        "outputs": [described(port) for port in plan.outputs],
        "states": [described(port) for port in plan.states if plan.takes_state],
    }
