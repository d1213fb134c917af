"""Makes sure that a provider starts and runs some of a model. ONNX Runtime falls back to the CPU without a word."""

import re
from dataclasses import replace

from onnx import parser

from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.results import CPU, Kind, Level, Placement
from ortcheck.runtime import placement
from ortcheck.runtime.protocol import LOG_VERBOSE, Reply, failure_of
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure

_ANY_MODEL = '<ir_version: 7, opset_import: ["": 13]> any (float[4] x) => (float[4] y) { y = Relu(x) }'
_ERROR_IN_LOG = re.compile(r"\[E:onnxruntime[^\]]*\] ([^\x1b\n]+)|^EP Error (.+?) when using", re.MULTILINE | re.DOTALL)
_FAILED_ASSERTION = re.compile(r"^.* was false\. (?=.)")
_WARNING_IN_LOG = re.compile(r"\[W:onnxruntime[^\]]*\] ([^\x1b\n]+)")


def require_provider(runtime: Runtime, model: Model, options: SessionOptions) -> Placement | None:
    """Where the nodes run under these options, if that is known. Raises `UncheckedError` if none runs there."""
    provider = runtime.provider
    if provider.name == CPU:
        return None
    provider.require(runtime.available_providers)

    for level in (options.level, Level.DISABLE):  # if only the first fails, that is a fault for the check to find
        reply = runtime.load(model, replace(options, level=level), LOG_VERBOSE)
        if "failure" not in reply.load:
            found = placement.read(reply.log, provider.name, reply.load["assigned"])
            if found and not found.nodes:
                raise UncheckedError(f"{provider.name} took no node, and all fell back to the CPU; check its options.")
            return found

    trivial = Model(parser.parse_model(_ANY_MODEL), runtime.folder)
    reply = runtime.load(trivial, SessionOptions(provider=provider))
    if "failure" in reply.load:
        error = _own_error(reply).rstrip(".")
        raise UncheckedError(f"{provider.name} does not start: {error}.{provider.advice_on(error)}")
    return None  # so it refuses something in this model, which the check goes on to find


def _own_error(reply: Reply) -> str:
    """After a fall-back, it is only in the log."""
    failure = failure_of(reply.load, Kind.LOAD_ERROR)
    logged = _ERROR_IN_LOG.search(reply.log) or _WARNING_IN_LOG.search(reply.log)
    if logged and reply.load.get("exception") == "FellBackError":
        failure = Failure(failure.kind, " ".join(logged[logged.lastindex or 0].split()))
    return _FAILED_ASSERTION.sub("", failure.summary)
