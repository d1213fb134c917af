"""The Python interface."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path

from ortcheck import gate
from ortcheck.results import Report
from ortcheck.settings import Settings

AnyPath = str | PathLike[str]


def check(
    model: AnyPath,
    *,
    inputs: AnyPath | Iterable[AnyPath] = (),
    expected: AnyPath | Iterable[AnyPath] = (),
    shape: Mapping[str, Sequence[int]] | None = None,
    dim: Mapping[str, int | Sequence[int]] | None = None,
    samples: int | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    python: AnyPath | None = None,
    tool: str | Iterable[str] = (),
    model_type: str | None = None,
    strict: bool = False,
    out: AnyPath | None = None,
    fix: bool = True,
    jobs: int | None = None,
    timeout: float = 120,
) -> Report:
    """Do what `ortcheck check` does, and return the report that `--json` prints.

    The keywords are the command's options; `fix=False` is `--no-fix`. What the command refuses with exit status 2
    raises `ValueError`.
    """
    settings = Settings(
        inputs=_paths(inputs),
        expected=_paths(expected),
        shape={name: tuple(dims) for name, dims in (shape or {}).items()},
        dim={name: (sizes,) if isinstance(sizes, int) else tuple(sizes) for name, sizes in (dim or {}).items()},
        samples=samples,
        seed=seed,
        atol=atol,
        rtol=rtol,
        tool=(tool,) if isinstance(tool, str) else tuple(tool),
        model_type=model_type,
        strict=strict,
        fix=fix,
        jobs=Settings().jobs if jobs is None else jobs,
        timeout=timeout,
    )
    interpreter, folder = fspath(python) if python else None, Path(out) if out else None
    return gate.run(Path(model), interpreter, settings, folder, lambda _: None)[0]


def _paths(given: AnyPath | Iterable[AnyPath]) -> tuple[Path, ...]:
    return (Path(given),) if isinstance(given, str | PathLike) else tuple(map(Path, given))
