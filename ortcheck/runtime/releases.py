"""Installs releases of ONNX Runtime with uv, each once, into a cache that concurrent runs share."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from ortcheck.errors import UncheckedError

# The last minor release of each range of Python 3 versions that it has wheels for.
_PYTHONS = {2: (7, 7), 6: (8, 8), 11: (8, 9), 14: (8, 10), 16: (8, 11), 19: (8, 12), 23: (10, 13)}
_NEWEST_PYTHONS = (11, 14)
_LAST_WITH_NUMPY_1 = 18


def cache() -> Path:
    return user_cache_path("ortcheck") / "runtimes"


def minor(version: str) -> int:
    return int(version.split(".")[1])


def expand(wanted: str) -> list[str]:
    """A range becomes its minor releases."""
    first, dots, last = wanted.partition("..")
    if not dots:
        return [wanted]
    low, high = sorted(minor(resolve(end) if end == "latest" else end) for end in (first, last))
    return [f"1.{number}" for number in range(low, high + 1)]


def resolve(wanted: str) -> str:
    """The exact release for `latest`, or the last patch of a minor one. It is kept for use without a network."""
    if wanted.count(".") == 2:
        return wanted
    known = cache() / f"{wanted}.txt"
    if wanted != "latest" and known.exists():
        return known.read_text()
    requirement = "onnxruntime" if wanted == "latest" else f"onnxruntime=={wanted}.*"
    python = f"3.{sys.version_info.minor if wanted == 'latest' else _pythons(wanted)[0]}"
    try:
        arguments = ("--no-deps", "--only-binary", ":all:", "--python", sys.executable, "--python-version", python)
        (version,) = re.findall(r"onnxruntime==([\d.]+)", _uv("pip", "compile", "-", *arguments, text=requirement))[-1:]
    except UncheckedError as error:
        if known.exists():
            return known.read_text()
        raise UncheckedError(
            f"cannot find onnxruntime {wanted} ({error}); check the version and the network."
        ) from None
    known.parent.mkdir(parents=True, exist_ok=True)
    partial = known.with_suffix(f".{os.getpid()}")
    partial.write_text(version)
    partial.replace(known)
    return str(version)


def install(wanted: str) -> str:
    """The interpreter that has this release."""
    version = resolve(wanted)
    folder = cache() / version
    python, ready = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"), folder / "ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / f"{version}.lock"):
        if not (ready.exists() and python.exists()):
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted install left
            try:
                _build(version, folder, str(python))
            except UncheckedError as error:
                shutil.rmtree(folder, ignore_errors=True)
                raise UncheckedError(f"cannot install onnxruntime {version} ({error}); try --python.") from None
            ready.touch()
    return str(python)


def _build(version: str, folder: Path, python: str) -> None:
    _uv("venv", "--no-project", "--python", _interpreter(version), str(folder))
    # Older releases fail to import under numpy 2, and do not declare that.
    pins = [f"onnxruntime=={version}", "numpy<2" if minor(version) <= _LAST_WITH_NUMPY_1 else "numpy"]
    add = ("pip", "install", "--python", python, "--only-binary", ":all:", *pins)
    _uv(*add)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    imported = subprocess.run(  # which also leaves the bytecode that makes each start quick
        [python, "-c", "import onnxruntime"],
        env=environment | {"ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        cwd=folder,
        check=False,
    )
    if imported.returncode:
        raise UncheckedError(" ".join(imported.stderr.split())[-240:])
    with contextlib.suppress(UncheckedError):  # only the transformer optimizer needs these
        _uv(*add, "onnx", "sympy", "packaging")


def _pythons(version: str) -> list[int]:
    """The minor versions of Python 3 that a release supports, our own first."""
    low, high = next((span for last, span in _PYTHONS.items() if minor(version) <= last), _NEWEST_PYTHONS)
    return sorted(range(high, low - 1, -1), key=lambda number: number != sys.version_info.minor)


def _interpreter(version: str) -> str:
    """One on PATH or under pyenv, else a version for uv to download."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    for number in _pythons(version):
        if number == sys.version_info.minor:
            return sys.executable
        with contextlib.suppress(UncheckedError):
            return _uv("python", "find", "--no-project", f"3.{number}").strip()
        for found in sorted(pyenv.glob(f"3.{number}.*/bin/python")):
            return str(found)
    return f"3.{_pythons(version)[0]}"


def _uv(*arguments: str, text: str = "") -> str:
    from uv import find_uv_bin

    # In the cache, so that the project that the user stands in has no say in what is installed.
    cache().mkdir(parents=True, exist_ok=True)
    command = [find_uv_bin(), "--color", "never", *arguments]
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, errors="replace", cwd=cache(), check=False
    )
    if done.returncode:
        raise UncheckedError(" ".join(re.sub(r"[^\x20-\x7e]", " ", done.stderr).split())[-240:])
    return done.stdout
