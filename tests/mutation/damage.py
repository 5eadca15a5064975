"""The mutations. Each changes a copy of a bundle, and says what it did, or None if it cannot."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from elftools.elf.elffile import ELFFile

from deploykit.compiler.driver import attempt
from deploykit.data.params import read_params, write_params
from deploykit.data.tensors import is_float
from deploykit.frontend import graphs
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.recompiling import job_of, same_weight_layout

Random = np.random.Generator
_FACTORS = (1.01, 1.1, 0.5, 0, -1)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class Damage:
    description: str
    value: str | None = None
    """The ONNX value that it changes, where that is known."""


def _of_a_weight(change: Callable[[np.ndarray, Random], str | None]):
    def mutate(bundle: Bundle, copy: Path, random: Random) -> Damage | None:
        weights = dict(read_params(bundle.path / folder.PARAMS))
        if not weights:
            return None
        name = str(random.choice(list(weights)))
        weights[name] = weights[name].copy()
        with np.errstate(all="ignore"):
            done = change(np.atleast_1d(weights[name]), random)
        write_params(copy / folder.PARAMS, weights)
        return Damage(f"{name}: {done}", name.partition("#")[0]) if done else None

    return mutate


def _any_index(weight: np.ndarray, random: Random) -> tuple[int, ...]:
    """Not of a zero, if possible, since panels are padded with those."""
    places = np.flatnonzero(weight) if weight.any() else np.arange(weight.size)
    return tuple(map(int, np.unravel_index(random.choice(places), weight.shape)))


def _one_channel(weight: np.ndarray, random: Random) -> str:
    """A packed weight's output channels are its first and last axes together."""
    index = _any_index(weight, random)
    channel = (index[0], ..., index[-1]) if weight.ndim > 2 else (..., index[-1])
    if is_float(weight.dtype.name):
        weight[channel] *= weight.dtype.type(factor := random.choice(_FACTORS))
        return f"the channel of {index} times {factor}"
    # A wide integer is a bias, in which a step of the result is some hundreds.
    amount = random.choice([1, 4]) * (1 if weight.itemsize == 1 else 256)
    weight[channel] += weight.dtype.type(amount)
    return f"the channel of {index} plus {amount}"


def _one_sign(weight: np.ndarray, random: Random) -> str | None:
    if weight.dtype == bool:
        return None
    index = _any_index(weight, random)
    weight[index] = -weight[index]
    return f"the sign of {index}"


def _swapped_bytes(weight: np.ndarray, random: Random) -> str | None:
    if random.integers(2) and weight.itemsize > 1:
        weight.byteswap(inplace=True)
        return "the bytes of every element"
    content = weight.reshape(-1).view(np.uint8)
    start = int(np.ravel_multi_index(_any_index(weight, random), weight.shape)) * weight.itemsize
    width = max(4, weight.itemsize)
    content[start : start + width] = content[start : start + width][::-1].copy()
    return f"{width} bytes at {start}"


def _whole_weight(weight: np.ndarray, random: Random) -> str:
    factor = int(random.choice([0, -1, 2]))
    weight[...] = (weight.astype(np.float64) * factor).astype(np.float32).astype(weight.dtype)
    return f"all times {factor}"


def _kernel_constant(bundle: Bundle, copy: Path, random: Random) -> Damage | None:
    """Changes one float32 in model.so, with the equal ones beside it that make up a vector."""
    path = copy / folder.LIBRARY
    content = bytearray(path.read_bytes())
    dtype = np.dtype(
        "<f4" if bundle.manifest.profile.architecture.byte_order == "little" else ">f4"
    )
    if not (places := _places_of_constants(bundle, bytes(content), dtype)):
        return None
    start = end = int(random.choice(places))
    word = bytes(content[start : start + 4])
    while content[end : end + 4] == word:
        end += 4
    number, factor = np.frombuffer(word, dtype)[0], random.choice(_FACTORS)
    content[start:end] = np.full((end - start) // 4, number * factor, dtype).tobytes()
    path.write_bytes(content)
    return Damage(f"{number:g} at {start:#x} times {factor}")


def _places_of_constants(bundle: Bundle, content: bytes, dtype: np.dtype) -> list[int]:
    """The graph's own scalars, wherever they are, and what looks like a float in .rodata."""
    places = set()
    for graph in graphs.all_graphs(bundle.read_onnx(folder.GRAPH).graph):
        for array in map(onnx.numpy_helper.to_array, graph.initializer):
            if array.dtype == np.float32 and array.size == 1 and array.any():
                for form in {array.astype(dtype).tobytes(), array.tobytes()}:
                    places |= {found.start() for found in re.finditer(re.escape(form), content)}
    with (bundle.path / folder.LIBRARY).open("rb") as file:
        elf = ELFFile(file)
        data = elf.get_section_by_name(".rodata").header
        (bytecode,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(
            "__tvm_ffi__library_bin"
        )
        first = bytecode["st_value"] - data.sh_addr + data.sh_offset
        skipped = range(first - 3, first + bytecode["st_size"])
    for place in range(data.sh_offset, data.sh_offset + data.sh_size - 3, 4):
        word = content[place : place + 4]
        is_text = all(byte == 0 or 32 <= byte < 127 for byte in word) and word.count(0) < 2
        is_plausible = 1e-6 < abs(np.frombuffer(word, dtype)[0]) < 1e6
        if is_plausible and not is_text and place not in skipped:
            places.add(place)
    return sorted(p for p in places if content[p - 4 : p] != content[p : p + 4])


def _branch(bundle: Bundle, copy: Path, random: Random) -> Damage | None:
    """Compiles the bundle's graph again, with a choice or a comparison changed."""
    job = job_of(bundle)
    places = [
        (graph, position)
        for graph in graphs.all_graphs(job.graph.proto.graph)
        for position, node in enumerate(graph.node)
        if node.op_type in ("If", "Where", *_COMPARISONS)
    ]
    if not places:
        return None
    graph, position = places[random.integers(len(places))]
    node = graph.node[position]
    damage = Damage(node.name, node.output[0])
    if node.op_type in _COMPARISONS:
        done = "compares with another number"
        node.input[1] = _inserted(
            graph, position, "Add", node.input[1], int(random.choice([1, -1]))
        )
    elif (side := int(random.integers(3))) == 0:
        done = "has its condition inverted"
        node.input[0] = _inserted(graph, position, "Not", node.input[0])
    elif node.op_type == "Where":
        done = f"scales its value {side}"
        node.input[side] = _inserted(graph, position, "Mul", node.input[side], 1.01)
    else:
        done = f"scales its {node.attribute[side - 1].name}"
        body = node.attribute[side - 1].g
        body.output[0].name = _inserted(body, len(body.node), "Mul", body.output[0].name, 1.01)
    library = copy / "mutant.so"
    if not same_weight_layout(attempt(replace(job, library=library)).transform, bundle):
        library.unlink()
        return None
    shutil.move(library, copy / folder.LIBRARY)
    return replace(damage, description=f"{damage.description} {done}")


def _inserted(
    graph: onnx.GraphProto, position: int, op_type: str, operand: str, number: float | None = None
) -> str:
    nodes, operands = [], [operand]
    if number is not None:
        value = onnx.numpy_helper.from_array(np.array(number, np.float32))
        nodes.append(onnx.helper.make_node("Constant", [], ["mutant.float"], "m0", value=value))
        nodes.append(
            onnx.helper.make_node("CastLike", ["mutant.float", operand], ["mutant.k"], "m1")
        )
        operands.append("mutant.k")
    nodes.append(onnx.helper.make_node(op_type, operands, ["mutant"], "mutant"))
    for node in reversed(nodes):
        graph.node.insert(position, node)
    return "mutant"


MUTATIONS: dict[str, Callable[[Bundle, Path, Random], Damage | None]] = {
    "one channel": _of_a_weight(_one_channel),
    "one sign": _of_a_weight(_one_sign),
    "swapped bytes": _of_a_weight(_swapped_bytes),
    "whole weight": _of_a_weight(_whole_weight),
    "kernel's constant": _kernel_constant,
    "branch": _branch,
}
