"""A run is observed with only OpenTelemetry's API, which is all that the extra brings."""

from flowkit import Engine, action
from flowkit.integrations.opentelemetry import OpenTelemetry


@action
def double(number: int) -> int:
    return 2 * number


with Engine("traced.journal", observers=[OpenTelemetry()]) as engine:
    assert engine.run(double(21)) == 42
