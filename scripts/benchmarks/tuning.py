"""What tuning gains, whether it keeps its budget, and its pace beside stock MetaSchedule's.

The gain is measured afresh: both bundles are built, and take turns on one thread.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import deploykit
from deploykit.device.selection import DeviceRequest, reached
from deploykit.package.bundle.folder import open_bundle
from deploykit.support.processes import usable_cores
from deploykit.workflows.shared.cases import recorded_case
from deploykit.workflows.shared.programs import program_of

TURNS = 100


def ratio(default: Path, tuned: Path) -> float:
    bundles = [open_bundle(path) for path in (default, tuned)]
    with reached(bundles[0].manifest.profile, DeviceRequest()) as device, device.open() as session:
        session.use_threads(1)
        models = [session.load(program_of(bundle)) for bundle in bundles]
        for model in models:
            model.set_inputs(recorded_case(bundles[0]).inputs)
        turns = [[model.time(1, 1)[0] for model in models] for _ in range(TURNS)]
    return statistics.median(second / first for first, second in turns)


def ours(model: Path, budget: str, folder: Path) -> None:
    records, start = folder / "records.json", time.monotonic()
    result = deploykit.tune(model, profile="host", budget=budget, records=records, threads=1)
    seconds = time.monotonic() - start
    default = deploykit.build(model, profile="host", output=folder / "default").bundle
    tuned = deploykit.build(model, profile="host", output=folder / "tuned", records=records).bundle
    assert deploykit.verify(tuned).passed
    print(
        f"{model.stem}, {budget}: took {seconds:.0f} s, {result.trials} trials "
        f"({result.trials / seconds:.2f} a second), "
        f"time to default {ratio(default, tuned):.3f} (tune said "
        f"{result.tuned / result.default:.3f})"
    )


def stock(trials: int, folder: Path) -> None:
    """On a convolution of ResNet-18, without the import that makes every default build time out."""
    import tvm
    from tvm import te, topi
    from tvm.s_tir import meta_schedule as ms

    def build(module, target, _):
        import tvm

        rewrite = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        return tvm.tirx.build(rewrite(module), target=target)

    start = time.monotonic()
    data, filters = te.placeholder((1, 56, 56, 64)), te.placeholder((3, 3, 64, 64))
    function = te.create_prim_func([data, filters, topi.nn.conv2d_nhwc(data, filters, 1, 1, 1)])
    cores = usable_cores()
    target = tvm.target.Target(
        {"kind": "llvm", "mcpu": deploykit.profiles("host")[0].cpu, "num-cores": cores}
    )
    builder = ms.builder.LocalBuilder(max_workers=cores, f_build=build, timeout_sec=120)
    database = ms.tune_tir(
        function, target, str(folder), trials, num_trials_per_iter=16, builder=builder
    )
    done = sum(float(record.run_secs[0]) < 1e9 for record in database.get_all_tuning_records())
    seconds = time.monotonic() - start
    print(f"stock MetaSchedule: {done} trials in {seconds:.0f} s ({done / seconds:.2f} a second)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--budget", action="append", help="default: 30s and 10m")
    parser.add_argument("--stock", type=int, metavar="TRIALS", help="run stock MetaSchedule too")
    options = parser.parse_args()
    for model in options.models:
        for budget in options.budget or ["30s", "10m"]:
            with tempfile.TemporaryDirectory() as folder:
                ours(model, budget, Path(folder))
    if options.stock:
        with tempfile.TemporaryDirectory() as folder:
            stock(options.stock, Path(folder))


if __name__ == "__main__":
    main()
