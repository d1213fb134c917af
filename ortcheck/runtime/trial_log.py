"""The line that each trial leaves in the log. It must be enough to debug a wrong verdict from a user's paste:

trial of model.onnx: level all, without DivMulFusion, 3 samples: ok in 0.012 s
trial of 2 nodes #4be0a7c1: level basic, 2 samples: 1 ok, run-error on 'zeros' (Div 'D': ...) in 0.009 s
"""

import logging
import textwrap
from collections.abc import Sequence
from pathlib import Path

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import Kind
from ortcheck.runtime.pool import Message
from ortcheck.runtime.trial import Failure, Sample

logger = logging.getLogger(__name__)

_LONGEST_REASON = 240  # characters


def log_trial(
    model: Model | Path,
    samples: Sequence[Sample],
    options: SessionOptions,
    request: Message,
    events: Sequence[Message],
    seconds: float,
) -> None:
    """Log a finished trial at DEBUG. Nothing is formatted unless that level is on."""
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
    """The level, and whatever else differs from the reference's options."""
    details = [f"level {options.level}"]
    if options.disabled:
        details.append(" ".join(["without", *sorted(options.disabled)]))
    for key, value in sorted(options.config):
        details.append(f"{key}={value}")
    if options.threads != UNOPTIMIZED.threads:
        details.append(f"threads {options.threads or 'auto'}")
    if options.provider != Provider():
        provider_options = [f"{key}={value}" for key, value in options.provider.options.items()]
        details.append(" ".join(["on", options.provider.name, *provider_options]))
    return details


def _describe_events(samples: Sequence[Sample], events: Sequence[Message]) -> str:
    """`ok`, or the first failure with counts of the rest."""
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
    """Unlike `failure_of` this never raises, as a full disk belongs in the log too."""
    kind = kind_of_error if event["failure"] == "error" else event["failure"]
    one_line = " ".join(event["message"].split())
    return kind, textwrap.shorten(Failure(kind_of_error, one_line).summary, _LONGEST_REASON, placeholder=" ...")


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
