"""Measures LiteRT, ONNX Runtime and ncnn under QEMU, in the roots of `scripts/fetch-peers`.

A measure is the same in every run, so each is kept in the peers' folder, under a digest of the
model and of all that measures it.
"""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploykit.data.tensors import Tensors
from deploykit.device.emulation.plugins import with_counter
from deploykit.device.emulation.qemu import Emulator

Meter = Callable[[Emulator], Emulator]
"""Adds the plugin that counts instructions, or the one that estimates cycles."""

# Either plugin writes its total to the second argument of a system call on this descriptor.
_MEASURE = """
import posix
answers, questions = posix.pipe()

def reading():
    try:
        posix.dup2(0x7fffd0d0, questions)
    except OSError:
        return int(posix.read(answers, 20))

reading()
for _ in range(warm_ups):
    run()
reading()
first, start = reading(), reading()
run()
print(reading() - start - (start - first), flush=True)
# Python would free ncnn's pools before what is in them.
posix._exit(0)
"""
_LITERT = """
import sys
import numpy as np
from {module}.interpreter import Interpreter

model = Interpreter(sys.argv[1], num_threads=1)
model.allocate_tensors()
for given in model.get_input_details():
    values = np.random.default_rng(0).integers(-100, 100, given["shape"])
    model.set_tensor(given["index"], values.astype(given["dtype"]))
run, warm_ups = model.invoke, 1
"""
# With its tensors bound beforehand, a run converts nothing to or from Python.
_ONNX_RUNTIME = """
import functools
import sys
import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.log_severity_level = 3
session = onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
binding = session.io_binding()
inputs = dict(zip(sys.argv[2::2], map(np.load, sys.argv[3::2])))
for name, array in inputs.items():
    binding.bind_cpu_input(name, array)
for output in session.get_outputs():
    binding.bind_output(output.name)
run, warm_ups = functools.partial(session._sess.run_with_iobinding, binding._iobinding, None), 1
"""
# As in ncnn's own benchmark, the weights are zeros and memory comes from pools.
_NCNN = """
import sys
import ncnn

warm_ups, takes_float16, *shape = map(int, sys.argv[2:])
pools = ncnn.UnlockedPoolAllocator(), ncnn.PoolAllocator()
for pool in pools:
    pool.set_size_compare_ratio(0)
net = ncnn.Net()
net.opt.num_threads = 1
if not takes_float16:
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
net.opt.blob_allocator, net.opt.workspace_allocator = pools
assert net.load_param(sys.argv[1]) == 0
assert net.load_model(ncnn.DataReaderFromEmpty()) == 0
given = ncnn.Mat(*shape)
given.fill(0.01)
inputs, outputs = net.input_names(), net.output_names()

def run():
    extractor = net.create_extractor()
    extractor.input(inputs[0], given)
    for output in outputs:
        assert extractor.extract(output, ncnn.Mat()) == 0
"""
# XNNPACK does not trust the dot product of a Cortex-A55 whose variant is 0.
_CPUINFO = """processor\t: 0
Features\t: {features}
CPU implementer\t: 0x41
CPU architecture: {architecture}
CPU variant\t: 0x2
CPU part\t: {part:#x}
CPU revision\t: 0

"""


@dataclass(frozen=True)
class Peer:
    """A CPU as the peers see it. They choose their kernels by its part, features and cache."""

    root: str
    cpu: str
    part: int
    features: str
    l2_kb: int = 512

    def count(self, folder: Path, model: Path) -> int:
        """LiteRT's instructions."""
        return self.litert(folder, model, with_counter)

    def litert(self, folder: Path, model: Path, meter: Meter) -> int:
        script = _LITERT.format(module="ai_edge_litert" if self._is_64_bit else "tflite_runtime")
        return self._measure(folder, "site", script, [model], meter)

    def onnx_runtime(self, folder: Path, model: Path, inputs: Tensors, meter: Meter) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            arguments: list = [model]
            for number, (name, array) in enumerate(inputs.items()):
                arguments += [name, Path(scratch, f"{number}.npy")]
                np.save(arguments[-1], array)
            return self._measure(folder, "onnxruntime", _ONNX_RUNTIME, arguments, meter)

    def ncnn(
        self,
        folder: Path,
        version: str,
        network: Path,
        shape: tuple[int, ...],
        meter: Meter,
        warm_ups: int = 1,
        takes_float16: bool = True,
    ) -> int:
        """`shape` is the input's, from its width outwards. Float16 is ncnn's own default."""
        arguments = [network, warm_ups, int(takes_float16), *shape]
        return self._measure(folder, f"ncnn-{version}", _NCNN, arguments, meter)

    @property
    def _is_64_bit(self) -> bool:
        return self.root == "arm64"

    def _measure(self, folder: Path, site: str, script: str, arguments: list, meter: Meter) -> int:
        """One run on one thread, less what Python takes between two readings."""
        root = folder.resolve() / self.root
        if not (root / site).is_dir():
            raise FileNotFoundError(f"{root} has no {site}")
        emulator = meter(Emulator("qemu-aarch64" if self._is_64_bit else "qemu-arm", self.cpu))
        versions = sorted(path.name for path in (root / site).iterdir())
        digest = hashlib.sha256(repr([self, versions, emulator, script + _MEASURE]).encode())
        for argument in arguments:
            digest.update(argument.read_bytes() if isinstance(argument, Path) else b"%r" % argument)
        kept = folder / f"measure-{digest.hexdigest()}"
        if not kept.exists():
            words = [root / "usr/bin/python3", "-S", "-c", script + _MEASURE, *arguments]
            kept.write_text(str(self._run(emulator, root, site, words)))
        return int(kept.read_text())

    def _run(self, emulator: Emulator, root: Path, site: str, words: list) -> int:
        variables = {
            "PYTHONHOME": root / "usr",
            "PYTHONPATH": f"{root / site}:{root / 'usr/lib/python3/dist-packages'}",
            "PYTHONHASHSEED": 0,
            "LD_BIND_NOW": 1,
            "ORT_DISABLE_TELEMETRY": 1,
        }
        flags = [word for name, value in variables.items() for word in ("-E", f"{name}={value}")]
        # A root of links, so that several cores can be measured at once.
        with tempfile.TemporaryDirectory() as own_root:
            for name in ("etc", "lib", "usr"):
                Path(own_root, name).symlink_to(root / name)
            self._describe_in(Path(own_root))
            command = emulator.command([*flags, *map(str, words)], Path(own_root))
            environment = {"PATH": os.environ["PATH"]}
            return int(subprocess.check_output(command.arguments, env=environment))

    def _describe_in(self, root: Path) -> None:
        """QEMU looks for each file in the root first, and otherwise shows this machine's."""
        cpu = "sys/devices/system/cpu/cpu0"
        files = {
            "proc/cpuinfo": _CPUINFO.format(
                features=self.features, part=self.part, architecture=8 if self._is_64_bit else 7
            ),
            "sys/devices/system/cpu/possible": "0\n",
            "sys/devices/system/cpu/present": "0\n",
            f"{cpu}/regs/identification/midr_el1": f"{0x412F0000 | self.part << 4:#018x}\n",
        }
        # The last two hide this machine's.
        caches = [(1, "Data", 32), (2, "Unified", self.l2_kb), (0, "None", 0), (0, "None", 0)]
        for index, (level, kind, size) in enumerate(caches):
            facts = {"level": level, "type": kind, "size": f"{size}K", "shared_cpu_map": 1}
            files |= {f"{cpu}/cache/index{index}/{name}": f"{v}\n" for name, v in facts.items()}
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)


_ARMV7 = "half thumb fastmult vfp edsp neon vfpv3"
_ARMV8 = "fp asimd crc32"
_DOTPROD = f"{_ARMV8} fphp asimdhp asimdrdm asimddp"
BY_CORE = {
    "cortex-a7": Peer("armhf", "cortex-a7", 0xC07, f"{_ARMV7} vfpv4"),
    "cortex-a9": Peer("armhf", "cortex-a9", 0xC09, _ARMV7),
    "cortex-a53": Peer("arm64", "cortex-a53", 0xD03, _ARMV8),
    # QEMU 7 has no Cortex-A55. This core has the same instructions.
    "cortex-a55": Peer("arm64", "cortex-a76", 0xD05, _DOTPROD, l2_kb=128),
    "cortex-a72": Peer("arm64", "cortex-a72", 0xD08, _ARMV8, l2_kb=1024),
    "cortex-a76": Peer("arm64", "cortex-a76", 0xD0B, _DOTPROD),
}
PEERS = {
    **dict.fromkeys(("armeb", "armhf"), Peer("armhf", "cortex-a15", 0xC0F, f"{_ARMV7} vfpv4")),
    **dict.fromkeys(("aarch64", "aarch64_be"), BY_CORE["cortex-a53"]),
    "aarch64-dotprod": BY_CORE["cortex-a76"],
}
"""By profile. A big-endian one has the peer of its little-endian twin, for want of its own."""
