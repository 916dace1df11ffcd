import pytest

import clflow


def pytest_report_header():
    with clflow.Engine() as engine:
        return f"OpenCL device: {engine.device.name} ({engine.device.platform} {engine.device.driver})"


@pytest.fixture(scope="session")
def engine():
    """One engine for the tests that need no options, so that they share its builds."""
    with clflow.Engine() as shared:
        yield shared
