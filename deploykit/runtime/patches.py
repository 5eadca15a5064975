"""Fixes to TVM's runtime sources, applied to a copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import ToolError


@dataclass(frozen=True)
class Patch:
    name: str
    file: str
    old: str
    new: str
    count: int = 1


PATCHES = (
    # Raw reads skip the byte swap, so no Relax model loads on a big-endian device.
    Patch("vm-section-sizes", "vm/executable.cc", "Read(&sz, sizeof(sz))", "Read(&sz)", count=2),
    Patch(
        "vm-constant-types",
        "vm/executable.cc",
        "Read(&constant_type, sizeof(constant_type))",
        "Read(&constant_type)",
    ),
    # Timings leave as native doubles, and clients read them as little-endian.
    Patch(
        "timer-byte-order",
        "timer.cc",
        "os.write(",
        "if (!TVM_FFI_IO_NO_ENDIAN_SWAP) ffi::ByteSwap(&speed, sizeof(speed), 1); os.write(",
    ),
    # It would go back to the process's pool, though each of the SDK's models has its own.
    Patch(
        "own-pool",
        "memory/memory_manager.cc",
        "Tensor::FromNDAlloc(BufferAlloc(buffer), shape, dtype, dev)",
        "Storage(buffer, this)->AllocTensor(0, shape, dtype)",
    ),
    # Each argument of a call would be copied, with its count of references, only to be viewed.
    Patch(
        "view-registers",
        "vm/vm.cc",
        "call_args[arg_index] = ReadRegister(curr_frame, arg.value());",
        "if (arg.value() < Instruction::kBeginSpecialReg) "
        "call_args[arg_index] = curr_frame->register_file[arg.value()]; "
        "else call_args[arg_index] = ReadRegister(curr_frame, arg.value());",
    ),
    # Each of main's arguments, such as a weight, would be copied twice on its way to a register.
    Patch(
        "view-arguments",
        "vm/vm.cc",
        "idx, const std::vector<RegType>& args)",
        "idx, ffi::PackedArgs args)",
        count=2,
    ),
    Patch(
        "pass-arguments",
        "vm/vm.cc",
        "std::vector<RegType> inputs(args.size() - 1);\n"
        "      for (size_t i = 0; i < inputs.size(); ++i) {\n"
        "        inputs[i] = args[i + 1];\n"
        "      }",
        "const ffi::PackedArgs inputs = args.Slice(1);",
    ),
    Patch(
        "store-arguments",
        "vm/vm.cc",
        "WriteRegister(frames_.back().get(), i, args[i]);",
        "curr_frame->register_file.at(i) = args[i];",
    ),
    # A tuple would be moved to a larger block as it grew.
    Patch(
        "whole-tuple",
        "vm/builtin.cc",
        "ffi::Array<ffi::Any> arr;",
        "ffi::Array<ffi::Any> arr; arr.reserve(args.size());",
    ),
    # With 32 bits, the size of a kernel's scratch could wrap round to one that is granted.
    Patch(
        "scratch-size",
        "device_api.cc",
        "AllocWorkspace(dev, static_cast<size_t>(size), type_hint)",
        "AllocWorkspace(dev, size > PTRDIFF_MAX ? throw std::bad_alloc() : size, type_hint)",
    ),
)


def apply_patches(runtime_folder: Path, patches: Sequence[Patch]) -> None:
    for patch in patches:
        path = runtime_folder / patch.file
        source = path.read_text(encoding="utf-8") if path.is_file() else ""
        if (found := source.count(patch.old)) != patch.count:
            raise ToolError(
                f"cannot apply the fix '{patch.name}': TVM's src/runtime/{patch.file} has "
                f"'{patch.old}' {found} times, not {patch.count}",
                "The installed apache-tvm is not the release that deploykit pins. "
                "Reinstall deploykit.",
            )
        path.write_text(source.replace(patch.old, patch.new), encoding="utf-8")
