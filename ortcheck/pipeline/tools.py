"""Checks an offline tool, by the same steps as the optimization levels."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from ortcheck.compare.comparison import Agreement, Comparison
from ortcheck.compare.judge import compare
from ortcheck.config.settings import tool_names
from ortcheck.diagnose import support
from ortcheck.errors import UncheckedError
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.isolate.digest import digest_of
from ortcheck.isolate.search import Search, find_faults
from ortcheck.isolate.severity import Policy
from ortcheck.pipeline.samples import unrepeatable
from ortcheck.pipeline.stage import conclude
from ortcheck.pipeline.task import Task
from ortcheck.report.checked import StageCheck
from ortcheck.results import Fusion, Kind, Origin, Stage, ToolRun
from ortcheck.runtime.trial import Failure
from ortcheck.variants.tool import Tool, named

Tries = Mapping[type[Tool], Future[Search]]

_MOST_INVENTED = 3  # samples for a digest; these have each kind of mask


class _TimedOutError(UncheckedError):
    """Under `--strict` it is no pass, or the verdict would depend on the machine's speed."""


def start_tools(task: Task) -> list[type[Tool]]:
    """Those that the user named, or else those that are worth trying unasked. Their processes start now."""
    settings = task.settings
    if settings.tool:
        tools = [named(name) for name in settings.tool if name != "none"]
    else:
        tools = [tool for tool in map(named, tool_names()) if tool.is_tried_unasked(task.subject.model, settings)]
    for tool in tools:
        tool.start(task.runtime)
    for tool in tools:
        with contextlib.suppress(UncheckedError):  # that it cannot start is reported in its turn
            tool.check_settings(task.runtime, settings)
    return tools


@contextlib.contextmanager
def tried_meanwhile(task: Task, tools: list[type[Tool]]) -> Iterator[Tries]:
    """Starts the searches of the tools that were not named. A tool uses one core, and the levels leave that idle."""
    unasked = [tool for tool in tools if not (task.settings.tool or tool.lowers_precision)]
    beside = ThreadPoolExecutor(1)
    quietly = replace(task, progress=lambda _: None)
    try:
        yield {tool: beside.submit(_search, quietly, tool) for tool in unasked if task.sampling.drawn.accepted}
        beside.shutdown()
    finally:
        beside.shutdown(wait=False, cancel_futures=True)  # on Ctrl-C, closing the runtime ends what still runs


def check_tool(task: Task, tool_class: type[Tool], session_search: Search, tries: Tries) -> StageCheck:
    """A tool that the user did not name only warns, and that it could not be checked is only a note."""
    name = tool_class.name()
    is_named = name in task.settings.tool
    task.progress(f"running {name}")
    try:
        search = tries[tool_class].result() if tool_class in tries else _search(task, tool_class, session_search)
    except UncheckedError as error:
        if is_named or (task.settings.strict and isinstance(error, _TimedOutError)):
            return StageCheck(Stage(name), unchecked=f"--tool {name} was not checked: {error}")
        return StageCheck(Stage(name), notes=[f"{name} was not checked: {error}"])

    tool = search.comparison.candidate
    assert isinstance(tool, Tool)
    is_whole = tool.model is session_search.model
    summary, product = None, None
    with contextlib.suppress(UncheckedError):  # the faults stand without it
        summary = replace(_summary(tool, search, is_named=is_named), is_on_whole_model=is_whole)
        product = tool.product() if is_whole else None
    checked = conclude(task, search, session_search)
    if search.faults and not tool.steps():
        note = f"This release of {name} has moved the internals that ortcheck uses, so no step could be named."
        checked = replace(checked, notes=[note, *checked.notes])
    unchecked = f"--tool {name} was not checked: {checked.unchecked}" if checked.unchecked else None
    return replace(checked, tool=summary, product=product if isinstance(product, Model) else None, unchecked=unchecked)


def _search(task: Task, tool_class: type[Tool], session_search: Search | None = None) -> Search:
    """Raises `UncheckedError` where the tool cannot run, or its result cannot."""
    is_named = tool_class.name() in task.settings.tool
    doubts = unrepeatable(task.sampling)
    samples = [sample for sample in task.sampling.drawn.accepted if sample not in doubts]
    tool = tool_class.for_model(task.runtime, task.subject.model, samples, task.settings)
    comparison = task.comparison(tool, samples)
    if session_search:  # it has measured much already, and a failed proof may have added samples
        comparison = session_search.comparison.against(tool)
        samples = list(comparison.samples)
    policy = Policy(task.settings.strict, only_warns=not is_named)
    if not is_named:
        comparison = comparison.with_samples(sample for sample in samples if sample.origin is not Origin.EDGE)
        if search := _search_digest(task, comparison, policy):
            return search

    failure = comparison.run_candidate().failure
    if failure and isinstance(tool.product(), Model) and (lack := support.lack(failure)):
        raise UncheckedError(f"this runtime lacks {lack} for its result ({failure.summary}).")
    if failure and failure.kind is Kind.HANG and not is_named:  # that it is slow is no fault of the model
        raise _TimedOutError(f"it gave {failure.summary}; raise --timeout.")
    return find_faults([comparison], policy, task.progress)


def _search_digest(task: Task, whole: Comparison, policy: Policy) -> Search | None:
    """On one of each distinct site. None where the whole model must decide.

    So it must for an error, which needs a fix; for a failure that only the cut has; and for a fault under the user's
    tolerance, which is for the model's own outputs.
    """
    given = [sample for sample in whole.samples if sample.origin is Origin.GIVEN]
    invented = [sample for sample in whole.samples if sample.origin is not Origin.GIVEN]
    digest = digest_of(task.runtime, whole.candidate.model, given + invented[:_MOST_INVENTED])
    if digest is None:
        return None
    comparison = replace(whole.on(digest.model).with_samples(digest.samples), tolerance=None)
    judgement = compare(comparison)
    if len(judgement.reference.accepted(digest.samples)) < len(digest.samples):
        return None
    if judgement.agreement is not Agreement.SAME and (policy.strict or whole.tolerance):
        return None
    if failure := next(filter(None, (mismatch.failure for mismatch in judgement.mismatches)), None):
        of_whole = whole.run_candidate().failure
        if of_whole is None or of_whole.signature != failure.signature:
            return None
    return find_faults([comparison], replace(policy, strict=False), task.progress)


def _summary(tool: Tool, search: Search, *, is_named: bool) -> ToolRun:
    """For each step: at how many sites it fired, and whether it is right."""
    blamed = [fault for fault in search.faults if fault.can_switch_off]  # the others' culprits are no steps
    guilty: dict[str, str] = {}
    for on_edge_sample, state in ((True, "warning"), (False, "wrong")):
        faults = [fault for fault in blamed if fault.mismatch.is_on_edge_sample == on_edge_sample]
        guilty |= {step: state for fault in faults for step in fault.culprits}
    by_default = tool.convert()
    # A tool that raises shows its other steps only once the guilty ones are left out.
    finished = by_default if isinstance(by_default.result, Model) else tool.without(guilty).convert()
    sites = finished.sites | {step: by_default.sites.get(step, 1) for step in guilty}
    counts_sites = tool.site_counter() is not None
    if not counts_sites and isinstance(finished.result, Model):
        removed_nodes = len(tool.model.proto.graph.node) - len(finished.result.proto.graph.node)
        sites["other passes"] = max(removed_nodes, 0)

    otherwise = "right" if len(blamed) == len(search.faults) else "unknown"
    fusions = []
    for step, count in sites.items():
        state = guilty.get(step, otherwise if count else "not fired")
        fusions.append(Fusion(tool.title_of(step), step, count, state))
    retyped = _retyped_inputs(tool.model, finished.result)
    return ToolRun(tool.name(), tool.arguments(), fusions, retyped, is_named, tool.title, counts_sites)


def _retyped_inputs(original: Model, result: Model | Failure) -> dict[str, str]:
    """The inputs whose type the tool changed, with the new one."""
    if isinstance(result, Failure):
        return {}
    retyped = {}
    for name, new in result.index.inputs.items():
        old = original.index.inputs.get(name)
        if old and old.type.tensor_type.elem_type != new.type.tensor_type.elem_type:
            retyped[name] = str(shapes.dtype(new.type))
    return retyped
