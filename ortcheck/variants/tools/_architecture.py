"""Infers what the transformer optimizer needs to be told about a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample


@dataclass(frozen=True)
class Architecture:
    """Sizes of 0 leave them to the optimizer."""

    model_type: str = "bert"
    heads: int = 0
    hidden_size: int = 0


def infer_architecture(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> Architecture:
    """From the graph, and from one run for the sizes of its attention."""
    heads, hidden_size = _attention_sizes(runtime, model, samples[:1])
    return Architecture(_model_type(model, has_attention=heads > 0), heads, hidden_size)


def _model_type(model: Model, *, has_attention: bool) -> str:
    index = model.index
    has_cache = any("past" in name for name in index.inputs) or any("present" in name for name in index.outputs)
    if has_cache:
        return "bart" if any("encoder" in name for name in index.inputs) else "gpt2"
    first_conv = next((node for node in index.nodes if node.op_type == "Conv"), None)
    if has_attention and first_conv and first_conv.input[0] in index.inputs:
        # A convolution in front of attention embeds the frames of audio, or the patches of an image.
        is_audio = len(walk.attribute(first_conv, "kernel_shape", ())) == 1
        return "bart" if is_audio else "vit"
    return "bert"


def _attention_sizes(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> tuple[int, int]:
    """Attention splits [batch, length, hidden] into [batch, length, heads, size], and swaps the middle axes."""
    if "Softmax" not in model.operators:
        return 0, 0
    index = model.index
    for node in index.nodes:
        if node.op_type != "Transpose" or walk.attribute(node, "perm") != [0, 2, 1, 3]:
            continue
        split = node.input[0]
        if split in index.producer and index.nodes[index.producer[split]].op_type == "Reshape":
            for values in runtime.probe(model, samples, [split]).values():
                _, _, heads, size = values[split].shape
                return heads, heads * size
    return 0, 0
