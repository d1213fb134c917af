"""An execution provider, as the user names it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ortcheck.errors import UncheckedError, UsageError, suggest
from ortcheck.results import CPU

_SUFFIX = "ExecutionProvider"


@dataclass(frozen=True)
class Provider:
    """An execution provider of ONNX Runtime, with its options."""

    name: str = CPU
    options: dict[str, str] = field(default_factory=dict, hash=False)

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

    def spelt(self, known: Sequence[str]) -> "Provider":
        """With the name in full: `cuda` is `CUDAExecutionProvider`."""
        full_names = {name.removesuffix(_SUFFIX).lower(): name for name in known}
        short_name = self.name.lower().removesuffix(_SUFFIX.lower())
        if short_name not in full_names:
            raise UsageError(f"--provider: there is no {self.name!r}; {suggest(short_name, full_names)}")
        return Provider(full_names[short_name], self.options)

    def require(self, available: Sequence[str]) -> None:
        """Raises `UncheckedError` unless the runtime has this provider."""
        if self.name not in available:
            raise UncheckedError(f"this runtime has no {self.name}; test a build that has it with --python.")
