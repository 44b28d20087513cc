"""`flows`: a catalog of what a project declares, with its schemas and its authority. It needs no journal."""

import sys
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from flowkit.cli import display
from flowkit.cli.invocation import Invocation, subcommand
from flowkit.cli.targets import refusing_user_errors, targets_within
from flowkit.definition.action import Action
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.errors import InvalidValue
from flowkit.values.codec import store_undeclared
from journal.cli.commands import say, say_json

_Json = dict[str, Any]


@subcommand("flows")
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True)
@click.option("--kind", type=click.Choice(["flow", "action"]), help="List only these.")
@click.option("--model-invocable", is_flag=True, help="List only the flows that may be offered to a model.")
def flows_command(
    invocation: Invocation, targets: tuple[str, ...], kind: str | None, model_invocable: bool
) -> None:
    """List your flows and actions, with their schemas and authority."""
    sys.dont_write_bytecode = True
    with invocation.redirect_user_output(), refusing_user_errors("the catalog cannot be made"):
        entries = [_entry(each, target) for each, target in targets_within(targets).items()]
    entries = [
        entry
        for entry in sorted(entries, key=lambda entry: (entry["kind"] != "flow", entry["name"]))
        if kind in (None, entry["kind"]) and (entry["model_invocable"] or not model_invocable)
    ]
    if invocation.as_json:
        say_json({"flows": entries})
        return
    for number, entry in enumerate(entries):
        if number:
            click.echo()
        _show(entry)
    if not entries:
        say("no flow or action passes these options")


def _entry(declared: Declaration[..., Any], target: str | None) -> _Json:
    irreversible = (
        each for each in declared.reached if isinstance(each, Action) and each.tier == "irreversible"
    )
    return {
        "name": declared.name,
        "kind": "flow" if isinstance(declared, Flow) else "action",
        "target": target,
        "site": declared.site and str(declared.site),
        "version": declared.version,
        "description": declared.description.encode(errors="backslashreplace").decode(),
        **declared.schema(),
        "capabilities": declared.capabilities,
        "effects": declared.effects and msgspec.structs.asdict(declared.effects),
        "tier": declared.tier if isinstance(declared, Action) else None,
        "irreversible": sorted({each.name for each in irreversible}),
        "pool": declared.pool or None,
        "model_invocable": isinstance(declared, Flow) and declared.model_invocable,
        "annotations": {str(key): _as_json(value) for key, value in declared.annotations.items()},
    }


def _as_json(annotation: object) -> object:
    """Return an annotation as JSON, or else its class's name, since a `repr` could hold a credential."""
    try:
        return store_undeclared(annotation, "an annotation", for_display=True).data
    except InvalidValue:
        return f"<{type(annotation).__name__}>"


def _show(entry: _Json) -> None:
    say(f"{entry['kind']} {entry['name']}({_fields(entry['input'])}) -> {_type_of(entry['result'])}")
    if entry["description"]:
        display.show_block(entry["description"])
    for label, text in _facts(entry):
        say(f"  {label:<13} {text}")


def _facts(entry: _Json) -> Iterator[tuple[str, str]]:
    errors = entry["errors"]
    for error in errors or ():
        yield "raises", f"{error['name']}({_fields(error['attributes'])})"
    if errors == []:
        yield "raises", "nothing"
    schemas = [entry["input"], entry["result"], *(error["attributes"] for error in errors or ())]
    records = (
        f"{name.rpartition('.')[2]} = {_type_of(record)}"
        for schema in schemas
        for name, record in schema.get("$defs", {}).items()
    )
    yield from (("type", record) for record in dict.fromkeys(records))
    granted = entry["capabilities"]
    yield "capabilities", "those of its caller" if granted is None else ", ".join(granted) or "none"
    if effects := entry["effects"]:
        reads, writes = (", ".join(effects[access]) or "nothing" for access in ("reads", "writes"))
        yield "effects", f"reads {reads}; writes {writes}; {effects['mode']}; {effects['tier'] or 'sealed'}"
    if entry["irreversible"]:
        yield "irreversible", ", ".join(entry["irreversible"])
    if entry["kind"] == "flow" and not entry["model_invocable"]:
        yield "models", "may not call it"
    yield from ((key, entry[key]) for key in ("tier", "pool", "version", "target", "site") if entry[key])


def _fields(schema: _Json) -> str:
    """Return an object's members. A default follows `=`, and `?` marks any other that may be left out."""
    members = []
    for name, member in schema["properties"].items():
        if "default" in member:
            members.append(f"{name}: {_type_of(member)} = {_brief(member['default'])}")
        else:
            mark = "" if name in schema.get("required", [name]) else "?"
            members.append(f"{name}{mark}: {_type_of(member)}")
    return ", ".join(members)


def _type_of(schema: object) -> str:
    match schema:
        case {"$ref": str(reference)}:
            return reference.rpartition("/")[2].rpartition(".")[2]
        case {"anyOf": members} | {"oneOf": members}:
            return " | ".join(map(_type_of, members))
        case {"enum": values}:
            return " | ".join(map(_brief, values))
        case {"const": value}:
            return _brief(value)
        case {"prefixItems": items}:
            return f"[{', '.join(map(_type_of, items))}]"
        case {"items": item}:
            return f"array of ({text})" if " | " in (text := _type_of(item)) else f"array of {text}"
        case dict({"properties": _}):
            return f"{{{_fields(schema)}}}"
        case {"additionalProperties": value}:
            return f"{{string: {_type_of(value)}}}"
        case {"format": str(name)} | {"type": str(name)}:
            return name
        case _:
            return "any"


def _brief(value: object) -> str:
    return display.brief(msgspec.json.encode(value))
