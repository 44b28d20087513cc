"""The templates' environment. Every value is escaped, so whatever a journal holds is shown as text."""

import zlib
from functools import cache
from pathlib import PurePath

import jinja2
import msgspec

from flowkit.runs.views import describe_wait
from journal.cli.commands import elapsed
from journal.common.terminal import counted, printable
from journal_tools.ui.markdown import html_of
from journal_tools.ui.scalars import EXPECTED, words_for
from journal_tools.ui.visits import link

MAX_SHOWN_CHARACTERS = 20_000

_HUES = 6


@cache
def templates() -> jinja2.Environment:
    """Return the console's templates, compiled, so that no visitor waits for that."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        link=link, counted=counted, describe_wait=describe_wait, expected=EXPECTED, words_for=words_for
    )
    environment.filters.update(
        cut=cut,
        json=as_json,
        elapsed=elapsed,
        ending=ending,
        markdown=lambda text: environment.filters["safe"](html_of(text)),
        grouped="{:,}".format,
        words=lambda name: "not started" if name == "unreached" else str(name).replace("_", " "),
        hue=lambda name: zlib.crc32(name.encode()) % _HUES,
        filename=lambda location: PurePath(location).name,
        sentence=lambda text: text[:1].upper() + text[1:],
    )
    for name in environment.list_templates():
        environment.get_template(name)
    return environment


def _as_text(value: object) -> object:
    """Spell out what escaping leaves alone: controls, overrides of direction, and lone surrogates."""
    return printable(value.replace("\r\n", "\n")) if type(value) is str else value


def cut(text: str, most: int = MAX_SHOWN_CHARACTERS) -> str:
    """Return the start of a long text, and say how much is left out."""
    return text if len(text) <= most else f"{text[:most]}\n… and {len(text) - most:,} more characters"


def ending(text: str, most: int = MAX_SHOWN_CHARACTERS) -> str:
    """Return the end of a long text, and say how much is left out."""
    return text if len(text) <= most else f"… {len(text) - most:,} earlier characters\n{text[-most:]}"


def as_json(value: object, indent: int = 2, most: int = MAX_SHOWN_CHARACTERS) -> str:
    """Return data, or JSON that is still `Raw`, laid out for reading. An indent of 0 gives one line."""
    data = msgspec.json.encode(value)
    if len(data) > most:
        return f"{data[:most].decode(errors='ignore')}\n… and {len(data) - most:,} more bytes"
    return msgspec.json.format(data, indent=indent).decode()
