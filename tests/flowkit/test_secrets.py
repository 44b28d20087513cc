"""A revealed secret stays out of the journal and the logs, and innocent text is left alone."""

import base64
import functools
import json
import reprlib
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, quote_plus

import pydantic
import pytest
import structlog

from flowkit import Deferred, Engine, Secret, action, ask, done, flow, step, wait_for
from flowkit.errors import InvalidValue, Refused
from flowkit.extending import Suspend
from flowkit.testing import TestEngine
from flowkit.values import masking
from tests.support.running import parked
from tools.harness.bank import Noted
from tools.harness.processes import output_of

KEY = Secret.env("KEY")


@pytest.fixture
def value(monkeypatch):
    """The value of KEY. It is new for each test, because the process remembers what has been revealed."""
    text = "sk-" + "".join(
        f"{digit}{letter}"
        for digit, letter in zip(uuid.uuid4().hex, "G7hJ3kM9nP2qR5sT8uV4wX6y", strict=False)
    )
    monkeypatch.setenv("KEY", text)
    return text


def written(engine):
    with engine.journal.read() as tx:
        return "\n".join(f"{envelope.stream} {envelope.data}" for envelope in tx.envelopes())


def pieces_in(text, secret):
    return [secret[at : at + 6] for at in range(len(secret) - 5) if secret[at : at + 6] in text]


def failure_of(engine, make):
    """Raise an error in a step, and return it as the caller gets it."""

    @action(name=f"failing-{uuid.uuid4()}")
    def failing() -> None:
        raise make()

    with pytest.raises(Exception, match=r"(?s).") as raised:
        engine.run(failing())
    return raised.value


@action
def echo(text: str) -> str:
    return text


def test_a_shared_client_is_masked_after_a_park_in_a_later_run_and_in_another_engine(engine, value):
    client = functools.cache(lambda: f"https://api.invalid/?key={KEY.reveal()}")

    @action
    def call(ok: bool) -> None:
        if client() and not ok:
            raise ConnectionError(f"503 for {client()}")

    @flow
    def resumed() -> None:
        return call(True).then(wait_for("go", bool)).then(call(False))

    handle = engine.start(resumed())
    parked(handle)
    engine.signal(handle.id, "go", True)
    with Engine(":memory:") as other:
        for result in (handle.result, lambda: engine.run(call(False)), lambda: other.run(call(False))):
            with pytest.raises(ConnectionError, match=r"503 for https://api.invalid/\?key=<secret KEY>"):
                result()
        assert pieces_in(written(engine) + written(other), value) == []


def test_a_secret_revealed_in_a_thread_pool_is_masked(virtual, value):
    def make():
        with ThreadPoolExecutor() as pool:
            return KeyError(pool.submit(KEY.reveal).result())

    assert failure_of(virtual, make).args == ("<secret KEY>",)


class Settings(pydantic.BaseModel):
    api_key: str = pydantic.Field(pattern="^pk-")
    region: str


def rejected(**fields):
    with pytest.raises(pydantic.ValidationError) as raised:
        Settings(**fields)
    return raised.value


@pytest.mark.parametrize(
    "make",
    [
        lambda key: rejected(api_key=key),
        lambda key: rejected(a_longer_name=key),
        lambda key: ValueError(reprlib.repr(key)),
        lambda key: ValueError(f"{key[:7]}...{key[-4:]}"),
        lambda key: ValueError(key[:20]),
        lambda key: ValueError(key[10:30]),
        lambda key: ValueError(textwrap.fill(key, 17)),
        lambda key: ValueError("x" * (65_536 - 7) + key),
        lambda key: ValueError({"nested": [key.encode()]}),
    ],
)
def test_a_shortened_secret_is_masked(virtual, value, make):
    error = failure_of(virtual, lambda: make(KEY.reveal()))
    assert isinstance(error, type(make(value)))
    assert pieces_in(written(virtual), value) == []


@pytest.mark.parametrize(
    "spell",
    [
        repr,
        json.dumps,
        quote,
        quote_plus,
        lambda text: repr(text.encode()),
        lambda text: json.dumps(repr(text), ensure_ascii=False),
        *(
            lambda text, user=user: base64.b64encode(f"{user}:{text}".encode()).decode()
            for user in ("", "a", "ab")
        ),
    ],
)
def test_each_spelling_is_masked_in_an_error_and_refused_in_a_result(virtual, monkeypatch, spell):
    monkeypatch.setenv("KEY", f'é/ "\\{uuid.uuid4().hex[:7]}+ü')
    spelled = spell(KEY.reveal())

    @action
    def returns() -> str:
        return spelled

    message = str(failure_of(virtual, lambda: ValueError(spelled)))
    assert "<secret KEY>" in message
    assert len(message.replace("<secret KEY>", "")) <= 8
    with pytest.raises(InvalidValue, match="the secret KEY"):
        virtual.run(returns())


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:{}@db/main",
        "redis://:{}@cache:6379",
        "amqp+ssl://me@example.com:{}@broker/",
        "https://app:a@{}@host/path",
        "mysql://app:a/{}@host/path",
        "postgresql://db/main?password={}&user=app",
    ],
)
def test_a_password_in_a_url_is_masked_in_every_part_of_an_error(virtual, url):
    password = uuid.uuid4().hex
    location = url.format(f"p{password}")

    def make():
        member = OSError(2, "no route", location)
        member.options, member.raw = {"urls": [location], "tries": 3}, location.encode()
        member.add_note(f"while opening {location}.")
        member.__cause__ = ValueError(reprlib.repr(location), rejected(api_key=location).json())
        return ExceptionGroup(location, [member])

    member = failure_of(virtual, make).exceptions[0]
    assert ("***" in member.filename, member.options["tries"]) == (True, 3)
    assert not hasattr(member, "raw")
    assert password[:12] not in written(virtual)


def test_an_error_that_arrives_as_an_argument_is_masked_when_it_is_raised(virtual, value):
    @action
    def throw(error: Exception) -> None:
        raise error

    @action
    async def outer() -> None:
        await throw(ValueError(f"{KEY.reveal()} at ftp://me:hunter2@host"))

    with pytest.raises(ValueError, match=r"<secret KEY> at ftp://me:\*\*\*@host"):
        virtual.run(outer())
    assert pieces_in(written(virtual), value) == []


@pytest.mark.parametrize(
    ("secret", "private", "innocent"),
    [
        ("postgresql://app:{}@db.example.com/main", "{}", "postgresql://app@db.example.com/main..."),
        ("https://api.example.com/v1?key={}", "{}", "https://api.example.com/v1?page=2"),
        ("https://hooks.example.com/services/{}", "{}", "https://hooks.example.com/services/"),
        ('{{"type": "service_account", "private_key": "{}"}}', "{}", '{"type": "service_account"}'),
        ("host=db.example.com user=app password={}", "{}", "host=db.example.com user=app"),
        ("production-{}", "production-{}", "Loading... the production database"),
        ("eyJhbGciOiJIUzI1NiJ9.e30.{}", "{}", "eyJhbGciOiJIUzI1NiJ9.e30.another"),
        (
            "postgresql://postgres:postgres@db/{}",
            "{}",
            "postgres is at http://host:80/@me, git://[::1]:9/a@b",
        ),
        ("830417", "830417", "at 1783041755"),
    ],
)
def test_only_the_private_part_of_a_secret_is_looked_for(
    virtual, monkeypatch, value, secret, private, innocent
):
    @action
    def returns() -> str:
        return innocent

    monkeypatch.setenv("KEY", secret.format(value))
    KEY.reveal()
    assert str(failure_of(virtual, lambda: ValueError(f"{private.format(value)}!"))) == "<secret KEY>!"
    assert str(failure_of(virtual, lambda: ValueError(innocent))) == innocent
    assert virtual.run(returns()) == innocent


@pytest.mark.parametrize(
    "way", ["result", "shortened", "tuple", "flow", "handoff", "event", "event and wait", "context"]
)
def test_no_step_or_flow_records_a_secret_that_was_revealed_outside_it(virtual, value, way):
    held = {"key": KEY.reveal()}.get

    @action(transactional=True)
    def append() -> None:
        step().tx.append("notes", Noted(held("key")))
        if way == "event and wait":
            raise Suspend("later", topic="never")

    @action
    async def returns() -> object:
        if way == "context":
            await ask("Right?", context={"key": held("key")})
        return {"shortened": reprlib.repr(held("key")), "tuple": (held("key"),)}.get(way, held("key"))

    @flow
    def following(text: str) -> str:
        return done("")

    @flow
    def leaking() -> object:
        plans = {"flow": lambda: done(held("key")), "handoff": lambda: following.to(held("key"))}
        return plans.get(way, append if "event" in way else returns)()

    with pytest.raises(InvalidValue, match="secret KEY"):
        virtual.run(leaking())
    assert pieces_in(written(virtual), value) == []


def test_no_caller_records_a_secret(engine, value):
    @flow
    def asking() -> str:
        return ask("Which key?")

    KEY.reveal()
    handle = engine.start(asking())
    parked(handle)
    deferred = Deferred("later", str)
    for attempt in (
        lambda: engine.start(echo(value)),
        lambda: engine.start(echo(""), id=value),
        lambda: engine.schedule("daily", echo(value), cron="0 0 * * *"),
        lambda: engine.signal(handle.id, "go", {"key": value}),
        lambda: engine.send(handle.id, "go", value.encode()),
        lambda: engine.send(handle.id, "go", 1, key=value),
        lambda: engine.answer(engine.questions()[0].token, value),
        lambda: deferred.succeed(engine, deferred.token_for(asking.name, handle.id), value),
    ):
        with pytest.raises((InvalidValue, Refused), match="the secret KEY"):
            attempt()
    deferred.fail(engine, deferred.token_for(asking.name, handle.id), KeyError(value))
    assert pieces_in(written(engine), value) == []


def test_previews_progress_and_logs_are_masked_and_keep_their_form(private_location, value):
    class Quiet(Exception):
        def __repr__(self):
            return "Quiet()"

    def fail_afterwards(journal):
        raise ValueError(value)

    @action(transactional=True)
    def use(text: str) -> int:
        step().after_commit(fail_afterwards)
        return len(text)

    @action
    async def outer() -> int:
        key = KEY.reveal()
        step().emit({key: [key, 1]})
        step().log.info("calling %s", key, headers={"auth": [key], "tries": 2}, error=Quiet(key))
        step().log.error("failed", exc_info=ValueError(key))
        return await use("x" * 104 + key)

    with structlog.testing.capture_logs() as logs, TestEngine(private_location) as engine:
        assert engine.run(outer()) == 104 + len(value)
        text = written(engine)
    assert '{"<secret KEY>":["<secret KEY>",1]}' in text
    assert (logs[0]["headers"], logs[0]["error"]) == ({"auth": ["<secret KEY>"], "tries": 2}, "<secret KEY>")
    assert "after_commit failed" in repr(logs)
    assert pieces_in(text + repr(logs), value) == []


def test_a_run_goes_on_the_same_once_another_has_revealed_what_it_recorded(engine, value):
    @flow
    def inner(text: str) -> str:
        return echo(text)

    @action
    async def waits(text: str) -> list[str]:
        return [await ask(f"Is {text} right?"), await wait_for("go", str), await inner.child(text)]

    handle = engine.start(waits(value))
    parked(handle)
    engine.signal(handle.id, "go", value)
    KEY.reveal()
    engine.answer(engine.questions()[0].token, "yes")
    assert handle.result() == ["yes", value, value]


@pytest.mark.slow
def test_masking_takes_time_in_proportion_to_the_text():
    source = """
        import os, resource, structlog
        from flowkit import Engine, Secret, action, step
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # Anything quadratic takes hours.
        os.environ["KEY"] = "a1" * 500 + "b"

        @action
        def noisy(unit: str) -> None:
            Secret.env("KEY").reveal()
            step().log.info(unit * (300_000 // len(unit)))

        with structlog.testing.capture_logs() as logs, Engine(":memory:") as engine:
            for unit in ("a1", "a1a1a1a1a...", ".", "x://u:", "x://u:/", "://", "?password"):
                engine.run(noisy(unit))
        print(sum("attempt" in entry for entry in logs))
    """
    assert int(output_of(source)) == 7


@pytest.fixture
def pin(monkeypatch):
    """The value of KEY, which this process then forgets, since other tests may hold it by chance."""
    for record in ("_revealed", "_short"):
        monkeypatch.setattr(masking, record, dict(getattr(masking, record, {})), raising=False)
    monkeypatch.setenv("KEY", "73x9")
    return "73x9"


@pytest.mark.parametrize(
    "make",
    [
        KeyError,
        lambda pin: ValueError(f"the PIN {pin} was declined"),
        lambda pin: ValueError(f"wrong:\n{pin}.", {"tried": [pin]}),
        lambda pin: ValueError(pin.encode()),
        lambda pin: ConnectionError(f"https://bank.invalid/?q=pin%20{pin}&card=1"),
        lambda pin: rejected(api_key=pin),
    ],
)
def test_a_short_secret_is_masked_where_it_is_a_word_of_an_error(virtual, pin, make):
    failure_of(virtual, lambda: make(KEY.reveal()))
    assert "<secret KEY>" in written(virtual)
    assert pin not in written(virtual)
    assert base64.b64encode(pin.encode()).decode() not in written(virtual)


def test_a_short_secret_is_masked_in_logs_progress_and_previews(virtual, pin):
    @action
    def check(given: str) -> None:
        step().log.info(f"trying {given}", pin=given)
        step().emit({"pin": given})

    @action
    async def pay() -> None:
        await check(KEY.reveal())

    with structlog.testing.capture_logs() as logs:
        virtual.run(pay())
    assert "trying <secret KEY>" in repr(logs)
    assert pin not in repr(logs) + written(virtual)


@pytest.mark.parametrize(
    "wrap", [str, str.encode, lambda pin: {"card": {"pin": pin}}, lambda pin: ["a", pin.upper().lower()]]
)
def test_a_value_that_has_a_short_secret_as_a_string_is_refused(virtual, pin, wrap):
    @action
    def leak() -> bytes | str | dict | list:
        return wrap(KEY.reveal())

    with pytest.raises(InvalidValue, match="would record the secret KEY"):
        virtual.run(leak())
    handle = virtual.start(flow(lambda: wait_for("go"), name="waits")())
    with pytest.raises(Refused, match="would record the secret KEY"):
        virtual.signal(handle.id, "go", wrap(pin))
    with pytest.raises(InvalidValue, match="would record the secret KEY"):
        virtual.start(echo("a"), labels={"pin": pin})
    assert pin not in written(virtual)


class Declined(Exception):
    def __init__(self, message, status):
        super().__init__(message)
        self.status = status


def test_what_holds_a_short_secret_by_chance_is_kept(virtual, pin, monkeypatch):
    monkeypatch.setenv("KEY", "404")
    innocent = ["room 404", 'a "404" page', "14045", 404, {"404": 1}]

    @action
    def report() -> list:
        KEY.reveal()
        step().emit({"done": 404})
        return innocent

    assert virtual.run(report()) == innocent
    assert '"done":404' in written(virtual)
    error = failure_of(virtual, lambda: Declined("order 14045 of a404", 404))
    assert (str(error), error.status) == ("order 14045 of a404", 404)


def test_a_stream_refuses_a_short_secret_and_not_a_token_that_equals_it(virtual, pin):
    @action
    def talk() -> None:
        revealed = KEY.reveal()
        step().stream("out").write(json.loads(f'"{pin}"'))
        for item in (revealed, {"pins": [revealed]}):
            with pytest.raises(InvalidValue, match="would record the secret KEY"):
                step().stream("out").write(item)

    (handle := virtual.start(talk())).result()
    assert [item.value for item in handle.stream("out")] == [pin]
