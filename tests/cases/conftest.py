import pytest


@pytest.fixture(autouse=True, params=["auto", "replay"])
def backend(request, monkeypatch):
    """Each case runs with fallback allowed and, unless it is about what cannot be recorded, with fallback an error."""
    falls_back = request.param == "replay" and request.node.get_closest_marker("falls_back")
    monkeypatch.setenv("CANTER_BACKEND", "eager" if falls_back else request.param)
