import pytest

from tests.support.common import engine_with


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def either(request):
    """An engine with the skeletons of each kind of device."""
    with engine_with({"kind": request.param}) as engine:
        yield engine
