"""A folder that an earlier release deployed shows a status, rolls back and takes new releases."""

import subprocess
import tarfile

import pytest

import deploykit


@pytest.mark.parametrize(("commit", "aot"), [("623248d", False), ("2eec8de", True)])
def test_a_deployed_folder_goes_on(old, commit, aot):
    root = old / f"deployed-{commit}"
    with tarfile.open(old / f"{root.name}.tar.xz") as archive:
        archive.extractall(old, filter="data")
    first, second = sorted(path.name for path in (root / "releases").iterdir())

    def deploy(bundle=None, **options):
        result = deploykit.deploy(bundle, to=root, device="qemu", profile="armeb", **options)
        assert result.passed, result.summary
        assert (root / "current").readlink().name == result.current
        subprocess.run(["qemu-armeb", root / "current/run", "test"], check=True)
        return result

    status = deploy(status=True)
    assert (status.current, [each.name for each in status.details]) == (second, [first, second])
    assert deploy(rollback=True).current == first
    assert deploy(rollback=True, release=first).current == first

    bundle = deploykit.build("model.onnx", profile="armeb", output="new").bundle
    with pytest.raises(deploykit.InputError, match="the release was"):
        deploy(bundle, aot=not aot)
    third = deploy(bundle, aot=aot, label="new")
    assert (third.before, third.current[:6]) == (first, "000003")
    assert deploy(rollback=True).current == first
    assert deploy(rollback=True, release="new").current == third.current
