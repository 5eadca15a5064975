"""Sounds, pipelines that listen to them, and what those give at each step."""

import numpy as np
import yaml
from helpers import model_of, saved
from pipeline_files import loaded

from deploykit.frontend.pipeline.running import Part
from deploykit.frontend.preparation import prepare_model

RATE = 16000


def chirp(count=4000):
    time = np.arange(count)
    tones = 9000 * np.sin(time * time / 9000) + 3000 * np.sin(time * 0.05)
    return np.rint(tones + (time * time % 1999 - 999)).astype(np.int16)


def rough_sound(count):
    """Noise and a tone at every level, from silence to clipping."""
    random = np.random.default_rng(count)
    levels = np.repeat(10 ** random.uniform(-1, 5.5, count // 700 + 1), 700)[:count]
    levels[:1000] = 3000
    sound = levels * (random.standard_normal(count) * 0.1 + np.sin(np.arange(count) * 0.07))
    return np.clip(sound, -32768, 32767).astype(np.int16)


def listener(folder, model, slide=None, **settings):
    """Writes a pipeline for a model whose input is `x`."""
    path = saved(model, folder / "m.onnx") if hasattr(model, "graph") else model
    keys = {"model": path.name, "inputs": {"x": {"audio": {"rate": RATE}, **settings}}}
    (folder / "p.yaml").write_text(
        yaml.safe_dump(keys | ({"slide": {"x": slide}} if slide else {}))
    )
    return folder / "p.yaml"


def identity(*shape, dtype="float32"):
    return model_of("y = Identity(x)", {"x": np.zeros(shape, dtype)})


def heard(path, samples, profile=None):
    """The output `y` after each step: on that device, or else in the graph as the host runs it."""
    model = prepare_model(path, {})
    steps = [{"x": step} for step in samples.reshape(-1, model.graph.steps.sounds["x"].step)]
    if profile is None:
        graph = getattr(model.source, "model", model.source)
        return np.array([results["y"] for _, results in Part(graph).stream(steps)])
    with loaded(path, profile, steps[0]) as (running, _):
        return np.array([running.step(step)["y"] for step in steps])
