import pytest


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch", reason="needs the torch extra").manual_seed(0)


@pytest.fixture
def without_dynamo(monkeypatch):
    """For tests in which it would only fail the same way, slowly."""
    from ortcheck.torch import api

    monkeypatch.setattr(api, "STRATEGIES", [strategy for strategy in api.STRATEGIES if not strategy.dynamo])
