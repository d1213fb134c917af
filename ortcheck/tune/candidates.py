"""Lists the changes to session options that may make a model faster or smaller."""

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ortcheck.config.session_options import NO_PREPACKING, SessionOptions
from ortcheck.config.settings import cores
from ortcheck.results import Level
from ortcheck.runtime.runner import Runtime
from ortcheck.tuning_results import Goal
from ortcheck.variants import optimizers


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
    _Switch(NO_PREPACKING, (1, 7)),
    _Switch("session.set_denormal_as_zero", (1, 7)),
)
_SPINNING = "session.intra_op.allow_spinning"
_FIRST_WITH_SPINNING_SWITCH = (1, 8)
_ARM_SWITCHES = (_Switch("mlas.enable_gemm_fastmath_arm64_bfloat16", (1, 17), is_lossy=True),)


def changes(runtime: Runtime, start: SessionOptions, goal: Goal, fired: Sequence[str]) -> Iterator[OptionChange]:
    """Yield the changes to try on `start`: levels, threads, memory options, config entries and optimizers.

    `fired` are the optimizers that changed the graph. A change that `start` already has may be among the results.
    """
    for level in reversed([Level.DISABLE, *runtime.levels]):
        yield OptionChange(f"level {level}", "level", partial(replace, level=level), acts_on_graph=True)
    if start.threads != 1:  # the start has one thread only if more would race
        yield from _thread_changes(runtime)
    yield OptionChange("no arena", "arena", partial(replace, has_arena=False))
    yield OptionChange("no memory pattern", "memory pattern", partial(replace, has_mem_pattern=False))
    if goal in (Goal.MEMORY, Goal.STARTUP) and optimizers.can_switch_off(runtime):
        # An optimizer buys speed with load time, and often with a second copy of some weights.
        for name in fired:
            if name not in optimizers.ALWAYS_ON:
                without = partial(SessionOptions.without, optimizers=[name])
                yield OptionChange(f"without {name}", name, without, acts_on_graph=True)
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    for switch in _SWITCHES + _ARM_SWITCHES if is_arm else _SWITCHES:
        if runtime.release >= switch.since:
            switch_on = partial(SessionOptions.with_entry, key=switch.key, value="1")
            yield OptionChange(switch.key, switch.key, switch_on, switch.is_lossy, switch.acts_on_graph)
    # The starting entries disable precision trade-offs, which may be acceptable within the user's tolerance.
    for key, _ in sorted(start.config):
        if key != NO_PREPACKING:  # that entry is there only to stop results from changing between runs
            remove_entry = partial(SessionOptions.with_entry, key=key, value=None)
            yield OptionChange(f"without {key}", key, remove_entry, is_lossy=True)


def _thread_changes(runtime: Runtime) -> Iterator[OptionChange]:
    """Yield other intra-op thread counts, ways to share the cores with inter-op threads, and an end to spinning."""
    most = cores()
    if most == 1:
        return
    counts = sorted({2**power for power in range(most.bit_length())} | {most})
    for threads in counts:
        name = "1 thread" if threads == 1 else f"{threads} threads"
        yield OptionChange(name, "threads", partial(replace, threads=threads))
    # Few graphs have more than four independent branches.
    for inter_op in sorted({2, min(4, most)}):
        parallel = partial(replace, is_parallel=True, inter_op_threads=inter_op, threads=most // inter_op)
        yield OptionChange(f"parallel, {inter_op} x {most // inter_op} threads", "threads", parallel)
    if runtime.release >= _FIRST_WITH_SPINNING_SWITCH:
        yield OptionChange("no spinning", "spinning", partial(SessionOptions.with_entry, key=_SPINNING, value="0"))


def tuned_cores(options: SessionOptions) -> int | None:
    """Return this machine's core count if the options set a thread count, which suits only that many cores."""
    return cores() if options.threads or options.inter_op_threads else None
