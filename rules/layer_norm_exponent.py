"""ONNX Runtime's LayerNorm and RMSNorm fusions treat every Pow as a square, whatever its exponent is. Written as
multiplications, the power is not fused, and it also runs faster than the general Pow kernel.

    ReduceMean(Pow(x, 4))  ->  ReduceMean(Mul(s, s)), where s = Mul(x, x)
"""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto

from ortcheck.graph import tags, walk, weights
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.rules import Evidence, Site

EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[N,4] x) => (float[N,4] y)
<float power = {4}, float epsilon = {1e-5}, float[4] gain = {1, 2, 0.5, -1}, float[4] shift = {0, 1, -1, 0.5}>
{
    mean = ReduceMean<axes=[-1]>(x)
    centred = Sub(x, mean)
    raised = Pow(centred, power)
    moment = ReduceMean<axes=[-1]>(raised)
    guarded = Add(moment, epsilon)
    root = Sqrt(guarded)
    normal = Div(centred, root)
    scaled = Mul(normal, gain)
    y = Add(scaled, shift)
}
"""
_EXPONENTS = range(3, 9)  # higher powers are left alone, because each multiplication adds a rounding error


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each Pow that feeds a ReduceMean and has a constant integer exponent from 3 to 8.

    The site's details are the exponent. A Pow in a function must have the same exponent at every call.
    """
    scopes = model.scopes
    averaged = {node.input[0] for node in walk.all_nodes(scopes.proto) if node.op_type == "ReduceMean"}
    for tag, uses in scopes.nodes("Pow"):
        if not any(use.output[0] in averaged for use in uses):
            continue
        exponent, *others = {_exponent(model, use) for use in uses}
        if not others and exponent is not None and exponent in _EXPONENTS:
            yield Site(frozenset([tag]), int(exponent))


def _exponent(model: Model, power: NodeProto) -> float | None:
    """Return the exponent of a Pow node, or None if the exponent is not a single constant number."""
    stored = model.scopes.constant(power.input[1])
    if stored is None or list(stored.dims) not in ([], [1]):
        return None
    return float(weights.array(stored, model.folder).item())


def rewrite(proto: ModelProto, site: Site) -> None:
    """Replace the site's Pow with Mul nodes."""
    (tag,) = site.nodes
    exponents = [_multiply(proto, body, position, site.details) for body, position in tags.places(proto, tag)]
    for name in exponents:
        walk.drop_if_unread(proto, name)


def describe(model: Model, site: Site) -> str:
    """Tell the user which Pow was replaced with multiplications."""
    return f"replaced the Pow {site.label(model)}, whose exponent is {site.details}, by multiplications"


def _multiply(proto: ModelProto, body: walk.Body, position: int, power: int) -> str:
    """Replace the Pow at `position` with Mul nodes, and return the name of the exponent tensor that the Pow read."""
    node = body.node[position]
    build = Builder(f"{node.output[0]}/power", walk.opset(proto))
    base, exponent = node.input[:2]

    def factors(count: int) -> tuple[str, str]:
        """Return two tensors whose product is `base ** count`, adding Mul nodes by repeated squaring."""
        if count % 2:
            return build.add("Mul", *factors(count - 1)), base
        half = base if count == 2 else build.add("Mul", *factors(count // 2))
        return half, half

    node.op_type = "Mul"
    node.input[:] = factors(power)
    walk.insert(body, position, build.nodes)
    return str(exponent)
