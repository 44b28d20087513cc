"""Which run asked for which. A run with a declared key may have several parents."""

from journal import Tables, Transaction
from projections.flows.events import ChildLinked, run_of
from projections.flows.projection import PROJECTION

_OPEN = "status NOT IN ('completed', 'failed', 'cancelled')"


def children(tx: Transaction, run: str) -> list[str]:
    """Return the runs that a run started or joined."""
    return [child for (child,) in tx.execute("SELECT child FROM flow_links WHERE parent = ?", (run,))]


def parents(tx: Transaction, run: str) -> list[str]:
    """Return the runs that started or joined a run."""
    return [parent for (parent,) in tx.execute("SELECT parent FROM flow_links WHERE child = ?", (run,))]


def unfinished_children(tx: Transaction, run: str) -> list[str]:
    """Return the children that a run has awaited and that have not ended."""
    sql = (
        "SELECT child FROM flow_links JOIN flow_runs ON id = child "
        f"WHERE flow_links.parent = ? AND awaited = 1 AND {_OPEN}"
    )
    return [child for (child,) in tx.execute(sql, (run,))]


@PROJECTION.on(ChildLinked)
def _link(tx: Tables, event: ChildLinked) -> None:
    tx.execute(
        "INSERT INTO flow_links VALUES (?, ?, ?) ON CONFLICT (parent, child) DO NOTHING",
        (run_of(tx.record.stream), event.child, int(event.awaited)),
    )
