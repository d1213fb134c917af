"""Words the findings about repeated runs, races, batches and padding."""

from ortcheck.checks.serving import rows
from ortcheck.checks.serving.variation import Variation
from ortcheck.checks.task import Task
from ortcheck.compare.rows import DYNAMIC_QUANTIZERS
from ortcheck.graph import tags, walk
from ortcheck.results import Finding, Kind, Level, Severity, Stage, percent

_LOST_UPDATES = "When two indices are equal, two threads can update the same element at once, and one update is lost."


def of_variation(task: Task, level: Level, variation: Variation) -> Finding:
    """Build the error for a result that changes between runs."""
    mismatch, proto = variation.mismatch, task.model.proto
    operators = tags.operators(proto, variation.nodes)
    if variation.needs_threads:
        title = "With several threads, the model fails" if mismatch.failure else "With several threads, results change"
        explanation = "On one thread the results repeat, so this is a bug in how ONNX Runtime shares the work."
    else:
        title = "A later run of a session fails" if mismatch.failure else "Results change between runs of a session"
        explanation = "In this release of ONNX Runtime, one run of a session affects the next."
    if operators == {"ScatterND"} and variation.needs_threads:
        explanation = f"This ScatterND has a reduction. {_LOST_UPDATES}"
    elif operators:
        explanation += f" The smallest part of the graph that shows it consists of {', '.join(sorted(operators))}."
    if variation.culprits:
        explanation += f" It stops if {' + '.join(variation.culprits)} is disabled."
    if variation.options is None:
        explanation += " No session option stops it; try another release."
    compared = f"{mismatch.output} {mismatch.effect}, compared with the first run of a single-threaded session"
    return Finding(
        Stage.SERVING,
        Severity.ERROR,
        mismatch.kind,
        level,
        culprits=list(variation.culprits),
        nodes=list(tags.labels(proto, variation.nodes)),
        message=str(mismatch) if mismatch.failure else compared,
        sample=mismatch.sample.name if mismatch.sample else None,
        setting=variation.setting,
        explanation=explanation,
        title=title,
    )


def of_risk(task: Task, level: Level, nodes: frozenset[int]) -> Finding:
    """Build the warning for ScatterND nodes that could race, although no run showed it."""
    advice = "" if task.settings.strict else " With --strict, ortcheck writes a fix."
    return Finding(
        Stage.SERVING,
        _severity(task),
        Kind.VALUES,
        level,
        nodes=list(tags.labels(task.model.proto, nodes)),
        message="This ScatterND has a reduction, and its indices can repeat. No run showed it, but races are rare.",
        setting="intra_op_threads=1",
        explanation=f"{_LOST_UPDATES}{advice}",
        title="With several threads, results may change",
    )


def of_dependence(task: Task, level: Level, dependence: rows.Dependence) -> Finding:
    """Build the warning for a result that depends on its batch or its padding."""
    change = dependence.change
    size = (
        f"in {percent(change.share)} of its labels" if change.is_discrete else f"by {percent(change.l2)} (relative L2)"
    )
    if change.flips and not (change.is_discrete or change.is_integer):
        size = "to or from NaN"
    if dependence.request.row is None:
        title, context, advice = "The result depends on the padding", "when masked padding is added", "do not pad"
    else:
        title, advice = "A row's result depends on the rest of its batch", "run one request at a time"
        context = "between running a row alone and running it in a batch"
    nodes, cause = [], ""
    if dependence.position is not None:
        node = task.model.index.nodes[dependence.position]
        nodes, cause = [walk.label(node)], f"This {node.op_type} node is the first whose result changes. "
        if node.op_type in DYNAMIC_QUANTIZERS:
            cause = f"{node.op_type} takes one scale from the whole tensor, including other rows and padding. "
            advice += ", or use static or weight-only quantization"
    return Finding(
        Stage.SERVING,
        _severity(task),
        Kind.VALUES,
        level,
        nodes=nodes,
        message=f"{dependence.output} changes {size} {context}",
        sample=dependence.request.alone.name,
        explanation=f"{cause}If the same request must always get the same answer, {advice}.",
        title=title,
    )


def _severity(task: Task) -> Severity:
    return Severity.ERROR if task.settings.strict else Severity.WARNING
