"""Words the VM's failures in terms of the user's inputs and nodes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from deploykit.data.tensors import Tensors
from deploykit.device.rpc.client import CrashError, RemoteError
from deploykit.support.terminal import one_line

_MOST_NAMED = 8
_VM_CHECK = re.compile(r"Check failed: .*\((-?\d+) vs\. (-?\d+)\) : ErrorContext\(.*", re.S)
_KERNEL_CHECK = re.compile(
    r"(?:\w+Error: )?(?:Mismatched|Invalid) [^\n]* when calling:\s*`?(\w+)\(.*", re.S
)


@contextmanager
def explaining(inputs: Tensors, kernel_nodes: Mapping[str, Sequence[str]]) -> Iterator[None]:
    """Around a run on these inputs."""
    try:
        yield
    except CrashError:
        raise
    except RemoteError as error:
        raise RemoteError(explained(error.message, inputs, kernel_nodes), error.hint) from error


def explained(message: str, inputs: Tensors, kernel_nodes: Mapping[str, Sequence[str]]) -> str:
    def of_kernel(found: re.Match[str]) -> str:
        nodes = _few([f"'{node}'" for node in kernel_nodes.get(found[1], ())])
        return f"the tensors that reach {nodes or 'a node'} have sizes that do not fit together"

    message = _KERNEL_CHECK.sub(of_kernel, message)
    message = _VM_CHECK.sub(r"inside the model, an axis has size \1 where \2 is needed", message)
    shapes = _few([f"'{name}' {list(array.shape)}" for name, array in inputs.items()])
    return f"{message}\nThe inputs were {shapes}." if shapes else message


def _few(texts: Sequence[str]) -> str:
    rest = len(texts) - _MOST_NAMED
    return one_line(", ".join(texts[:_MOST_NAMED])) + (f" and {rest} more" if rest > 0 else "")
