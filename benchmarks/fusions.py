"""For each model: how many sites of each pattern fuse, and what finding that out adds to a check.

python benchmarks/fusions.py FOLDER...

Each folder holds model.onnx. A check is a whole process, with generated samples and no offline tool. The times are the
medians of three.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

CHECK = """
import json, sys, time
import ortcheck
from ortcheck.checks.fusions.check import FusionsCheck
from ortcheck.report.render.coverage import fused

seconds = 0.0

def timed(method):
    def run(*args):
        global seconds
        start = time.perf_counter()
        result = method(*args)
        seconds += time.perf_counter() - start
        return result
    return run

FusionsCheck.prefetch, FusionsCheck.run = timed(FusionsCheck.prefetch), timed(FusionsCheck.run)
(result,) = ortcheck.check(sys.argv[1], tool="none").results
print(json.dumps([seconds, fused(result.coverage)]))
"""


def measure(model: Path) -> tuple[float, float, str]:
    """The seconds of the inventory and of the rest of a check, and the counts."""
    start = time.perf_counter()
    inventory, counts = json.loads(subprocess.check_output([sys.executable, "-c", CHECK, model]))
    return inventory, time.perf_counter() - start - inventory, counts


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        inventory, rest, counts = zip(*(measure(folder / "model.onnx") for _ in range(3)), strict=True)
        added, before = statistics.median(inventory), statistics.median(rest)
        print(f"{folder.name} | {added:.2f} s on {before:.1f} s ({added / before:.1%}) | {counts[0]}", flush=True)
