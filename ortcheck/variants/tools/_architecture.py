"""Infers the model type, number of attention heads and hidden size to pass to the transformer optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample


@dataclass(frozen=True)
class Architecture:
    """The arguments that describe a model to the transformer optimizer. A size of 0 lets the optimizer detect it."""

    model_type: str = "bert"
    heads: int = 0
    hidden_size: int = 0


def infer_architecture(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> Architecture:
    """Infer the model type from the graph, and the attention sizes from a run on the first sample."""
    heads, hidden_size = _attention_sizes(runtime, model, samples[:1])
    return Architecture(_model_type(model, has_attention=heads > 0), heads, hidden_size)


def _model_type(model: Model, *, has_attention: bool) -> str:
    """Guess the transformer optimizer's `model_type` from the model's input and output names and its first Conv."""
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
    """Return (number of heads, hidden size) of the model's attention, or (0, 0) if no attention is found.

    Attention reshapes [batch, length, hidden] to [batch, length, heads, head size], and then swaps the two middle axes.
    So the model is run to read the shape between such a Reshape and Transpose.
    """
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
