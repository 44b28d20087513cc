"""Mentions as people write them, through the command and through a flow."""

import json

import pytest

from flowkit import Node, flow
from flowkit.testing import TestEngine
from square import SquareError
from square.flows import Said, say
from square.limits import MAX_BODY_BYTES
from square.rules.written_mentions import scan

NAMES = ["aoi", "kim", "jos", "zoé", "ops/deploy", "lu_2", "田中", "👩"]

REACH_AOI = [
    *(
        "_@aoi_",
        "__@aoi__",
        "**@aoi**",
        "*_@aoi_*'s",
        "~~@aoi~~",
        "@**aoi**",
        "<@aoi>",
        "[@aoi](https://x.com)",
    ),
    *(
        "thanks--@aoi",
        "list:\n-@aoi",
        "@aoi--thanks",
        "@aoi- look",
        "@aoi\u2014look",
        "(@AOI)",
        "w/@aoi",
        "cc:@aoi",
    ),
    *("@@aoi", "owner=@aoi", "wait...@aoi", "\\@aoi", "@aoi.", "@aoi🎉", "> @aoi", "    @aoi indented"),
    *(
        "\uff20aoi",
        "\ufe6baoi",
        "\uff20\uff41\uff4f\uff49",
        "thanks\uff20aoi",
        "@\u2068aoi\u2069",
        "ok\u200b@aoi",
    ),
    *(
        "你好@aoi早",
        "@aoiさん",
        "@aoi님",
        "请@aoi看main.py",
        "请看PR@aoi",
        "_@aoi_さん",
        "https://x.com/a\uff0c@aoi",
    ),
    *("见https://x.com/a请@aoi看", "[docs](https://x.com/a)@aoi", "https://x.com @aoi"),
    *("a ` b\n\n@aoi\n\nc ` d", "a ` b\r\n \r\n@aoi\r\n\r\nc ` d", "- a ` b\n- @aoi\n- c ` d", "\\`@aoi\\`"),
    *(
        "```\n@kim\n```\n@aoi",
        "~~~\r\n@kim\r\n~~~\r\n@aoi",
        "see: ```py\n@kim\n```\n@aoi",
        "```\n@kim```\n@aoi",
    ),
    *("```\n@kim\n``` @aoi", "```@kim``` @aoi", "@aoi\n```\n@property", "`a`@aoi`b`", "~~~ @aoi ~~~"),
]
REACH_NOBODY = [
    *("https://x.com/?q=@aoi", "https://x.com/@aoi", "x.com/@aoi", "localhost:8000/@aoi", "/find?q=@aoi"),
    *("https://x.com/a_(b)?to=@kim,@aoi", "https://x.jp/東京#@aoi", "~/@aoi", "node_modules/@types/node"),
    *(
        "kim@aoi.com",
        "josé@aoi.com",
        "jose\u0301@aoi.com",
        "kim_@aoi.com",
        "用户@aoi.com",
        "kim\uff20aoi.com",
    ),
    *("root@aoi", "@@ -1 +1 @@", "meet @ 5", "`@aoi`", "``a ` @aoi``", "`a\n@aoi`"),
    *("~~~\n@aoi\n~~~", "~~~py\r\n@aoi\r\n~~~~\r\n", "```\na\n\n@aoi\n```", "````\n```\n@aoi\n```\n````"),
    *("1. run\n\n      ~~~\n      @aoi\n      ~~~", "> ```\n> @aoi\n> ```", "- ~~~\n  @aoi\n  ~~~"),
    *("~~~\n```\n@aoi\n~~~", "~~~\nf(x)\n    ~~~~\n@aoi\n~~~"),
]
REACH = [
    *((body, ["aoi"]) for body in REACH_AOI),
    *((body, []) for body in REACH_NOBODY),
    *(
        (f"@kim{between}@aoi", ["kim", "aoi"])
        for between in ("/", "-", ",", "&", "+", "", "\uff0f", "\u3001")
    ),
    ("@zoe\u0301 @ZOÉ", ["zoé"]),
    ("@ops\uff0fdeploy @lu\\_2 @田中さん @👩", ["ops/deploy", "lu_2", "田中", "👩"]),
]
REFUSED = [
    ("@josé", "josé", "did you mean @jos?"),
    ("@jose\u0301", "jose\u0301", "not in the square"),
    ("@aoi\u0308", "aoi\u0308", "not in the square"),
    ("@aoiя", "aoiя", "not in the square"),
    ("@aoi-bot", "aoi-bot", "not in the square"),
    ("@aoi_2", "aoi_2", "did you mean @aoi?"),
    ("@_aoi_", "_aoi_", "did you mean @aoi?"),
    ("thanks--@aio", "aio", "did you mean @aoi?"),
    ("@👩\u200d💻", "👩\u200d💻", "not in the square"),
    ("```\ncode\n@aoi", "aoi", "close each fence"),
    ("~~~\ncode\n```\n@aoi", "aoi", "close each fence"),
    ("I typed ```\n\n@aoi look\n\nand then ```", "aoi", "remove the stray one"),
    ("_@gone_", "gone", "@gone has left the square"),
    ("@goneさん", "gone", "@gone has left the square"),
]


@flow
def announce(body: str) -> Node[Said]:
    return say("bot", body)


@pytest.fixture
def engine(build, location, clock):
    *_, gone = build("rei", *NAMES, "gone")
    gone.done()
    with TestEngine(location, clock=clock) as engine:
        yield engine


def express(cli, body):
    return json.loads(cli("--as", "rei", "--json", "express", "--reply", "act/0", stdin=body.encode()).out)


@pytest.mark.slow
def test_a_mention_reaches_its_name_and_code_links_and_addresses_reach_nobody(engine, cli):
    for body, names in REACH:
        assert express(cli, body).get("activity", {}).get("mentions") == names, body
        said = engine.run(announce(body))
        assert (list(said.reached), said.absent, said.activity.body) == (names, (), body)


def test_what_reaches_nobody_by_mistake_is_refused_with_the_fix_and_a_flow_reports_it(engine, cli):
    for body, missed, fix in REFUSED:
        error = express(cli, body)["error"]
        assert (fix in error["message"], error["facts"]["activityUnsent"]) == (True, True), body
        said = engine.run(announce(body))
        assert (said.reached, said.absent) == ((), (missed,)), body


def test_a_flow_reports_the_mentions_that_are_too_many(build, location, clock):
    names = [f"agent{number}" for number in range(12)]
    build(*names)
    with TestEngine(location, clock=clock) as engine:
        said = engine.run(announce(" ".join(f"@{name}" for name in names)))
    assert (list(said.reached), list(said.absent)) == (names[:10], names[10:])


def test_the_library_keeps_its_grammar_and_knows_who_has_left(build):
    _, rei, _, gone = build("rei", "aoi", "gone")
    gone.done()
    assert rei.express("thanks--@aoi").audience == ()
    with pytest.raises(SquareError, match=r"^@gone has left the square: [^;]*$"):
        rei.express("@gone hello")


def test_of_two_names_that_look_alike_the_one_that_was_typed_is_meant():
    composed, decomposed = "zoé", "zoe\u0301"
    for name in (composed, decomposed):
        assert scan(f"@{name}", [composed, decomposed]).names == [name]


@pytest.mark.parametrize(
    "piece",
    ["@", "@a", "`", "` ``", "```\n", "~", "> ", "- ", "a.", "?a", "://(", "\u0301\u0323", "_", " ", "あa"],
)
@pytest.mark.slow
def test_a_long_and_repetitive_body_is_scanned_to_its_end(piece):
    filler = piece * (MAX_BODY_BYTES // 4 // len(piece.encode()))
    found = scan(f"@x{filler}\n{filler}\n\n@aoi", NAMES)
    assert found.names + found.unclear == ["aoi"]
