"""`square history`, `square thread` and `square stream`."""

from collections.abc import Iterator
from typing import Any, Literal

import click
import msgspec

from journal import Transaction
from journal.cli.programs import MISUSED
from journal.common.terminal import counted, one_line
from projections import square as facts
from square.cli import show
from square.cli.arguments import comma_list, parse_time
from square.cli.call import Call, command
from square.errors import SquareError, invalid
from square.limits import DEFAULT_PAGE, MAX_PAGE, check_count
from square.reading import presence
from square.reading.history import HistoryPage, Query, history
from square.reading.search import Search
from square.reading.stream import ActivityStream
from square.reading.threads import thread
from square.results import Activity

_SNIPPET_LEAD = 40
_FORMAT_FIELDS = {"actor": "author", "at": "ts"} | {
    field: field for field in ("id", "author", "ts", "kind", "body", "number", "reply")
}


@command("history")
@click.option("--limit", type=int, help="At most so many: 10 by default, up to 100.")
@click.option("--before", metavar="ID", help="The last ones before this activity.")
@click.option("--after", metavar="ID", help="The first ones after this activity.")
@click.option("--since", metavar="TIME", help="Only after this time: -2h, or a date.")
@click.option("--from", "senders", multiple=True, metavar="A,B", help="Only what these names did.")
@click.option("--mention", metavar="NAME", help="Only says that reached this name.")
@click.option("--at", multiple=True, metavar="ID,ID", help="Only these activities.")
@click.option("-A", "later", type=int, metavar="N", help="With --at, also N after each.")
@click.option("-B", "earlier", type=int, metavar="N", help="With --at, also N before each.")
@click.option("-C", "around", type=int, metavar="N", help="With --at, also N on both sides of each.")
@click.option("--grep", metavar="RE", help="Search for a regular expression, ignoring case.")
@click.option("--fixed", metavar="TEXT", help="Search for plain text, ignoring case.")
@click.option("--order", type=click.Choice(["asc", "desc"]), default="asc", help="The order of the page.")
@click.option("--no-truncate", is_flag=True, help="Show whole bodies.")
@click.option("--format", multiple=True, metavar="F,G", help="Columns: id author ts kind body number reply.")
def history_command(
    call: Call,
    limit: int | None,
    before: str | None,
    after: str | None,
    since: str | None,
    senders: tuple[str, ...],
    mention: str | None,
    at: tuple[str, ...],
    later: int | None,
    earlier: int | None,
    around: int | None,
    grep: str | None,
    fixed: str | None,
    order: Literal["asc", "desc"],
    no_truncate: bool,
    format: tuple[str, ...],
) -> None:
    """Read back. Every body is shown to anyone, and nothing is marked as seen."""
    if limit is not None:
        check_count(limit, "--limit", most=MAX_PAGE)
    if "" in (grep, fixed):
        raise invalid("the search is empty: give it a text, or leave it out")
    if not at and (later, earlier, around) != (None, None, None):
        raise invalid("-A, -B and -C add neighbours to --at: give --at ID too")
    columns = comma_list(format, "--format")
    square = call.square()
    with square.journal.read() as tx:
        query = Query(
            limit or (MAX_PAGE if at else DEFAULT_PAGE),
            order,
            before,
            after,
            comma_list(senders, "--from"),
            mention,
            grep,
            fixed,
            since=None if since is None else parse_time(since, tx.now),
            at=comma_list(at, "--at"),
            context_before=(around or 0) if earlier is None else earlier,
            context_after=(around or 0) if later is None else later,
        )
        as_text = not call.wants_json and columns is None
        page = history(tx, query, count_matches=as_text)
        if at and limit is None and page.has_more:
            raise invalid(f"that is over {MAX_PAGE} activities: ask for less context, or page with --limit")
        lines = [*show.header(square, tx), *_describe(call, tx, query, page, no_truncate)] if as_text else []
    if as_text:
        call.print(lines)
        return
    for activity in page.activities:
        if call.wants_json:
            call.print_json(_record(activity))
        else:
            call.print(["\t".join(_cell(_record(activity), column) for column in columns or ())])


def _describe(
    call: Call, tx: Transaction, query: Query, page: HistoryPage, no_truncate: bool
) -> Iterator[str]:
    search = Search.of(query.grep, query.fixed)
    whole = no_truncate or len(page.activities) == 1
    if search is not None:
        yield f"{len(page.activities)} of {counted(page.matches or 0, 'match', 'matches')}"
        for one in page.activities:
            yield show.dotted(one.id, show.name(one.actor), show.timestamp(one.at))
            yield from show.indented((one.body or "") if whole else _snippet(one.body or "", search))
    elif not page.activities:
        in_future = query.since is not None and query.since > tx.now
        hint = ": --since is in the future, and the past takes a minus" if in_future else ""
        yield f"○ nothing here{hint}"
    else:
        yield from _timeline(call, tx, page, width=None if whole else show.BODY_PREVIEW, raw=bool(query.at))
    if page.has_more:
        yield from ("", "Earlier:" if query.after is None else "Later:", _next_page(call, query, page))


def _timeline(
    call: Call, tx: Transaction, page: HistoryPage, *, width: int | None, raw: bool
) -> Iterator[str]:
    got_as_far_as: dict[int, list[str]] = {}
    for fact in facts.roster(tx):
        got_as_far_as.setdefault(presence.last_witnessed(tx, fact), []).append(fact.name)
    for one in page.activities:
        if raw or one.kind not in ("listen", "ignore", "read"):
            yield from show.activity(one, tx.now, width)
        if others := [name for name in got_as_far_as.get(one.index, ()) if name != one.actor]:
            yield f"↳ {show.names(others)} got this far"
    if cut := [one.id for one in page.activities if width and len(one.body or "") > width]:
        yield from ("", "In full:", call.command("history", "--at", ",".join(cut), "--no-truncate"))


def _snippet(body: str, search: Search) -> str:
    start = max(0, (search.find(body) or 0) - _SNIPPET_LEAD) if len(body) > show.LINE_WIDTH else 0
    end = start + show.LINE_WIDTH
    return ("…" if start else "") + " ".join(body[start:end].split()) + ("…" if end < len(body) else "")


def _next_page(call: Call, query: Query, page: HistoryPage) -> str:
    """Return the command as it was typed, moved on by a page."""
    context = click.get_current_context()
    edge = (min if query.after is None else max)(page.activities, key=lambda one: one.index)
    given = context.params | {"before" if query.after is None else "after": edge.id}
    words: list[object] = []
    for option in context.command.params:
        value = given.get(option.name or "")
        if value is True:
            words.append(option.opts[0])
        elif value is not None and value is not False and value != option.default:
            for item in value if isinstance(value, tuple) else [value]:
                words += [option.opts[0], item]
    return call.command("history", *words)


def _record(one: Activity) -> dict[str, Any]:
    return {
        "id": one.id,
        "index": one.index,
        "kind": one.kind,
        "author": one.actor,
        "at": one.at,
        "ts": show.timestamp(one.at),
        "body": one.body or "",
        "number": one.number,
        "mentions": one.mentions,
        "reach": one.reach,
        "reply": one.reply,
    }


def _cell(record: dict[str, Any], column: str) -> str:
    value = record.get(_FORMAT_FIELDS.get(column, ""))
    return "" if value is None else one_line(" ".join(str(value).split()))


@command("thread")
@click.argument("id")
@click.option("--limit", type=int, default=MAX_PAGE, help="At most so many: up to 100, which is the default.")
@click.option("--after", metavar="ID", help="The first ones after this activity.")
def thread_command(call: Call, id: str, limit: int, after: str | None) -> None:
    """Show a say with its replies, in full. ID is any of them. Nothing is marked as seen."""
    check_count(limit, "--limit", most=MAX_PAGE)
    square = call.square()
    with square.journal.read() as tx:
        page = thread(tx, id, after=after, limit=limit)
        lines = show.header(square, tx) + [
            line for one in page.activities for line in show.activity(one, tx.now)
        ]
    if page.has_more:
        lines += [
            "",
            "Later:",
            call.command("thread", id, "--limit", limit, "--after", page.activities[-1].id),
        ]
    call.answer({"activities": page.activities, "hasMore": page.has_more}, lambda: lines)


@command("stream")
@click.option("--ndjson", is_flag=True, help="One JSON object a line. This or --json is required.")
@click.option("--for", "recipient", metavar="NAME", help="Only says that reach this name, with their route.")
@click.option("--last", type=int, help="Start so many back: 10 by default, from 0 to 100.")
@click.option("--after", metavar="ID", help="Start after this activity.")
def stream_command(
    call: Call, ndjson: bool, recipient: str | None, last: int | None, after: str | None
) -> int | None:
    """Follow the square until interrupted. Nothing is marked as seen."""
    if not (ndjson or call.wants_json):
        raise invalid("stream writes JSON lines: add --ndjson")
    if last is not None and after is not None:
        raise invalid("--last and --after both say where to start: give one of them")
    try:
        journal = call.square().journal
    except SquareError as refusal:
        return call.refuse(refusal, exit_code=MISUSED)
    last = DEFAULT_PAGE if last is None and after is None else last or 0
    for act, route in ActivityStream(journal, recipient=recipient, last=last, after=after):
        fields = msgspec.structs.asdict(act) | {"ordinal": None, "route": route}
        present = {field: value for field, value in fields.items() if value is not None}
        call.print_json({"seq": act.index, "square": journal.location, **present})
    return None
