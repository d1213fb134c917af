"""Gives the reference the inputs and outputs of the converted model, so that both run on the same samples.

Inputs and outputs are renamed, and cast where their types differ in width. In this module, `ours` belongs to the
converted model and `theirs` to the reference.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from ortcheck.checks.reference import names
from ortcheck.errors import UsageError
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model

Declared = Mapping[str, ValueInfoProto]

_MAX_SHOWN = 8  # the number of inputs or outputs that a message lists
_TIME_AXIS = re.compile(r"seq|time|len|frame|token|step|^[tsl]$", re.IGNORECASE)


@dataclass(frozen=True)
class Bridge:
    """The reference, adapted to have the converted model's inputs and outputs."""

    model: Model
    """The adapted reference. Its functions are inlined, and its inner tensors are prefixed by `names.marked`."""
    uncast: dict[str, str]
    """The tensor before the Cast, for each output that is cast to the converted model's type."""
    batch_axes: dict[str, int]
    """The batch axis of each input whose batch size is dynamic in the converted model, but 1 in the reference."""
    ambiguous_outputs: dict[str, str]
    """The provisional reference output for each renamed output that could be paired in more than one way."""
    notes: list[str]


def bridge(reference: Model, converted: Model, known_pairs: Mapping[str, str] | None = None) -> Bridge:
    """Adapt the reference to the converted model's inputs and outputs, paired by name, then shape, then order.

    `known_pairs` maps outputs of the converted model to outputs of the reference, where that has been worked out
    already. Raise `UsageError` if the inputs or outputs cannot be paired.
    """
    our_outputs, their_outputs = _outputs(converted), _outputs(reference)
    inputs = _paired(_inputs(reference, converted), _inputs(converted, reference))
    outputs = _paired(their_outputs, our_outputs, known_pairs)
    if inputs is None or outputs is None or not all(_shapes_are_compatible(*pair) for pair in inputs):
        raise UsageError(
            f"--reference: the two files' inputs and outputs do not match. The model has {_signature(converted)}, "
            f"and the reference has {_signature(reference)}; give the file that the model was converted from."
        )

    proto = walk.copy(reference.scopes.proto)
    for node in walk.all_nodes(proto):
        node.name = walk.label(node)  # an unnamed node is labelled by its output, which is about to be renamed
    names.rename_all(proto, names.marked)
    proto.ir_version = max(proto.ir_version, walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS)
    direct = _connect_inputs(proto, inputs, converted) | _connect_outputs(proto, outputs)
    names.rename_all(proto, lambda name: direct.get(name, name))
    _share_seeds(proto, converted)

    uncast = {ours.name: names.marked(theirs.name) for theirs, ours in outputs if _element(theirs) != _element(ours)}
    ambiguous = {} if known_pairs else _ambiguous(outputs)
    return Bridge(
        reference.derive(proto).in_order(),
        uncast,
        _batch_axes(inputs, converted),
        ambiguous,
        _notes([*inputs, *outputs]),
    )


_ValuePair = tuple[ValueInfoProto, ValueInfoProto]
"""An input or output of the reference, and the corresponding one of the converted model."""


def _outputs(model: Model) -> Declared:
    return {value.name: value for value in model.proto.graph.output}


def _inputs(model: Model, other: Model) -> Declared:
    """Return the inputs of `model` that need a partner in `other`.

    Simplifiers drop unused inputs, so those are left out if `model` has more inputs than `other`.
    """
    index = model.index
    if len(index.inputs) <= len(other.index.inputs):
        return index.inputs
    needed = {*index.consumers, *index.outputs, *other.index.inputs}
    return {name: value for name, value in index.inputs.items() if name in needed}


def _paired(theirs: Declared, ours: Declared, known: Mapping[str, str] | None = None) -> list[_ValuePair] | None:
    """Pair two models' inputs (or outputs), or return None if their numbers or kinds of type do not match.

    Equal names and the `known` pairs come first. The rest are paired by declared type and shape, and then by order.
    """
    if len(theirs) != len(ours):
        return None
    partners = {name: name for name in ours if name in theirs} | dict(known or {})
    free = [value for name, value in theirs.items() if name not in partners.values()]
    left = [value for name, value in ours.items() if name not in partners]
    while left:
        # Pair the value with the fewest compatible partners first, so that no other takes its only partner.
        # A value with none goes last.
        value = min(left, key=lambda value: len(_fitting(free, value)) or len(theirs) + 1)
        partner = (_fitting(free, value) or free)[0]
        partners[value.name] = partner.name
        left.remove(value)
        free.remove(partner)
    pairs = [(theirs[partners[name]], value) for name, value in ours.items()]
    return pairs if all(_family(one.type) == _family(other.type) for one, other in pairs) else None


def _fitting(theirs: Collection[ValueInfoProto], ours: ValueInfoProto) -> list[ValueInfoProto]:
    """Return the reference's inputs (or outputs) whose kind of type and declared shape are compatible with `ours`."""
    return [one for one in theirs if _family(one.type) == _family(ours.type) and _shapes_are_compatible(one, ours)]


def _ambiguous(pairs: Collection[_ValuePair]) -> dict[str, str]:
    """Return the provisional pairs of all renamed outputs, unless their types and shapes allow only one pairing."""
    renamed = [(theirs, ours) for theirs, ours in pairs if theirs.name != ours.name]
    candidates = [theirs for theirs, _ in renamed]
    if len(renamed) < 2 or all(_fitting(candidates, ours) == [theirs] for theirs, ours in renamed):
        return {}
    return {ours.name: theirs.name for theirs, ours in renamed}


def _batch_axes(pairs: Collection[_ValuePair], converted: Model) -> dict[str, int]:
    """Return the batch axis of each input that is dynamic in the converted model and fixed at 1 in the reference.

    The batch axis is the one with "batch" in its name, or else the first axis, unless that is a time axis.
    """
    found = {}
    for theirs, ours in pairs:
        dims = zip(shapes.dims(theirs.type) or (), shapes.dims(ours.type) or (), strict=False)
        dynamic = {axis: dim for axis, (fixed, dim) in enumerate(dims) if fixed == 1 and not isinstance(dim, int)}
        named = [axis for axis, dim in dynamic.items() if "batch" in str(dim).lower()]
        if named:
            found[ours.name] = named[0]
        elif 0 in dynamic and not _starts_with_time(ours, converted):
            found[ours.name] = 0
    return found


def _starts_with_time(value: ValueInfoProto, model: Model) -> bool:
    """Return True if the input's first axis is named like time, or a recurrent layer reads it as the time axis."""
    first = (shapes.dims(value.type) or [None])[0]
    readers = (model.index.nodes[i] for i in model.index.consumers.get(value.name, ()))
    recurrent = [node for node in readers if node.op_type in ("GRU", "LSTM", "RNN")]
    return bool(_TIME_AXIS.search(str(first))) or any(not walk.attribute(node, "layout", 0) for node in recurrent)


def _family(declared: TypeProto) -> str:
    """Return a type's kind, such as "float" or "integer". Types of the same kind can be cast to each other."""
    if not declared.HasField("tensor_type"):
        return f"{declared.WhichOneof('value')} of {shapes.element(declared).tensor_type.elem_type}"
    name = str(TensorProto.DataType.Name(declared.tensor_type.elem_type))
    if "FLOAT" in name or name == "DOUBLE":
        return "float"
    return "integer" if "INT" in name else name


def _element(value: ValueInfoProto) -> int:
    return int(value.type.tensor_type.elem_type)


def _shapes_are_compatible(theirs: ValueInfoProto, ours: ValueInfoProto) -> bool:
    """Return True if some tensor shape satisfies both declared shapes."""
    one, other = shapes.dims(theirs.type), shapes.dims(ours.type)
    if one is None or other is None:
        return True
    if len(one) != len(other):
        return False
    return all(a == b for a, b in zip(one, other, strict=True) if isinstance(a, int) and isinstance(b, int))


def _connect_inputs(proto: ModelProto, pairs: Collection[_ValuePair], converted: Model) -> dict[str, str]:
    """Replace the reference's graph inputs with the converted model's, adding a Cast where the types differ.

    Return the new name for each reference tensor that needs no Cast, and that the caller must rename.
    """
    graph = proto.graph
    graph.ClearField("input")
    graph.input.extend(converted.index.inputs.values())
    declared = {value.name: value for value in graph.input}
    direct = {}
    for theirs, ours in pairs:
        for axis, size in enumerate(shapes.dims(theirs.type) or ()):
            if isinstance(size, int) and shapes.dims(ours.type):  # a sample must fit both
                declared[ours.name].type.tensor_type.shape.dim[axis].dim_value = size
        if _element(theirs) == _element(ours):
            direct[names.marked(theirs.name)] = ours.name
        else:
            graph.node.append(helper.make_node("Cast", [ours.name], [names.marked(theirs.name)], to=_element(theirs)))
    return direct


def _connect_outputs(proto: ModelProto, pairs: Collection[_ValuePair]) -> dict[str, str]:
    """Replace the reference's graph outputs with the converted model's, adding a Cast where the types differ.

    Return the new name for each reference tensor that needs no added node, and that the caller must rename.
    """
    graph = proto.graph
    computed = set(walk.outputs_of(graph.node))
    taken = {value.name for value in graph.input}
    graph.ClearField("output")
    direct = {}
    for theirs, ours in pairs:
        inner = names.marked(theirs.name)
        graph.output.add(name=ours.name, type=theirs.type)
        if _element(theirs) != _element(ours):
            graph.output[-1].type.tensor_type.elem_type = _element(ours)
        if ours.name in taken:  # the output is one of the inputs, passed through
            continue
        if _element(theirs) != _element(ours):
            graph.node.append(helper.make_node("Cast", [inner], [ours.name], to=_element(ours)))
        elif inner in computed:
            direct[inner] = ours.name
        else:
            graph.node.append(helper.make_node("Identity", [inner], [ours.name]))
    return direct


def _share_seeds(proto: ModelProto, converted: Model) -> None:
    """Copy the seeds of the converted model's random nodes to the corresponding nodes of the reference.

    ortcheck derives a random node's seed from its name, which a conversion may have changed. Nothing is copied unless
    both models have the same sequence of random operators.
    """
    ours = list(filter(tags.is_random, walk.all_nodes(converted.proto)))
    theirs = list(filter(tags.is_random, walk.all_nodes(proto)))
    if [node.op_type for node in ours] != [node.op_type for node in theirs]:
        return
    if {walk.label(node) for node in ours} == {walk.label(node) for node in theirs}:
        return
    for node, partner in zip(ours, theirs, strict=True):
        others = [attribute for attribute in partner.attribute if attribute.name != "seed"]
        partner.ClearField("attribute")
        partner.attribute.extend([*others, *(attribute for attribute in node.attribute if attribute.name == "seed")])


def _notes(pairs: Collection[_ValuePair]) -> list[str]:
    """Return the notes that tell the user which inputs and outputs were paired despite different names or types."""
    renamed = [f"{ours.name} with {theirs.name}" for theirs, ours in pairs if ours.name != theirs.name]
    retyped = []
    for theirs, ours in pairs:
        if _element(ours) != _element(theirs):
            retyped.append(f"{ours.name} ({shapes.dtype(ours.type)}, but {shapes.dtype(theirs.type)} in the reference)")
    notes = []
    if renamed:
        notes.append(f"Inputs and outputs with different names in the reference were paired: {_listed(renamed)}.")
    if retyped:
        notes.append(f"Inputs and outputs with different types were cast for the comparison: {_listed(retyped)}.")
    return notes


def _signature(model: Model) -> str:
    """Format a model's inputs and outputs, as in `(x: float32[N,3]) -> (y: float32[N,10])`."""
    inputs = _listed([_described(value) for value in model.index.inputs.values()])
    outputs = _listed([_described(value) for value in _outputs(model).values()])
    return f"({inputs}) -> ({outputs})"


def _described(value: ValueInfoProto) -> str:
    if not _element(value):
        return f"{value.name}: {value.type.WhichOneof('value')}"
    dims = shapes.dims(value.type)
    return f"{value.name}: {shapes.dtype(value.type)}{'' if dims is None else shapes.text(dims)}"


def _listed(texts: list[str]) -> str:
    rest = len(texts) - _MAX_SHOWN
    return ", ".join(texts[:_MAX_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
