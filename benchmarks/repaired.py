"""The speed of a fixed model, as a share of another's. Run it with the interpreter of the runtime in question.

python benchmarks/repaired.py FIXED.onnx OTHER.onnx INPUTS.npz
"""

import os
import statistics
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

if __name__ == "__main__":
    options, feeds = ort.SessionOptions(), dict(np.load(sys.argv[3]))
    options.intra_op_num_threads = 1
    sessions = [ort.InferenceSession(path, options) for path in sys.argv[1:3]]
    shares = []
    for turn in range(100):
        seconds = {}
        for which in (turn % 2, 1 - turn % 2):
            start = time.perf_counter()
            sessions[which].run(None, feeds)
            seconds[which] = time.perf_counter() - start
        shares.append(seconds[1] / seconds[0])
    print(f"{statistics.median(shares):.1%} of the other's speed, the median of {len(shares)} interleaved pairs")
