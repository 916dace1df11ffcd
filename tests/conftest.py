import gc

import pytest

import clflow
from clflow.runtime.memory import copies as host_copies
from tests.support.common import engine_with
from tests.support.engines import as_async, assert_balanced, engine_in


def pytest_report_header():
    with clflow.Engine() as engine:
        return f"OpenCL device: {engine.device.name} ({engine.device.platform} {engine.device.driver})"


@pytest.fixture(scope="session")
def engine():
    """One engine for the tests that need no options, so that they share its builds."""
    with clflow.Engine() as shared:
        yield shared


@pytest.fixture(scope="session")
def specialised():
    """Every shape gets a plan of its own. That is the quicker where each case is another pipeline."""
    with engine_with({"specialise_after": 0}) as shared:
        yield shared


@pytest.fixture(scope="module")
def discrete():
    """An engine that uploads and downloads, as on a GPU across a bus."""
    with engine_in("device") as engine:
        yield engine
        gc.collect()
        assert_balanced(engine)


@pytest.fixture
def copies(monkeypatch):
    """The sizes of the copies made on the host."""
    sizes, copy = [], host_copies.copy

    def noting(target, source, wanted=None):
        sizes.append(source.nbytes if wanted is None else source[wanted].nbytes)
        copy(target, source, wanted)

    monkeypatch.setattr(host_copies, "copy", noting)
    return sizes


@pytest.fixture(params=["sync", "async"])
def kind(request):
    """Makes a source of that kind from a generator."""
    return as_async if request.param == "async" else lambda items: items
