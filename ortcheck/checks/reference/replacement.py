"""Replaces regions of the converted model with the corresponding nodes of the reference."""

from collections.abc import Collection, Mapping

from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper, version_converter

from ortcheck.checks.reference import names
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.errors import UncheckedError
from ortcheck.graph import cut, walk
from ortcheck.graph.model import Model

_PREFIX = "reference/"


def with_reference_nodes(pairing: Pairing, ends: Collection[str], stand_ins: Mapping[str, str] | None = None) -> Model:
    """Return the converted model with the paired tensors `ends` computed by the reference's nodes.

    `stand_ins` maps a tensor to another that the inserted nodes should read in its place. Nothing is cast or rounded
    between two replaced regions. Raise `UncheckedError` if the reference's nodes cannot be converted to the model's
    opset.
    """
    model = pairing.converted.model
    if not ends:
        return model
    piece = _at_opset(_piece(pairing, ends), walk.opset(model.proto))
    prefix = _unused_prefix(model)
    casts: list[NodeProto] = []
    kept: dict[str, str] = {}  # the names at which the piece joins the model
    for name in (value.name for value in piece.graph.input):
        source = (stand_ins or {}).get(name, name)
        if types := pairing.types_if_unequal(name):
            casts.append(helper.make_node("Cast", [source], [prefix + name], to=types[0]))
        else:
            kept[name] = source
    for name in ends:
        if types := pairing.types_if_unequal(name):
            casts.append(helper.make_node("Cast", [prefix + name], [name], to=types[1]))
        else:
            kept[name] = name
    names.rename_all(piece, lambda name: kept.get(name) or _inner_name(prefix, name))
    for node in walk.all_nodes(piece):
        node.name = node.name and prefix + node.name

    proto = walk.copy(model.proto)
    # Rename the outputs of the replaced nodes. Nothing reads them then, so `without_unused` removes those nodes.
    for node in proto.graph.node:
        node.output[:] = [f"{prefix}replaced/{name}" if name in ends else name for name in node.output]
    _merge(proto, piece, casts)
    return cut.without_unused(model.derive(proto))


def _piece(pairing: Pairing, ends: Collection[str]) -> ModelProto:
    """Extract the reference's regions that end at `ends` as a model of their own."""
    aligned = pairing.aligned
    nodes = pairing.nodes(aligned, ends)
    sources, _ = cut.boundary(aligned, nodes)
    inputs = [_declared(pairing, name) for name in sources]
    return cut.extract(aligned, nodes, inputs, [ValueInfoProto(name=name) for name in ends])


def _declared(pairing: Pairing, name: str) -> ValueInfoProto:
    """Return the declaration of an input of the extracted regions, with its element type and rank if known.

    onnx's version converter needs the types, and for some operators the ranks.
    """
    if found := pairing.reference.prints.get(pairing.pairs[name]):
        element = helper.np_dtype_to_tensor_dtype(found.dtype)
        return helper.make_tensor_value_info(name, element, [None] * len(found.shape))
    return pairing.aligned.index.inputs.get(name) or ValueInfoProto(name=name)


def _at_opset(piece: ModelProto, opset: int) -> ModelProto:
    """Return `piece` in a form that is valid at `opset`, or raise `UncheckedError` if onnx cannot convert it."""
    own = walk.opset(piece)
    operators = {node.op_type for node in walk.all_nodes(piece) if node.domain in walk.STANDARD_DOMAINS}
    if own == opset or all(_version(operator, own) == _version(operator, opset) for operator in operators):
        return piece
    try:
        return version_converter.convert_version(piece, opset)
    except (RuntimeError, version_converter.ConvertError):
        raise UncheckedError(f"the reference's nodes cannot be converted from opset {own} to {opset}.") from None


def _version(operator: str, opset: int) -> int | None:
    """Return the version of the operator's schema that applies at `opset`, or None if there is none."""
    return defs.get_schema(operator, opset).since_version if defs.has(operator, opset) else None


def _unused_prefix(model: Model) -> str:
    """Return a prefix for inserted names that the model does not use yet, as an earlier replacement may have."""
    taken = [*model.index.producer, *model.index.initializers, *(node.name for node in model.index.nodes)]
    prefix = _PREFIX
    while any(name.startswith(prefix) for name in taken):
        prefix = f"_{prefix}"
    return prefix


def _inner_name(prefix: str, name: str) -> str:
    """Return the name that a tensor inside the inserted nodes gets in the fixed model.

    A tensor with no counterpart in the other model also gets `inner/`, so that its name cannot clash with one that has.
    """
    own = names.unmarked(name)
    return prefix + name if own == name else f"{prefix}inner/{own}"


def _merge(proto: ModelProto, piece: ModelProto, casts: list[NodeProto]) -> None:
    """Add the nodes, initializers and opset imports of `piece`, and the `casts`, to `proto` in place."""
    graph = proto.graph
    graph.node.extend([*piece.graph.node, *casts])
    graph.initializer.extend(piece.graph.initializer)
    graph.sparse_initializer.extend(piece.graph.sparse_initializer)
    graph.ClearField("value_info")  # it was inferred from the nodes that are being replaced
    proto.ir_version = max(proto.ir_version, piece.ir_version)
    imported = {entry.domain for entry in proto.opset_import}.union(walk.STANDARD_DOMAINS)
    needed = {node.domain for node in walk.all_nodes(piece)} - imported
    proto.opset_import.extend(entry for entry in piece.opset_import if entry.domain in needed)
