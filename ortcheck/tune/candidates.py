"""Lists the changes to session options that may make a model faster."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ortcheck.config.session_options import SessionOptions
from ortcheck.config.settings import cores
from ortcheck.results import Level
from ortcheck.runtime.runner import Runtime


@dataclass(frozen=True)
class OptionChange:
    """One change to the session options that is worth timing."""

    name: str
    group: str
    """The setting that the change affects. Changes in the same group cannot be combined."""
    apply: Callable[[SessionOptions], SessionOptions]
    is_lossy: bool = False
    """Whether the change may trade accuracy for speed."""
    acts_on_graph: bool = False
    """Whether the change works only by altering the optimized graph. If the graph is the same, it is not timed."""


class _Switch(NamedTuple):
    """A session config entry that is off by default, with the first release that has it."""

    key: str
    since: tuple[int, int]
    is_lossy: bool = False
    acts_on_graph: bool = False


_SWITCHES = (
    _Switch("optimization.enable_gelu_approximation", (1, 8), is_lossy=True, acts_on_graph=True),
    _Switch("optimization.enable_cast_chain_elimination", (1, 23), is_lossy=True, acts_on_graph=True),
    _Switch("session.enable_quant_qdq_cleanup", (1, 11), is_lossy=True, acts_on_graph=True),
    _Switch("session.enable_dq_matmulnbits_fusion", (1, 24), is_lossy=True, acts_on_graph=True),
    _Switch("session.disable_quant_qdq", (1, 8), acts_on_graph=True),
    _Switch("session.disable_prepacking", (1, 7)),
    _Switch("session.set_denormal_as_zero", (1, 7)),
)
_ARM_SWITCHES = (_Switch("mlas.enable_gemm_fastmath_arm64_bfloat16", (1, 17), is_lossy=True),)


def changes(runtime: Runtime, start: SessionOptions) -> Iterator[OptionChange]:
    """Yield the changes to try on `start`: other optimization levels, thread counts and session config entries."""
    for level in reversed([Level.DISABLE, *runtime.levels]):
        if level is not start.level:
            yield OptionChange(f"level {level}", "level", partial(replace, level=level), acts_on_graph=True)
    for threads in _thread_counts():
        name = "1 thread" if threads == 1 else f"{threads} threads"
        yield OptionChange(name, "threads", partial(replace, threads=threads))
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    for switch in _SWITCHES + _ARM_SWITCHES if is_arm else _SWITCHES:
        if runtime.release >= switch.since:
            switch_on = partial(SessionOptions.with_entry, key=switch.key, value="1")
            yield OptionChange(switch.key, switch.key, switch_on, switch.is_lossy, switch.acts_on_graph)
    # The starting entries disable precision trade-offs, which may be acceptable within the user's tolerance.
    for key, _ in sorted(start.config):
        remove_entry = partial(SessionOptions.with_entry, key=key, value=None)
        yield OptionChange(f"without {key}", key, remove_entry, is_lossy=True)


def _thread_counts() -> list[int]:
    """Return the thread counts to try: the powers of two below the core count, and that count. Empty for one core."""
    most = cores()
    if most == 1:
        return []
    return sorted({2**power for power in range(most.bit_length())} | {most})
