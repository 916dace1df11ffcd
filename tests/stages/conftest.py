import pytest

from tests.support.common import engine_with


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def either(request, engine):
    """An engine with the skeletons of each kind of device."""
    if request.param == "cpu" and engine.device.kind != "cpu":
        pytest.skip("a GPU would set a CPU's whole ring of rows aside for each of its threads")
    with engine_with({"kind": request.param}) as forced:
        yield forced
