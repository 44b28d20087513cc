"""Effect envelopes: what a flow or an action says it will touch, checked when it is planned."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

from flowkit.authority.capabilities import OPERATIONS

Tier: TypeAlias = Literal["sealed", "compensable", "irreversible"]
"""How far a step's effects reach, from least to most."""

Mode: TypeAlias = Literal["hermetic", "expected"]


class Effects(Struct, frozen=True, kw_only=True):
    """The paths that a declaration reads and writes. Everything beneath a flow must fit in its envelope.

    An entry is a path, or a prefix followed by `*` or `**`. It reaches outside the workspace only if it
    starts with a slash. A `hermetic` envelope is complete, and the file service holds a step to it; an
    `expected` one is a forecast. No `tier` means `sealed`.
    """

    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    mode: Mode = "hermetic"
    tier: Tier | None = None

    def __post_init__(self) -> None:
        for field in ("reads", "writes"):
            paths = getattr(self, field)
            if isinstance(paths, str) or not all(isinstance(path, str) for path in paths):
                raise TypeError(f"{field} must be a list of paths, not {paths!r}")
            force_setattr(self, field, _sorted_paths(paths))
        for field, choices in (("mode", get_args(Mode)), ("tier", (*get_args(Tier), None))):
            if getattr(self, field) not in choices:
                raise ValueError(f"{field} must be one of {choices}, not {getattr(self, field)!r}")


class Violation(Struct, frozen=True):
    """How a declaration exceeds the envelope around it."""

    code: Literal["effect_outside_envelope", "effect_mode_widening", "effect_tier_widening"]
    paths: tuple[str, ...]
    message: str


def covered(entries: Iterable[str], path: str) -> bool:
    """Say whether one of an envelope's entries covers a path. A relative entry covers no whole path."""
    if not {".", ".."}.isdisjoint(path.split("/")):
        return False
    if path.startswith("/"):
        entries = [entry for entry in entries if entry.startswith("/")]
    return any(
        entry == path or (entry.endswith("*") and path.startswith(_prefix(entry))) for entry in entries
    )


def as_globs(entries: Iterable[str]) -> Iterator[str]:
    """Spell an envelope's entries as patterns whose `*` stays within a segment."""
    for entry in entries:
        yield from (f"{_prefix(entry)}*", f"{_prefix(entry)}*/**") if entry.endswith("*") else (entry,)


def as_capabilities(effects: Effects | None) -> list[str] | None:
    """Spell a hermetic envelope as a group of a ceiling, the form in which another run inherits it."""
    if effects is None or effects.mode != "hermetic":
        return None
    grants = [f"{namespace}:*:**" for namespace in OPERATIONS if namespace != "fs"]
    if any(entry.startswith("/") for entry in effects.writes):
        grants.append("jj:workspace-add:/**")  # `jj:*:**` would keep a new working copy in the workspace.
    for access, entries in (("read", effects.reads), ("write", effects.writes)):
        for entry in entries:
            literal, rest = (_prefix(entry), "**") if entry.endswith("*") else (entry, "")
            grants.append(f"fs:{access}:{literal.replace('*', '?')}{rest}")
    return grants


def narrowing_fault(envelope: Effects | None, inner: Effects) -> Violation | None:
    """Return the first way in which `inner` exceeds `envelope`: paths, then mode, then tier."""
    if envelope is None:
        return None
    reads = [path for path in inner.reads if not covered(envelope.reads, path)]
    writes = [path for path in inner.writes if not covered(envelope.writes, path)]
    if reads or writes:
        excess = " and ".join(
            f"{verb} {paths}" for verb, paths in (("reads", reads), ("writes", writes)) if paths
        )
        message = f"it {excess}, outside the enclosing effects: add them there, or declare less here"
        return Violation("effect_outside_envelope", _sorted_paths(reads + writes), message)
    if (envelope.mode, inner.mode) == ("hermetic", "expected"):
        message = 'its effects are only "expected", inside "hermetic" ones: give both the same mode'
        return Violation("effect_mode_widening", (), message)
    allowed, asked = envelope.tier or "sealed", inner.tier or "sealed"
    if get_args(Tier).index(asked) > get_args(Tier).index(allowed):
        message = f'it is {asked}, inside effects that are {allowed}: give those tier="{asked}"'
        return Violation("effect_tier_widening", (), message)
    return None


def _prefix(entry: str) -> str:
    return entry[:-2] if entry == "**" or entry.endswith("/**") else entry[:-1]


def _sorted_paths(paths: Iterable[str]) -> tuple[str, ...]:
    # By UTF-16 unit, as canonical JSON orders its keys.
    return tuple(sorted(set(paths), key=lambda path: path.encode("utf-16-be", "surrogatepass")))
