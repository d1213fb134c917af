"""Tells a runtime that lacks something from a model that is wrong."""

import re

from onnx import defs

from ortcheck.runtime.trial import Failure

_LACKS = {
    r"Unsupported model IR version|Unknown model file format version": "the IR version",
    r"official support for domain|only \*guarantees\* support": "the opset",
    r"is not a registered function/op": "a custom operator",
    r"Could not find an implementation|Failed to find kernel|NOT_IMPLEMENTED|not currently registered": "a kernel",
}


def lack(failure: Failure) -> str | None:
    """What the runtime would need in order to load the model, if that is the trouble."""
    unknown = re.search(r"No Op registered for (\w+)", failure.message)
    if unknown and defs.has(unknown[1]):
        return "an operator"
    return next((what for pattern, what in _LACKS.items() if re.search(pattern, failure.message)), None)
