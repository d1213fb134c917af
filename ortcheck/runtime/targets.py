"""Installs and starts the runtimes of `--target`: onnxruntime-web under Node, and ONNX Runtime's wheels under qemu.

Each is installed into ortcheck's cache without root, so a second run needs no network.
"""

import json
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ortcheck.errors import UncheckedError
from ortcheck.results import Level, TargetRun
from ortcheck.runtime import machine as this_machine
from ortcheck.runtime import releases
from ortcheck.runtime.pool import Message, Pool

WEB, ARM64, AVX2 = "web", "arm64", "x86-avx2"
_ARM_CPU, _AVX2_CPU = "neoverse-n1", "Haswell"  # Graviton 2 and Ampere Altra; and the first x86 CPU with AVX2
# Older releases show the guest the host's /proc/cpuinfo, on which ONNX Runtime crashes.
_ARM_QEMU = "qemu-execve-aarch64>=10"
_INSTALL_NODE = "install Node.js 18 or later, as with `sudo apt-get install nodejs npm`"
_INSTALL_QEMU = "install qemu 7.2 or later, as with `sudo apt-get install qemu-user`"


@dataclass(frozen=True)
class Machine:
    """A running `--target`: its worker processes, and what they run on."""

    name: str
    pool: Pool
    emulated_cpu: str | None = None
    """The CPU that qemu emulates. None if the target runs without emulation."""

    @property
    def version(self) -> str:
        """The version of ONNX Runtime, or of onnxruntime-web."""
        return str(self.pool.greeting["version"])

    def summary(self, levels: dict[Level, str], *, is_on_whole_model: bool = True) -> TargetRun:
        """Return the report's entry for this target, given the state of each optimization level there."""
        features = self.pool.greeting["features"]
        return TargetRun(self.name, self.version, self.emulated_cpu, features, levels, is_on_whole_model)


def start(name: str, host: Pool, release: str | None) -> Machine:
    """Install a target's runtime if necessary, and start it. Raise `UncheckedError` if that fails.

    `release` is what `--ort` asked for. Without it, the target gets the release of the `host`.
    """
    version = host.greeting["version"]
    if name == WEB:
        machine, advice = _web(version, release, host.size), _INSTALL_NODE
    elif _is_native(name, host.greeting):
        machine, advice = Machine(name, Pool(host.python, "worker.py", size=host.size)), "check the installation"
    elif name == ARM64:
        machine, advice = _emulated_arm(version, host.size), "run ortcheck on an Arm machine"
    else:
        machine, advice = emulated_avx2(host), _INSTALL_QEMU
    if "version" not in machine.pool.greeting:
        machine.pool.close()
        raise UncheckedError(f"its runtime does not start ({machine.pool.greeting['message'][:200]}); {advice}.")
    return machine


def _is_native(name: str, host: Message) -> bool:
    """Return True if the host, as its worker's greeting describes it, is the kind of machine that the target names."""
    if name == ARM64:
        return host["machine"].lower() in ("aarch64", "arm64")
    return "AVX2" in host["features"] and "AVX512F" not in host["features"] and this_machine.lacks_avx_vnni()


def _web(host_version: str, release: str | None, size: int) -> Machine:
    """Start onnxruntime-web: the release that the user named, or else the newest that is not newer than the host's."""
    node = shutil.which("node")
    if node is None:
        raise UncheckedError(f"Node.js is missing; {_INSTALL_NODE}.")
    is_exact = release is not None and release.count(".") == 2
    wanted = release if is_exact else f"<={'.'.join(host_version.split('.')[:2])}"
    folder = releases.cached(f"web-{str(wanted).replace('<=', 'up-to-')}", partial(_install_web, str(wanted)))
    return Machine(WEB, Pool(node, "worker_web.js", str(folder / "node_modules" / "onnxruntime-web"), size=size))


def _install_web(wanted: str, folder: Path) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise UncheckedError(f"npm is missing; {_INSTALL_NODE}.")
    folder.mkdir()
    (folder / "package.json").write_text(json.dumps({"dependencies": {"onnxruntime-web": wanted}}))
    command = [npm, "install", "--loglevel=error", "--no-audit", "--no-fund", "--ignore-scripts"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        if "ETARGET" in done.stderr:
            raise UncheckedError(f"npm has no onnxruntime-web {wanted}; give --ort without the patch number.")
        cause = " ".join(done.stderr.split())[:200]
        raise UncheckedError(f"cannot install onnxruntime-web {wanted} ({cause}); check the network.")


def _emulated_arm(version: str, size: int) -> Machine:
    """Start ONNX Runtime's Linux wheel for Arm, with a Python and a qemu from conda-forge."""
    _require_x86_linux("an Arm machine")
    python = f"3.{releases.supported_pythons(version)[0]}"
    qemu = releases.cached("qemu-aarch64", partial(_install_conda, "linux-64", [_ARM_QEMU]))
    specs = [f"python={python}", "libstdcxx", "sysroot_linux-aarch64=2.28"]
    prefix = releases.cached(f"python-{python}-aarch64", partial(_install_conda, "linux-aarch64", specs))
    wheels = releases.cached(f"{version}-aarch64-python-{python}", partial(_install_arm_wheels, version, python))
    command = [qemu / "bin" / "qemu-execve-aarch64", "-cpu", _ARM_CPU]
    command += ["-L", prefix / "aarch64-conda-linux-gnu" / "sysroot", "-E", f"LD_LIBRARY_PATH={prefix / 'lib'}"]
    command += ["-E", f"PYTHONPATH={wheels}", "-U", "PYTHONHOME", "-U", "PYTHONDONTWRITEBYTECODE"]
    pool = Pool(str(prefix / "bin" / f"python{python}"), "worker.py", size=size, warm=size, emulator=command)
    return Machine(ARM64, pool, _ARM_CPU)


def emulated_avx2(host: Pool) -> Machine:
    """Start the host's own ONNX Runtime on an emulated CPU that has AVX2, but neither AVX-512 nor VNNI."""
    _require_x86_linux("an x86 machine with AVX2")
    qemu = shutil.which("qemu-x86_64") or shutil.which("qemu-x86_64-static")
    if qemu is None:
        raise UncheckedError(f"qemu-x86_64 is missing; {_INSTALL_QEMU}.")
    emulator = [qemu, "-cpu", f"{_AVX2_CPU},check=off"]
    pool = Pool(host.greeting["python"], "worker.py", size=host.size, warm=host.size, emulator=emulator)
    return Machine(AVX2, pool, _AVX2_CPU)


def _require_x86_linux(real_machine: str) -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise UncheckedError(
            f"it can be emulated only under Linux on x86-64; run ortcheck there, or on {real_machine}."
        )


def _install_conda(conda_platform: str, specs: list[str], folder: Path) -> None:
    # The installer is large and seldom needed, so uv fetches it on demand instead of ortcheck depending on it.
    with_installer = ("run", "--no-project", "--isolated", "--python", sys.executable, "--with", "py-rattler==0.30.*")
    script = Path(__file__).with_name("conda_install.py")
    try:
        releases.uv(*with_installer, "python", "-P", str(script), conda_platform, str(folder), *specs)
    except UncheckedError as error:
        raise UncheckedError(f"cannot install {specs[0]} from conda-forge ({error}); check the network.") from None


def _install_arm_wheels(version: str, python: str, folder: Path) -> None:
    for_arm = ("--python", sys.executable, "--python-version", python, "--python-platform", "aarch64-manylinux_2_28")
    packages = (f"onnxruntime=={version}", releases.numpy_for(version))
    try:
        releases.uv(
            "pip", "install", "--target", str(folder), *for_arm, "--only-binary", ":all:", "--no-deps", *packages
        )
    except UncheckedError as error:
        raise UncheckedError(
            f"cannot install onnxruntime {version} for Arm ({error}); pick another with --ort."
        ) from None
