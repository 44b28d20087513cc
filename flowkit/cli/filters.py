"""The options that choose runs, and the labels that people type."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, cast

import click

from flowkit.errors import InvalidFilter, Refused
from flowkit.runs.filters import Filters
from journal.common.terminal import one_line
from projections.flows import Status

OptionValues: TypeAlias = tuple[str, ...]
"""All that was given for one option. Click would otherwise drop all but the last in silence."""

_OPTIONS = {
    "--flow": ("NAME", "Only runs of this flow."),
    "--status": ("STATUS", f"Only runs that are one of these, with commas between: {', '.join(Status)}."),
    "--label": ("NAME=VALUE", "Only runs with this label. May be repeated."),
    "--id-prefix": ("TEXT", "Only runs whose id begins so."),
    "--since": ("TIME", "Only runs that started then or later: 2h, 2026-03-01 or 2026-03-01T14:30."),
    "--until": ("TIME", "Only runs that started before then."),
}


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the filters, which it takes as `**typed`."""
    for name, (metavar, help) in reversed(_OPTIONS.items()):
        command = click.option(name, metavar=metavar, multiple=True, help=help)(command)
    return command


def filters_of(typed: dict[str, OptionValues]) -> Filters:
    """Return the keywords for `Engine.select`, which checks their values."""
    filters: dict[str, Any] = {}
    for name, values in typed.items():
        if name == "label" and values:
            filters["labels"] = labels_of(values)
        elif name == "status" and values:
            filters[name] = [each.strip().lower() for value in values for each in value.split(",")]
        elif len(values) > 1:
            raise InvalidFilter(f"{_option(name)} was given {len(values)} times: give it once")
        elif values:
            filters[name] = values[0]
    return cast("Filters", filters)


def labels_of(typed: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for each in typed:
        name, equals, value = each.partition("=")
        if not equals:
            raise Refused("invalid_label", f"--label takes NAME=VALUE, not {one_line(repr(each), 80)}")
        if labels.setdefault(name, value) != value:
            raise Refused("invalid_label", f"a run has one value for {one_line(repr(name), 80)}: give one")
    return labels


def as_options(typed: dict[str, OptionValues]) -> Iterator[str]:
    """Yield the filters again, for a command that is suggested."""
    return (f"{_option(name)}={value}" for name, values in typed.items() for value in values)


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
