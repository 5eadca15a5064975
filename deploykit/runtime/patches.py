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
    # With one thread a failed kernel reports success, leaving its output unwritten.
    Patch(
        "single-thread-errors",
        "thread_pool.cc",
        "(*flambda)(0, &env, cdata);",
        "if (int status = (*flambda)(0, &env, cdata)) return status;",
    ),
    # A worker counts itself done before it records its error, so the caller may miss that.
    Patch(
        "worker-errors",
        "thread_pool.cc",
        "num_pending_.fetch_sub(1);\n    par_errors_[task_id] =",
        "struct Done { std::atomic<int32_t>& left; ~Done() { --left; } } done{num_pending_};\n"
        "    par_errors_[task_id] =",
    ),
    # An idle worker spins on after it is told to end, and a program's exit waits for that.
    Patch(
        "prompt-exit",
        "thread_pool.cc",
        "i < spin_count && pending_.load() == 0",
        "i < spin_count && pending_.load() == 0 && !exit_now_.load(std::memory_order_relaxed)",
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
