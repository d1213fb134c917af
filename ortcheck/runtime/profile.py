"""Reads the file that ONNX Runtime's profiler writes."""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_KERNEL_TIME = "_kernel_time"


@dataclass(frozen=True)
class NodeTime:
    """How long one node of the optimized graph takes in a run."""

    name: str
    operator: str
    seconds: float


def read(path: Path) -> list[NodeTime]:
    """The median over the runs but the first, which allocates.

    A node that holds a subgraph is left out, as the nodes in there are listed by themselves.
    """
    try:
        events = json.loads(path.read_text("utf-8", "replace"), strict=False)
    except ValueError:  # older releases do not escape a quote in a node's name
        return []
    runs: list[dict[tuple[str, str], float]] = [defaultdict(float)]
    for event in events:  # in the order in which they ended
        operator = event.get("args", {}).get("op_name")
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        elif event["name"].endswith(_KERNEL_TIME) and operator not in ("If", "Loop", "Scan"):
            runs[-1][event["name"].removesuffix(_KERNEL_TIME), operator] += event["dur"] / 1e6
    timed = runs[1:-1]
    nodes = dict.fromkeys(node for run in timed for node in run)
    return [NodeTime(*node, statistics.median(run[node] for run in timed)) for node in nodes]
