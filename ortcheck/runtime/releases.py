"""Installs releases of ONNX Runtime with uv, each once, into a cache that concurrent runs share."""

import contextlib
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from ortcheck.errors import UncheckedError

logger = logging.getLogger(__name__)

# Up to each minor release, the oldest and the newest Python 3 that it has wheels for.
_PYTHONS_UP_TO = {2: (7, 7), 6: (8, 8), 11: (8, 9), 14: (8, 10), 16: (8, 11), 19: (8, 12), 23: (10, 13)}
_NEWEST_PYTHONS = (11, 14)
_LAST_WITH_NUMPY_1 = 18
_ERROR_TAIL = 240  # characters; the end of an error says most


def cache() -> Path:
    """The folder that holds a virtual environment for each installed release."""
    return user_cache_path("ortcheck") / "runtimes"


def minor(version: str) -> int:
    """23 for `1.23` and for `1.23.2`."""
    return int(version.split(".")[1])


def expand(wanted: str) -> tuple[list[str], str | None]:
    """Spell out a range, such as `1.20..latest`, as its minor releases. A note says if it may not be whole.

    Anything else stays as it is. Raises `UncheckedError` if the end of the range is not known.
    """
    first, dots, last = wanted.partition("..")
    if not dots:
        return [wanted], None
    latest, is_fresh = _look_up("latest") if "latest" in (first, last) else ("", True)
    low, high = sorted(minor(latest if end == "latest" else end) for end in (first, last))
    note = f"The latest release could not be looked up, so {wanted} ends at {latest} and may not be whole."
    return [f"1.{number}" for number in range(low, high + 1)], None if is_fresh else note


def resolve(wanted: str) -> str:
    """Return the exact release for `latest`, or the last patch of a minor one."""
    is_exact = wanted.count(".") == 2
    return wanted if is_exact else _look_up(wanted)[0]


def _look_up(wanted: str) -> tuple[str, bool]:
    """Ask the index. Without a network, return its last answer and False."""
    remembered = cache() / f"{wanted}.txt"
    try:
        version = _ask_index(wanted)
    except UncheckedError as error:
        if remembered.exists():
            logger.info("cannot look up onnxruntime %s (%s), so the last answer stands", wanted, error)
            return remembered.read_text(), False
        raise UncheckedError(
            f"cannot find onnxruntime {wanted} ({error}); check the version and the network."
        ) from None
    logger.debug("onnxruntime %s is %s", wanted, version)

    remembered.parent.mkdir(parents=True, exist_ok=True)
    partial = remembered.with_suffix(f".{os.getpid()}")  # a concurrent run must not read half a file
    partial.write_text(version)
    partial.replace(remembered)
    return version, True


def install(wanted: str) -> str:
    """The path of an interpreter that has this release, which is installed first if need be."""
    version = resolve(wanted)
    folder = cache() / version
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    ready = folder / "ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / f"{version}.lock"):
        if ready.exists() and python.exists():
            logger.debug("onnxruntime %s is already in %s", version, folder)
            return str(python)

        logger.info("installing onnxruntime %s into %s", version, folder)
        start = time.perf_counter()
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted install left
        try:
            _build_environment(version, folder, str(python))
        except UncheckedError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise UncheckedError(f"cannot install onnxruntime {version} ({error}); try --python.") from None
        ready.touch()
        logger.info("installed onnxruntime %s in %.1f s", version, time.perf_counter() - start)
    return str(python)


def _ask_index(wanted: str) -> str:
    """The newest release that matches, of those with a wheel for this machine."""
    if wanted == "latest":
        requirement = "onnxruntime"
        python_minor = sys.version_info.minor
    else:
        requirement = f"onnxruntime=={wanted}.*"
        python_minor = _supported_pythons(wanted)[0]
    for_python = ("--python", sys.executable, "--python-version", f"3.{python_minor}")
    pins = _uv("pip", "compile", "-", "--no-deps", "--only-binary", ":all:", *for_python, text=requirement)
    *_, version = re.findall(r"onnxruntime==([\d.]+)", pins)
    return str(version)


def _build_environment(version: str, folder: Path, python: str) -> None:
    _uv("venv", "--no-project", "--python", _base_interpreter(version), str(folder))
    # Older releases fail to import under numpy 2, and do not declare that.
    numpy = "numpy<2" if minor(version) <= _LAST_WITH_NUMPY_1 else "numpy"
    pip_install = ("pip", "install", "--python", python, "--only-binary", ":all:", f"onnxruntime=={version}", numpy)
    _uv(*pip_install)
    _import_once(python, folder)
    try:
        _uv(*pip_install, "onnx", "sympy", "packaging")
    except UncheckedError as error:  # only the transformer optimizer needs these
        logger.info("onnxruntime %s goes without onnx and sympy: %s", version, error)


def _import_once(python: str, folder: Path) -> None:
    """Raise if the release does not import. This also leaves the bytecode that makes each start quick."""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [python, "-c", "import onnxruntime"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder, check=False)
    if done.returncode:
        raise UncheckedError(_tail(done.stderr))


def _supported_pythons(version: str) -> list[int]:
    """The minor versions of Python 3 that a release supports: our own first, and then from the newest down."""
    oldest, newest = _NEWEST_PYTHONS
    for last_release, span in _PYTHONS_UP_TO.items():
        if minor(version) <= last_release:
            oldest, newest = span
            break
    newest_first = range(newest, oldest - 1, -1)
    return sorted(newest_first, key=lambda number: number != sys.version_info.minor)


def _base_interpreter(version: str) -> str:
    """A Python for this release: one on PATH or under pyenv, else a version for uv to download."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    supported = _supported_pythons(version)
    for number in supported:
        if number == sys.version_info.minor:
            return sys.executable
        with contextlib.suppress(UncheckedError):
            return _uv("python", "find", "--no-project", f"3.{number}").strip()
        under_pyenv = sorted(pyenv.glob(f"3.{number}.*/bin/python"))
        if under_pyenv:
            return str(under_pyenv[0])
    return f"3.{supported[0]}"


def _uv(*arguments: str, text: str = "") -> str:
    """Run uv with `text` as its input, and return what it prints."""
    from uv import find_uv_bin

    # In the cache, so that the project that the user stands in has no say in what is installed.
    cache().mkdir(parents=True, exist_ok=True)
    command = [find_uv_bin(), "--color", "never", *arguments]
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, errors="replace", cwd=cache(), check=False
    )
    if done.returncode:
        printable = re.sub(r"[^\x20-\x7e]", " ", done.stderr)  # uv draws its errors as trees
        raise UncheckedError(_tail(printable))
    return done.stdout


def _tail(error: str) -> str:
    """The end of an error, on one line."""
    return " ".join(error.split())[-_ERROR_TAIL:]
