"""A deploy never breaks the program on the device."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.package.bundle.folder import open_bundle
from deploykit.workflows.deployment.interfaces import changes, interface_of


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """The first two differ only inside."""
    place, x = tmp_path_factory.mktemp("bundles"), {"x": normal(1, 4)}
    models = [model_of(f"y = {op}(x)", x) for op in ("Neg", "Abs")]
    models.append(model_of("y = Neg(x)", {"x": normal(1, 5)}))
    return [
        deploykit.build(saved(m, place / "m.onnx"), profile="host", output=place / str(i)).bundle
        for i, m in enumerate(models)
    ]


def current(root):
    return (root / "current").readlink().name


def forget_interface(root):
    """Leaves the record as releases that state no interface have it."""
    record = root / "current/release.json"
    fields = json.loads(record.read_text())
    del fields["interface"]
    record.write_text(json.dumps(fields))


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("aot", [False, True])
def test_another_interface_is_refused_unless_asked(bundles, tmp_path, aot, is_recorded):
    def deploy(bundle, **options):
        result = deploykit.deploy(bundle, to=tmp_path, device="local", **{"aot": aot, **options})
        assert result.passed
        if not is_recorded and result.sent:
            forget_interface(tmp_path)
        return result.current

    assert deploy(bundles[0]) == deploy(bundles[0])
    second = deploy(bundles[1])
    with pytest.raises(deploykit.InputError, match=r"'x' had the shape \[1, 4\], .* \[1, 5\]"):
        deploy(bundles[2])
    with pytest.raises(deploykit.InputError, match=r"the release was .*, and would be"):
        deploy(bundles[1], aot=not aot)
    assert current(tmp_path) == second
    third = deploy(bundles[2], change_interface=True)
    with pytest.raises(deploykit.InputError, match=f"would break a program that uses {third}"):
        deploy(bundles[2], rollback=True)
    assert deploy(bundles[2], rollback=True, change_interface=True) == second


def test_an_interface_that_cannot_be_read_is_not_taken_on_trust(bundles, tmp_path):
    deploykit.deploy(bundles[0], to=tmp_path, device="local")
    for name in ("release.json", "manifest.json"):
        (tmp_path / "current" / name).write_text("rot")
    with pytest.raises(deploykit.InputError, match="cannot be read"):
        deploykit.deploy(bundles[1], to=tmp_path, device="local")


def test_a_stored_release_is_understood(bundles, tmp_path):
    old, name = Path(__file__).parents[1] / "stored/v1", "000001-9d535aba"
    shutil.copy(old / "release.json", shutil.copytree(old / "bundle", tmp_path / "releases" / name))
    (tmp_path / "current").symlink_to(f"releases/{name}")
    with pytest.raises(deploykit.InputError, match=r"was for armeb(?s:.*)\[1, 4, 6, 6\]"):
        deploykit.deploy(bundles[0], to=tmp_path, device="local")


def test_each_part_of_an_interface_counts(tmp_path):
    inputs = {"q": np.zeros((2, 3), np.int8), "h": normal(1)}
    body = "y = DequantizeLinear(q, scale, zero) y2 = Neg(h)"
    model = model_of(body, inputs, 18, [("q", 0, "n")], scale=np.float32(0.5), zero=np.int8(3))
    options = {"state": {"h": "y2"}, "max_shapes": {"q": (8, 3)}, "output": tmp_path / "b"}
    built = deploykit.build(saved(model, tmp_path / "m.onnx"), profile="host", **options)
    old = interface_of(open_bundle(built.bundle), aot=True)
    q, h = old.inputs

    def found(**fields):
        return "; ".join(changes(old, old.model_copy(update=fields)))

    def with_q(**fields):
        return found(inputs=[q.model_copy(update=fields), h])

    assert found() == with_q(bounds={0: 9}) == with_q(bounds={}) == with_q(quantization=None) == ""
    assert "were ['q', 'h'], and would be ['h', 'q']" in found(inputs=[h, q])
    assert "were ['y', 'y2'], and would be ['y']" in found(outputs=old.outputs[:1])
    assert "the state was h=y2, and would be none" in found(state={})
    assert "would be ['p', 'h']" in with_q(name="p")
    assert "the type int8, and would have uint8" in with_q(dtype="uint8")
    assert "[any, 3], and would have [2, 3]" in with_q(shape=(2, 3), bounds={})
    assert "a bound of 8 on axis 0, and would have a bound of 4" in with_q(bounds={0: 4})
    assert "zero point (0.5, 3), and would have (0.25, 3)" in with_q(quantization=(0.25, 3))
    assert "the classes [], and would have ['cat']" in with_q(classes=("cat",))
