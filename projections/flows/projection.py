"""The tables of the flows projection. Each index module adds its handlers and its reads.

Steps have no table: a step's start and settlement write to the log alone, which keeps a commit
small, and `history` folds them from the run's stream when someone asks.
"""

from journal import Transaction
from projections.projection import Projection

BLOCK_EVENTS = 4096
"""The size of the blocks by which `search` finds an id prefix. It looks at each, and sorts within a few."""

PROJECTION = Projection(
    "flows",
    version=4,
    schema=f"""
    CREATE TABLE flow_runs (
        id TEXT PRIMARY KEY,
        flow TEXT NOT NULL,
        status TEXT NOT NULL,
        reason TEXT NOT NULL,
        parent TEXT,
        pool TEXT NOT NULL,
        round BIGINT NOT NULL,
        round_flow TEXT NOT NULL,
        round_version BIGINT NOT NULL,
        plan TEXT,
        input_digest TEXT NOT NULL,
        owner TEXT,
        epoch BIGINT NOT NULL,
        due_at BIGINT,
        deadline BIGINT,
        cancelling BIGINT NOT NULL,
        undoes BIGINT NOT NULL,
        position BIGINT NOT NULL,
        nudged BIGINT NOT NULL,
        resumed BIGINT NOT NULL,
        outcome_version BIGINT,
        started_at BIGINT NOT NULL,
        updated_at BIGINT NOT NULL,
        priority BIGINT NOT NULL,
        failed_items BIGINT NOT NULL,
        labels TEXT,
        fair_key TEXT,
        place BIGINT NOT NULL);
    CREATE INDEX flow_runs_by_status ON flow_runs (status, flow, started_at, position);
    CREATE INDEX flow_runs_block_ids ON flow_runs ((position / {BLOCK_EVENTS}), id, started_at, position);
    CREATE INDEX flow_runs_block_times ON flow_runs ((position / {BLOCK_EVENTS}), started_at, position);
    CREATE INDEX flow_runs_due ON flow_runs (pool, round_flow, priority DESC, due_at, place)
        WHERE due_at IS NOT NULL;
    CREATE INDEX flow_runs_of_key ON flow_runs (fair_key, place) WHERE fair_key IS NOT NULL;
    CREATE INDEX flow_runs_owned ON flow_runs (owner, nudged) WHERE owner IS NOT NULL;
    CREATE INDEX flow_runs_declined ON flow_runs (nudged) WHERE status = 'plan_changed';

    CREATE TABLE flow_labels (
        run TEXT NOT NULL, label TEXT NOT NULL, status TEXT NOT NULL, flow TEXT NOT NULL,
        started_at BIGINT NOT NULL, position BIGINT NOT NULL, PRIMARY KEY (run, label));
    CREATE INDEX flow_labels_listed ON flow_labels (label, status, flow, started_at, position);
    CREATE TABLE flow_label_pairs (
        pair BIGINT NOT NULL, started_at BIGINT NOT NULL, position BIGINT NOT NULL,
        PRIMARY KEY (pair, started_at, position));

    CREATE TABLE flow_links (
        parent TEXT NOT NULL, child TEXT NOT NULL, awaited BIGINT NOT NULL, by_undo BIGINT NOT NULL,
        PRIMARY KEY (parent, child));
    CREATE INDEX flow_links_awaited ON flow_links (parent, awaited);
    CREATE INDEX flow_links_by_child ON flow_links (child, parent);

    CREATE TABLE flow_waits (
        run TEXT NOT NULL, step TEXT NOT NULL, topic TEXT NOT NULL, woken BIGINT NOT NULL,
        position BIGINT NOT NULL, PRIMARY KEY (run, step));
    CREATE INDEX flow_waits_by_topic ON flow_waits (topic, woken, position);

    CREATE TABLE flow_slots (
        run TEXT NOT NULL, step TEXT NOT NULL,
        name TEXT NOT NULL, limit_key TEXT NOT NULL, is_rate BIGINT NOT NULL,
        capacity BIGINT NOT NULL, period BIGINT NOT NULL, priority BIGINT NOT NULL, position BIGINT NOT NULL,
        granted BIGINT NOT NULL, not_before BIGINT NOT NULL, due_at BIGINT, PRIMARY KEY (run, step, is_rate));
    CREATE INDEX flow_slots_in_line
        ON flow_slots (name, limit_key, is_rate, granted, priority DESC, position);
    CREATE INDEX flow_slots_due ON flow_slots (due_at) WHERE due_at IS NOT NULL;
    CREATE INDEX flow_slots_held_by_steps ON flow_slots (run) WHERE granted = 1 AND step <> '';

    CREATE TABLE flow_signals (
        run TEXT NOT NULL, name TEXT NOT NULL, version BIGINT NOT NULL, PRIMARY KEY (run, name));

    CREATE TABLE flow_messages (
        run TEXT NOT NULL, name TEXT NOT NULL, version BIGINT NOT NULL, PRIMARY KEY (run, name, version));
    CREATE TABLE flow_message_keys (
        run TEXT NOT NULL, name TEXT NOT NULL, message_key TEXT NOT NULL,
        PRIMARY KEY (run, name, message_key));

    CREATE TABLE flow_questions (
        run TEXT NOT NULL, question TEXT NOT NULL, attempt BIGINT NOT NULL, asked BIGINT NOT NULL,
        answered BIGINT, listed BIGINT, PRIMARY KEY (run, question));
    CREATE INDEX flow_questions_listed ON flow_questions (listed) WHERE listed IS NOT NULL;
    CREATE INDEX flow_questions_of_run ON flow_questions (run, listed) WHERE listed IS NOT NULL;

    CREATE TABLE flow_schedules (
        name TEXT PRIMARY KEY, cron TEXT NOT NULL, tz TEXT NOT NULL, through BIGINT NOT NULL,
        flow TEXT NOT NULL, overlap TEXT NOT NULL, missed TEXT NOT NULL, paused_at BIGINT,
        concurrency BIGINT NOT NULL, last_run TEXT, skipped BIGINT NOT NULL, skip_version BIGINT,
        position BIGINT NOT NULL);
    CREATE INDEX flow_schedules_changed ON flow_schedules (position);
    CREATE TABLE flow_schedule_times (
        run TEXT PRIMARY KEY, name TEXT NOT NULL, started BIGINT NOT NULL, queued_by TEXT NOT NULL,
        due_at BIGINT NOT NULL);
    CREATE INDEX flow_schedule_times_in_line ON flow_schedule_times (name, started, queued_by, due_at);

    CREATE TABLE flow_tombstones (id TEXT PRIMARY KEY, version BIGINT NOT NULL);
    """,
)


def holds_runs(tx: Transaction) -> bool:
    """Return whether flows have used a journal. One that they have not must not gain these tables."""
    return PROJECTION.name in tx.catalog() or any(tx.events(types=PROJECTION.handlers))
