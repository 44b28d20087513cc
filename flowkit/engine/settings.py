"""What an engine was given, as its parts need it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from flowkit.authority.capabilities import Ceiling
from flowkit.engine.observing.observers import Observers

if TYPE_CHECKING:
    from flowkit.workspace import CacheEnvironment, Workspace


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `Engine` for their meanings. Times are in milliseconds."""

    is_worker: bool
    """The engine's `worker` argument."""
    ids: Literal["fresh", "derived"]
    pools: frozenset[str]
    pool_limits: Mapping[str, int]
    threads: int
    processes: int | None
    max_runs: int
    warm_runs: int
    warm_for: int
    max_crashes: int
    lease: int
    park_after: int
    grace: int
    on_plan_change: Literal["decline", "adopt"]
    ceiling: Ceiling
    resources: Sequence[object]
    observers: Observers
    faults: Mapping[Any, Any] | None
    workspace: "Workspace | None"
    cache_environment: "CacheEnvironment | None"
    serves_every_pool: bool = False
    has_idle_heartbeat: bool = True
