"""An execution provider, as the user names it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ortcheck.errors import UncheckedError, UsageError, suggest
from ortcheck.results import CPU

_SUFFIX = "ExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
_CPU_NODES_OPTIONS = {WEBGPU: "forceCpuNodeNames"}  # each takes one name to a line


@dataclass(frozen=True)
class Provider:
    """An execution provider of ONNX Runtime, with its options."""

    name: str = CPU
    options: dict[str, str] = field(default_factory=dict)
    plugin: str | None = field(default=None, compare=False)
    """The module that has its library, unless it is built in."""

    def __hash__(self) -> int:
        return hash((self.name, *sorted(self.options.items())))

    @classmethod
    def parse(cls, text: str) -> "Provider":
        """From `NAME[:KEY=VALUE,...]`. A value may hold commas, as a list of devices does."""
        name, _, rest = text.partition(":")
        parts = rest.split(",") if rest else []
        options: dict[str, str] = {}
        for part in parts:
            key, equals, value = part.partition("=")
            if equals and key.strip():
                options[key.strip()] = value.strip()
            elif options and not equals:
                last_key = next(reversed(options))
                options[last_key] += f",{part}"
            else:
                raise UsageError(f"cannot read --provider {text!r}; write it as NAME or NAME:KEY=VALUE,KEY=VALUE.")
        return cls(name.strip(), options)

    def spelt(self, known: Sequence[str], plugins: Mapping[str, str]) -> "Provider":
        """With the name in full: `cuda` is `CUDAExecutionProvider`. `plugins` has the module of each that is one."""
        full_names = {short_name(name).lower(): name for name in (*known, WEBGPU, *plugins)}
        wanted = self.name.lower().replace(_SUFFIX.lower(), "")
        if wanted not in full_names:
            raise UsageError(f"--provider: there is no {self.name!r}; {suggest(wanted, full_names)}")
        return Provider(full_names[wanted], self.options, plugins.get(full_names[wanted]))

    def require(self, built_in: Sequence[str]) -> None:
        """Raises `UncheckedError` unless the runtime has this provider."""
        if self.plugin or self.name in built_in:
            return
        advice = "test a build that has it with --python"
        if self.name == WEBGPU:
            advice = "install onnxruntime-ep-webgpu in its environment"
        raise UncheckedError(f"this runtime has no {self.name}; {advice}.")

    def advice_on(self, error: str) -> str:
        """A sentence to add if it does not start with this error, or nothing."""
        if self.name == WEBGPU and ("no device" in error or "adapter" in error):
            return " Without a GPU it needs a software Vulkan driver; see docs/providers.md."
        return ""

    def with_nodes_on_cpu(self, names: Iterable[str]) -> "Provider | None":
        """The same provider, told to leave these nodes to the CPU too. None if it has no option for that."""
        key = _CPU_NODES_OPTIONS.get(self.name)
        if key is None:
            return None
        return replace(self, options={**self.options, key: "\n".join(dict.fromkeys([*self.nodes_on_cpu, *names]))})

    @property
    def nodes_on_cpu(self) -> list[str]:
        """Those that its options leave to the CPU."""
        return self.options.get(_CPU_NODES_OPTIONS.get(self.name, ""), "").splitlines()


def short_name(provider: str) -> str:
    """`CUDA` for `CUDAExecutionProvider`."""
    return provider.replace(_SUFFIX, "")
