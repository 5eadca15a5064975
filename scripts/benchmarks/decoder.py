"""A language model in 4 bits beside ONNX Runtime and llama.cpp: `decoder.py FOLDER TEXT`.

The folder holds what decoder_files.py writes. llama.cpp's programs must be on PATH. Each side's
best time counts. As in llama.cpp, only a prompt's last token is given logits.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deploykit.device.selection import DeviceRequest, reached
from deploykit.package.bundle.folder import Bundle
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import import_onnx_runtime
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

PROMPT, TOKENS = 512, 16
WORKS = ("A token", f"A token after {PROMPT}", f"A prompt of {PROMPT}")
# Lets the side that has just run stop spinning.
PAUSE_SECONDS = 0.3

Step = Callable[[np.ndarray, int], np.ndarray]
"""From tokens, and how many came before them, to logits."""


def inputs_of(tokens: np.ndarray, before: int) -> dict[str, np.ndarray]:
    mask = np.ones((1, before + len(tokens)), np.int64)
    return {"input_ids": tokens[np.newaxis], "attention_mask": mask}


def write_with_last_logits(source: Path, target: Path) -> None:
    model = onnx.load(source)
    graph = model.graph
    place, head = next((n, node) for n, node in enumerate(graph.node) if "logits" in node.output)
    bounds = {"last.start": -1, "last.end": 2**31, "last.axis": 1}
    graph.initializer.extend(numpy_helper.from_array(np.array([v]), n) for n, v in bounds.items())
    cut = helper.make_node("Slice", [head.input[0], *bounds], ["last.hidden"], "last.hidden")
    head.input[0] = "last.hidden"
    graph.node.insert(place, cut)
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    del graph.value_info[:]
    onnx.save(model, target)


@contextlib.contextmanager
def built(model: Path) -> Iterator[Bundle]:
    options = {"state": {"past*": "present*"}}
    inputs = inputs_of(np.arange(2), 0)
    with temporary_bundle(model, load_profile("host"), options, inputs) as compiled:
        yield compiled.bundle


@contextlib.contextmanager
def ours(bundle: Bundle, threads: int) -> Iterator[Step]:
    """A step's time includes its trip to the agent and back."""
    request = DeviceRequest("local")
    with reached(bundle.manifest.profile, request) as device, device.open() as session:
        session.use_threads(threads)
        loaded = session.load(program_of(bundle))

        def step(tokens: np.ndarray, before: int) -> np.ndarray:
            if not before:
                loaded.reset()
            return loaded.step(inputs_of(tokens, before))["logits"][0]

        yield step


def onnx_runtime(model: Path, threads: int) -> Step:
    """Each past shares its buffer with its present, as in onnxruntime-genai."""
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    caches = {}
    for past, present in zip(session.get_inputs()[2:], session.get_outputs()[1:], strict=True):
        room = np.zeros((1, past.shape[1], PROMPT + TOKENS, past.shape[3]), np.float32)
        caches[past.name, present.name] = onnxruntime.OrtValue.ortvalue_from_numpy(room)
    binding = session.io_binding()
    binding.bind_output("logits")
    for (past, present), cache in caches.items():
        binding.bind_ortvalue_input(past, cache)
        binding.bind_ortvalue_output(present, cache)

    def step(tokens: np.ndarray, before: int) -> np.ndarray:
        inputs = inputs_of(tokens, before)
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()[0]

    step.caches = caches  # The binding does not keep them alive.
    return step


def times_of(step: Step, tokens: np.ndarray) -> list[float]:
    """Milliseconds for each of WORKS."""

    def timed(start: int, length: int, count: int) -> float:
        began = time.perf_counter()
        for before in range(start, start + count * length, length):
            step(tokens[before : before + length], before)
        return 1000 * (time.perf_counter() - began) / count

    time.sleep(PAUSE_SECONDS)
    first, prompt = timed(0, 1, TOKENS), timed(0, PROMPT, 1)
    return [first, timed(PROMPT, 1, TOKENS), prompt]


def llama(program: str, *words: object) -> subprocess.CompletedProcess:
    command = [f"llama-{program}", *map(str, words)]
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")


def llama_times(model: Path, threads: int) -> list[float]:
    def best(count: int, *words: object) -> float:
        flags = "-m", model, "-t", threads, "-r", 2, "-o", "json", "--no-warmup"
        (run,) = json.loads(llama("bench", *flags, *words).stdout)
        return min(run["samples_ns"]) / 1e6 / count

    tokens = [best(TOKENS, "-p", 0, "-n", TOKENS, "-d", depth) for depth in (0, PROMPT)]
    return [*tokens, best(1, "-p", PROMPT, "-n", 0)]


def perplexity(step: Step, tokens: np.ndarray, chunks: int) -> float:
    """As llama-perplexity has it: of the second half of each chunk."""
    losses = []
    for chunk in tokens[: chunks * PROMPT].reshape(chunks, PROMPT):
        logits, wanted = step(chunk, 0)[PROMPT // 2 : -1], chunk[PROMPT // 2 + 1 :]
        logits = logits - logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(wanted)), wanted])
    return float(np.exp(np.mean(losses)))


def llama_perplexity(model: Path, text: Path, chunks: int) -> float:
    run = llama("perplexity", "-m", model, "-f", text, "-c", PROMPT, "--chunks", chunks, "-t", 1)
    return float(re.findall(r"PPL = ([\d.]+)", run.stdout + run.stderr)[-1])


def show(work: str, threads: object, figures: list[float], unit: str) -> None:
    cells = " | ".join(f"{float(f'{figure:.4g}'):g}{unit}" for figure in figures)
    print(f"| {work} | {threads} | {cells} | {figures[0] / min(figures[1:]):.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", type=Path, help="in place of the folder's model_q4.onnx")
    parser.add_argument("--turns", type=int, default=5, help="0 for no times")
    parser.add_argument("--chunks", type=int, default=8, help="of the text; 0 for no perplexity")
    options = parser.parse_args()
    model = options.model or options.folder / "model_q4.onnx"
    with tempfile.TemporaryDirectory() as scratch:
        # With --pure the last layer has 4 bits too, as it has in ONNX.
        gguf, last = Path(scratch, "q4.gguf"), Path(scratch, "last.onnx")
        llama("quantize", "--pure", options.folder / "model.gguf", gguf, "Q4_0")
        listed = llama("tokenize", "-m", gguf, "-f", options.text, "--ids", "--log-disable")
        tokens = np.array(json.loads(listed.stdout))
        if len(tokens) < (needed := max(options.chunks, 2) * PROMPT):
            parser.error(f"the text has {len(tokens)} tokens, and {needed} are needed")
        print(
            "| Work | Threads | deploykit | ONNX Runtime | llama.cpp | Ratio |\n" + "|---" * 6 + "|"
        )
        if options.turns:
            write_with_last_logits(model, last)
            race(last, gguf, tokens, options.turns)
        if options.chunks:
            with built(model) as bundle, ours(bundle, 1) as step:
                steps = step, onnx_runtime(model, 1)
                found = [perplexity(each, tokens, options.chunks) for each in steps]
            show(
                "Perplexity", "", [*found, llama_perplexity(gguf, options.text, options.chunks)], ""
            )


def race(model: Path, gguf: Path, tokens: np.ndarray, turns: int) -> None:
    with built(model) as bundle:
        for threads in (1, 2):
            with ours(bundle, threads) as step:
                peer = onnx_runtime(model, threads)
                times = [[times_of(side, tokens) for side in (step, peer)] for _ in range(turns)]
            best = np.vstack([np.min(times, 0), llama_times(gguf, threads)])
            for work, figures in zip(WORKS, best.T.tolist(), strict=True):
                show(work, threads, figures, " ms")


if __name__ == "__main__":
    main()
