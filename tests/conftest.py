import contextlib
import gc
import os

import hypothesis
import numpy as np
import pytest
import warm_workers

from ortcheck.runtime import pool
from ortcheck.runtime.pool import trial_pool
from ortcheck.runtime.runner import Runtime

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # starting its threads slows each new process

# Every run tries the same examples, and none fails because the machine is busy.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--spawn", action="store_true", help="start trials by spawning, as on macOS and Windows")


def pytest_configure(config):
    if config.getoption("--spawn"):
        pool.START_METHOD = "spawn"


def pytest_collection_finish():
    gc.freeze()  # or every sweep goes through all of PyTorch


@pytest.fixture(scope="session")
def ort(tmp_path_factory):
    """The installed ONNX Runtime, for tests below the level of a whole check."""
    with contextlib.closing(Runtime(trial_pool(None, 2), tmp_path_factory.mktemp("scratch"))) as running:
        yield running


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_fresh_generator(request, monkeypatch):
    """A test draws the same values from its module's `RANDOM`, whichever tests ran before it in the process."""
    if hasattr(request.module, "RANDOM"):
        monkeypatch.setattr(request.module, "RANDOM", np.random.default_rng(0))


@pytest.fixture(autouse=True)
def with_warm_workers(request, monkeypatch):
    if not request.node.get_closest_marker("own_workers"):
        monkeypatch.setattr("ortcheck.runtime.pool._Worker", warm_workers.Lease)
