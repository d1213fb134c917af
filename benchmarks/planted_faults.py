"""How many small faults does ortcheck find?  python benchmarks/planted_faults.py FOLDER...

Each folder holds a healthy model.onnx. One fault at a time is planted in its optimized graph, at the first, middle
and last node that can take it, and judged on one generated sample.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from ortcheck.batch import jobs
from ortcheck.compare.comparison import Agreement, Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.rounding.precision import has_halves
from ortcheck.config.settings import Settings
from ortcheck.graph import walk, weights
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.inputs.generated.generator import Generator
from ortcheck.results import Level
from ortcheck.variants.session import Session, unoptimized

# The input that holds each operator's bias, and the one that scales its result.
BIASES = {"Conv": 2, "FusedConv": 2, "Gemm": 2, "BiasGelu": 1, "LayerNormalization": 2, "QLinearConv": 8}
BIASES |= {"MatMulIntegerToFloat": 6, "DynamicQuantizeMatMul": 4, "MatMulNBits": 5}
SCALES = {"Conv": 1, "FusedConv": 1, "Gemm": 1, "MatMul": 1, "QLinearConv": 4, "MatMulIntegerToFloat": 3}
SCALES |= {"DynamicQuantizeMatMul": 2, "MatMulNBits": 2}


def constant_at(graph: Model, node: NodeProto, slots: dict[str, int]) -> np.ndarray | None:
    slot = slots.get(node.op_type, len(node.input))
    tensor = graph.index.initializers.get(node.input[slot]) if slot < len(node.input) else None
    return weights.array(tensor, graph.folder) if tensor else None


def scaling(slots: dict[str, int], factor: float) -> Callable[[Model, ModelProto, NodeProto], None]:
    def plant(graph: Model, proto: ModelProto, node: NodeProto) -> None:
        value = constant_at(graph, node, slots)
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value * factor, value.dtype), "planted"))
        node.input[slots[node.op_type]] = "planted"

    return plant


def wrong_epsilon(graph: Model, proto: ModelProto, node: NodeProto) -> None:
    next(attribute for attribute in node.attribute if attribute.name == "epsilon").f = 1e-3


def tanh_gelu(graph: Model, proto: ModelProto, node: NodeProto) -> None:
    node.ClearField("attribute")
    if node.domain:
        node.op_type = "FastGelu"
    else:
        node.attribute.append(helper.make_attribute("approximate", "tanh"))


FAULTS = {
    "epsilon": (lambda graph, node: node.op_type.endswith("LayerNormalization"), wrong_epsilon),
    "gelu": (lambda graph, node: node.op_type in ("Gelu", "BiasGelu"), tanh_gelu),
    "bias": (lambda graph, node: np.any(constant_at(graph, node, BIASES)), scaling(BIASES, 0)),
    "scale": (lambda graph, node: np.any(constant_at(graph, node, SCALES)), scaling(SCALES, 1.01)),
}


def planted(graph: Model) -> Iterator[tuple[str, Model]]:
    for kind, (fits, plant) in FAULTS.items():
        places = [place for place, node in enumerate(graph.proto.graph.node) if fits(graph, node)]
        for place in sorted({places[k] for k in (0, len(places) // 2, -1)} if places else ()):
            proto = walk.copy(graph.proto)
            plant(graph, proto, proto.graph.node[place])
            yield kind, graph.derive(proto)


def measure(path: Path) -> tuple[Counter[str], Counter[str]]:
    """How many faults of each kind were reported, and how many were planted."""
    settings = Settings(samples=1)
    seen, tried = Counter[str](), Counter[str]()
    with jobs.opened(jobs.Target(), settings) as runtime:
        model = load(path, runtime.folder)
        samples = list(Generator(model, runtime, settings).draw().accepted)[:1]
        # Models in float16 get their fusions only at the highest level.
        level = Session(runtime, model).at(Level.ALL if has_halves(model) else Level.EXTENDED)
        comparison = Comparison(unoptimized(runtime, model), level.with_settings(level.offered_settings()), samples)
        healthy = compare(comparison)
        if healthy.agreement is not Agreement.SAME:
            sys.exit(f"{path} is not healthy, so it says nothing about planted faults")
        for kind, graph in planted(healthy.candidate.graph):
            mismatches = compare(comparison.against(unoptimized(runtime, graph))).mismatches
            if any(mismatch.failure for mismatch in mismatches):
                sys.exit(f"planting {kind} made {path} invalid")
            tried[kind] += 1
            seen[kind] += bool(mismatches)
    return seen, tried


if __name__ == "__main__":
    total_seen = total_tried = 0
    print("| model |", " | ".join(FAULTS), "|\n|---|---|---|---|---|")
    for folder in map(Path, sys.argv[1:]):
        seen, tried = measure(folder / "model.onnx")
        print(
            f"| {folder.name} |",
            " | ".join(f"{seen[k]}/{tried[k]}" if tried[k] else "" for k in FAULTS),
            "|",
            flush=True,
        )
        total_seen, total_tried = total_seen + seen.total(), total_tried + tried.total()
    print(f"\n{total_seen} of {total_tried} reported ({total_seen / total_tried:.1%})")
