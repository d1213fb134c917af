"""Parses and describes the execution provider that the user selects with `--provider`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ortcheck.errors import UncheckedError, UsageError, suggest
from ortcheck.results import CPU

_SUFFIX = "ExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
QNN = "QNNExecutionProvider"
TARGETS = ("web", "arm64", "x86-avx2")
"""The machines that `--target` accepts. Inside ortcheck, each stands in the place of an execution provider."""
# For each provider that has one, the option that keeps nodes on the CPU. Its value is one node name per line.
_CPU_NODES_OPTIONS = {WEBGPU: "forceCpuNodeNames"}


@dataclass(frozen=True)
class Provider:
    """An execution provider of ONNX Runtime, with its options."""

    name: str = CPU
    options: dict[str, str] = field(default_factory=dict)
    plugin: str | None = field(default=None, compare=False)
    """The Python module that supplies the provider's library, or None for a built-in provider."""

    def __hash__(self) -> int:
        return hash((self.name, *sorted(self.options.items())))

    @property
    def is_target(self) -> bool:
        """Whether this stands for the CPU provider of another machine."""
        return self.name in TARGETS

    @property
    def is_device(self) -> bool:
        """Whether this is an execution provider other than a CPU's own."""
        return self.name != CPU and not self.is_target

    @property
    def uses_cuda(self) -> bool:
        """Whether the provider runs on CUDA, as TensorRT does too."""
        return "CUDA" in self.name or "tensorrt" in self.name.lower()

    @classmethod
    def parse(cls, text: str) -> "Provider":
        """Parse `NAME[:KEY=VALUE,...]` into a provider. A value may contain commas, as a list of devices does."""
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

    def with_full_name(self, known: Sequence[str], plugins: Mapping[str, str]) -> "Provider":
        """Return the provider with its full name, such as `CUDAExecutionProvider` for `cuda`, and its plugin module.

        `known` lists full provider names, and `plugins` maps the name of each plugin provider to its module. Raises
        `UsageError` if the name is unknown.
        """
        full_names = {short_name(name).lower(): name for name in (*known, WEBGPU, QNN, *plugins)}
        wanted = self.name.lower().replace(_SUFFIX.lower(), "")
        if wanted not in full_names:
            raise UsageError(f"--provider: there is no execution provider {self.name!r}; {suggest(wanted, full_names)}")
        return Provider(full_names[wanted], self.options, plugins.get(full_names[wanted]))

    def require(self, built_in: Sequence[str]) -> None:
        """Raise `UncheckedError` unless this provider is a plugin or is among the runtime's `built_in` providers."""
        if self.plugin or self.name in built_in:
            return
        advice = "test a build that has it with --python"
        if self.name == WEBGPU:
            advice = "install onnxruntime-ep-webgpu in its environment"
        elif self.name == QNN:
            advice = "install onnxruntime-qnn in its environment"
        raise UncheckedError(f"this runtime has no {self.name}; {advice}.")

    def advice_on(self, error: str) -> str:
        """Return a sentence of advice to append to the provider's startup error, or "" if there is no advice."""
        if self.name == WEBGPU and ("no device" in error or "adapter" in error):
            return " Without a GPU it needs a software Vulkan driver; see docs/how-to/check-a-provider.md."
        return ""

    def with_nodes_on_cpu(self, names: Iterable[str]) -> "Provider | None":
        """Return a copy whose options also keep the named nodes on the CPU, or None if there is no such option."""
        key = _CPU_NODES_OPTIONS.get(self.name)
        if key is None:
            return None
        return replace(self, options={**self.options, key: "\n".join(dict.fromkeys([*self.nodes_on_cpu, *names]))})

    @property
    def nodes_on_cpu(self) -> list[str]:
        """The names of the nodes that the provider's options keep on the CPU."""
        return self.options.get(_CPU_NODES_OPTIONS.get(self.name, ""), "").splitlines()


def short_name(provider: str) -> str:
    """Return a provider's name without its suffix, such as `CUDA` for `CUDAExecutionProvider`."""
    return provider.replace(_SUFFIX, "")
