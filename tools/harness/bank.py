"""A tiny domain for the tests of the journal, its projections and its command."""

from contextlib import closing
from typing import Any

from journal import Event
from journal.journal import open_store
from projections import Projection


class Deposited(Event, tag="bank.deposited"):
    account: str
    cents: int


class Noted(Event, tag="bank.noted"):
    value: Any = None


def balances_projection(version=1, factor=1):
    projection = Projection(
        "balances",
        version=version,
        schema="CREATE TABLE balances (account TEXT PRIMARY KEY, cents BIGINT NOT NULL)",
    )

    @projection.on(Deposited)
    def add(tx, event):
        tx.execute(
            "INSERT INTO balances VALUES (?, ?) ON CONFLICT (account) "
            "DO UPDATE SET cents = balances.cents + excluded.cents",
            (event.account, event.cents * factor),
        )

    return projection


BALANCES = balances_projection()


def deposit(journal, account, *amounts):
    """Commit one transaction."""
    with journal.write() as tx:
        return tx.append(f"account/{account}", *(Deposited(account, cents) for cents in amounts))


def balances(journal):
    with journal.read() as tx:
        return dict(tx.execute("SELECT account, cents FROM balances"))


def positions(journal, **filters):
    return [record.position for record in journal.events(**filters)]


def envelopes(journal):
    with journal.read() as tx:
        return list(tx.envelopes())


def tamper(location, sql, *parameters):
    """Change what is stored behind the journal's back."""
    with closing(open_store(location, mode="write")) as store, closing(store.begin_write(30)) as session:
        session.execute(sql, parameters)
        session.commit(())
