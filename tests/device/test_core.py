"""The agent and the runner of --aot share native/core, and so give the same answers."""

import hashlib
import os
import sys
from pathlib import PurePosixPath

import pytest

from deploykit.device.files import RemoteFiles
from deploykit.device.rpc.client import RemoteError
from deploykit.device.selection import DeviceRequest, reached
from deploykit.profile.lookup import load_profile


@pytest.fixture(params=[False, True], ids=["agent", "aot"])
def files(request, profile):
    with (
        reached(load_profile(profile), DeviceRequest(aot=request.param)) as device,
        device.open() as session,
    ):
        yield RemoteFiles(session)


def test_files_are_hashed_read_and_run(files, tmp_path):
    path = tmp_path / "file"
    for size in (0, 1, 55, 56, 63, 64, 65, 119, 120, 4095, 4096, 4097, 70000):
        path.write_bytes(content := os.urandom(size))
        assert files.sha256(path) == hashlib.sha256(content).hexdigest(), size
    os.mkfifo(tmp_path / "pipe")
    assert [files.sha256(tmp_path / name) for name in (".", "absent")] == ["", ""]
    assert {files.read_bytes(tmp_path / name) for name in (".", "absent", "pipe")} == {b""}
    script = "print('x' * 10000); raise SystemExit(7)"
    assert files.execute([sys.executable, "-S", "-c", script]) == (7, "x" * 10000)
    with pytest.raises(RemoteError, match="file/below: Not a directory"):
        files.make_folders(PurePosixPath(path, "below"))
