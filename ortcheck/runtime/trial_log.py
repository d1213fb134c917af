"""Write one debug log line per trial.

The line must have enough detail to debug a wrong verdict from a log that a user pasted. For example:

    trial of model.onnx: level all, without DivMulFusion, 3 samples: ok in 0.012 s
    trial of 2 nodes #4be0a7c1: level basic, 2 samples: 1 ok, run-error on 'zeros' (Div 'D': ...) in 0.009 s
"""

import logging
import textwrap
from collections.abc import Sequence
from pathlib import Path

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import Kind
from ortcheck.runtime.pool import Message
from ortcheck.runtime.trial import Failure, Sample

logger = logging.getLogger(__name__)

_MAX_REASON_CHARS = 240  # characters of an error message in one log line


def log_trial(
    model: Model | Path,
    samples: Sequence[Sample],
    options: SessionOptions,
    request: Message,
    events: Sequence[Message],
    seconds: float,
) -> None:
    """Log a finished trial at DEBUG level. Formatting is skipped when that level is off."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    details = _describe_options(options)
    if request.get("save"):
        details.append("saving the graph")
    if request.get("dirty_memory"):
        details.append("dirty memory")
    details.append(_counted(len(samples), "sample"))
    outcome = _describe_events(samples, events)
    name = model.name if isinstance(model, Path) else model
    logger.debug("trial of %s: %s: %s in %.3f s", name, ", ".join(details), outcome, seconds)


def _describe_options(options: SessionOptions) -> list[str]:
    """Return phrases for the optimization level, and for each other option that differs from the baseline's."""
    details = [f"level {options.level}"]
    if options.disabled:
        details.append(" ".join(["without", *sorted(options.disabled)]))
    for key, value in sorted(options.config):
        details.append(f"{key}={value}")
    if options.threads != 1:
        details.append(f"threads {options.threads or 'auto'}")
    switches = {
        "parallel": options.is_parallel,
        "no memory pattern": not options.has_mem_pattern,
        "no arena": not options.has_arena,
    }
    details += [name for name, is_set in switches.items() if is_set]
    if options.provider != Provider():
        provider_options = [f"{key}={value}" for key, value in options.provider.options.items()]
        details.append(" ".join(["on", options.provider.name, *provider_options]))
    return details


def _describe_events(samples: Sequence[Sample], events: Sequence[Message]) -> str:
    """Return `ok` if nothing failed, or else describe the first failure and count the other samples."""
    load, *runs = events
    if "failure" in load:
        kind, reason = _kind_and_reason(load, Kind.LOAD_ERROR)
        if kind == Kind.LOAD_ERROR:
            return f"{kind} ({reason})"
        return f"{kind} while loading ({reason})"

    failed = [(sample, event) for sample, event in zip(samples, runs, strict=False) if "failure" in event]
    if not failed:
        return "ok"
    sample, event = failed[0]
    kind, reason = _kind_and_reason(event, Kind.RUN_ERROR)
    parts = [f"{len(runs) - len(failed)} ok", f"{kind} on {sample.name!r} ({reason})"]
    if len(failed) > 1:
        parts.append(f"{len(failed) - 1} more failed")
    if len(runs) < len(samples):
        parts.append(f"{len(samples) - len(runs)} not reached")
    return ", ".join(parts)


def _kind_and_reason(event: Message, kind_of_error: Kind) -> tuple[str, str]:
    """Return the kind and a shortened message of a failure event.

    Unlike `protocol.failure_of`, this never raises, because machine problems such as a full disk must be logged too.
    """
    kind = kind_of_error if event["failure"] == "error" else event["failure"]
    one_line = " ".join(event["message"].split())
    return kind, textwrap.shorten(Failure(kind_of_error, one_line).summary, _MAX_REASON_CHARS, placeholder=" ...")


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
