"""The result of `inspect` as plain text, and the tables that its page shares."""

from deploykit.report import layout
from deploykit.workflows.inspection.results import InspectResult

Rows = list[tuple[str, ...]]

_MOST_LAYERS = 8
_MOST_TENSORS = 8
_EXPORTS = {"aot": "export --aot", "sdk": "the SDK"}


def inspect_text(result: InspectResult) -> str:
    lines = [result.model, *layout.table(summary(result))]
    for heading, rows in sections(result):
        lines += ["", f"{heading}:", *layout.table(rows)]
    if result.pipeline:
        lines += ["", "A pipeline file for it, from frames to answers:"]
        lines += [f"  {line}" for line in result.pipeline.splitlines()]
    return layout.lines(*lines, *layout.notes(result.notes), *verdicts(result))


def summary(result: InspectResult) -> Rows:
    rows: Rows = [("input", layout.tensor(tensor)) for tensor in result.inputs]
    rows += [("output", layout.tensor(tensor)) for tensor in result.outputs]
    if result.parameters is not None and result.weight_bytes is not None:
        rows.append(("operators", layout.counts(result.operators) or "none"))
        rows.append(("weights", f"{result.parameters:,} in {layout.size(result.weight_bytes)}"))
        rows.append(("quantized", "yes" if result.quantized else "no"))
    if result.macs is not None:
        rows.append(("multiply-adds", f"{result.macs:,}{_doubt('macs' in result.doubtful)}"))
    if result.sizes:
        rows.append(("measured at", _sizes(result)))
    rows += [("state", f"{name} from {output}") for name, output in result.state.items()]
    if result.variables:
        rows.append(("state", f"{result.variables:,} of the file's variables"))
    if result.draws_random_numbers:
        rows.append(("state", "the generator of random numbers"))
    if result.likely_state:
        rows.append(("likely state", result.likely_state_flags))
    return rows + [("unsupported", operator) for operator in result.unsupported]


def sections(result: InspectResult) -> list[tuple[str, Rows]]:
    """Headings and tables. The first row of each names its columns."""
    found = []
    if result.layers:
        found.append(("The layers that cost most", _layers(result)))
    if result.footprints:
        rows: Rows = [("", "flash", "peak RAM", "of which mapped from flash")]
        for f in result.footprints:
            flash, ram, mapped = map(layout.size, (f.flash_bytes, f.ram_bytes, f.mapped_bytes))
            # The plan of --aot has room for any data.
            ram += _doubt(f.export == "sdk" and bool(result.data_dependence))
            rows.append((_EXPORTS[f.export], flash, ram, mapped))
        found.append((f"A linked program on {result.profile}", rows))
    if result.peak and result.peak.tensors:
        peak = result.peak
        rows = [("tensor", "size")]
        rows += [
            (tensor.name, layout.size(tensor.bytes)) for tensor in peak.tensors[:_MOST_TENSORS]
        ]
        if rest := peak.tensors[_MOST_TENSORS:]:
            rows.append((f"{len(rest):,} more", layout.size(sum(tensor.bytes for tensor in rest))))
        place = f", in {layout.few(peak.nodes)}" if peak.nodes else ""
        workspace = layout.size(peak.workspace_bytes)
        found.append((f"Alive at the peak of --aot's workspace of {workspace}{place}", rows))
    return found


def _layers(result: InspectResult) -> Rows:
    """Those with the most multiply-adds, and then those with the most weights."""
    heaviest = sorted(result.layers, key=lambda layer: -layer.weight_bytes)
    shown = dict.fromkeys([*result.layers[:_MOST_LAYERS], *heaviest[: _MOST_LAYERS // 2]])
    rows: Rows = [("layer", "operator", "multiply-adds", "share", "weights")]
    for layer in shown:
        macs = (f"{layer.macs:,}", f"{layer.macs / result.macs:.0%}") if result.macs else ("-", "-")
        rows.append((layer.name, layer.operator, *macs, layout.size(layer.weight_bytes)))
    return rows


def verdicts(result: InspectResult) -> list[str]:
    limits = {
        "flash": (result.flash_bytes, result.max_flash),
        "RAM": (result.ram_bytes, result.max_ram),
    }
    lines = []
    for name, (size, limit) in limits.items():
        if not result.export or size is None or limit is None:
            continue
        is_doubtful = name == "RAM" and "ram_bytes" in result.doubtful
        lines.append(
            f"{'PASSED' if size <= limit and not is_doubtful else 'FAILED'}. With "
            f"{_EXPORTS[result.export]} it takes {size:,} bytes of {name}, and the limit is "
            f"{limit:,}."
        )
        if is_doubtful:
            lines[-1] += " That is on generated inputs, and real ones may take more: use --inputs."
        elif name == "RAM" and result.export == "sdk" and result.sizes:
            lines[-1] += f" That is at {_sizes(result)}, and larger inputs take more."
    return lines


def _sizes(result: InspectResult) -> str:
    return ", ".join(f"{name} = {size:,}" for name, size in result.sizes.items())


def _doubt(is_doubtful: bool) -> str:
    return layout.ON_GENERATED_INPUTS if is_doubtful else ""
