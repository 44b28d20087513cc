import os

import pytest

from flowkit import Engine
from tests.support.scripted_model import scripted_model


@pytest.fixture(autouse=True)
def apart_from_providers(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


@pytest.fixture
def model():
    with scripted_model() as server:
        yield server


@pytest.fixture
def engine(location, warm_runs):
    with Engine(location, park_after=0.2, warm_runs=warm_runs) as engine:
        yield engine
