"""What a call of a wheel costs on `host`, by a model whose own work takes next to nothing."""

import importlib
import sys
import tempfile
import timeit
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deploykit

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from helpers import model_of, normal, saved

INPUTS = {"x": normal(1, 4), "h": normal(1, 4)}
CALLS, ROUNDS = 20, 500


def imported(name: str, folder: Path, *, is_free: bool) -> Any:
    symbolic = [(each, 0, "n") for each in INPUTS] if is_free else []
    model = model_of("y = Add(x, h) y_next = Neg(y)", INPUTS, symbolic=symbolic)
    bundle = deploykit.build(
        saved(model, folder / f"{name}.onnx"),
        profile="host",
        max_shapes=dict.fromkeys(INPUTS, (8, 4)) if is_free else None,
        output=folder / f"{name}-bundle",
    ).bundle
    export = deploykit.export(bundle, output=folder / f"{name}-wheel", package="wheel", name=name)
    with zipfile.ZipFile(export.package) as wheel:
        wheel.extractall(folder)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def calls_of(module: Any) -> dict[str, Callable[[], object]]:
    model, session, interpreter = module.Model(), module.InferenceSession(), module.Interpreter()
    given = {each["index"]: INPUTS[each["name"]] for each in interpreter.get_input_details()}
    made = [each["index"] for each in interpreter.get_output_details()]

    def as_with_litert() -> object:
        for index, array in given.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in made]

    return {
        "Model": lambda: model.run(INPUTS),
        "InferenceSession": lambda: session.run(None, INPUTS),
        "Interpreter": as_with_litert,
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        sys.path.insert(0, scratch)
        for sizes in ("fixed", "free"):
            module = imported(sizes, Path(scratch), is_free=sizes == "free")
            for title, call in calls_of(module).items():
                least = min(timeit.repeat(call, number=CALLS, repeat=ROUNDS)) / CALLS
                print(f"{title}, with {sizes} sizes: {least * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
