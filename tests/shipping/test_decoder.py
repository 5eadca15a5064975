"""A language model whose key-value cache grows in place: in the agent, the SDK and --aot."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import normal, open_session, parse_model, saved

import deploykit
from deploykit import DeviceError
from deploykit.package.bundle.folder import open_bundle
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows.shared.programs import program_of

# The first layer is as ONNX Runtime's model builder writes one, and the second as PyTorch does.
DECODER = """(int64[b, n] input_ids, int64[b, total] attention_mask,
        float[b, 1, t, 16] past_k0, float[b, 1, t, 16] past_v0,
        float[b, 2, t, 16] past_k1, float[b, 2, t, 16] past_v1)
        => (logits, present_k0, present_v0, present_k1, present_v1) {
    counts = ReduceSum<keepdims = 0>(attention_mask, one)  ends = Sub(counts, one)
    lasts = Cast<to = 6>(ends)  size = Shape<start = 1>(attention_mask)  whole = Cast<to = 6>(size)
    qkv = Gather(embedding, input_ids)
    mixed, present_k0, present_v0 = vendor.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (qkv, "", "", past_k0, past_v0, lasts, whole, cosines, sines)
    split = Reshape(mixed, heads)  q = Transpose<perm = [0, 2, 1, 3]>(split)  v = Sin(q)
    present_k1 = Concat<axis = -2>(past_k1, q)  present_v1 = Concat<axis = 2>(past_v1, v)
    turned = Transpose<perm = [0, 1, 3, 2]>(present_k1)  scores = MatMul(q, turned)
    weights = Softmax(scores)  result = MatMul(weights, present_v1)
    back = Transpose<perm = [0, 2, 1, 3]>(result)  joined = Reshape(back, merged)
    logits = MatMul(joined, unembedding)
}"""
VOCABULARY, CONTEXT = 50, 400
PASTS = ["past_k0", "past_v0", "past_k1", "past_v1"]
PRESENTS = [name.replace("past", "present") for name in PASTS]
BOUNDS = {"input_ids": (1, 70), "attention_mask": (1, CONTEXT)}
BOUNDS |= {"past_*0": (1, 1, CONTEXT, 16), "past_*1": (1, 2, CONTEXT, 16)}


class Oracle:
    def __init__(self, path):
        self._reference = Reference(path, ["logits", *PRESENTS])
        self.state = {n: np.zeros((1, 1 + int(n[-1]), 0, 16), np.float32) for n in PASTS}

    def inputs(self, tokens):
        mask = np.ones((1, self.state["past_k0"].shape[2] + len(tokens)), np.int64)
        return {"input_ids": np.array([tokens], np.int64), "attention_mask": mask}

    def logits(self, tokens):
        outputs = self._reference.run(self.inputs(tokens) | self.state)
        self.state = {past: outputs[name] for past, name in zip(PASTS, PRESENTS, strict=True)}
        return outputs["logits"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    weights = {"embedding": normal(VOCABULARY, 64), "unembedding": normal(32, VOCABULARY)}
    weights |= {"cosines": np.cos(normal(CONTEXT, 8)), "sines": np.sin(normal(CONTEXT, 8))}
    model = parse_model(DECODER, one=[1], heads=[0, 0, 2, 16], merged=[0, 0, 32], **weights)
    model.opset_import[1].domain = model.graph.node[6].domain = "com.microsoft"
    return saved(model, tmp_path_factory.mktemp("decoder") / "decoder.onnx")


@pytest.fixture(scope="module")
def bundle(path):
    options = {"state": {"past*": "present*"}, "max_shapes": BOUNDS}
    return deploykit.build(path, profile="host", output=path.with_name("b"), **options).bundle


@pytest.mark.parametrize("aot", [False, True])
def test_a_stream_of_prompts_and_tokens(path, bundle, aot):
    oracle, random = Oracle(path), np.random.default_rng(0)

    def step(count, **state):
        tokens = random.integers(0, VOCABULARY, count)
        actual = loaded.run(oracle.inputs(tokens) | state)["logits"]
        np.testing.assert_allclose(actual, oracle.logits(tokens), 1e-4, 1e-4)

    with deploykit.load(bundle, aot=aot) as loaded:
        # In the VM, the cache outgrows its room twice.
        for count in (2, 1, 65, 1, 1, 70, 70, 1):
            step(count)
        with pytest.raises(DeviceError, match="longer than its key-value cache"):
            loaded.run(oracle.inputs([1, 2]) | {"input_ids": np.array([[1]])})
        step(1)
        oracle.state["past_v1"] = normal(*oracle.state["past_v1"].shape)
        step(1, past_v1=oracle.state["past_v1"])
        step(3)


def test_verify_reads_the_cache_inside_the_exported_library(bundle):
    result = deploykit.verify(bundle, aot=True)
    assert result.passed and result.inner_values


def test_the_example_generates_tokens(path, bundle):
    export = deploykit.export(bundle, output=path.with_name("static"), aot=True, name="net")
    assert (export.folder / "include/net.h").read_text().count("Each head has room") == len(PASTS)
    program, folder = path.with_name("example"), export.folder
    sources = [folder / "example/example.c", export.library]
    flags = ["-std=c89", "-Wall", "-Werror", "-I", folder / "include", "-lm", "-o", program]
    subprocess.run([folder / "bin/cc", *sources, *flags], check=True)

    oracle, prompt, expected = Oracle(path), [7 * i % VOCABULARY for i in range(75)], []
    oracle.logits(prompt[:70])
    for _ in range(10):
        expected.append(int(oracle.logits(expected[-1:] or prompt[70:])[0, -1].argmax()))
    printed = subprocess.check_output([program, "10", *map(str, prompt)], text=True)
    assert list(map(int, printed.split())) == expected
    ended = subprocess.run([program, "1000", "1"], capture_output=True, text=True)
    assert len(ended.stdout.split()) == CONTEXT and "--max-shape" in ended.stderr


def test_the_agent_leaves_the_cache_where_it_is(path, bundle):
    oracle, places = Oracle(path), []
    with open_session("host") as session:
        loaded = session.load(program_of(open_bundle(bundle)))
        for tokens in ([1] * 70, [2], [3] * 70):
            loaded.step(oracle.inputs(tokens))
            oracle.logits(tokens)
            places.append([tensor.view.data for tensor in loaded._stream._state.values()])
    assert places[0] == places[1] == places[2]


def test_the_sdk_carries_the_cache_and_gives_it_densely(path, bundle):
    sdk, program = deploykit.export(bundle, output=path.with_name("sdk")), path.with_name("steps")
    sources = ["-I", sdk.folder / "include", Path(__file__).with_name("programs") / "decoder.c"]
    subprocess.run(["gcc", *sources, sdk.library, "-lm", "-o", program], check=True)
    oracle, expected, counts = Oracle(path), [], [3, 1, 0, 70, 1]
    for count, end in zip(counts, np.cumsum(counts), strict=True):
        if count:
            expected.append(oracle.logits(np.arange(end - count, end) % VOCABULARY)[0, -1, -1])
    printed = subprocess.check_output([program, bundle, *map(str, counts)], text=True)
    expected += list(oracle.state["past_v1"].flat)
    np.testing.assert_allclose(np.array(printed.split(), float), expected, 1e-4, 1e-4)


def test_a_release_tests_itself_on_a_stream_whose_mask_grows(bundle, tmp_path):
    assert open_bundle(bundle).manifest.stream_steps > 2
    deploykit.deploy(bundle, to=str(tmp_path / "app"), devices=["local"], aot=True)
    tested = subprocess.run([tmp_path / "app/current/run", "test"], capture_output=True)
    assert tested.returncode == 0, tested.stderr
