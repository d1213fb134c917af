"""The changes to session options that may make a model faster."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ortcheck.config.session_options import SessionOptions
from ortcheck.config.settings import cores
from ortcheck.results import Level
from ortcheck.runtime.runner import Runtime


@dataclass(frozen=True)
class Change:
    name: str
    group: str
    """Changes of one group exclude each other."""
    level: Level | None = None
    threads: int | None = None
    switch_on: str | None = None
    switch_off: str | None = None
    is_lossy: bool = False
    acts_on_graph: bool = True
    """Then it is not worth timing where it leaves the graph as it is."""

    def applied(self, options: SessionOptions) -> SessionOptions:
        config = {(key, value) for key, value in options.config if key != self.switch_off}
        config |= {(self.switch_on, "1")} if self.switch_on else set()
        threads = self.threads or options.threads
        return replace(options, level=self.level or options.level, threads=threads, config=frozenset(config))


# Each with the minor release that first has it, whether it is lossy, and whether it acts on the graph.
_SWITCHES = {
    "optimization.enable_gelu_approximation": (8, True, True),
    "optimization.enable_cast_chain_elimination": (23, True, True),
    "session.enable_quant_qdq_cleanup": (11, True, True),
    "session.enable_dq_matmulnbits_fusion": (24, True, True),
    "session.disable_quant_qdq": (8, False, True),
    "session.disable_prepacking": (7, False, False),
    "session.set_denormal_as_zero": (7, False, False),
}
_ARM_SWITCHES = {"mlas.enable_gemm_fastmath_arm64_bfloat16": (17, True, False)}


def changes(runtime: Runtime, safe: SessionOptions) -> Iterator[Change]:
    for level in (Level.DISABLE, *runtime.levels)[::-1]:
        if level != safe.level:
            yield Change(f"level {level}", "level", level=level)
    most = cores()
    for threads in sorted({*(2**power for power in range(most.bit_length())), most}) if most > 1 else ():
        yield Change(f"{threads} thread{'s' * (threads > 1)}", "threads", threads=threads, acts_on_graph=False)
    switches = _SWITCHES | (_ARM_SWITCHES if platform.machine().lower() in ("arm64", "aarch64") else {})
    for key, (since, is_lossy, acts_on_graph) in switches.items():
        if runtime.release >= (1, since):
            yield Change(key, key, switch_on=key, is_lossy=is_lossy, acts_on_graph=acts_on_graph)
    for key, _ in sorted(safe.config):  # these took away a loss that the user may be willing to bear
        yield Change(f"without {key}", key, switch_off=key, is_lossy=True, acts_on_graph=False)
