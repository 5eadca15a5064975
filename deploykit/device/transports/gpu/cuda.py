"""Asks a server what CUDA device it has, and whether a profile's kernels can run on it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploykit.device.rpc.client import RemoteError, RpcClient
from deploykit.device.rpc.values import CPU, DLDevice
from deploykit.errors import InputError
from deploykit.profile.schema import GpuSection, Profile

_CUDA = DLDevice(2, 0)
# TVM's DeviceAttrKind.
_EXISTS, _THREADS, _SHARED_BYTES, _CAPABILITY = 0, 1, 3, 4
# A packed module's kind, its size, and its format.
_SOURCE_MODULE = re.compile(rb"\x04\0{7}cuda.{8}\x04\0{7}cuda", re.S)
_DRIVER = "NVIDIA's driver, 580 or later"


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    threads_per_block: int
    shared_bytes: int


def choose_dl_device(client: RpcClient, profile: Profile | None, device: str) -> DLDevice:
    """Where a program's tensors go. If it wants a GPU, the server must have one that fits."""
    if profile is None or profile.gpu is None:
        return CPU
    check_gpu_fits(profile.gpu, find_gpu(client, profile.gpu, device), device)
    return _CUDA


def refuse_cuda_source(library: Path, profile: Profile | None) -> None:
    if profile and profile.gpu and _SOURCE_MODULE.search(library.read_bytes()):
        raise InputError(
            f"{library}: its kernels are CUDA source, which TVM would compile with "
            "--use_fast_math, and so compute other numbers",
            "Build the model again, with the 'cuda' extra.",
        )


def find_gpu(client: RpcClient, wanted: GpuSection, device: str) -> Gpu:
    def ask(attribute: int) -> Any:
        return client.call("runtime.GetDeviceAttr", _CUDA.device_type, _CUDA.device_id, attribute)

    start = f"the model is for a CUDA GPU ({wanted.arch}), and the server on {device}"
    if not client.has_function("device_api.cuda"):
        can_tell = client.has_function("deploykit.why_no_cuda")
        cause = f": {client.call('deploykit.why_no_cuda')}" if can_tell else ""
        raise InputError(
            f"{start} has not loaded TVM's CUDA runtime{cause}",
            "It must be TVM's own server. The wheel's runtime needs libcudart.so.13, from "
            f"pip's nvidia-cuda-runtime or a CUDA 13 toolkit, and libcuda.so.1, from {_DRIVER}.",
        )
    hint = f"See what nvidia-smi and CUDA_VISIBLE_DEVICES say there. TVM's wheel needs {_DRIVER}."
    try:
        exists = ask(_EXISTS)
    except RemoteError as error:
        raise InputError(f"{start} cannot use CUDA: {error.message}", hint) from error
    if not exists:
        raise InputError(f"{start} finds no GPU, or a driver too old for its CUDA runtime", hint)
    major, minor = map(int, ask(_CAPABILITY).split("."))
    return Gpu((major, minor), ask(_THREADS), ask(_SHARED_BYTES))


def check_gpu_fits(wanted: GpuSection, found: Gpu, device: str) -> None:
    # A cubin runs on later minor versions of its own generation only.
    same_family = (
        found.capability[0] == wanted.capability[0] and found.capability >= wanted.capability
    )
    if (
        not same_family
        or found.threads_per_block < wanted.threads_per_block
        or found.shared_bytes < 1024 * wanted.shared_memory_kb
    ):
        arch = f"sm_{found.capability[0]}{found.capability[1]}"
        limits = f"threads_per_block: {found.threads_per_block}, "
        limits += f"shared_memory_kb: {found.shared_bytes // 1024}"
        raise InputError(
            f"code for {wanted.arch} and the profile's limits cannot run on the GPU of {device}, "
            f"which is {arch}",
            f"Extend the profile with 'gpu: {{arch: {arch}, {limits}}}'.",
        )
