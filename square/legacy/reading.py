"""Reading an older file. A version 2 file's derived tables are derived again, and not copied."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from journal.common.journal_files import LEGACY_SQUARE_ID
from journal.common.terminal import one_line
from journal.core.store import Session
from projections.square.model import Act
from square.errors import SquareError, invalid
from square.legacy.formats import SCHEMAS
from square.legacy.state import ROUTE_KEYS, Index, State, parse_json
from square.legacy.unlistens import with_unlistens


def check_format(session: Session, location: str) -> int:
    """Return the version of an older square file, and refuse a file that is not exactly one."""
    [(application_id,)] = session.execute("PRAGMA application_id")
    [(version,)] = session.execute("PRAGMA user_version")
    if application_id != LEGACY_SQUARE_ID or version not in SCHEMAS:
        raise _refusal(location, f"it has format {version}, and only formats 1 and 2 are known")
    found = session.execute("SELECT sql FROM sqlite_schema WHERE name NOT GLOB 'sqlite_*'")
    if _shapes(sql for (sql,) in found) != _shapes(SCHEMAS[version].split(";")):
        raise _refusal(location, f"its tables are not those of format {version}")
    if session.execute("PRAGMA journal_mode") != [("delete",)]:
        raise _refusal(location, "it is in WAL mode, so first run `PRAGMA journal_mode = DELETE` on it")
    return int(version)


def read_state(session: Session, location: str) -> tuple[int, State]:
    """Return the revision and the state of an older square file."""
    read = _read_snapshot if check_format(session, location) == 1 else _read_rows
    try:
        revision, document = read(session)
        return msgspec.convert(revision, Index), msgspec.convert(document, State)
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(location, f"its state is not valid ({one_line(str(error), 200)})") from None


def read_activities(session: Session, state: State) -> Sequence[Act]:
    """Return the activities of an older square file, with those that an export could only imply."""
    acts = list(state.activities())
    is_version_2 = session.execute("PRAGMA user_version") == [(2,)]
    return with_unlistens(session, acts, state.runtime.next_act_index) if is_version_2 else acts


def _read_snapshot(session: Session) -> tuple[object, object]:
    revision, text = _only_row(session, "SELECT revision, state FROM square_snapshot")
    document = parse_json(text)
    if isinstance(document, dict) and isinstance(document.get("routes"), list):
        document["routes"] = [_gather_extra(route) for route in document["routes"]]
    return revision, document


def _gather_extra(route: Any) -> Any:
    if not isinstance(route, dict):
        return route
    extra = {key: value for key, value in route.items() if key not in ROUTE_KEYS}
    return {key: route[key] for key in ROUTE_KEYS & route.keys()} | {"extra": extra}


def _read_rows(session: Session) -> tuple[object, object]:
    revision, next_index, cap, throttle, preamble, warmup = _only_row(
        session,
        "SELECT revision, next_act_index, hard_cap, throttle_per_minute, preamble_json, warmup_json "
        "FROM square_meta",
    )
    acts = [
        dict(
            **parse_json(payload),
            **_given(index=index, at=at, kind=kind, actor=_parse(actor), reach=reach, reply=reply),
        )
        for index, at, kind, actor, _, reach, reply, payload in session.scan(
            "SELECT * FROM activities ORDER BY act_index"
        )
    ]
    observations: dict[str, dict[str, object]] = {}
    for owner, index, at in session.scan("SELECT * FROM receipts"):
        observations.setdefault(parse_json(owner), {})[f"act/{index}"] = {"state": "seen", "at": at}
    leases = {
        parse_json(owner): _given(leaseId=_parse(id), heartbeatAt=beat, expiresAt=end, filter=_parse(only))
        for owner, id, beat, end, only in session.scan("SELECT * FROM catch_leases")
    }
    routes = [
        dict(**parse_json(payload), sessionId=parse_json(session_id), kind=kind, updatedAt=at)
        for _, _, session_id, kind, at, payload in session.scan("SELECT * FROM routes ORDER BY position")
    ]
    return revision, {
        "hardCap": cap,
        **_given(throttlePerMinute=throttle),
        "preamble": parse_json(preamble),
        "warmup": parse_json(warmup),
        "acts": acts,
        "routes": routes,
        "runtime": {"nextActIndex": next_index, "observations": observations, "leases": leases},
    }


def _only_row(session: Session, query: str) -> tuple[Any, ...]:
    rows = session.execute(query)
    if len(rows) != 1:
        raise ValueError("its head row is missing")
    return rows[0]


def _parse(text: str | None) -> Any:
    return None if text is None else parse_json(text)


def _given(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}


def _shapes(statements: Iterable[str]) -> set[str]:
    return {re.sub(r"\s+", "", statement).lower() for statement in statements} - {""}


def _refusal(location: str, why: str) -> SquareError:
    return invalid(f"{location} cannot be migrated, and was not changed: {why}", reason="unsupported_file")
