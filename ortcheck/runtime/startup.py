"""Verify that an execution provider starts and runs at least part of a model.

ONNX Runtime falls back to the CPU silently, so without this test a check could pass without using the provider.
"""

import re
from dataclasses import replace

from onnx import parser

from ortcheck.config.provider import QNN
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.results import CPU, Kind, Level, Placement
from ortcheck.runtime import placement
from ortcheck.runtime.protocol import LOG_VERBOSE, Reply, failure_of
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure

_TRIVIAL_MODEL = '<ir_version: 7, opset_import: ["": 13]> any (float[4] x) => (float[4] y) { y = Relu(x) }'
_ERROR_IN_LOG = re.compile(r"\[E:onnxruntime[^\]]*\] ([^\x1b\n]+)|^EP Error (.+?) when using", re.MULTILINE | re.DOTALL)
_FAILED_ASSERTION = re.compile(r"^.* was false\. (?=.)")
_WARNING_IN_LOG = re.compile(r"\[W:onnxruntime[^\]]*\] ([^\x1b\n]+)")


def require_provider(runtime: Runtime, model: Model, options: SessionOptions) -> Placement | None:
    """Verify that the runtime's execution provider runs some of the model, and return the node placement.

    Raises `UncheckedError` if the provider is missing, does not start, or is assigned no node. Returns None if the
    provider is the CPU, if the log has no placement, or if the provider starts but cannot load this model.
    """
    provider = runtime.provider
    if provider.name == CPU:
        return None
    provider.require(runtime.available_providers)

    # If only the optimized load fails, the provider works, and the check itself will report that failure.
    for level in (options.level, Level.DISABLE):
        reply = runtime.load(model, replace(options, level=level), LOG_VERBOSE)
        if "failure" not in reply.load:
            found = placement.read(reply.log, provider.name, reply.load["assigned"])
            if found and not found.nodes:
                advice = "check the provider's options"
                if provider.name == QNN and model.fixed_input_shapes is None:
                    advice = "it needs fixed input shapes, so give them with --shape"
                raise UncheckedError(
                    f"{provider.name} was assigned no nodes, so the whole model fell back to the CPU; {advice}."
                )
            return found

    trivial = Model(parser.parse_model(_TRIVIAL_MODEL), runtime.folder)
    reply = runtime.load(trivial, SessionOptions(provider=provider))
    if "failure" in reply.load:
        error = _provider_error(reply).rstrip(".")
        raise UncheckedError(f"{provider.name} does not start: {error}.{provider.advice_on(error)}")
    return None  # the provider works but rejects something in this model, which the check will find


def _provider_error(reply: Reply) -> str:
    """Return the provider's error message for a failed load. After a fallback to the CPU, only the log has it."""
    failure = failure_of(reply.load, Kind.LOAD_ERROR)
    logged = _ERROR_IN_LOG.search(reply.log) or _WARNING_IN_LOG.search(reply.log)
    if logged and reply.load.get("exception") == "FellBackError":
        failure = Failure(failure.kind, " ".join(logged[logged.lastindex or 0].split()))
    return _FAILED_ASSERTION.sub("", failure.summary)
