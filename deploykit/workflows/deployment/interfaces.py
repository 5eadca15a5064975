"""What a program on the device relies on in a release, and how two releases differ in that."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import pydantic

from deploykit.data.tensors import Tensors, TensorSpec, format_shape
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest

_LAYOUTS = {"sdk": "a bundle for the SDK", "aot": "one program, by --aot"}


class Tensor(pydantic.BaseModel):
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    """None is a size that is left free."""
    bounds: dict[int, int] = {}
    """The largest that a free size of an input may be, by axis."""
    quantization: tuple[float, int] | None = None
    """The scale and the zero point, if they are known."""
    classes: tuple[int | str, ...] = ()


class Interface(pydantic.BaseModel):
    layout: Literal["sdk", "aot"]
    inputs: list[Tensor]
    outputs: list[Tensor]
    state: dict[str, str] | None
    """The output that feeds each input. None if that is not known."""
    abi: str | None = None
    """Of the library that the program loads, if it loads one."""
    is_example: bool = False
    """Only one run's tensors are known, in which any size may be a free one."""


def interface_of(bundle: Bundle, aot: bool) -> Interface:
    specs = (*bundle.manifest.inputs, *bundle.manifest.outputs)
    if not bundle.has_host_part or not any("int" in spec.dtype for spec in specs):
        return interface_of_manifest(bundle.manifest, aot, {})
    # Imported here, so that a model of floats does not wait for ONNX.
    from deploykit.frontend.quantized_ends import scales_of

    return interface_of_manifest(bundle.manifest, aot, scales_of(bundle.read_onnx(folder.GRAPH)))


def interface_of_manifest(
    manifest: Manifest, aot: bool, scales: Mapping[str, tuple[float, int]]
) -> Interface:
    def described(spec: TensorSpec, max_sizes: Mapping[str, int]) -> Tensor:
        free = {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
        return Tensor(
            name=spec.name,
            dtype=spec.dtype,
            shape=tuple(dim if isinstance(dim, int) else None for dim in spec.shape),
            bounds={axis: max_sizes[dim] for axis, dim in free.items() if dim in max_sizes},
            quantization=scales.get(spec.name),
            classes=manifest.classes.get(spec.name, ()),
        )

    profile = manifest.profile
    floats = "hard" if profile.hard_float_abi else "soft"
    return Interface(
        layout="aot" if aot else "sdk",
        inputs=[described(spec, manifest.max_sizes) for spec in manifest.inputs],
        outputs=[described(spec, {}) for spec in manifest.outputs],
        state={s.input: s.output for s in manifest.state if s.input in manifest.input_names},
        abi=None if aot else f"{profile.architecture.name}, {floats} float",
    )


def interface_of_example(inputs: Tensors, outputs: Tensors, has_state: bool) -> Interface:
    """For a release of --aot that states no interface, from its recorded case."""

    def described(arrays: Tensors) -> list[Tensor]:
        return [Tensor(name=n, dtype=a.dtype.name, shape=a.shape) for n, a in arrays.items()]

    return Interface(
        layout="aot",
        inputs=described(inputs),
        outputs=described(outputs),
        state=None if has_state else {},
        is_example=True,
    )


def changes(old: Interface, new: Interface) -> Iterator[str]:
    """Each way in which a program for `old` would be wrong for `new`."""
    if old.layout != new.layout:
        yield f"the release was {_LAYOUTS[old.layout]}, and would be {_LAYOUTS[new.layout]}"
    elif old.abi != new.abi:
        yield f"the library was for {old.abi}, and would be for {new.abi}"
    is_example = old.is_example or new.is_example
    yield from _list_changes("input", old.inputs, new.inputs, is_example)
    yield from _list_changes("output", old.outputs, new.outputs, is_example)
    if old.state is not None and new.state is not None and old.state != new.state:
        yield f"the state was {_pairs(old.state)}, and would be {_pairs(new.state)}"


def _list_changes(
    kind: str, old: Sequence[Tensor], new: Sequence[Tensor], is_example: bool
) -> Iterator[str]:
    before, after = [tensor.name for tensor in old], [tensor.name for tensor in new]
    if before != after:
        yield f"the {kind}s were {before}, and would be {after}"
    by_name = {tensor.name: tensor for tensor in new}
    for tensor in old:
        if tensor.name in by_name:
            for was, would_be in _tensor_changes(tensor, by_name[tensor.name], is_example):
                yield f"{kind} '{tensor.name}' had {was}, and would have {would_be}"


def _tensor_changes(old: Tensor, new: Tensor, is_example: bool) -> Iterator[tuple[str, str]]:
    if old.dtype != new.dtype:
        yield f"the type {old.dtype}", new.dtype
    sizes = zip(old.shape, new.shape, strict=False)
    fits = all(a == b or (is_example and None in (a, b)) for a, b in sizes)
    if len(old.shape) != len(new.shape) or not fits:
        yield f"the shape {_shape(old)}", _shape(new)
    for axis, bound in new.bounds.items() if not is_example else ():
        if axis not in old.bounds or bound < old.bounds[axis]:
            earlier = f"a bound of {old.bounds[axis]}" if axis in old.bounds else "no bound"
            yield f"{earlier} on axis {axis}", f"a bound of {bound}"
    if old.quantization and new.quantization and old.quantization != new.quantization:
        yield f"the scale and zero point {old.quantization}", str(new.quantization)
    if old.classes != new.classes and not is_example:
        yield f"the classes {reprlib.repr(list(old.classes))}", reprlib.repr(list(new.classes))


def _shape(tensor: Tensor) -> str:
    return format_shape("any" if size is None else size for size in tensor.shape)


def _pairs(state: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={output}" for name, output in state.items()) or "none"
