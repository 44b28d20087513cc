"""Which run asked for which. A run with a declared key may have several parents."""

from journal import Tables, Transaction
from projections.flows.events import UNDO_PREFIX, ChildLinked, RoundStarted, run_of
from projections.flows.projection import PROJECTION

_OPEN = "status NOT IN ('completed', 'failed', 'cancelled')"


def children(tx: Transaction, run: str) -> list[str]:
    """Return the runs that a run started or joined."""
    return [child for (child,) in tx.execute("SELECT child FROM flow_links WHERE parent = ?", (run,))]


def children_by_status(tx: Transaction, run: str) -> list[tuple[str, str]]:
    """Return the id and the status of each of a run's children, oldest first."""
    sql = (
        "SELECT id, status FROM flow_links JOIN flow_runs ON id = child "
        "WHERE flow_links.parent = ? ORDER BY position"
    )
    return [(child, status) for child, status in tx.execute(sql, (run,))]


def cancellable_children(tx: Transaction, run: str) -> list[str]:
    """Return a run's children, but for those that do the work of its undos."""
    sql = "SELECT child FROM flow_links WHERE parent = ? AND by_undo = 0"
    return [child for (child,) in tx.execute(sql, (run,))]


def is_by_undo(tx: Transaction, parent: str, child: str) -> bool:
    """Return whether a child does the work of one of its parent's undos."""
    sql = "SELECT 1 FROM flow_links WHERE parent = ? AND child = ? AND by_undo = 1"
    return bool(tx.execute(sql, (parent, child)))


def has_children(tx: Transaction, run: str) -> bool:
    """Return whether a run has started or joined any other."""
    return bool(tx.execute("SELECT 1 FROM flow_links WHERE parent = ? LIMIT 1", (run,)))


def parents(tx: Transaction, run: str) -> list[str]:
    """Return the runs that started or joined a run."""
    return [parent for (parent,) in tx.execute("SELECT parent FROM flow_links WHERE child = ?", (run,))]


def unfinished_children(tx: Transaction, run: str) -> list[str]:
    """Return the children that a run has awaited in this round, and that have not ended."""
    sql = (
        "SELECT child FROM flow_links JOIN flow_runs ON id = child "
        f"WHERE flow_links.parent = ? AND awaited = 1 AND {_OPEN}"
    )
    return [child for (child,) in tx.execute(sql, (run,))]


@PROJECTION.on(ChildLinked)
def _link(tx: Tables, event: ChildLinked) -> None:
    tx.execute(
        "INSERT INTO flow_links VALUES (?, ?, ?, ?) ON CONFLICT (parent, child) "
        "DO UPDATE SET awaited = excluded.awaited, by_undo = excluded.by_undo",
        (run_of(tx.record.stream), event.child, int(event.awaited), int(event.step.startswith(UNDO_PREFIX))),
    )


@PROJECTION.on(RoundStarted)
def _stop_awaiting(tx: Tables, event: RoundStarted) -> None:
    # Otherwise each round of a long loop would look through the children of all the rounds before it.
    sql = "UPDATE flow_links SET awaited = 0 WHERE parent = ? AND awaited = 1"
    tx.execute(sql, (run_of(tx.record.stream),))
