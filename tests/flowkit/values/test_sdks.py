"""What the OpenAI and Anthropic SDKs return and raise passes through a run as it comes."""

import json
import os
import urllib.request
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import anthropic
import httpx
import openai
import pydantic
import pytest
from anthropic.types import Message, MessageParam, ParsedMessage
from openai.types.chat import (
    ChatCompletion,
    ChatCompletionMessage,
    ChatCompletionMessageParam,
    ParsedChatCompletion,
)
from openai.types.responses import ParsedResponse, Response, ResponseInputParam

from flowkit import action
from tests.support.model_server import model_server
from tests.support.round_trips import as_seen, caught_in
from tools.harness.processes import output_of

HELLO = [{"role": "user", "content": "hello"}]
ASK = {"model": "m", "messages": HELLO}


class Trip(pydantic.BaseModel):
    city: str
    nights: int


@pytest.fixture(scope="module")
def sdk():
    with model_server() as (url, requests):
        with patch.dict(os.environ, clear=True):
            options = {"api_key": "made-up", "base_url": url, "max_retries": 0, "timeout": 20}
            gpt, claude = openai.OpenAI(**options), anthropic.Anthropic(**options)
        with gpt, claude:
            yield SimpleNamespace(
                url=url,
                requests=requests,
                chat=gpt.chat.completions,
                responses=gpt.responses,
                messages=claude.messages,
            )


def streamed_completion(sdk):
    with sdk.chat.stream(**ASK) as stream:
        return stream.get_final_completion()


def streamed_message(sdk):
    with sdk.messages.stream(**ASK, max_tokens=9) as stream:
        return stream.get_final_message()


def parsed_completion(sdk):
    return sdk.chat.parse(**ASK, response_format=Trip, tools=[openai.pydantic_function_tool(Trip)])


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (ChatCompletion, lambda sdk: sdk.chat.create(**ASK)),
        (ChatCompletion, lambda sdk: sdk.chat.create(model="newer", messages=HELLO)),
        (ChatCompletion, streamed_completion),
        (ChatCompletion, parsed_completion),
        (ParsedChatCompletion[Trip], parsed_completion),
        (ParsedChatCompletion[Trip] | None, parsed_completion),
        (Response, lambda sdk: sdk.responses.create(model="m", input="hello")),
        (ParsedResponse[Trip], lambda sdk: sdk.responses.parse(model="m", input="hi", text_format=Trip)),
        (Message, lambda sdk: sdk.messages.create(**ASK, max_tokens=9)),
        (Message, lambda sdk: sdk.messages.create(model="newer", messages=HELLO, max_tokens=9)),
        (Message, streamed_message),
        (ParsedMessage[Trip], lambda sdk: sdk.messages.parse(**ASK, max_tokens=9, output_format=Trip)),
    ],
)
@pytest.mark.slow
def test_a_result_is_kept_as_it_came(sdk, kind, call):
    result = call(sdk)
    for seen in as_seen(kind, result):
        assert seen == result
        assert seen.to_dict(warnings=False) == result.to_dict(warnings=False)
        assert getattr(seen, "_request_id", None) == getattr(result, "_request_id", None)


@pytest.mark.slow
def test_another_process_reads_a_parsed_result(sdk, open_engine, location):
    @action(name="plan")
    def plan() -> ParsedChatCompletion[Trip]:
        return parsed_completion(sdk)

    open_engine().run(plan(), id="run")
    source = """
        import sys
        import pydantic
        from openai.types.chat import ParsedChatCompletion
        from flowkit import Action, Engine

        class Trip(pydantic.BaseModel):
            city: str
            nights: int

        plan = Action.declare("plan", success=ParsedChatCompletion[Trip])
        with Engine(sys.argv[1], flows=[plan]) as engine:
            message = engine.handle("run").result().choices[0].message
            print(repr(message.parsed), message.tool_calls[0].function.parsed_arguments.nights)
    """
    assert output_of(source, location) == "Trip(city='Kyoto', nights=2) 2"


@pytest.mark.parametrize(
    "kind",
    [
        list[ChatCompletionMessageParam | ChatCompletionMessage],
        list[ChatCompletionMessageParam],
        list[dict[str, Any] | ChatCompletionMessage],
        list[dict],
        list[Any],
        list,
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # The SDK's own, on sending `parsed`.
def test_openais_messages_may_mix_dicts_and_models(sdk, kind):
    reply = parsed_completion(sdk).choices[0].message
    answer = {"role": "tool", "tool_call_id": "t1", "content": "booked"}
    messages = [
        *HELLO,
        reply,
        answer,
        sdk.chat.create(**ASK).choices[0].message.model_dump(exclude_none=True),
    ]
    assert_sent_alike(sdk, kind, messages, lambda messages: sdk.chat.create(model="m", messages=messages))


@pytest.mark.parametrize("kind", [ResponseInputParam, list[Any]])
def test_the_output_of_a_response_may_be_its_next_input(sdk, kind):
    items = [*HELLO, *sdk.responses.create(model="m", input="hello").output]
    assert_sent_alike(sdk, kind, items, lambda items: sdk.responses.create(model="m", input=items))


@pytest.mark.parametrize("kind", [list[MessageParam], list[dict[str, Any]]])
def test_anthropics_messages_may_hold_its_blocks(sdk, kind):
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "booked"}
    blocks = streamed_message(sdk).content
    messages = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    assert_sent_alike(
        sdk, kind, messages, lambda sent: sdk.messages.create(model="m", messages=sent, max_tokens=9)
    )


class Conversation(pydantic.BaseModel):
    messages: list[MessageParam]
    seen: set[str] = set()


@pytest.mark.parametrize("kind", [Conversation, Any])
def test_a_model_may_hold_messages_whose_content_is_iterable(sdk, kind):
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "booked"}]}
    blocks = sdk.messages.create(**ASK, max_tokens=9).content
    messages = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    conversation = Conversation(messages=messages, seen={"t1"})
    conversation.messages.append({"role": "user", "content": [{"type": "text", "text": "thanks"}]})
    expected = [*messages, conversation.messages[-1]]
    for seen in (*as_seen(kind, conversation), conversation):
        assert seen.messages == expected


def assert_sent_alike(sdk, kind, messages, send):
    send(messages)
    expected = sdk.requests[-1]
    for seen in as_seen(kind, messages):
        send(seen)
        assert (seen, sdk.requests[-1]) == (messages, expected)


def post_with_urllib(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(url, json.dumps({"model": "busy"}).encode(), timeout=20)
    except urllib.error.HTTPError as error:
        error.close()
        raise


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (openai.RateLimitError, lambda sdk: sdk.chat.create(model="busy", messages=HELLO)),
        (
            anthropic.RateLimitError,
            lambda sdk: sdk.messages.create(model="busy", messages=HELLO, max_tokens=9),
        ),
        (
            httpx.HTTPStatusError,
            lambda sdk: httpx.post(sdk.url, json={"model": "busy"}, trust_env=False).raise_for_status(),
        ),
        (urllib.error.HTTPError, lambda sdk: post_with_urllib(sdk.url)),
    ],
)
def test_an_http_error_keeps_its_status_and_its_headers_less_credentials(sdk, kind, call):
    for error in caught_in(lambda: call(sdk)):
        assert isinstance(error, kind)
        is_urllibs = kind is urllib.error.HTTPError
        assert (error.code if is_urllibs else error.response.status_code) == 429
        headers = error.headers if is_urllibs else error.response.headers
        assert (headers["Retry-After"], headers.get("x-ratelimit-remaining-tokens")) == ("7", "0")
        assert "made-up" not in repr(vars(error))
        if not is_urllibs:
            with pytest.raises(
                AttributeError, match=r"'text' was not recorded, since.*Catch it in the action"
            ):
                _ = error.response.text
