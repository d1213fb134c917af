"""The speed of a fixed model, as a share of another's. Run it with the interpreter of the runtime in question.

python benchmarks/repaired.py FIXED.onnx OTHER.onnx INPUTS.npz

Where a session's weights land in memory moves its speed by several percent, so each round loads the models afresh.
The other model is also timed against itself, which shows how far the figure can be trusted.
"""

from __future__ import annotations

import os
import statistics
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

ROUNDS, TURNS = 30, 15


def seconds(paths: list[str], feeds: dict[str, np.ndarray], random: np.random.Generator) -> list[float]:
    """The median time of each model. They are loaded, and then run by turns, in random order."""
    options, places = ort.SessionOptions(), range(len(paths))
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = {place: ort.InferenceSession(paths[place], options) for place in random.permutation(places)}
    times: list[list[float]] = [[] for _ in places]
    for _ in range(TURNS):
        for place in random.permutation(places):
            start = time.perf_counter()
            sessions[place].run(None, feeds)
            times[place].append(time.perf_counter() - start)
    return list(map(statistics.median, times))


if __name__ == "__main__":
    fixed, other, inputs = sys.argv[1:]
    feeds, random = dict(np.load(inputs)), np.random.default_rng(0)
    rounds = [seconds([fixed, other, other], feeds, random) for _ in range(ROUNDS)]
    for name, place in (("fixed model", 0), ("other model, against itself", 1)):
        low, middle, high = np.percentile([times[2] / times[place] for times in rounds], [25, 50, 75])
        print(f"{name}: {middle:.1%} of the other's speed (quartiles of {ROUNDS} rounds: {low:.1%}, {high:.1%})")
