"""What has happened in a square, and what follows from it.

Every read is a function of a transaction, and returns the detached facts of `model`. None loads the
history, unless its docstring says so. The events are in `events`.
"""

from projections.square.activity_index import (
    activities,
    activity,
    activity_count,
    activity_head,
    activity_heads,
    context_indexes,
    hold,
    hydrate,
    recent_say_times,
    say_ordinals,
    walk_activities,
)
from projections.square.attention_index import attention, incoming_attention, relation
from projections.square.audience_index import (
    audience,
    directed,
    directed_at,
    directed_count,
    pending_audience,
    walk_directed,
)
from projections.square.head import context, header, is_built
from projections.square.leases import all_leases, lease, lease_time, put_lease, remove_lease
from projections.square.participant_index import headcount, participant, roster, standing_names
from projections.square.projection import PROJECTION
from projections.square.receipt_index import receipt, receipt_facts, receipts
from projections.square.route_index import routes
from projections.square.writes import land, mark_seen, replace_routes, reset

__all__ = [
    "PROJECTION",
    "activities",
    "activity",
    "activity_count",
    "activity_head",
    "activity_heads",
    "all_leases",
    "attention",
    "audience",
    "context",
    "context_indexes",
    "directed",
    "directed_at",
    "directed_count",
    "headcount",
    "header",
    "hold",
    "hydrate",
    "incoming_attention",
    "is_built",
    "land",
    "lease",
    "lease_time",
    "mark_seen",
    "participant",
    "pending_audience",
    "put_lease",
    "receipt",
    "receipt_facts",
    "receipts",
    "recent_say_times",
    "relation",
    "remove_lease",
    "replace_routes",
    "reset",
    "roster",
    "routes",
    "say_ordinals",
    "standing_names",
    "walk_activities",
    "walk_directed",
]
