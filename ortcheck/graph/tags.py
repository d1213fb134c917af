"""Tag the user's nodes with ids that survive extraction, inlining and ONNX Runtime's optimization.

A tag is a number stored at the start of a node's doc string, which ONNX Runtime keeps in the graphs that it saves. Tags
let an edit found on a small piece be applied to the whole model. Node names cannot serve, because they are optional and
optimizers read them. Tagging also seeds random operators, so that runs are repeatable.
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
_SEEDS = 1 << 23  # most operators store their seed as a float32, which holds integers up to this exactly
_TRAINING_MODE = 2  # the position of Dropout's `training_mode` input


def is_random(node: NodeProto) -> bool:
    """Return True if the node may draw random numbers."""
    if node.op_type == "Dropout":
        return len(node.input) > _TRAINING_MODE and bool(node.input[_TRAINING_MODE])
    return node.op_type in RANDOM


def add(model: ModelProto) -> None:
    """Tag every node in place, and give each unseeded random operator a seed so that runs are repeatable."""
    for number, node in enumerate(all_nodes(model)):
        tag = str(number)
        if is_random(node) and not any(attribute.name == "seed" for attribute in node.attribute):
            _add_seed(node)
            tag += ":seeded"
        node.doc_string = f"#ortcheck:{tag}#{node.doc_string}"


def _add_seed(node: NodeProto) -> None:
    # Seed by name, not by position: a repaired model has more nodes, but must draw the same numbers as the original.
    seed = zlib.crc32(label(node).encode()) % _SEEDS + 1
    value = seed if node.op_type == "Dropout" else float(seed)
    node.attribute.append(helper.make_attribute("seed", value))


def remove(model: ModelProto, *, keep_seeds: bool = False) -> None:
    """Remove all node tags in place, and also the seeds that `add` inserted unless `keep_seeds` is set."""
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
    """Tag all nodes again from zero, so that nodes added by an edit get tags too. This invalidates the old tags."""
    remove(model)
    add(model)


def of(node: NodeProto) -> int | None:
    """Return the node's tag, or None if it has none because an optimizer or an edit created it."""
    match = _TAG.match(node.doc_string)
    return int(match[1]) if match else None


def within(nodes: Iterable[NodeProto]) -> frozenset[int]:
    """Return the tags of these nodes and of all nodes in their subgraphs."""
    found = map(of, with_inner(nodes))
    return frozenset(tag for tag in found if tag is not None)


def places(model: ModelProto, tag: int) -> list[tuple[Body, int]]:
    """Return the graph or function, and the position in it, of every node with this tag.

    Inlining a function leaves one copy of a node per call. The list is in reverse order, so that inserting nodes at one
    place does not shift the places that follow in the list.
    """
    return list(_places(model, tag))[::-1]


def find(model: ModelProto, tag: int) -> tuple[Body, int] | None:
    """Return the graph or function that holds the first node with this tag and the node's position, or None."""
    return next(_places(model, tag), None)


def _places(model: ModelProto, tag: int) -> Iterator[tuple[Body, int]]:
    for body in bodies(model):
        for position, node in enumerate(body.node):
            if of(node) == tag:
                yield body, position


def locate(model: ModelProto, tag: int) -> tuple[Body, int]:
    """Return the graph or function that holds the first node with this tag and the node's position. It must exist."""
    place = find(model, tag)
    assert place, tag
    return place


def labels(model: ModelProto, tags: frozenset[int]) -> tuple[str, ...]:
    """Return the display names of the nodes with these tags, in model order."""
    return tuple(label(node) for node in all_nodes(model) if of(node) in tags)


def operators(model: ModelProto, tags: frozenset[int]) -> frozenset[str]:
    """Return the operator types of the nodes with these tags."""
    return frozenset(node.op_type for node in all_nodes(model) if of(node) in tags)
