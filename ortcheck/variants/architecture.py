"""Infers what the transformer optimizer needs to be told about a model."""

from collections.abc import Sequence

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.recipes import Architecture

_PATTERNS = ({"Erf"}, {"Gelu"}, {"LayerNormalization"}, {"ReduceMean", "Sqrt"}, {"Tanh", "Pow"}, {"Softmax", "MatMul"})


def has_something_to_fuse(model: Model) -> bool:
    return any(pattern <= model.operators for pattern in _PATTERNS)


def infer(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> Architecture:
    index = model.index
    heads, hidden_size = _heads(runtime, model, samples[:1])
    first = next((node for node in index.nodes if node.op_type == "Conv"), None)
    if any("past" in name for name in index.inputs) or any("present" in name for name in index.outputs):
        model_type = "bart" if any("encoder" in name for name in index.inputs) else "gpt2"
    elif heads and first and first.input[0] in index.inputs:
        # A convolution in front of attention embeds the patches of an image, or the frames of audio.
        model_type = "bart" if len(walk.attribute(first, "kernel_shape", ())) == 1 else "vit"
    else:
        model_type = "bert"
    return Architecture(model_type, heads, hidden_size)


def _heads(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> tuple[int, int]:
    """Attention splits [batch, length, hidden] into [batch, length, heads, size], and swaps the middle axes."""
    index = model.index
    for node in index.nodes if "Softmax" in model.operators else ():
        if node.op_type == "Transpose" and walk.attribute(node, "perm") == [0, 2, 1, 3]:
            source = node.input[0]
            if source in index.producer and index.nodes[index.producer[source]].op_type == "Reshape":
                for values in runtime.probe(model, samples, [source]).values():
                    _, _, heads, size = values[source].shape
                    return heads, heads * size
    return 0, 0
