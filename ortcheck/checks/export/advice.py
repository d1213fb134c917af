"""Builds the advice for a model that needs something the ONNX Runtime release under test does not support.

To find out whether an upgrade would help, the model is also tried on the release installed with ortcheck.
"""

import contextlib
import re
import sys
from dataclasses import dataclass

from ortcheck.errors import UncheckedError, UnsupportedError, UsageError
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.results import Origin
from ortcheck.runtime import support
from ortcheck.runtime.pool import trial_pool
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.support import Gap, Lack
from ortcheck.runtime.trial import Failure, Sample

# The newest release that ortcheck knows about. Users of this release or a later one are not advised to upgrade.
_NEWEST_KNOWN = (1, 32)
# Contrib operators that have no CPU kernel in that release.
_GPU_ONLY = re.compile(
    r"Bias(Add|Dropout|Softmax|SplitGelu)|Bitmask\w*Dropout|ComplexMul(Conj)?|Decoder(MaskedSelf)?Attention"
    r"|(Gated)?RelativePositionBias|Gemm(FastGelu|Float8)|GemmaRotaryEmbedding|(Skip)?GroupNorm|Rfft|Irfft|NhwcConv"
    r"|(Longformer|Packed|PackedMultiHead|Paged)Attention|QOrdered\w+|(Deq|Q)uantizeWithOrder|Re(move|store)Padding"
)
_WITHOUT_UPGRADE = {
    Lack.IR_VERSION: "save the model with an older IR version",
    Lack.OPSET: "export the model at an older opset",
    Lack.OPERATOR: "export the model without that operator",
    Lack.KERNEL: "give that node another element type or opset, or export the model without it",
    Lack.FEATURE: "export the model so that the node does not need that feature",
}


@dataclass(frozen=True)
class _NewerReleaseResult:
    """The outcome of trying the model on a newer release. `failure` is None if the model worked there."""

    version: str
    is_newest_known: bool
    failure: Failure | None


def unsupported(
    model: Model, runtime: Runtime, failure: Failure, sample: Sample | None, *, may_upgrade: bool = True
) -> UnsupportedError | None:
    """Return an error with advice if `failure` comes from something that this runtime does not support.

    Return None if the model itself is at fault. `sample` is the sample that failed, or None for a failure to load. If
    `may_upgrade` is False, the advice never suggests a newer release.
    """
    gap = support.gap(model, failure)
    if gap is None:
        return None
    if gap.is_certain and (remedy := _advice_for_any_release(gap) or _lower_opset(gap, model, runtime)):
        return UnsupportedError(gap.lack.value, failure.summary, remedy)
    newer = _try_own_release(model, runtime, sample)
    is_in_newer = newer is not None and newer.failure is None
    if not gap.is_certain and not is_in_newer:
        return None
    if not may_upgrade:
        remedy = _WITHOUT_UPGRADE[gap.lack]
    elif newer and is_in_newer:
        verb = "runs" if sample else "loads"
        remedy = f"ONNX Runtime {newer.version} {verb} it, so test a newer release with --ort or --python"
    else:
        remedy = _advice_if_upgrade_unconfirmed(gap, model, runtime, newer)
        if sample and sample.origin != Origin.GIVEN:
            remedy += ", or give --inputs if the generated inputs are the cause"
    return UnsupportedError(gap.lack.value, failure.summary, remedy)


def _advice_for_any_release(gap: Gap) -> str | None:
    """Return the advice for a missing feature that no upgrade would add, or None if an upgrade might."""
    if gap.lack is Lack.TRAINING_OPERATOR:
        return "ONNX Runtime's inference builds have no training operators, so export the model for inference"
    if gap.node and gap.node.domain == "org.pytorch.aten":
        return "the operator calls back into PyTorch, so export the model without the ATen fallback"
    if gap.lack in (Lack.KERNEL, Lack.OPERATOR, Lack.CUSTOM_OPERATOR) and _is_for_gpus(gap):
        return (
            "only GPU providers have this operator, and ortcheck runs the unoptimized model on the CPU, "
            "so check a model made for the CPU"
        )
    if gap.lack is Lack.CUSTOM_OPERATOR:
        return "name its library with --custom-ops"
    return None


def _lower_opset(gap: Gap, model: Model, runtime: Runtime) -> str | None:
    """Return advice naming the newest opset that this runtime loads, or None if the opset is not the problem.

    An unsupported IR version counts too, because a model whose opset is too new usually fails on that first.
    """
    if gap.lack not in (Lack.IR_VERSION, Lack.OPSET):
        return None
    opset = walk.opset(model.proto)
    newest = support.newest_opset(runtime, opset)
    if newest is None or newest == opset:
        return None
    return f"export the model at opset {newest}, the newest that this release loads"


def _is_for_gpus(gap: Gap) -> bool:
    """Return True if the unsupported node is a TensorRT plugin or a contrib operator with only GPU kernels."""
    if gap.node is None:
        return False
    if gap.node.domain == "trt.plugins" or gap.node.op_type.endswith("_TRT"):
        return True
    return support.is_contrib_op(gap.node) and bool(_GPU_ONLY.fullmatch(gap.node.op_type))


def _advice_if_upgrade_unconfirmed(gap: Gap, model: Model, runtime: Runtime, newer: _NewerReleaseResult | None) -> str:
    """Return the advice for a model that no newer release has been seen to run."""
    change = _WITHOUT_UPGRADE[gap.lack]
    if runtime.release[:2] >= _NEWEST_KNOWN:
        return f"no release is known to have it, so {change}"
    if not (newer and newer.failure and newer.is_newest_known):
        return f"test a newer release with --ort or --python, or {change}"
    other = support.gap(model, newer.failure)
    if other and other.is_certain and other.lack is gap.lack:
        return f"ONNX Runtime {newer.version} lacks it too, so {change}"
    return f"ONNX Runtime {newer.version} rejects the model too, so run ortcheck on that release to see why"


def _try_own_release(model: Model, runtime: Runtime, sample: Sample | None) -> _NewerReleaseResult | None:
    """Try the model on the release installed with ortcheck. Return None if that is no newer or cannot be run."""
    if runtime.python == sys.executable:
        return None
    with contextlib.suppress(UncheckedError, UsageError):
        own = Runtime(trial_pool(None, 1), runtime.folder, runtime.timeout, custom_ops=runtime.custom_ops)
        with contextlib.closing(own):
            if own.release <= runtime.release:
                return None
            outcome = own.run_uncached(model.source or model, [sample] if sample else [])
            result = outcome.result(sample) if sample else outcome.failure
            failure = result if isinstance(result, Failure) else None
            return _NewerReleaseResult(own.version, own.release[:2] >= _NEWEST_KNOWN, failure)
    return None
