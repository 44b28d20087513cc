import json
import re
from pkgutil import resolve_name

from tests.support.sources import sources
from tools.evidence.limits import LIMITS, stated
from tools.harness.processes import output_of

CONSTANTS = {
    "A stream's name": "journal.core.transaction.MAX_STREAM_CHARACTERS",
    "An event": "journal.core.transaction.MAX_EVENT_BYTES",
    "The nesting of an event's field": "journal.core.sizes.MAX_DEPTH",
    "The first line of an export": "journal.transfer.MAX_HEADER_CHARACTERS",
    "Any other line of an export": "journal.transfer.MAX_LINE_CHARACTERS",
    "A value": "flowkit.values.encoding.MAX_VALUE_BYTES",
    "An `Iterable` field of a pydantic model": "flowkit.values.iterables.MAX_ITEMS",
    "The nesting of an argument": "journal.core.sizes.MAX_DEPTH",
    "The nesting of a result": "journal.core.sizes.MAX_DEPTH",
    "The nesting of a signal or a message": "journal.core.sizes.MAX_DEPTH",
    "A constant in a plan, or what a callback reads": "flowkit.definition.references.MAX_CONSTANT_BYTES",
    "A constant that a cached action reads": "flowkit.definition.constants.MAX_CACHED_CONSTANT_BYTES",
    "The nesting of a plan": "flowkit.plan.graph.MAX_GRAPH_DEPTH",
    "A run's id": "flowkit.runs.admission.MAX_ID_CHARACTERS",
    "A run's labels": "flowkit.runs.labelling.MAX_LABELS",
    "A label's name": "flowkit.runs.labelling.MAX_NAME_CHARACTERS",
    "A label's value": "flowkit.runs.labelling.MAX_VALUE_CHARACTERS",
    "The name of a flow or an action": "journal.common.names.MAX_NAME_CHARACTERS",
    "A schedule's name": "flowkit.engine.worker.schedules.MAX_NAME_CHARACTERS",
    "The times of one backfill": "flowkit.runs.backfills.MAX_BACKFILL_TIMES",
    "The body of an HTTP response": "flowkit.workspace.http.body.MAX_RESPONSE_BYTES",
    "A report of progress": "flowkit.engine.steps.context.MAX_PROGRESS_BYTES",
    "A propagated context variable": "flowkit.definition.variables.MAX_VARIABLE_BYTES",
    "An item of a stream": "flowkit.engine.steps.streams.MAX_ITEM_BYTES",
    "The uncommitted items of an attempt": "flowkit.engine.steps.streams.MAX_UNCOMMITTED_BYTES",
    "The headers that one `Instrumentation` gives a run": (
        "flowkit.engine.observing.observers.MAX_HEADER_BYTES"
    ),
    "The reports that wait for one observer": "flowkit.engine.observing.thread.MAX_BACKLOG",
    "The starts in a rate": "flowkit.definition.limit.MAX_RATE_STARTS",
    "A run's priority": "projections.flows.runs.MAX_PRIORITY",
    "A capability's resource": "flowkit.authority.capabilities.MAX_RESOURCE_LENGTH",
    "A token": "flowkit.runs.tokens.MAX_TOKEN_CHARACTERS",
    "A count, such as a concurrency": "flowkit.values.numbers.MAX_SAFE_INTEGER",
    "The timers that a `TestEngine` skips for one result": "flowkit.engine.simulation.MAX_JUMPS",
    "The imports of a step's process": "flowkit.engine.steps.in_process.MAX_LOAD_SECONDS",
    "The wait of a database's action for SQLite's write lock": (
        "flowkit.integrations.sqlalchemy_steps.MAX_LOCK_WAIT_SECONDS"
    ),
    "A question's prompt": "flowkit.values.answers.MAX_PROMPT_BYTES",
    "A question's name": "flowkit.values.answers.MAX_NAME_BYTES",
    "A question's attempts": "flowkit.values.answers.MAX_ATTEMPTS",
    "The options of a question": "flowkit.values.answers.MAX_OPTIONS",
    "An option": "flowkit.values.answers.MAX_OPTION_BYTES",
    "An answer, a context or a schema": "flowkit.values.answers.MAX_BYTES",
    "The values in it": "flowkit.values.answers.MAX_VALUES",
    "Its nesting": "flowkit.values.answers.MAX_DEPTH",
    "A string in it": "flowkit.values.answers.MAX_STRING_BYTES",
    "A key in it": "flowkit.values.answers.MAX_KEY_BYTES",
    "The subschemas of a schema": "flowkit.values.answers.MAX_SUBSCHEMAS",
    "The nesting of subschemas": "flowkit.values.answers.MAX_SCHEMA_DEPTH",
    "A body, a context or a hold's reason": "square.limits.MAX_BODY_BYTES",
    "A participant's name": "square.limits.MAX_NAME_CHARACTERS",
    "The mentions in a say": "square.limits.MAX_MENTIONS",
    "The names that one participant listens to": "square.limits.MAX_LISTENS",
    "A task that a flow hands out": "flowkit.values.answers.MAX_PROMPT_BYTES",
    "A page of a catch or a command": "square.limits.MAX_PAGE",
    "A search pattern": "square.reading.search.MAX_PATTERN_CHARACTERS",
    "The `--depth` of `square list`": "square.cli.status._MAX_DEPTH",
    "An agent host's input to a hook": "square.hosts.hook_events._MAX_INPUT_BYTES",
    "A form": "journal_tools.ui.guard.MAX_FORM_BYTES",
    "The name that signs a change": "journal_tools.ui.visits.MAX_NAME_CHARACTERS",
    "A step's recorded input": "flowkit.engine.previews.PREVIEW_BYTES",
    "The files that a step is recorded to have changed": (
        "flowkit.engine.steps.workspace.MAX_CHANGES_RECORDED"
    ),
    "The message or traceback of a recorded error": "flowkit.values.failures.MAX_TEXT_CHARACTERS",
    "An attribute of it, which is dropped if larger": "flowkit.values.failures.MAX_ATTRIBUTE_BYTES",
    "Its chain of causes": "flowkit.values.failures.MAX_CHAIN",
    "The members of an exception group": "flowkit.values.failures.MAX_MEMBERS",
    "The reason that an answer was sent back": "flowkit.values.answers.MAX_SHOWN_CHARS",
    "All those reasons, in the error of a failed question": "flowkit.values.answers.MAX_RETAINED_CHARS",
    "The problems that the doctor lists for the log, and for each table": "projections.verify.MAX_PROBLEMS",
    "The files and folders that `square list` looks at": "square.reading.listing.MAX_ENTRIES",
    "A value or a body on a console page": "journal_tools.ui.rendering.MAX_SHOWN_CHARACTERS",
    "The nodes in the console's picture of a plan": "journal_tools.ui.picture.MAX_BOXES",
}
"""The constant behind each row of the page that has one."""

INTERNAL = {
    "journal.core.envelope.MAX_INTEGER",
    "flowkit.definition.fingerprints.MAX_EARLIER_DIGESTS",
    "flowkit.plan.first_release.MAX_GUESSES",
    "flowkit.plan.first_release.MAX_WRONG_GUESSES",
    "flowkit.plan.first_release.MAX_PLANS",
    "square.reading.search._MAX_UNROLLED",
    "projections.square.model.MAX_INDEX",
    "flowkit.fault.MAX_CAUSES",
}
"""Bounds that no user could plan for, so the page gives no number for them."""


def test_the_page_states_each_limit_as_the_code_has_it():
    numbers = stated()
    defined = {what: resolve_name(":".join(constant.rsplit(".", 1))) for what, constant in CONSTANTS.items()}
    assert {what: numbers.get(what) for what in CONSTANTS} == defined


def test_the_page_leaves_out_no_limit_of_the_code():
    defined = {
        f"{module}.{name}"
        for module, source in sources()
        for name in re.findall(r"^MAX_\w+", source, re.MULTILINE)
    }
    assert len(defined) > 40
    assert defined - {*CONSTANTS.values(), *INTERNAL} == set()


def test_input_at_each_limit_is_taken_and_past_it_refused_in_little_memory_and_time():
    source = """
        import json, resource
        from tools.evidence.limits import try_limits
        from tools.evidence.tally import Tally
        resource.setrlimit(resource.RLIMIT_CPU, (40, 40))  # Anything quadratic in the far sizes takes hours.
        try_limits(tally := Tally(), quickly=True)
        print(json.dumps([tally.broken, tally.faults]))
    """
    broken, tried = json.loads(output_of(source))
    assert broken == []
    assert tried > 2 * len(LIMITS)
