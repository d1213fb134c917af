"""The changes to session options that may make a model faster."""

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
    """One thing to try."""

    name: str
    group: str
    """Changes of one group exclude each other."""
    apply: Callable[[SessionOptions], SessionOptions]
    is_lossy: bool = False
    acts_on_graph: bool = False
    """Then it is not worth timing where it leaves the graph as it is."""


class _Switch(NamedTuple):
    """A config entry that is off by default."""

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
    """Other levels, numbers of threads, and this release's switches."""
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
    for key, _ in sorted(start.config):  # these took away a loss that the user may be willing to bear
        yield OptionChange(
            f"without {key}", key, partial(SessionOptions.with_entry, key=key, value=None), is_lossy=True
        )


def _thread_counts() -> list[int]:
    """The powers of two, and all cores. With one core there is no choice."""
    most = cores()
    if most == 1:
        return []
    return sorted({2**power for power in range(most.bit_length())} | {most})
