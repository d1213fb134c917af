"""Install conda-forge packages into a folder. This script runs in an environment of its own, which has py-rattler.

Usage: python conda_install.py PLATFORM FOLDER SPEC...
"""

import asyncio
import importlib
import os
import sys

_GLIBC = "2.28"  # the oldest that ONNX Runtime's Linux wheels run on


async def install(platform: str, folder: str, specs: list[str]) -> None:
    """Solve the specs for a platform, which need not be this machine's, and install the packages into `folder`."""
    rattler = importlib.import_module("rattler")
    system = []
    for name, version in {"__glibc": _GLIBC, "__linux": "5.10", "__unix": "0"}.items():
        system.append(
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        )
    records = await rattler.solve(["conda-forge"], specs, platforms=[platform, "noarch"], virtual_packages=system)
    await rattler.install(records, folder, platform=rattler.Platform(platform), show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2], sys.argv[3:]))
    os._exit(0)  # the library's threads can crash the interpreter while it shuts down
