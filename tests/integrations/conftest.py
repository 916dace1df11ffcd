import pytest


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def accelerate(transformers, engine):
    from clflow.integrations.transformers import accelerate

    return lambda processor, engine=engine: accelerate(processor, engine)
