"""Numbers that follow the user's nodes through cutting, inlining and ONNX Runtime's saved graphs.

Names cannot do this: they are optional, and optimizers read them. A tag leads the node's doc string.
"""

import re
import zlib
from collections.abc import Iterable, Iterator

from onnx import ModelProto, NodeProto, helper

from ortcheck.graph.walk import Body, all_nodes, bodies, label, with_inner

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
_TAG = re.compile(r"#ortcheck:(\d+)(:seeded)?#")
_SEEDS = 1 << 23  # a seed is mostly a float32, which holds these exactly
_TRAINING_MODE = 2  # the input of Dropout


def is_random(node: NodeProto) -> bool:
    """Whether the node may draw random numbers."""
    if node.op_type == "Dropout":
        return len(node.input) > _TRAINING_MODE and bool(node.input[_TRAINING_MODE])
    return node.op_type in RANDOM


def add(model: ModelProto) -> None:
    """Tag every node, and seed the random ones so that their runs repeat."""
    for number, node in enumerate(all_nodes(model)):
        tag = str(number)
        if is_random(node) and not any(attribute.name == "seed" for attribute in node.attribute):
            _add_seed(node)
            tag += ":seeded"
        node.doc_string = f"#ortcheck:{tag}#{node.doc_string}"


def _add_seed(node: NodeProto) -> None:
    # Not by position: a fixed model has more nodes, and must draw what the original does.
    seed = zlib.crc32(label(node).encode()) % _SEEDS + 1
    value = seed if node.op_type == "Dropout" else float(seed)
    node.attribute.append(helper.make_attribute("seed", value))


def remove(model: ModelProto, *, keep_seeds: bool = False) -> None:
    """Undo `add`. The seeds that it gave stay only with `keep_seeds`."""
    for node in all_nodes(model):
        if match := _TAG.match(node.doc_string):
            node.doc_string = node.doc_string[match.end() :]
            if not node.doc_string:
                node.ClearField("doc_string")
            was_seeded = bool(match[2])
            if was_seeded and not keep_seeds:
                for seed in [attribute for attribute in node.attribute if attribute.name == "seed"]:
                    node.attribute.remove(seed)


def renew(model: ModelProto) -> None:
    """Number the nodes afresh, so that those of an edit have tags too. The old tags then mean nothing."""
    remove(model)
    add(model)


def of(node: NodeProto) -> int | None:
    """The node's tag. None for a node that is not the user's."""
    match = _TAG.match(node.doc_string)
    return int(match[1]) if match else None


def within(nodes: Iterable[NodeProto]) -> frozenset[int]:
    """The tags of these nodes and of those in their subgraphs."""
    return frozenset(tag for node in with_inner(nodes) if (tag := of(node)) is not None)


def places(model: ModelProto, tag: int) -> list[tuple[Body, int]]:
    """Each body that holds the node, and its position there. Expanding a function leaves a copy for each call.

    The last comes first, so that inserting nodes at one place does not move those still to come.
    """
    return list(_places(model, tag))[::-1]


def find(model: ModelProto, tag: int) -> tuple[Body, int] | None:
    """The first body that holds the node, and the node's position there."""
    return next(_places(model, tag), None)


def _places(model: ModelProto, tag: int) -> Iterator[tuple[Body, int]]:
    for body in bodies(model):
        for position, node in enumerate(body.node):
            if of(node) == tag:
                yield body, position


def locate(model: ModelProto, tag: int) -> tuple[Body, int]:
    """Like `find`, for a node that is known to be there."""
    place = find(model, tag)
    assert place, tag
    return place


def labels(model: ModelProto, tags: frozenset[int]) -> tuple[str, ...]:
    """What the user knows the nodes with these tags by, in the model's order."""
    return tuple(label(node) for node in all_nodes(model) if of(node) in tags)


def operators(model: ModelProto, tags: frozenset[int]) -> frozenset[str]:
    """The operator types of the nodes with these tags."""
    return frozenset(node.op_type for node in all_nodes(model) if of(node) in tags)
