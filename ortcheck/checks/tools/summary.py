"""Summarizes what an offline tool did to the model, for the report."""

from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.isolate.search import Search
from ortcheck.results import Fusion, ToolRun
from ortcheck.runtime.trial import Failure
from ortcheck.variants.tool import Tool


def of_run(tool: Tool, search: Search, *, is_named: bool) -> ToolRun:
    """Build the report's entry for a tool: for each of its passes, how often it fired and whether it is right."""
    # Only a fault that can be switched off has passes of the tool as its culprits.
    blamed = [fault for fault in search.faults if fault.can_switch_off]
    faulty: dict[str, str] = {}
    for on_edge_sample, state in ((True, "warning"), (False, "wrong")):  # "wrong" overwrites "warning"
        for fault in blamed:
            if fault.mismatch.is_on_edge_sample == on_edge_sample:
                faulty |= dict.fromkeys(fault.culprits, state)
    by_default = tool.convert()
    # If the tool raises, its other passes can be counted only in a run without the faulty ones.
    finished = by_default if isinstance(by_default.result, Model) else tool.without(faulty).convert()
    sites = finished.sites | {step: by_default.sites.get(step, 1) for step in faulty}
    counts_sites = tool.site_counter() is not None
    if not counts_sites and isinstance(finished.result, Model):
        removed_nodes = len(tool.model.proto.graph.node) - len(finished.result.proto.graph.node)
        sites["other passes"] = max(removed_nodes, 0)

    # If a fault could not be traced to a pass, any pass that fired may be its cause.
    unblamed_state = "right" if len(blamed) == len(search.faults) else "unknown"
    fusions = []
    for step, count in sites.items():
        state = faulty.get(step, unblamed_state if count else "not fired")
        fusions.append(Fusion(tool.title_of(step), step, count, state))
    retyped = _retyped_inputs(tool.model, finished.result)
    return ToolRun(tool.name(), tool.arguments(), fusions, retyped, is_named, tool.title, counts_sites)


def _retyped_inputs(original: Model, result: Model | Failure) -> dict[str, str]:
    """Return the new element type of each input whose type the tool changed, by input name."""
    if isinstance(result, Failure):
        return {}
    retyped = {}
    for name, new in result.index.inputs.items():
        old = original.index.inputs.get(name)
        if old and old.type.tensor_type.elem_type != new.type.tensor_type.elem_type:
            retyped[name] = str(shapes.dtype(new.type))
    return retyped
