"""`questions` and `answer`: print what runs ask of a person, and reply."""

import click
import msgspec

from flowkit.cli import display
from flowkit.cli.arguments import answer_of
from flowkit.cli.invocation import Invocation, by_option, limit_option, subcommand
from flowkit.errors import Refused
from flowkit.runs import questions
from flowkit.runs.questions import Question
from journal import Transaction
from journal.cli.commands import say, say_json
from projections.flows import runs

_EXPECTED = {"ask": "text", "confirm": "yes or no", "select": "an option or its number", "json": "JSON"}


@subcommand("questions")
@click.argument("id", metavar="[RUN]", required=False)
@limit_option
def questions_command(invocation: Invocation, id: str | None, limit: int) -> None:
    """List the open questions, oldest first.

    With a RUN, only its own and those of its descendants.
    """
    with invocation.read() as tx:
        found = questions.listed(tx, run=id, limit=limit + 1)
    if invocation.as_json:
        say_json(found[:limit])
        return
    for number, question in enumerate(found[:limit]):
        if number:
            click.echo()
        _show_question(invocation, question)
    if len(found) > limit:
        say("there are more: raise --limit, or name a run")
    if not found:
        say("no open questions")


@subcommand("answer")
@click.argument("token")
@click.argument("given", metavar="ANSWER")
@by_option
def answer_command(invocation: Invocation, token: str, given: str, by: str) -> None:
    """Answer a question.

    ANSWER is yes or no, an option or its number, text, or JSON, as the question needs. @FILE reads it
    from a file, and - from standard input. One that does not fit is refused, and uses up no attempt.
    """
    with invocation.open_engine() as engine:
        with engine.journal.read() as tx:
            _refuse_run_id(invocation, tx, token)
        question = engine.question(token)
        answer = answer_of(question, given)
        engine.answer(token, answer, by=by)
        shown = display.brief(msgspec.json.encode(answer))
        invocation.report(engine, question.run, f"answered {shown} to run {question.run!r}", answer=answer)


def _refuse_run_id(invocation: Invocation, tx: Transaction, token: str) -> None:
    # An id would answer whichever question is open by then, which may not be the one that was read.
    if token.isprintable() and runs.find(tx, token):
        command = invocation.suggest("", "questions", [token]).command
        raise Refused(
            "malformed_token", f"the token {token!r} is a run's id: its tokens are shown by {command}"
        )


def _show_question(invocation: Invocation, question: Question) -> None:
    notes = [f"asked {display.moment(question.asked_at)}"]
    if question.deadline is not None:
        notes.append(f"open until {display.moment(question.deadline)}")
    if question.attempt > 1:
        notes.append(f"attempt {question.attempt} of {question.max_attempts}")
    say(f"run {question.run!r} of {question.flow}, {', '.join(notes)}")
    display.show_block(question.prompt)
    for name, shown in (("context", question.context), ("schema", question.schema)):
        if shown is not None:
            say(f"  {name}:")
            display.show_block(
                shown if isinstance(shown, str) else msgspec.json.format(msgspec.json.encode(shown)).decode()
            )
    for number, option in enumerate(question.options or (), 1):
        say(f"  {number}. {option}")
    purpose = f"to answer with {_EXPECTED[question.kind]}"
    display.show_ways([invocation.suggest(purpose, "answer", [question.token, "ANSWER"])])
