"""Gives the reference the inputs and outputs of the converted file, so that both run on the same samples."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from ortcheck.checks.reference import names
from ortcheck.errors import UsageError
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model

Declared = Mapping[str, ValueInfoProto]

_MAX_SHOWN = 8
_TIME_AXIS = re.compile(r"seq|time|len|frame|token|step|^[tsl]$", re.IGNORECASE)


@dataclass(frozen=True)
class Bridge:
    """The reference behind the converted file's interface."""

    model: Model
    """Its functions are expanded, and its inner tensors are `names.marked`."""
    uncast: dict[str, str]
    """For each output that is cast to the converted file's type, the tensor before that."""
    batch_axes: dict[str, int]
    """For each input, the batch axis that the converted file leaves open and the reference fixes at 1."""
    ambiguous_outputs: dict[str, str]
    """The renamed outputs that could also be paired otherwise, each with its provisional partner in the reference."""
    notes: list[str]


def bridge(reference: Model, converted: Model, known_pairs: Mapping[str, str] | None = None) -> Bridge:
    """Pair the inputs and outputs by name, then by shape, then by order. Raises `UsageError` if that fails.

    `known_pairs` has the reference's output for some outputs of the converted file.
    """
    our_outputs, their_outputs = _outputs(converted), _outputs(reference)
    inputs = _paired(_inputs(reference, converted), _inputs(converted, reference))
    outputs = _paired(their_outputs, our_outputs, known_pairs)
    if inputs is None or outputs is None or not all(_admit_one_shape(*pair) for pair in inputs):
        raise UsageError(
            f"--reference: the two files' inputs and outputs cannot be paired. The model has {_signature(converted)}, "
            f"and the reference {_signature(reference)}; give the file that it was made from."
        )

    proto = walk.copy(reference.scopes.proto)
    for node in walk.all_nodes(proto):
        node.name = walk.label(node)  # a nameless node goes by its output, which is about to change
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
"""An input or output of the reference, and that of the converted file."""


def _outputs(model: Model) -> Declared:
    return {value.name: value for value in model.proto.graph.output}


def _inputs(model: Model, other: Model) -> Declared:
    """Simplifiers drop the inputs that nothing reads, so those do not count where a model has more than the other."""
    index = model.index
    if len(index.inputs) <= len(other.index.inputs):
        return index.inputs
    needed = {*index.consumers, *index.outputs, *other.index.inputs}
    return {name: value for name, value in index.inputs.items() if name in needed}


def _paired(theirs: Declared, ours: Declared, known: Mapping[str, str] | None = None) -> list[_ValuePair] | None:
    if len(theirs) != len(ours):
        return None
    partners = {name: name for name in ours if name in theirs} | dict(known or {})
    free = [value for name, value in theirs.items() if name not in partners.values()]
    left = [value for name, value in ours.items() if name not in partners]
    while left:
        # The one with the fewest choices goes first, so that no other takes its only partner.
        value = min(left, key=lambda value: len(_fitting(free, value)) or len(theirs) + 1)
        partner = (_fitting(free, value) or free)[0]
        partners[value.name] = partner.name
        left.remove(value)
        free.remove(partner)
    pairs = [(theirs[partners[name]], value) for name, value in ours.items()]
    return pairs if all(_family(one.type) == _family(other.type) for one, other in pairs) else None


def _fitting(theirs: Collection[ValueInfoProto], ours: ValueInfoProto) -> list[ValueInfoProto]:
    return [one for one in theirs if _family(one.type) == _family(ours.type) and _admit_one_shape(one, ours)]


def _ambiguous(pairs: Collection[_ValuePair]) -> dict[str, str]:
    """Find the renamed outputs that fit several of the reference's, or none, and those that they could swap with."""
    renamed = [(theirs, ours) for theirs, ours in pairs if theirs.name != ours.name]
    candidates = [theirs for theirs, _ in renamed]
    if len(renamed) < 2 or all(_fitting(candidates, ours) == [theirs] for theirs, ours in renamed):
        return {}
    return {ours.name: theirs.name for theirs, ours in renamed}


def _batch_axes(pairs: Collection[_ValuePair], converted: Model) -> dict[str, int]:
    """The batch is the axis that is called so, or else the first, unless that is time."""
    found = {}
    for theirs, ours in pairs:
        dims = zip(shapes.dims(theirs.type) or (), shapes.dims(ours.type) or (), strict=False)
        opened = {axis: dim for axis, (fixed, dim) in enumerate(dims) if fixed == 1 and not isinstance(dim, int)}
        named = [axis for axis, dim in opened.items() if "batch" in str(dim).lower()]
        if named:
            found[ours.name] = named[0]
        elif 0 in opened and not _starts_with_time(ours, converted):
            found[ours.name] = 0
    return found


def _starts_with_time(value: ValueInfoProto, model: Model) -> bool:
    """Tell by the axis's name, or as a recurrent layer reads the input with time first."""
    first = (shapes.dims(value.type) or [None])[0]
    readers = (model.index.nodes[i] for i in model.index.consumers.get(value.name, ()))
    recurrent = [node for node in readers if node.op_type in ("GRU", "LSTM", "RNN")]
    return bool(_TIME_AXIS.search(str(first))) or any(not walk.attribute(node, "layout", 0) for node in recurrent)


def _family(declared: TypeProto) -> str:
    """Types of one family differ only in their width."""
    if not declared.HasField("tensor_type"):
        return f"{declared.WhichOneof('value')} of {shapes.element(declared).tensor_type.elem_type}"
    name = str(TensorProto.DataType.Name(declared.tensor_type.elem_type))
    if "FLOAT" in name or name == "DOUBLE":
        return "float"
    return "integer" if "INT" in name else name


def _element(value: ValueInfoProto) -> int:
    return int(value.type.tensor_type.elem_type)


def _admit_one_shape(theirs: ValueInfoProto, ours: ValueInfoProto) -> bool:
    one, other = shapes.dims(theirs.type), shapes.dims(ours.type)
    if one is None or other is None:
        return True
    if len(one) != len(other):
        return False
    return all(a == b for a, b in zip(one, other, strict=True) if isinstance(a, int) and isinstance(b, int))


def _connect_inputs(proto: ModelProto, pairs: Collection[_ValuePair], converted: Model) -> dict[str, str]:
    """Declare the converted file's inputs. Returns those that need no Cast, but only its names."""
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
    """As `_connect_inputs`."""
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
        if ours.name in taken:  # an input that is handed through
            continue
        if _element(theirs) != _element(ours):
            graph.node.append(helper.make_node("Cast", [inner], [ours.name], to=_element(ours)))
        elif inner in computed:
            direct[inner] = ours.name
        else:
            graph.node.append(helper.make_node("Identity", [inner], [ours.name]))
    return direct


def _share_seeds(proto: ModelProto, converted: Model) -> None:
    """ortcheck seeds a random node by its name, which a conversion may have changed."""
    ours = list(filter(tags.is_random, walk.all_nodes(converted.proto)))
    theirs = list(filter(tags.is_random, walk.all_nodes(proto)))
    if [node.op_type for node in ours] != [node.op_type for node in theirs]:
        return
    if {walk.label(node) for node in ours} == {walk.label(node) for node in theirs}:
        return
    for node, twin in zip(ours, theirs, strict=True):
        others = [attribute for attribute in twin.attribute if attribute.name != "seed"]
        twin.ClearField("attribute")
        twin.attribute.extend([*others, *(attribute for attribute in node.attribute if attribute.name == "seed")])


def _notes(pairs: Collection[_ValuePair]) -> list[str]:
    renamed = [f"{ours.name} with {theirs.name}" for theirs, ours in pairs if ours.name != theirs.name]
    retyped = [
        f"{ours.name} ({shapes.dtype(ours.type)}, there {shapes.dtype(theirs.type)})"
        for theirs, ours in pairs
        if _element(ours) != _element(theirs)
    ]
    notes = []
    if renamed:
        notes.append(f"Paired with the reference despite other names: {_listed(renamed)}.")
    if retyped:
        notes.append(f"Cast for the comparison with the reference: {_listed(retyped)}.")
    return notes


def _signature(model: Model) -> str:
    """As `(x: float32[N,3]) -> (y: float32[N,10])`."""
    inputs, outputs = (
        _listed([_described(value) for value in side.values()]) for side in (model.index.inputs, _outputs(model))
    )
    return f"({inputs}) -> ({outputs})"


def _described(value: ValueInfoProto) -> str:
    if not _element(value):
        return f"{value.name}: {value.type.WhichOneof('value')}"
    dims = shapes.dims(value.type)
    return f"{value.name}: {shapes.dtype(value.type)}{'' if dims is None else shapes.text(dims)}"


def _listed(texts: list[str]) -> str:
    rest = len(texts) - _MAX_SHOWN
    return ", ".join(texts[:_MAX_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
