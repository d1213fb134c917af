"""Parse the JSON trace that ONNX Runtime's profiler writes."""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_KERNEL_TIME = "_kernel_time"


@dataclass(frozen=True)
class NodeTime:
    """The time that one node of the optimized graph takes per run."""

    name: str
    operator: str
    seconds: float


def read(path: Path) -> list[NodeTime]:
    """Return each node's median time per run from a profiler trace, or an empty list if it cannot be parsed.

    The first run is ignored because it allocates memory. If, Loop and Scan nodes are left out, because the trace lists
    the nodes of their subgraphs separately.
    """
    try:
        events = json.loads(path.read_text("utf-8", "replace"), strict=False)
    except ValueError:  # older releases do not escape a quote in a node's name
        return []
    runs: list[dict[tuple[str, str], float]] = [defaultdict(float)]
    for event in events:  # events are listed in the order in which they ended
        operator = event.get("args", {}).get("op_name")
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        elif event["name"].endswith(_KERNEL_TIME) and operator not in ("If", "Loop", "Scan"):
            runs[-1][event["name"].removesuffix(_KERNEL_TIME), operator] += event["dur"] / 1e6
    timed = runs[1:-1]  # the last entry is the empty one that was opened after the final run
    nodes: dict[tuple[str, str], None] = {}  # an ordered set
    for run in timed:
        nodes |= dict.fromkeys(run)
    times = []
    for node in nodes:
        median = statistics.median(run[node] for run in timed)
        times.append(NodeTime(*node, median))
    return times
