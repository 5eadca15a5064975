"""Recognises what TVM's old graph executor left behind, and says what to do instead."""

from pathlib import Path

from deploykit.errors import InputError

_HINT = (
    "Start again from the ONNX model: 'deploykit build --profile P MODEL.onnx -o BUNDLE', then "
    "'deploykit export'. "
    "Weights in a .params file can be kept: see 'deploykit params', and --params."
)


def refuse_graph_executor_file(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(2**16)
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if start.startswith(b"\x7fELF"):
        raise InputError(
            f"{path}: this is a compiled library, which cannot be turned into a bundle", _HINT
        )
    if text.startswith(b"{") and any(key in text for key in (b'"nodes"', b'"arg_nodes"')):
        raise InputError(
            f"{path}: this is a graph for TVM's graph executor, which TVM has removed", _HINT
        )
