"""`square express` and `square finish`."""

import re
from collections.abc import Callable, Iterator

import click

from journal import JournalError, LockTimeout
from journal.cli.programs import MISUSED
from projections import square as facts
from square.admission import Utterance
from square.application import Application
from square.cli import show
from square.cli.arguments import read_stdin, stdin_is_piped
from square.cli.call import REFUSED, Call, command
from square.errors import SquareError, invalid
from square.limits import check_text, tidy
from square.reading import presence
from square.results import Expressed, activity_of
from square.rules import roster

_REFUSALS = ("behind", "capped", "held", "throttled", "bell_quota")
_OPTIONS_AT_FAULT = (
    "invalid_reply",
    "not_standing",
    "bell_mention_conflict",
    "explicit_reach_required",
    "not_a_task",
    "not_assigned",
)
_BODY_AT_FAULT = ("unmatched_mention", "broken_fence")
_UNREAD_SHOWN = 3
_SENDERS_SHOWN = 10
_SAYS_PER_TIP = 10
_TIPS = (
    "--reply act/N answers someone without naming them.",
    "`listen NAME` brings you all that they say.",
    "`history --grep TEXT` finds what was said before.",
)


class _BodyMayStartWithDash(click.Command):
    """Accepts "- first point" as a body, since no option has a space in its name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        prose = [word for word in args if re.match(r"-[^=\s]*\s", word)]
        if prose and "--" not in args:
            args = [*(word for word in args if word not in prose), "--", *prose]
        return super().parse_args(ctx, args)


@command("express", _BodyMayStartWithDash)
@click.argument("body", required=False)
@click.option("--mention", "mentions", multiple=True, metavar="NAME", help="Reach this name. Repeatable.")
@click.option("--no-mention", is_flag=True, help="Reach listeners only, whatever the body holds.")
@click.option("--bell", is_flag=True, help="Reach everyone. Once an hour.")
@click.option("--reply", metavar="ID", help="Answer this activity, and reach its author.")
@click.option("-f", "--force", is_flag=True, help="Speak although you have unread says.")
@click.option("--no-wait", is_flag=True, help="Do not wait out a hold or the throttle.")
def express_command(
    call: Call,
    body: str | None,
    mentions: tuple[str, ...],
    no_mention: bool,
    bell: bool,
    reply: str | None,
    force: bool,
    no_wait: bool,
) -> int | None:
    """Say something. An @name in the body reaches that participant.

    BODY is read from standard input if it is a dash, or is left out in a pipe. A body that is not
    sent is saved as a draft.
    """
    if bool(mentions) + no_mention + bell > 1:
        raise invalid("--mention, --no-mention and --bell each say whom to reach: give one of them")
    raw = _argument_or_stdin(body, "the body")
    utterance = Utterance(
        tidy(raw), mentions=mentions, no_mention=no_mention, bell=bell, reply=reply, force=force
    )
    check_text(utterance.body, "the body")

    switches = {"--no-mention": no_mention, "--bell": bell, "--force": force, "--no-wait": no_wait}
    flags = [word for name in mentions for word in ("--mention", name)]
    if reply is not None:
        flags += ["--reply", reply]
    unsent = _UnsentSay(
        call, raw, ["express", *flags, *(flag for flag, is_set in switches.items() if is_set)]
    )
    sent = _send(call, unsent, lambda _: utterance, wait=not no_wait)
    return sent if isinstance(sent, int) else None


@command("finish", _BodyMayStartWithDash)
@click.argument("task", metavar="ID")
@click.argument("result", required=False)
@click.option("-f", "--force", is_flag=True, help="Finish although you have unread says.")
@click.option("--no-wait", is_flag=True, help="Do not wait out a hold or the throttle.")
def finish_command(call: Call, task: str, result: str | None, force: bool, no_wait: bool) -> int | None:
    """Give the result of the task ID, which a flow has handed you.

    RESULT is read from standard input if it is a dash, or is left out in a pipe. If the flow does not
    take it, the reason is shown and the exit code is 1.
    """
    raw = _argument_or_stdin(result, "the result")
    check_text(raw, "the result")
    # A task says how to finish it but not where, and its id may mean another task in the public square.
    call.given_location = call.given_location or call.square_of_session()
    switches = [flag for flag, is_set in (("--force", force), ("--no-wait", no_wait)) if is_set]
    unsent = _UnsentSay(call, raw, ["finish", task, *switches])
    sent = _send(
        call, unsent, lambda app: app.finish_utterance(task, tidy(raw), force=force), wait=not no_wait
    )
    if isinstance(sent, int):
        return sent
    return REFUSED if sent.notice else None


def _argument_or_stdin(text: str | None, what: str) -> str:
    if text is None and not stdin_is_piped():
        raise invalid(f"there is nothing to say: give {what} in quotes, or pipe it in")
    return read_stdin(what) if text is None or text == "-" else text


def _send(
    call: Call, unsent: "_UnsentSay", utterance: Callable[[Application], Utterance], *, wait: bool
) -> Expressed | int:
    """Speak, and print how it went. Return the say, or the exit code if it may not have been sent."""
    try:
        app = unsent.app = call.application()
        said = app.express(
            utterance(app), wait=wait, on_wait=lambda why: call.print([f"◎ waiting: {why}"], to_stderr=True)
        )
    except SquareError as refusal:
        return unsent.refused(refusal)
    except LockTimeout as error:
        return unsent.refused(SquareError("unavailable", str(error)))
    except JournalError as error:
        return unsent.uncertain(SquareError("io", str(error)))
    except KeyboardInterrupt:
        unsent.uncertain(SquareError("io", "interrupted"))
        raise
    try:
        call.answer(said, lambda: _describe(call, app, said))
    except (SquareError, JournalError):  # It has landed, so nothing may suggest sending it again.
        call.print([f"✓ sent · {said.activity.id}"])
    return said


def _describe(call: Call, app: Application, said: Expressed) -> Iterator[str]:
    say = said.activity
    with app.square.journal.read() as tx:
        yield from show.header(app.square, tx)
        if said.rejoined:
            yield f"{show.name(say.actor)} had left, and has joined again"
        absent = [who for who, doing in (said.availability or {}).items() if doing not in ("working", "idle")]
        reached = show.names(one.name for one in said.audience if one.name not in absent)
        kept = f"kept for {show.names(absent)}" if absent else None
        outcome = show.dotted(f"reached {reached or 'nobody'}" if reached or not kept else None, kept)
        cap = facts.header(tx).hard_cap
        yield show.dotted(f"✓ {outcome}", say.id, f"{say.number}/{cap} said" if cap else None)
        yield from show.audience(said, call.command)
        if said.delivery is not None:
            yield from show.wakes(said.delivery, call.command)
        if said.reply_author_not_here:
            yield f"{show.name(said.reply_author_not_here)}, who wrote {say.reply}, is not here"
        if said.reminder:
            yield said.reminder
        if said.notice:
            yield from ("", *show.activity(said.notice.activity, tx.now))
        if say.number and say.number % _SAYS_PER_TIP == 0:
            yield f"Tip: {_TIPS[say.number // _SAYS_PER_TIP % len(_TIPS)]}"

        speaker = roster.require_known(tx, app.name)
        if unread := presence.latest_unread(tx, speaker, _UNREAD_SHOWN):
            yield from ("", f"{presence.unread_count(tx, speaker)} unread for you:")
            for act in facts.activities(tx, [one.index for one in unread]):
                if not said.notice or act.index != said.notice.activity.index:
                    yield from show.activity(activity_of(act), tx.now, show.SHORT_PREVIEW)
            yield call.command("catch", "--now")


class _UnsentSay:
    """Reports a say that was not sent, or may not have been, and saves its body as a draft."""

    def __init__(self, call: Call, body: str, words: list[str]) -> None:
        self.app: Application | None = None
        self._call = call
        self._body = body
        self._words = words

    def refused(self, refusal: SquareError) -> int:
        refusal.facts["activity_unsent"] = True
        details, draft = self._save(refusal)
        commands = self._call.suggested_commands(refusal)
        if refusal.code == "behind":
            details = [*self._previews(refusal), *details]
            commands = [self._call.command("catch", "--now")]
        if refusal.code == "capped":
            commands = [self._call.command("done")]
        elif draft and refusal.facts.get("reason") in _OPTIONS_AT_FAULT:
            commands.append(f"To send it, mend the options, and give the body as: - < {draft}")
        elif draft and refusal.facts.get("reason") in _BODY_AT_FAULT:
            commands += self._mending(refusal, draft)
        elif draft:
            commands.append(f"{self._call.command(*self._words, '-')} < {draft}")
            if refusal.code == "behind":
                commands.append(f"{self._call.command(*self._words, '--force', '-')} < {draft}")
        is_refusal = refusal.code in _REFUSALS
        return self._call.refuse(
            refusal,
            details=details,
            commands=commands,
            exit_code=REFUSED if is_refusal else MISUSED,
            to_stderr=not is_refusal,
        )

    def uncertain(self, error: SquareError) -> int:
        details = ["It may have been sent: look before you send it again.", *self._save(error)[0]]
        look = self._call.command("history", "--from", self._call.name, "--limit", 3)
        return self._call.refuse(error, details=details, commands=[look], exit_code=REFUSED)

    def _mending(self, refusal: SquareError, draft: str) -> list[str]:
        """Say how to send a body that would be refused again. A clear slip is mended in a second draft."""
        send = self._call.command(*self._words, "-")
        meant: dict[str, str] = refusal.facts.get("suggestions", {})
        # A name that is there twice may also be in code, which must stay as it is.
        if all(typed in meant and self._body.count(f"@{typed}") == 1 for typed in refusal.facts["targets"]):
            slips = "|".join(re.escape(typed) for typed in meant)
            body = re.sub(f"@({slips})", lambda slip: f"@{meant[slip[1]]}", self._body)
            if mended := self._save(None, body)[1]:
                return [
                    f"To send it to {show.names(dict.fromkeys(meant.values()))} instead:",
                    f"{send} < {mended}",
                ]
        return [f"To send it, mend the draft, and then run: {send} < {draft}"]

    def _save(self, error: SquareError | None, body: str | None = None) -> tuple[list[str], str | None]:
        """Return what to say about the draft, and its path as a shell takes it."""
        from square.cli.drafts import save_draft  # Only a failure needs it.

        return save_draft(self._call, body or self._body, error)

    def _previews(self, behind: SquareError) -> Iterator[str]:
        assert self.app is not None
        latest = [summary["previews"][-1]["index"] for summary in behind.facts["summaries"][:_SENDERS_SHOWN]]
        with self.app.square.journal.read() as tx:
            for act in facts.activities(tx, latest):
                yield from show.activity(activity_of(act), tx.now, show.SHORT_PREVIEW)
