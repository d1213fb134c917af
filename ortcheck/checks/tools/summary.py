"""Sums up what a tool did to the model, for the report."""

from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.isolate.search import Search
from ortcheck.results import Fusion, ToolRun
from ortcheck.runtime.trial import Failure
from ortcheck.variants.tool import Tool


def of_run(tool: Tool, search: Search, *, is_named: bool) -> ToolRun:
    """List each step with the number of sites at which it fired, and whether it is right."""
    blamed = [fault for fault in search.faults if fault.can_switch_off]  # the others' culprits are no steps
    faulty: dict[str, str] = {}
    for on_edge_sample, state in ((True, "warning"), (False, "wrong")):
        faults = [fault for fault in blamed if fault.mismatch.is_on_edge_sample == on_edge_sample]
        faulty |= {step: state for fault in faults for step in fault.culprits}
    by_default = tool.convert()
    # A tool that raises shows its other steps only once the guilty ones are left out.
    finished = by_default if isinstance(by_default.result, Model) else tool.without(faulty).convert()
    sites = finished.sites | {step: by_default.sites.get(step, 1) for step in faulty}
    counts_sites = tool.site_counter() is not None
    if not counts_sites and isinstance(finished.result, Model):
        removed_nodes = len(tool.model.proto.graph.node) - len(finished.result.proto.graph.node)
        sites["other passes"] = max(removed_nodes, 0)

    otherwise = "right" if len(blamed) == len(search.faults) else "unknown"
    fusions = []
    for step, count in sites.items():
        state = faulty.get(step, otherwise if count else "not fired")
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
