"""Reports how close a model's float16 tensors come to overflowing."""

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.graph import float16_limits
from ortcheck.results import TensorRange


def along_the_model(conversion: Float16Conversion) -> list[TensorRange]:
    """Return the range of each float16 input and computed tensor, in execution order.

    Masks are left out, because their values are meant to be infinite.
    """
    network = conversion.network
    names = [*network.model.index.inputs, *network.producer]
    found = []
    for name in names:
        measured = conversion.ranges.get(name)
        if measured and not measured.is_mask and conversion.half.intersection(network.touching(name)):
            found.append(TensorRange(name, measured.peak, measured.least))
    return found


def tightest(conversion: Float16Conversion, limit: float) -> TensorRange | None:
    """Return the float16 tensor that is closest to a harmful overflow, in a model that passed.

    Constants are skipped. So is a tensor that can be made to overflow without the loss exceeding `limit`. Return None
    if no tensor is left.
    """
    network = conversion.network
    constants = network.model.index.constant
    fitting = [found for found in along_the_model(conversion) if found.peak <= float16_limits.LARGEST]
    # One test covers the same tensor in every repeated block.
    harmless_roles = set()
    for found in sorted(fitting, key=lambda found: -found.peak):
        producer = network.producer.get(found.tensor)
        role = network.role(producer) if producer else found.tensor
        if found.tensor in constants or role in harmless_roles:
            continue
        if found.tensor not in conversion.near_the_limit:
            return found
        stressed = conversion.under_stress(conversion.keeping(()), only=found.tensor)
        if conversion.judge.judge(stressed, conversion.samples, limit).mismatches:
            return found
        harmless_roles.add(role)
    return None
