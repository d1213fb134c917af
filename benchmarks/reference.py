"""What `--reference` adds to a check.  python benchmarks/reference.py MODEL REFERENCE [OPTION...]

Whole processes by turns, with and without it, and the median of three. The options go to both.
"""

import statistics
import subprocess
import sys
import tempfile
import time


def seconds(*words: str) -> tuple[float, int]:
    """And the exit status."""
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "ortcheck", *words, "--out", out], capture_output=True, check=False
        )
        return time.perf_counter() - start, done.returncode


if __name__ == "__main__":
    model, reference, *options = sys.argv[1:]
    rounds = [(seconds(model, *options), seconds(model, "--reference", reference, *options)) for _ in range(3)]
    plain, compared = (statistics.median(time for time, _ in runs) for runs in zip(*rounds, strict=True))
    _, status = rounds[-1][1]
    print(f"{model} | {plain:.1f} s | {compared:.1f} s, exit {status} | {compared / plain:.2f} times")
