"""Install ONNX Runtime releases with uv, each into its own cached virtual environment.

Concurrent ortcheck processes share the cache, and each release is installed only once.
"""

import contextlib
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from ortcheck.errors import UncheckedError

logger = logging.getLogger(__name__)

# For ONNX Runtime releases up to 1.<key>: the oldest and newest Python 3 minor versions that have wheels.
_PYTHONS_UP_TO = {2: (7, 7), 6: (8, 8), 11: (8, 9), 14: (8, 10), 16: (8, 11), 19: (8, 12), 23: (10, 13)}
_NEWEST_PYTHONS = (11, 14)  # the same range for all later releases
_LAST_WITH_NUMPY_1 = 18
_ERROR_TAIL = 240  # characters kept from the end of an error message, where the cause usually is


def cache() -> Path:
    """Return the folder that holds one virtual environment per installed release."""
    return user_cache_path("ortcheck") / "runtimes"


def minor(version: str) -> int:
    """Return the minor number of a version: 23 for both `1.23` and `1.23.2`."""
    return int(version.split(".")[1])


def expand(wanted: str) -> tuple[list[str], str | None]:
    """Expand a range such as `1.20..latest`, and return its minor releases and an optional note for the user.

    The note is None unless `latest` came from a cached lookup, in which case the range may be incomplete. A value that
    is not a range is returned as the only release. Raises `UncheckedError` if `latest` cannot be determined.
    """
    first, dots, last = wanted.partition("..")
    if not dots:
        return [wanted], None
    latest, is_fresh = "", True
    if "latest" in (first, last):
        latest, is_fresh = _look_up("latest")
    ends = [latest if end == "latest" else end for end in (first, last)]
    low, high = sorted(map(minor, ends))
    releases = [f"1.{number}" for number in range(low, high + 1)]
    if is_fresh:
        return releases, None
    return releases, f"The latest release could not be looked up, so {wanted} ends at {latest} and may be incomplete."


def resolve(wanted: str) -> str:
    """Return the exact version for `latest`, or the newest patch of a minor release such as `1.23`.

    An exact version is returned unchanged.
    """
    is_exact = wanted.count(".") == 2
    return wanted if is_exact else _look_up(wanted)[0]


def _look_up(wanted: str) -> tuple[str, bool]:
    """Return the newest version that matches `wanted`, and whether it came from the package index just now.

    If the lookup fails, for example without a network, the result of the last successful lookup is used.
    """
    remembered = cache() / f"{wanted}.txt"
    try:
        version = _ask_index(wanted)
    except UncheckedError as error:
        if remembered.exists():
            logger.info("cannot look up onnxruntime %s (%s); using the cached result", wanted, error)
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
    """Install a release unless it is already cached, and return the path of its Python interpreter."""
    version = resolve(wanted)
    python = "Scripts/python.exe" if os.name == "nt" else "bin/python"

    def build(folder: Path) -> None:
        try:
            _build_environment(version, folder, str(folder / python))
        except UncheckedError as error:
            raise UncheckedError(f"cannot install onnxruntime {version} ({error}); try --python.") from None

    return str(cached(version, build, needs=python) / python)


def cached(name: str, build: Callable[[Path], None], needs: str = "") -> Path:
    """Return the cache's folder with this name, after calling `build` to create it unless it is already complete.

    It is built again if the file that it `needs` is gone, as when a link's target was uninstalled.
    """
    folder = cache() / name
    ready = folder / "ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / f"{name}.lock"):
        if ready.exists() and (folder / needs).exists():
            logger.debug("%s is already in %s", name, folder)
            return folder

        logger.info("installing %s into %s", name, folder)
        start = time.perf_counter()
        shutil.rmtree(folder, ignore_errors=True)  # left over from an interrupted install
        try:
            build(folder)
        except UncheckedError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        ready.touch()
        logger.info("installed %s in %.1f s", name, time.perf_counter() - start)
    return folder


def numpy_for(version: str) -> str:
    """Return the numpy requirement for a release. Older ones fail to import under numpy 2, and do not declare that."""
    return "numpy<2" if minor(version) <= _LAST_WITH_NUMPY_1 else "numpy"


def _ask_index(wanted: str) -> str:
    """Ask the package index for the newest version that matches `wanted` and has a wheel for this machine."""
    if wanted == "latest":
        requirement = "onnxruntime"
        python_minor = sys.version_info.minor
    else:
        requirement = f"onnxruntime=={wanted}.*"
        python_minor = supported_pythons(wanted)[0]
    for_python = ("--python", sys.executable, "--python-version", f"3.{python_minor}")
    pins = uv("pip", "compile", "-", "--no-deps", "--only-binary", ":all:", *for_python, text=requirement)
    *_, version = re.findall(r"onnxruntime==([\d.]+)", pins)
    return str(version)


def _build_environment(version: str, folder: Path, python: str) -> None:
    """Create a virtual environment in `folder`, and install this release and its companion packages."""
    uv("venv", "--no-project", "--python", _base_interpreter(version), str(folder))
    numpy = numpy_for(version)
    pip_install = ("pip", "install", "--python", python, "--only-binary", ":all:", f"onnxruntime=={version}", numpy)
    uv(*pip_install)
    _import_once(python, folder)
    try:
        uv(*pip_install, "onnx", "sympy", "packaging")
    except UncheckedError as error:  # only the transformer optimizer needs these
        logger.info("cannot install onnx and sympy for onnxruntime %s; continuing without them: %s", version, error)


def _import_once(python: str, folder: Path) -> None:
    """Import onnxruntime under the interpreter `python`, and raise `UncheckedError` if that fails.

    The import also writes the bytecode cache, which speeds up every later start.
    """
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [python, "-c", "import onnxruntime"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder, check=False)
    if done.returncode:
        raise UncheckedError(_tail(done.stderr))


def supported_pythons(version: str) -> list[int]:
    """Return the Python 3 minor versions that a release supports: the running one first, then newest first."""
    oldest, newest = _NEWEST_PYTHONS
    for last_release, span in _PYTHONS_UP_TO.items():
        if minor(version) <= last_release:
            oldest, newest = span
            break
    newest_first = range(newest, oldest - 1, -1)
    return sorted(newest_first, key=lambda number: number != sys.version_info.minor)


def _base_interpreter(version: str) -> str:
    """Return the path of an installed Python that supports this release, or else a version for uv to download."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    supported = supported_pythons(version)
    for number in supported:
        if number == sys.version_info.minor:
            return sys.executable
        with contextlib.suppress(UncheckedError):
            return uv("python", "find", "--no-project", f"3.{number}").strip()
        under_pyenv = sorted(pyenv.glob(f"3.{number}.*/bin/python"))
        if under_pyenv:
            return str(under_pyenv[0])
    return f"3.{supported[0]}"


def uv(*arguments: str, text: str = "") -> str:
    """Run uv with `text` as its standard input and return its output. Raise `UncheckedError` if uv fails."""
    from uv import find_uv_bin

    # Run in the cache folder, so that project settings in the user's working directory do not affect the install.
    cache().mkdir(parents=True, exist_ok=True)
    command = [find_uv_bin(), "--color", "never", *arguments]
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, errors="replace", cwd=cache(), check=False
    )
    if done.returncode:
        printable = re.sub(r"[^\x20-\x7e]", " ", done.stderr)  # uv formats errors with box-drawing characters
        raise UncheckedError(_tail(printable))
    return done.stdout


def _tail(error: str) -> str:
    """Return the end of an error message as a single line."""
    return " ".join(error.split())[-_ERROR_TAIL:]
