"""What people and agents write, as HTML. It has no markup of theirs, loads nothing, and hides nothing."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from journal.common.terminal import printable

_SCHEMES = ("http://", "https://", "mailto:")
_NOT_EMPHASIS = re.compile(r"""_+|(?<=[^\s(\["'“*])\*++(?![.,;:!?)\]"'”]*(\s|$))""")
"""Underscores, and stars within a word: `__init__.py`, `2*3*4` and `src/*.py` are to be read as written."""
_WORD = re.compile(r"[^\W_]+")


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_SCHEMES)


def _link(_: object, tokens: Sequence[Token], at: int, *rest: Any) -> str:
    return _opening(str(tokens[at].attrs["href"]))


def _image(_: object, tokens: Sequence[Token], at: int, *rest: Any) -> str:
    address = str(tokens[at].attrs["src"])
    return f"{_opening(address)}Image: {escapeHtml(tokens[at].content or address)}</a>"


def _opening(address: str) -> str:
    address = escapeHtml(address)
    return f'<a href="{address}" title="{address}" target="_blank" rel="noreferrer">'


def _list_item(_: object, tokens: Sequence[Token], at: int, *rest: Any) -> str:
    """Keep an item's own number, by which somebody may answer."""
    return f'<li value="{int(tokens[at].info)}">' if tokens[at].info else "<li>"


def _cell(_: object, tokens: Sequence[Token], at: int, *rest: Any) -> str:
    """Leave out the inline style, which the security policy forbids."""
    return f"<{tokens[at].tag}>"


def _signs(state: StateInline, silent: bool) -> bool:
    signs = _NOT_EMPHASIS.match(state.src, state.pos, state.posMax)
    if signs:
        state.pending += "" if silent else signs[0]
        state.pos = signs.end()
    return signs is not None


# A link's definition would vanish from the page, and `&amp;` or a backslash is to be read as it was written.
_PARSER = _Markdown("js-default", {"html": False, "breaks": True}).disable(["reference", "entity", "escape"])
_PARSER.inline.ruler.before("emphasis", "signs", _signs)
for _name, _rule in (
    ("link_open", _link),
    ("image", _image),
    ("list_item_open", _list_item),
    ("th_open", _cell),
    ("td_open", _cell),
):
    _PARSER.add_render_rule(_name, _rule)


@lru_cache(maxsize=512)
def html_of(text: str) -> str:
    """Return some Markdown as HTML that is safe to put in a page.

    If that would lose a word, as a table does with a cell too many, it is the text as it was written.
    """
    text = printable(text.replace("\r\n", "\n"))
    html = str(_PARSER.render(text))
    is_whole = {*_WORD.findall(text)} <= {*_WORD.findall(f"{html} {unquote(html)}")}
    return html if is_whole else f'<p class="text">{escapeHtml(text)}</p>'
