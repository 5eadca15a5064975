"""Serves one session of the installed TVM on standard input and output, so that no port opens.

It is sent to a board and run by that board's Python, so it imports nothing of deploykit. The
stream is private, so it starts with no handshake.
"""

import ctypes
import os
import socket
import sys
import threading
from pathlib import Path


def load_cuda_library() -> None:
    """pip puts libcudart where the dynamic loader, and so TVM, does not look."""
    for folder in sys.path:
        if (library := Path(folder, "nvidia/cu13/lib/libcudart.so.13")).is_file():
            ctypes.CDLL(str(library))
            return


def why_no_cuda() -> str:
    """TVM hides the error with which its CUDA runtime failed to load, so this loads it again."""
    from tvm.base import _LOADED_LIBS

    runtime = Path(_LOADED_LIBS["tvm_runtime"]._name).resolve().with_name("libtvm_runtime_cuda.so")
    try:
        ctypes.CDLL(str(runtime))
    except OSError as error:
        return str(error)
    return ""


def serve() -> None:
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        load_cuda_library()
        import tvm
        from tvm.rpc.server import _server_env
    except Exception as error:
        os.write(output, f"importing tvm failed: {error!r}\n".encode())
        return
    tvm.register_global_func("deploykit.why_no_cuda", why_no_cuda)
    folder = _server_env(None)
    # TVM's loop takes only a socket, and SSH gives pipes.
    ours, theirs = socket.socketpair()

    def pump(source: int, sink: int) -> None:
        try:
            while data := os.read(source, 2**16):
                while data:
                    data = data[os.write(sink, data) :]
        finally:
            folder.remove()
            os._exit(0)

    for ends in ((0, ours.fileno()), (ours.fileno(), output)):
        threading.Thread(target=pump, args=ends).start()
    theirs.sendall(b"ready\n")
    tvm.get_global_func("rpc.ServerLoop")(theirs.detach())


if __name__ == "__main__":
    serve()
