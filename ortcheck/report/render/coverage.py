"""Describe what a check exercised: the input sizes, the fusions, and the branches that no sample reached."""

from collections.abc import Sequence

from ortcheck.config.provider import short_name
from ortcheck.report.render import words
from ortcheck.results import Coverage, Kind, Origin, Result

_MAX_GROUPS = 3
_MAX_NAMES = 3
_MAX_NAME_LENGTH = 30
_MAX_LENGTH = 100  # with its label and the count of other inputs, this wraps to two lines


def sizes(coverage: Coverage) -> str:
    """Format the range of sizes tested for each input, as `ids, mask [1..3,5..16]; scale [1]`.

    Edge-case samples are left out, as their empty axes would make every range start at 0.
    """
    shapes_by_input: dict[str, list[list[int]]] = {}
    for sample in coverage.samples:
        if sample.origin != Origin.EDGE:
            for name, shape in sample.shapes.items():
                shapes_by_input.setdefault(name, []).append(shape)

    inputs_by_range: dict[str, list[str]] = {}
    for name, shapes in shapes_by_input.items():
        if any(shapes):  # a scalar has no size
            inputs_by_range.setdefault(_shape_range(shapes), []).append(name)

    varying_first = sorted(inputs_by_range, key=lambda shape_range: ".." not in shape_range)
    parts: list[str] = []
    for shape_range in varying_first[:_MAX_GROUPS]:
        part = f"{_names(inputs_by_range[shape_range])} {shape_range}"
        if parts and len("; ".join([*parts, part])) > _MAX_LENGTH:
            break
        parts.append(part)
    left_out = sum(len(inputs_by_range[shape_range]) for shape_range in varying_first[len(parts) :])
    if left_out:
        parts.append(words.count(left_out, "other input"))
    return "; ".join(parts)


def _shape_range(shapes: Sequence[list[int]]) -> str:
    """Format the range of each axis, as `[1..3,8]`. Shapes of different rank are listed separately."""
    ranges = []
    for rank in sorted({len(shape) for shape in shapes}):
        of_this_rank = [shape for shape in shapes if len(shape) == rank]
        axes = [_axis_range(lengths) for lengths in zip(*of_this_rank, strict=True)]
        ranges.append(f"[{','.join(axes)}]")
    return " or ".join(ranges)


def _axis_range(lengths: Sequence[int]) -> str:
    if min(lengths) == max(lengths):
        return str(lengths[0])
    return f"{min(lengths)}..{max(lengths)}"


def _names(names: Sequence[str]) -> str:
    shortened = []
    for name in names:
        if len(name) > _MAX_NAME_LENGTH:
            name = f"...{name[3 - _MAX_NAME_LENGTH :]}"  # names differ at their end
        shortened.append(name)
    if len(names) <= _MAX_NAMES:
        return ", ".join(shortened)
    return f"{shortened[0]} and {len(names) - 1} more inputs"


def fused(coverage: Coverage) -> str:
    """State how many occurrences of each pattern were fused, or else which fused operators the optimizers made."""
    if coverage.patterns:
        counts = [f"{pattern.name} {pattern.fused} of {pattern.sites}" for pattern in coverage.patterns]
        return f"Fused: {', '.join(counts)}"
    if coverage.fused:
        most_first = sorted(coverage.fused.items(), key=lambda item: item[1], reverse=True)
        counts = [f"{number} {operator}" for operator, number in most_first]
        return f"Fused into: {words.some(counts, 6)}"
    if coverage.fired:
        return "The optimizers changed the graph, but made no fused operator."
    return "No optimization level changed the graph."


def missed(result: Result) -> list[str]:
    """Return one line for each reason why patterns were not fused, except for patterns that have a finding."""
    reported = [finding.nodes for finding in result.findings if finding.kind == Kind.UNFUSED]
    sites_by_reason: dict[str, list[str]] = {}
    for pattern in result.coverage.patterns:
        for entry in pattern.missed:
            if entry.nodes not in reported:
                sites_by_reason.setdefault(entry.reason, []).append(f"{entry.sites} {pattern.name}")
    return [f"{' and '.join(sites)} not fused: {reason}" for reason, sites in sites_by_reason.items()]


def placement(result: Result) -> str:
    """Describe which nodes the execution provider runs and which fall back to the CPU. Empty on the CPU."""
    placed = result.coverage.placement
    if placed is None:
        return ""
    provider = short_name(result.runtime.provider)
    parts = f", compiled into {words.count(placed.compiled_parts, 'part')}" if placed.compiled_parts else ""
    if not placed.cpu_nodes:
        return f"Placement: {provider} runs every node ({placed.nodes}){parts}."
    operators = words.some((f"{number} {operator}" for operator, number in placed.cpu_operators.items()), 4)
    copies = ""
    if placed.copies or not placed.compiled_parts:
        copies = f", which costs {placed.copies} {'copy' if placed.copies == 1 else 'copies'} between the two"
    total = placed.nodes + len(placed.cpu_nodes)
    return f"Placement: {provider} runs {placed.nodes} of {total} nodes{parts}. The CPU runs {operators}{copies}."


def gaps(coverage: Coverage) -> list[str]:
    """Return lines that name the `If` branches no sample took, and the outputs that never changed."""
    lines = []
    if coverage.branches_not_taken:
        lines.append(f"Branches that no sample took: {words.some(coverage.branches_not_taken, 2)}")
    if coverage.constant_outputs:
        lines.append(f"Outputs that were the same for every sample: {words.some(coverage.constant_outputs, 3)}")
    return lines
