"""Measures the options that `ortcheck tune` chose against the defaults, with none of ortcheck's code.

python benchmarks/tuned.py MODEL.onnx INPUTS.npz RESULTS_FOLDER

It prints tune's figures above its own, which are the medians and ranges of five processes for each set of options.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FIELDS = ("p50", "p95_milliseconds", "runs_per_second", "load_milliseconds", "peak_megabytes")


def megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def measure(model: str, inputs: str, stored: dict, concurrency: int) -> list[float]:
    import numpy as np
    import onnxruntime as ort

    feed = dict(np.load(inputs))
    before = megabytes("VmRSS")
    options = ort.SessionOptions()
    level = stored.get("level", "all").upper()
    name = "ORT_DISABLE_ALL" if level == "DISABLE" else f"ORT_ENABLE_{level}"
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, name)
    options.intra_op_num_threads = stored.get("intra_op_threads") or 0
    options.inter_op_num_threads = stored.get("inter_op_threads") or 0
    if stored.get("execution_mode") == "parallel":
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_mem_pattern = stored.get("enable_mem_pattern", True)
    options.enable_cpu_mem_arena = stored.get("enable_cpu_mem_arena", True)
    for key, value in stored.get("config", {}).items():
        options.add_session_config_entry(key, value)
    start = time.perf_counter()
    session = ort.InferenceSession(model, options, disabled_optimizers=stored.get("disabled_optimizers", []))
    load = time.perf_counter() - start

    def client(seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            session.run(None, feed)
            times.append(1000 * (time.perf_counter() - start))
        return times

    with ThreadPoolExecutor(concurrency) as clients:
        each = map if concurrency == 1 else clients.map
        list(each(client, [0.2] * concurrency))
        start = time.perf_counter()
        times = np.concatenate(list(each(client, [1] * concurrency)))
    rate = len(times) / (time.perf_counter() - start)
    return [*np.percentile(times, [50, 95]), rate, 1000 * load, megabytes("VmHWM") - before]


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    model, inputs, last = sys.argv[1:]
    if last.startswith("["):
        print(json.dumps(measure(model, inputs, *json.loads(last))))
        sys.exit()
    tuning = json.loads(Path(last, "tuning.json").read_text())
    chosen = next(candidate for candidate in tuning["candidates"] if candidate["is_chosen"])
    rivals = [(tuning["candidates"][0], {}, []), (chosen, json.loads(Path(last, "session.json").read_text()), [])]
    for _ in range(5):
        for _, stored, results in rivals:
            words = [sys.executable, __file__, model, inputs, json.dumps([stored, tuning["concurrency"]])]
            results.append(json.loads(subprocess.check_output(words)))
    print(f"{tuning['goal']}, concurrency {tuning['concurrency']}:", *FIELDS)
    for candidate, _, results in rivals:
        candidate["p50"] = statistics.median(candidate["milliseconds"])
        print(f"  {candidate['name']}\n    tune  ", *(f"{candidate[field]:.4g}" for field in FIELDS), sep=" | ")
        columns = zip(*results, strict=True)
        print("    script", *(f"{statistics.median(c):.4g} ({min(c):.4g}-{max(c):.4g})" for c in columns), sep=" | ")
