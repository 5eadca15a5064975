"""Brings weights to the agent as one block in its own byte order, unless it has them already."""

import hashlib
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from deploykit.data.tensors import Array, dlpack_type, raw_bytes
from deploykit.device.rpc.client import CHUNK_BYTES, RemoteError, RpcClient
from deploykit.device.rpc.values import RemoteObject
from deploykit.support import progress

_ALIGNMENT = 64


def bind_weights(
    client: RpcClient,
    function: RemoteObject,
    weights: Sequence[Array],
    content_hash: str,
    byte_order: str,
    device: str,
    check_memory: Callable[[int, str], None],
) -> RemoteObject:
    """A function on the device that calls `function` with the weights after its own arguments."""
    index = b""
    size = 0
    for array in weights:
        fields = (size, *dlpack_type(array.dtype)[:2], array.ndim, *array.shape)
        index += struct.pack(f"<{len(fields)}Q", *fields)
        size += array.nbytes + _padding(array)
    checksum = 0
    for chunk in _chunks(weights, byte_order):
        checksum = zlib.crc32(chunk, checksum)
    name = hashlib.sha256(f"{content_hash} {byte_order}".encode() + index).hexdigest()[:32]
    try:
        is_cached = client.call("deploykit.weights.open", name, size, checksum)
    except RemoteError as error:
        if "no memory" in error.message:
            check_memory(size, "the weights")
        raise
    if not is_cached:
        if not client.call("deploykit.weights.are_pageable"):
            check_memory(size, "the weights")
        with progress.step(f"Sending weights to {device}", size) as advance:
            calls = ((chunk,) for chunk in _chunks(weights, byte_order))
            client.call_each("deploykit.weights.append", calls, lambda sent: advance(len(sent[0])))
    bound: RemoteObject = client.call("deploykit.weights.bind", index, function)
    return bound


def _padding(array: Array) -> int:
    return _ALIGNMENT - array.nbytes % _ALIGNMENT


def _chunks(weights: Sequence[Array], byte_order: str) -> Iterator[memoryview]:
    for array in weights:
        content = raw_bytes(array)
        for start in range(0, len(content), CHUNK_BYTES):
            chunk = content[start : start + CHUNK_BYTES]
            if byte_order == "big":
                chunk = raw_bytes(np.frombuffer(chunk, f"u{array.itemsize}").byteswap())
            yield chunk
        yield memoryview(bytes(_padding(array)))
