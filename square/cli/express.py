"""`square express`."""

import re
from collections.abc import Iterator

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
_OPTIONS_AT_FAULT = ("invalid_reply", "not_standing", "bell_mention_conflict", "explicit_reach_required")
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
    if body is None and not stdin_is_piped():
        raise invalid("there is nothing to say: give the body in quotes, or pipe it in")
    raw = read_stdin("the body") if body is None or body == "-" else body
    utterance = Utterance(
        tidy(raw), mentions=mentions, no_mention=no_mention, bell=bell, reply=reply, force=force
    )
    check_text(utterance.body, "the body")

    switches = {"--no-mention": no_mention, "--bell": bell, "--force": force, "--no-wait": no_wait}
    flags = [word for name in mentions for word in ("--mention", name)]
    if reply is not None:
        flags += ["--reply", reply]
    unsent = _UnsentSay(call, raw, flags + [flag for flag, is_set in switches.items() if is_set])
    try:
        app = unsent.app = call.application()
        said = app.express(
            utterance, wait=not no_wait, on_wait=lambda why: call.print([f"◎ waiting: {why}"], to_stderr=True)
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
    return None


def _describe(call: Call, app: Application, said: Expressed) -> Iterator[str]:
    say = said.activity
    with app.square.journal.read() as tx:
        yield from show.header(app.square, tx)
        if said.rejoined:
            yield f"{show.name(say.actor)} had left, and has joined again"
        reached = show.names(recipient.name for recipient in said.audience) or "nobody"
        cap = facts.header(tx).hard_cap
        yield show.dotted(f"✓ reached {reached}", say.id, f"{say.number}/{cap} said" if cap else None)
        if said.delivery is not None:
            yield from show.wakes(said.delivery, call.command)
        if said.reply_author_not_here:
            yield f"{show.name(said.reply_author_not_here)}, who wrote {say.reply}, is not here"
        if say.number and say.number % _SAYS_PER_TIP == 0:
            yield f"Tip: {_TIPS[say.number // _SAYS_PER_TIP % len(_TIPS)]}"

        speaker = roster.require_known(tx, app.name)
        if unread := presence.latest_unread(tx, speaker, _UNREAD_SHOWN):
            yield from ("", f"{presence.unread_count(tx, speaker)} unread for you:")
            for act in facts.activities(tx, [one.index for one in unread]):
                yield from show.activity(activity_of(act), tx.now, show.SHORT_PREVIEW)
            yield call.command("catch", "--now")


class _UnsentSay:
    """Reports a say that was not sent, or may not have been, and saves its body as a draft."""

    def __init__(self, call: Call, body: str, flags: list[str]) -> None:
        self.app: Application | None = None
        self._call = call
        self._body = body
        self._flags = flags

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
        elif draft:
            commands.append(f"{self._call.command('express', *self._flags, '-')} < {draft}")
            if refusal.code == "behind":
                commands.append(f"{self._call.command('express', *self._flags, '--force', '-')} < {draft}")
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

    def _save(self, error: SquareError) -> tuple[list[str], str | None]:
        """Return what to say about the draft, and its path as a shell takes it."""
        from square.cli.drafts import save_draft  # Only a failure needs it.

        return save_draft(self._call, self._body, error)

    def _previews(self, behind: SquareError) -> Iterator[str]:
        assert self.app is not None
        latest = [summary["previews"][-1]["index"] for summary in behind.facts["summaries"][:_SENDERS_SHOWN]]
        with self.app.square.journal.read() as tx:
            for act in facts.activities(tx, latest):
                yield from show.activity(activity_of(act), tx.now, show.SHORT_PREVIEW)
