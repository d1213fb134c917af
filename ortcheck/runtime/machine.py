"""Describe the machine that ortcheck runs on."""

import contextlib
import platform
import re
from pathlib import Path


def cpu_name() -> str:
    """Return the CPU's model name, or its architecture where the operating system does not give the name."""
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("latin-1")):
            return match[1]
    return platform.processor() or platform.machine()


def lacks_avx_vnni() -> bool:
    """Return True if the CPU is known to lack AVX-VNNI, with which ONNX Runtime picks other int8 kernels."""
    with contextlib.suppress(OSError):
        return "avx_vnni" not in Path("/proc/cpuinfo").read_text("latin-1")
    return False
