"""How close a model's float16 tensors come to the limits."""

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.graph import half_limits
from ortcheck.results import TensorRange


def along_the_model(conversion: Float16Conversion) -> list[TensorRange]:
    """The inputs and computed tensors that are float16, in running order. Masks are infinite on purpose."""
    network = conversion.network
    names = [*network.model.index.inputs, *network.producer]
    found = []
    for name in names:
        measured = conversion.ranges.get(name)
        if measured and not measured.is_mask and conversion.half.intersection(network.touching(name)):
            found.append(TensorRange(name, measured.peak, measured.least))
    return found


def tightest(conversion: Float16Conversion, limit: float) -> TensorRange | None:
    """In a model that is right: the largest tensor, but for those that are seen to overflow with no harm."""
    network = conversion.network
    fixed = network.model.index.constant
    fitting = [found for found in along_the_model(conversion) if found.peak <= half_limits.LARGEST]
    forgiven = set()
    for found in sorted(fitting, key=lambda found: -found.peak):
        maker = network.producer.get(found.tensor)
        role = network.role(maker) if maker else found.tensor
        if found.tensor in fixed or role in forgiven:
            continue
        if found.tensor not in conversion.near_the_limit:
            return found
        stressed = conversion.under_stress(conversion.keeping(()), only=found.tensor)
        if conversion.judge.judge(stressed, conversion.samples, limit).mismatches:
            return found
        forgiven.add(role)
    return None
