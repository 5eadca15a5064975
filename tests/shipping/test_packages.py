"""A model as a wheel, a .deb, an .ipk or a recipe installs, and computes what was verified."""

import importlib
import io
import subprocess
import sys
import tarfile

import numpy as np
import onnxruntime
import pytest
import uv
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from elftools.elf.elffile import ELFFile
from helpers import model_of, normal, saved
from tflite_files import Subgraph

import deploykit
from deploykit.package.distributions import architectures
from deploykit.profile.lookup import load_profile
from deploykit.toolchain.checks import needed_versions

X = normal(3, 64)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a free size, state, an output whose size the data decides, and a call of libm."""
    body = """
        m = MatMul(x, w) y = Atan(m) s = ReduceSum(y) y_next = Add(h, s)
        r = Relu(y) y_where = NonZero(r)
    """
    inputs = {"x": X, "h": np.zeros((1, 1), np.float32)}
    proto = model_of(body, inputs, symbolic=[("x", 0, "n")], w=normal(64, 96))
    return saved(proto, tmp_path_factory.mktemp("packages") / "net.onnx")


@pytest.fixture(scope="module")
def bundle(model):
    options = {"state": {"h": "y_next"}, "max_shapes": {"x": (40, 64)}}
    return deploykit.build(model, profile="host", output=model.with_name("b"), **options).bundle


def installed(bundle, name, tmp_path, monkeypatch):
    wheel = deploykit.export(bundle, output=tmp_path / "out", package="wheel", name=name).package
    install = [uv.find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--no-cache"]
    subprocess.run([*install, "-p", sys.executable, "-t", tmp_path / "site", wheel], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return importlib.import_module(name)


def test_a_wheel_runs_streams_and_checks_its_arrays(model, bundle, tmp_path, monkeypatch):
    net = installed(bundle, "Some_net", tmp_path, monkeypatch)
    reference, runner = onnxruntime.InferenceSession(model), net.Model()
    state = np.zeros((1, 1), np.float32)
    for x in (X, normal(40, 64, seed=1), np.asfortranarray(X).astype(">f4")):
        y, state, where = reference.run(
            ["y", "y_next", "y_where"], {"x": x.astype("f4"), "h": state}
        )
        outputs = runner.run({"x": x})
        np.testing.assert_allclose(outputs["y"], y, 1e-4, 1e-5)
        np.testing.assert_array_equal(outputs["y_where"], where, strict=True)
    many = {"x": normal(40, 64)}
    np.testing.assert_array_equal(net.Model(threads=3).run(many)["y"], runner.run(many)["y"])
    for inputs, said in (
        ({"x": X.astype(np.float64)}, "must be float32, not float64"),
        ({"x": normal(41, 64)}, r"at most \[40, 64\]"),
        ({"x": normal(3, 32)}, r"not \[3, 32\]"),
        ({"x": X[0]}, r"not \[64\]"),
        ({"z": X}, r"the inputs are \['x'\]"),
    ):
        with pytest.raises(ValueError, match=said):
            runner.run(inputs)

    options = net.SessionOptions()
    options.graph_optimization_level = net.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = net.InferenceSession(str(model), options, net.get_available_providers())
    ours, theirs = session.get_inputs()[0], reference.get_inputs()[0]
    assert ours == (theirs.name, theirs.type, theirs.shape)
    np.testing.assert_array_equal(session.run(["y"], {"x": X.tolist()})[0], outputs["y"])
    (tmp_path / "net.onnx").write_bytes(b"retrained")
    for other in (tmp_path / "net.onnx", "absent.onnx", b"other"):
        with pytest.raises(ValueError, match=r"compiled from net\.onnx"):
            net.InferenceSession(other)


def test_a_wheel_takes_a_frozen_input_only_with_its_value(tmp_path, monkeypatch):
    inputs = {"x": X, "gain": np.array(3, np.float32)}
    np.save(tmp_path / "gain.npy", inputs["gain"])
    path = saved(model_of("y = Mul(x, gain)", inputs), tmp_path / "m.onnx")
    options = {"constants": {"gain": tmp_path / "gain.npy"}, "output": tmp_path / "b"}
    built = deploykit.build(path, profile="host", **options).bundle
    session = installed(built, "frozen_net", tmp_path, monkeypatch).InferenceSession(path)
    for given in (inputs, {"x": X}, {"x": X, "gain": np.array(3, ">f4")}):
        np.testing.assert_array_equal(session.run(None, given)[0], X * 3)
    with pytest.raises(ValueError, match="'gain' was compiled in"):
        session.run(None, {"x": X, "gain": np.array(4, np.float32)})


def test_a_wheel_stands_in_for_litert_with_its_variables(tmp_path, monkeypatch):
    graph = Subgraph()
    x, kind = graph.input("int8", [1, 5], 0.5, 3, name="serving:0"), ("int8", 0.25, -7)
    handle = graph.add("VAR_HANDLE", [], "resource", "VarHandle", hidden=True, sharedName="v")
    start = graph.subgraph()
    inner = start.add("VAR_HANDLE", [], "resource", "VarHandle", hidden=True, sharedName="v")
    start.add("ASSIGN_VARIABLE", [inner, start.constant(np.ones((1, 5)), "float32")], [])
    graph.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.number)
    kept = graph.add("READ_VARIABLE", [handle], graph.tensor("float32", [1, 5]), hidden=True)
    given = graph.add("DEQUANTIZE", [x], "float32", hidden=True)
    total = graph.add("ADD", [kept, given], "float32", hidden=True)
    graph.add("ASSIGN_VARIABLE", [handle, total], [])
    graph.sign("serving_default", {"x": x}, {"y": graph.add("QUANTIZE", [total], kind)})
    path = graph.save(tmp_path / "m.tflite")
    built = deploykit.build(path, profile="host", output=tmp_path / "b").bundle
    ours = installed(built, "lite_net", tmp_path, monkeypatch).lite.Interpreter(str(path))
    assert type(ours) is importlib.import_module("lite_net.interpreter").Interpreter
    theirs = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)

    def program(interpreter):
        interpreter.allocate_tensors()
        (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
        seen = [[d["name"], d["dtype"], d["quantization"], list(d["shape"])] for d in (given, made)]
        interpreter.set_tensor(given["index"], np.arange(5, dtype=np.int8)[None])
        for step in range(3):
            interpreter.tensor(given["index"])()[0, 0] = step
            interpreter.invoke()
            seen.append(interpreter.get_tensor(made["index"]).tolist())
        return seen

    expected = program(theirs)
    assert program(ours) == expected
    assert expected[2] != expected[3]
    ours.reset_all_variables()
    assert program(ours) == expected
    with pytest.raises(ValueError, match="take an index from the details"):
        ours.get_tensor(0)

    assert ours.get_signature_list() == theirs.get_signature_list()
    runners = [each.get_signature_runner("serving_default") for each in (ours, theirs)]
    np.testing.assert_equal(*(runner(x=np.full((1, 5), -9, np.int8)) for runner in runners))
    assert runners[0].get_output_details()["y"]["quantization"] == (0.25, -7)
    with pytest.raises(ValueError, match="not 'train'"):
        ours.get_signature_runner("train")


PROGRAM = """
#include <net_model.h>
static char workspace[NET_MODEL_WORKSPACE_BYTES];
static float x[64], y[NET_MODEL_Y_COUNT];
static int64_t where[NET_MODEL_Y_WHERE_COUNT];
int main(void) {
  int64_t shape[] = {1, 64}, y_shape[2], where_shape[2];
  net_model_state state;
  net_model_reset(&state);
  return net_model_run(x, shape, y, y_shape, where, where_shape, &state, workspace) ||
         y_shape[1] != 96;
}
"""


def check_installation(root, tmp_path):
    """A program links with what is there, with no -lm, and still runs once that is stripped."""
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = [f"-I{root}/usr/include", f"-L{root}/usr/lib", "-lnet_model"]
    subprocess.run(["gcc", tmp_path / "main.c", *flags, "-o", tmp_path / "main"], check=True)
    (library,) = root.glob("usr/lib/libnet_model.so.*")
    subprocess.run(["strip", library], check=True)
    (root / "usr/lib/libnet_model.so").unlink()
    subprocess.run([tmp_path / "main"], env={"LD_LIBRARY_PATH": library.parent}, check=True)


def test_a_deb(bundle, tmp_path):
    deb = deploykit.export(
        bundle, output=tmp_path / "o", package="deb", package_version="1.2"
    ).package
    names = ["Package", "Architecture", "Depends"]
    fields = subprocess.check_output(["dpkg-deb", "-f", deb, *names], text=True)
    assert (deb.name, fields.split()[1::2]) == (
        "libnet-model_1.2_amd64.deb",
        ["libnet-model", "amd64", "libc6"],
    )
    subprocess.run(["dpkg-deb", "-x", deb, tmp_path / "root"], check=True)
    assert (tmp_path / "root/usr/share/licenses/libnet-model/deploykit-LICENSE").is_file()
    check_installation(tmp_path / "root", tmp_path)


def test_an_ipk_is_the_same_each_time(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    one, two = (deploykit.export(bundle, output=tmp_path / n, package="ipk").package for n in "ab")
    assert (one.name, one.read_bytes()) == (
        "libnet-model_0.20231114.221320_x86_64.ipk",
        two.read_bytes(),
    )
    with tarfile.open(one) as outer:
        data = io.BytesIO(outer.extractfile("./data.tar.gz").read())
    with tarfile.open(fileobj=data) as inner:
        inner.extractall(tmp_path / "root", filter="data")
    check_installation(tmp_path / "root", tmp_path)


def test_the_recipes_install_what_they_hold(bundle, tmp_path):
    folder = deploykit.export(bundle, output=tmp_path / "b", package="buildroot").package
    rule = f"include {folder}/libnet-model.mk\n{folder}/files/.done:\n"
    (tmp_path / "Makefile").write_text(f"{rule}\t$(LIBNET_MODEL_INSTALL_STAGING_CMDS)\n")
    subprocess.run(["make", "INSTALL=install", "STAGING_DIR=staging"], cwd=tmp_path, check=True)
    check_installation(tmp_path / "staging", tmp_path)
    hashes = (folder / "libnet-model.hash").read_text().replace("sha256  ", "")
    subprocess.run(["sha256sum", "-c"], input=hashes, text=True, cwd=folder / "files", check=True)

    folder = deploykit.export(bundle, output=tmp_path / "y", package="yocto").package
    steps = next(folder.glob("*.bb")).read_text().partition("do_install() {")[2].partition("\n}")[0]
    places = f"S={folder}/files/libnet-model D={tmp_path}/d includedir=/usr/include libdir=/usr/lib"
    subprocess.run(["sh", "-ec", f"{places}\n{steps}"], check=True)
    check_installation(tmp_path / "d", tmp_path)


def test_a_shared_library_for_a_bare_cpu_needs_no_helper(digits_bundle, tmp_path):
    bounds = {"image": (2, 1, 8, 8)}
    deploykit.export(digits_bundle, output=tmp_path / "o", aot=True, max_shapes=bounds)
    with (tmp_path / "o/lib/shared/libdigits_model.so").open("rb") as file:
        symbols = list(ELFFile(file).get_section_by_name(".dynsym").iter_symbols())[1:]
    assert not needed_versions(tmp_path / "o/lib/shared/libdigits_model.so")
    assert {symbol.name for symbol in symbols} == {"digits_model_run", "digits_model_run_with"}


def test_architectures():
    def names(profile):
        profile = load_profile(profile)
        wheel = ".".join(architectures.wheel_platforms(profile)).replace("linux_", "")
        return (
            wheel,
            architectures.debian_architecture(profile),
            architectures.opkg_architecture(profile),
        )

    assert names("imx6ull") == ("armv7l.armv8l", "armhf", "arm_cortex-a7_neon-vfpv4")
    assert names("pi-zero") == ("armv6l.armv7l.armv8l", "armhf", "arm_arm1176jzf-s_vfp")
    assert names("pi-4") == ("aarch64", "arm64", "aarch64_cortex-a72")
    assert architectures.opkg_architecture(load_profile("mt7621")) == "mipsel_24kc"
    with pytest.raises(deploykit.InputError, match="Debian has no port"):
        names("mips")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--aot --name=stdint", "hide the system's <stdint.h>"),
        ("--package=deb --name=m", "hide the system's libm"),
        ("--package=wheel --name=json", "a module of Python's"),
        ("--package=rpm", "unknown kind"),
        ("--package=deb --package-version=1.0-x", "not numbers"),
        ("--package=ipk --architecture=../x", "not the name"),
        ("--architecture=arm", "goes with --package"),
    ],
)
def test_what_is_refused(cli, bundle, tmp_path, words, said):
    outcome = cli("export", bundle, "-o", "out", *words.split())
    assert (outcome.status, said in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()
