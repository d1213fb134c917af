"""Time and memory as models grow.

python benchmarks/size.py nodes     1,000 and 10,000 nodes, each with one fault
python benchmarks/size.py weights   3 GB of external data with one fault; needs about 10 GB of disk
python benchmarks/size.py stop      how soon Ctrl-C and SIGTERM end a check of that model, at moments all through it
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper


def chain(path: Path, blocks: int, width: int) -> int:
    """Write blocks of ten nodes, a MatMul and a LayerNorm, the middle one with a fourth power. Returns the bytes."""
    random, nodes, x = np.random.default_rng(0), [], "x"
    constants = {
        "two": 2,
        "four": 4,
        "eps": 1e-5,
        "gain": random.normal(1, 0.1, width),
        "shift": random.normal(0, 0.1, width),
    }
    tensors = [numpy_helper.from_array(np.asarray(value, "f4"), name) for name, value in constants.items()]

    def add(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], f"{op}_{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    with path.with_suffix(".data").open("wb") as data:
        for block in range(blocks):
            weight = TensorProto(name=f"w{block}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": path.with_suffix(".data").name, "offset": data.tell(), "length": 4 * width**2}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            data.write((random.standard_normal((width, width), "f4") / np.float32(width**0.5)).tobytes())
            tensors.append(weight)
            h = add("MatMul", x, weight.name)
            centred = add("Sub", h, add("ReduceMean", h, axes=[-1]))
            moment = add("ReduceMean", add("Pow", centred, "four" if block == blocks // 2 else "two"), axes=[-1])
            x = add("Add", add("Mul", add("Div", centred, add("Sqrt", add("Add", moment, "eps"))), "gain"), "shift")
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4, width])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "chain", *ends, tensors)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    np.savez(path.with_suffix(".npz"), x=random.standard_normal((2, 4, width), "f4"))
    return path.with_suffix(".data").stat().st_size


def begin(path: Path) -> psutil.Popen:
    options = ["--inputs", path.with_suffix(".npz"), "--tool", "none", "--out", path.with_suffix(".ortcheck")]
    return psutil.Popen(
        [sys.executable, "-m", "ortcheck", path, *options],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )


def check(path: Path) -> tuple[float, int]:
    """The seconds of a whole check, and the most resident bytes that all its processes held together."""
    out, start, peak, child = path.with_suffix(".ortcheck"), time.perf_counter(), 0, begin(path)
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in (child, *child.children(recursive=True))))
        time.sleep(0.05)
    (result,) = json.loads((out / "report.json").read_text())["results"]
    if result["verdict"] != "fault" or not result["fixes"][0]["model"]:
        sys.exit(f"{path.name} was not fixed")
    return time.perf_counter() - start, peak


def nodes(folder: Path) -> None:
    measured = []
    for blocks in (100, 1000):
        chain(folder / f"chain{blocks}.onnx", blocks, 16)
        measured.append(check(folder / f"chain{blocks}.onnx"))
        print(f"{10 * blocks} nodes: {measured[-1][0]:.1f} s, {measured[-1][1] / 1e6:.0f} MB")
    print(f"ratio: time {measured[1][0] / measured[0][0]:.1f}, memory {measured[1][1] / measured[0][1]:.1f}")


def weights(folder: Path) -> None:
    size = chain(folder / "huge.onnx", 45, 4096)
    seconds, peak = check(folder / "huge.onnx")
    moved = (folder / "huge.ortcheck").rename(folder / "moved")
    load = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", load, moved / "model.fixed.onnx"], env=environment, check=True)
    print(f"{size / 1e9:.2f} GB: {seconds:.0f} s, peak {peak / 1e9:.2f} GB, {peak / size:.2f} times its size")


def is_at_work(process: psutil.Process) -> bool:
    """The process that deletes the temporary files may go on after ortcheck; no worker may."""
    with contextlib.suppress(psutil.Error):
        return any(word.endswith("worker.py") for word in process.cmdline())
    return False


def stop(folder: Path) -> None:
    chain(folder / "huge.onnx", 45, 4096)
    whole, _ = check(folder / "huge.onnx")
    for turn, share in enumerate((0.02, 0.1, 0.3, 0.5, 0.7, 0.85)):
        child, number = begin(folder / "huge.onnx"), (signal.SIGINT, signal.SIGTERM)[turn % 2]
        time.sleep(share * whole)
        family, start = child.children(recursive=True), time.perf_counter()
        child.send_signal(number)
        status = child.wait()
        while any(map(is_at_work, family)):
            time.sleep(0.01)
        print(
            f"{number.name} after {share * whole:.0f} s: exit {status} in {time.perf_counter() - start:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"nodes": nodes, "weights": weights, "stop": stop}[sys.argv[1]](Path(scratch))
