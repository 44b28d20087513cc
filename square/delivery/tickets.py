"""Giving a session the name that its agent has joined under through MCP.

Most hosts do not tell an MCP server which session calls it. So `join` returns a ticket, which the hook
or plugin of that session finds in the tool's result. It is random and works once, so no say can forge one.
"""

import os
import re

import msgspec

from journal import Lease
from projections.host.model import RETENTION_MS
from projections.square.text import escape, unescape
from square.delivery.ledger import TICKET, Ledger
from square.delivery.ownership import SessionNames
from square.delivery.session import Session

_PATTERN = re.compile(r"square-ticket-[0-9a-f]{24}")
_LASTS_MS = 600_000


def issue(ledger: Ledger, location: str, name: str) -> str:
    """Return a new ticket for a name."""
    ticket, note = f"square-ticket-{os.urandom(12).hex()}", msgspec.json.encode(escape((location, name)))
    with ledger.journal.write() as tx:
        tx.leases(TICKET).put(Lease(ticket, "", tx.now, tx.now + _LASTS_MS, note.decode()))
    return ticket


def redeem(ledger: Ledger, session: Session, tool_output: str) -> None:
    """Give a session the name of the first ticket in a tool's output, if that has not been used."""
    if (found := _PATTERN.search(tool_output)) is None:
        return
    with ledger.journal.write() as tx:
        ticket = tx.leases(TICKET).get(found[0])
        if ticket is None or ticket.holder or ticket.expires_at <= tx.now:
            return
        holder = msgspec.json.encode(escape(session)).decode()
        tx.leases(TICKET).put(ticket._replace(holder=holder, expires_at=tx.now + RETENTION_MS))
    location, name = unescape(msgspec.json.decode(ticket.note, type=tuple[str, str]))
    SessionNames(ledger, session, ledger.square_journal(location)).bind(name)


def redeemer(ledger: Ledger, ticket: str) -> Session | None:
    """Return the session that has used a ticket."""
    with ledger.journal.read() as tx:
        found = tx.leases(TICKET).get(ticket)
    return unescape(msgspec.json.decode(found.holder, type=Session)) if found and found.holder else None
