"""Parse ONNX Runtime's verbose log to find which execution provider runs each node."""

import re
from collections import Counter

from ortcheck.results import CPU, Placement

_HEADING = re.compile(r"(?:All nodes|Node\(s\)) placed on \[([\w.]+)\](?:\. Number of nodes: (\d+))?")
_NODE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]   (\S+) \((.*)\)")
_COPIES = ("MemcpyFromHost", "MemcpyToHost")


def read(log: str, provider: str, assigned: list[int]) -> Placement | None:
    """Summarize which nodes run on `provider` and which on the CPU, or return None if the log does not say.

    `assigned` holds the number of nodes in each graph partition that was assigned to the provider.
    """
    counts: Counter[str] = Counter()
    fallen_back = []
    copies = 0
    placed_on = ""
    for line in log.splitlines():
        if heading := _HEADING.search(line):
            placed_on = heading[1]
            counts[placed_on] += int(heading[2] or 1)
        elif node := _NODE.search(line):
            operator, name = node.groups()
            if operator in _COPIES:
                copies += 1
                counts[placed_on] -= 1
            elif placed_on == CPU:
                fallen_back.append((operator, name))
    if not counts:
        return None

    # The log counts a compiled partition as one node, so the real node count must come from `assigned`.
    is_compiled = max(assigned, default=0) > 1 and len(assigned) == counts[provider]
    return Placement(
        nodes=sum(assigned) if is_compiled else counts[provider],
        compiled_parts=len(assigned) if is_compiled else 0,
        cpu_nodes=[name or operator for operator, name in fallen_back],
        cpu_operators=dict(Counter(operator for operator, _ in fallen_back).most_common()),
        copies=copies,
    )
