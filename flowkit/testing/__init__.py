"""Testing flows: virtual time, fakes, and crashes wherever they could happen."""

from flowkit.engine.fake_step import FakeStep
from flowkit.engine.fakes import hang
from flowkit.plan.interpret import Interpretation, interpret
from flowkit.testing.engine import START, TestEngine
from flowkit.testing.runtime import FakeRuntime

__all__ = ["START", "FakeRuntime", "FakeStep", "Interpretation", "TestEngine", "hang", "interpret"]
