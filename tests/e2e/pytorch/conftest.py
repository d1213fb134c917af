import warnings

import pytest


@pytest.fixture(scope="session", autouse=True)
def exporter_imported():
    """Each export runs in a forked child, which would otherwise spend many seconds on these imports."""
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), dynamo=True, verbose=False)


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch", reason="needs the torch extra").manual_seed(0)


@pytest.fixture
def without_dynamo(monkeypatch):
    """For tests in which it would only fail the same way, slowly."""
    from ortcheck.torch import api

    monkeypatch.setattr(api, "STRATEGIES", [strategy for strategy in api.STRATEGIES if not strategy.dynamo])
