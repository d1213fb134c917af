"""Writes `findings/N/`: all that the optimizer's maintainers need, and as little of the user's as the fault allows."""

import math
import platform
import re
from pathlib import Path

from ortcheck.compare.difference import compare_outputs, worst_output
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.hunt import Hunt
from ortcheck.report import notation, shareable
from ortcheck.report.render import templates
from ortcheck.results import CPU, OPTIMIZED_MODEL, REDUCED_MODEL, Finding
from ortcheck.runtime import worker
from ortcheck.runtime.trial import Failure, Values
from ortcheck.variants import recipes
from ortcheck.variants.tools import Tool

_ARCHITECTURES = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64", "i686": "X86", "x86": "X86"}
_BUILT_IN = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


def write(folder: Path, fault: Fault, hunt: Hunt, finding: Finding) -> list[str]:
    """Returns the tensors that hold real values, by their names in the written model."""
    case, runtime, (sample,) = fault.case, hunt.bench.runtime, fault.case.samples
    names, outcome = shareable.plain_names(case.model), hunt.apply(case)
    want, got = hunt.judge(case).baseline.outputs(sample) or {}, outcome.result(sample)
    tool = fault.optimizer if isinstance(fault.optimizer, Tool) else None
    optimized = tool.optimize(case.model, hunt.choice).result if tool else outcome.graph

    inputs = {new: case.values[old] for old, new in names.items() if old in case.values}
    outputs = {names.get(name, name): value for name, value in want.items()}
    shareable.write_model(folder / REDUCED_MODEL, case.model, names)
    if isinstance(optimized, Model):
        shareable.write_model(folder / OPTIMIZED_MODEL, optimized, names)
    shareable.write_npz(folder / "inputs.npz", inputs)
    shareable.write_test_data(folder / "test_data_set_0", inputs, outputs)

    if isinstance(got, Failure):
        error, observed = math.inf, got.summary
    else:
        output, difference = worst_output(want, got)
        error, observed = difference.size, f"{output} {difference}"
    real = [names.get(name, name) for name in fault.real_values or ()]
    facts = {
        "finding": finding,
        "runtime": runtime,
        "library": runtime.custom_ops.name if runtime.custom_ops and _has_custom_operator(case.model) else None,
        "is_cpu": runtime.provider.name == CPU,
        "level": worker.LEVELS[finding.level],
        "disabled": [] if tool else sorted(hunt.choice.without),
        "config": {} if tool else dict(sorted((setting.key, setting.value) for setting in hunt.choice.settings)),
        "recipe": tool and recipes.code(tool.stage, tool.architecture, hunt.choice),
        "has_optimized": isinstance(optimized, Model),
    }
    script = templates.text(
        "repro.py.jinja",
        **facts,
        sequences={name: len(value) for name, value in inputs.items() if isinstance(value, list)},
        outputs=list(outputs),
        most_peak=_ordinary_peak(want, got),
        # Well above rounding, so that a mended runtime passes, and well below the fault.
        tolerance=float(
            f"{min(max(case.visible_error, 8 * fault.mismatch.noise), error / 4 or case.visible_error):.1g}"
        ),
    )
    issue = templates.text(
        "issue.md.jinja",
        **facts,
        observed=observed,
        real=real,
        can_switch_off=fault.can_switch_off,
        listing=notation.equations(case.model, names),
        is_release=re.fullmatch(r"\d+\.\d+\.\d+", runtime.version),
        system={"Darwin": "Mac"}.get(platform.system(), platform.system()),
        system_version=_system_version(),
        architecture=_ARCHITECTURES.get(platform.machine().lower(), "Other / Unknown"),
    )
    (folder / "repro.py").write_text(script, "utf-8")
    (folder / "issue.md").write_text(issue, "utf-8")
    return real


def _ordinary_peak(want: Values, got: Values | Failure) -> float | None:
    """Where huge values would hide the error from the script, the peak of the others."""
    differences = () if isinstance(got, Failure) else compare_outputs(want, got).values()
    scales = [difference.scale for difference in differences if difference.overall < difference.peak]
    return float(f"{min(scales):.2g}") if scales else None


def _has_custom_operator(model: Model) -> bool:
    functions = {(function.domain, function.name) for function in model.proto.functions}
    nodes = (node for node in walk.all_nodes(model.proto) if (node.domain, node.op_type) not in functions)
    return any(node.domain not in _BUILT_IN for node in nodes)


def _system_version() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return platform.platform(terse=True)
