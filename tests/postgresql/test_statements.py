"""SQL and values that must mean on a server what they mean in a file."""

import pytest

from journal import Unstorable


@pytest.fixture(params=["file", "server"])
def where(request, location, tmp_path):
    return location if request.param == "server" else tmp_path / "test.journal"


@pytest.mark.parametrize(
    ("sql", "row"),
    [
        ("SELECT 'why?', 'it''s?', ?", ("why?", "it's?", 7)),
        ("SELECT /* who's there? */ ? -- isn't it?\n, 'a'", (7, "a")),
        ("SELECT '--', '/*', '\"', ?, '*/', '\"'", ("--", "/*", '"', 7, "*/", '"')),
        ('SELECT 1 AS "paid?", ?', (1, 7)),
        ("SELECT 1 AS \"it's\", ?, 'a'", (1, 7, "a")),
        ('SELECT 1 AS "a--b", ?', (1, 7)),
        ("SELECT 1 AS İl, ?, 2", (1, 7, 2)),  # In lower case, this name is a character longer.
    ],
)
def test_only_a_bare_question_mark_is_a_parameter(open_journal, where, sql, row):
    with open_journal(where).read() as tx:
        assert tx.execute(sql, [7]) == [row]


@pytest.mark.parametrize(
    ("given", "back"),
    [
        *((same, same) for same in ("", "\\x00 é \U0001f600", 2**63 - 1, -(2**63), None)),
        *((same, same) for same in (0.1, 2.0, -0.0, 5e-324, 1.7976931348623157e308, float("-inf"))),
        (True, 1),
        (float("nan"), None),
    ],
)
def test_a_parameter_comes_back_as_from_a_file(open_journal, where, given, back):
    with open_journal(where).read() as tx:
        assert repr(tx.execute("SELECT ?", [given])) == repr([(back,)])


def test_more_parameters_than_the_protocol_takes_are_refused(open_journal):
    def among(count):
        return tx.execute(f"SELECT 1 WHERE 0 IN ({', '.join('?' * count)})", range(count))

    with open_journal(timeout=1).read() as tx:
        with pytest.raises(Unstorable, match="65,536 parameters, and the limit is 65,535"):
            among(65_536)
        assert among(65_535) == [(1,)]
