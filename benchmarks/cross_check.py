"""What the cross-check of kernels adds to a check.  python benchmarks/cross_check.py FOLDER...

Each folder holds model.onnx. A check is a whole process, with generated samples and no offline tool.
"""

import subprocess
import sys
import time
from pathlib import Path

CHECK = """
import sys, time
import ortcheck
from ortcheck.rules import wrong_kernel

pattern = wrong_kernel.pattern

def timed(*args):
    start = time.perf_counter()
    sites = list(pattern(*args))
    print(time.perf_counter() - start)
    return sites

wrong_kernel.pattern = timed
ortcheck.check(sys.argv[1], tool="none")
"""

if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        start = time.perf_counter()
        added = float(subprocess.check_output([sys.executable, "-c", CHECK, folder / "model.onnx"]))
        rest = time.perf_counter() - start - added
        print(f"{folder.name} | {added:.2f} s on {rest:.1f} s ({added / rest:.1%})", flush=True)
