"""What an action declares about its files, and about reuse of its result."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar, get_args

from msgspec import Struct, field
from msgspec.structs import force_setattr

from flowkit.workspace.patterns import PathSet, Rule, normal_pattern
from journal.common.durations import Duration, checked_seconds, milliseconds

T = TypeVar("T")
BoundaryMode: TypeAlias = Literal["hard", "expected"]
CacheScope: TypeAlias = Literal["run", "flow", "shared"]


class Glob(Struct, frozen=True, tag="glob"):
    """The files that match one of `include` and none of `exclude`."""

    include: Sequence[str]
    exclude: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("include", "exclude"):
            force_setattr(self, name, tuple(map(normal_pattern, _listed(name, getattr(self, name)))))
        if not self.include:
            raise ValueError("include must hold at least one pattern")


class Tree(Struct, frozen=True, tag="tree"):
    """A whole folder. As an output, a cache hit also removes from it whatever the step did not leave."""

    path: str

    def __post_init__(self) -> None:
        force_setattr(self, "path", normal_pattern(self.path))
        if "*" in self.path:
            raise ValueError(f"a Tree is one folder, so {self.path!r} cannot hold a star: use a Glob")


class Filegroup(Struct, frozen=True, tag="filegroup"):
    """A named list of entries that several boundaries can share."""

    name: str
    entries: "Sequence[str | Glob | Tree | Filegroup]"

    def __post_init__(self) -> None:
        force_setattr(self, "entries", tuple(_flattened("entries", self.entries)))


FileEntry: TypeAlias = str | Glob | Tree | Filegroup


class Files(Struct, frozen=True, kw_only=True):
    """A step's file boundary: what it reads, leaves behind and removes in the workspace.

    Departing from a `hard` boundary is a defect. Departing from an `expected` one is only recorded,
    and such a step is never cached. Filegroups are flattened in order.
    """

    reads: Sequence[FileEntry] = ()
    writes: Sequence[FileEntry] = ()
    removes: Sequence[str] = ()
    mode: BoundaryMode = "hard"

    def __post_init__(self) -> None:
        force_setattr(self, "reads", tuple(_flattened("reads", self.reads)))
        force_setattr(self, "writes", tuple(_flattened("writes", self.writes)))
        force_setattr(self, "removes", tuple(map(normal_pattern, _listed("removes", self.removes))))
        if self.mode not in get_args(BoundaryMode):
            raise ValueError(f"mode must be one of {get_args(BoundaryMode)}, not {self.mode!r}")
        both = [path for path in self.removes if path in self.write_set]
        both += [path for path in self.required_outputs if path in self.remove_set]
        if both:
            raise ValueError(f"{both[0]!r} is in both writes and removes: keep it in one of them")

    @property
    def read_set(self) -> PathSet:
        """The paths that are read. A plain path that turns out to be a folder brings its contents."""
        return _path_set(
            Tree(entry) if isinstance(entry, str) and "*" not in entry else entry for entry in self.reads
        )

    @property
    def write_set(self) -> PathSet:
        """The paths that may be written."""
        return _path_set(self.writes)

    @property
    def remove_set(self) -> PathSet:
        """The paths that must be gone, with whatever lay beneath them."""
        return PathSet.of(pattern for path in self.removes for pattern in (path, f"{path}/**"))

    @property
    def change_set(self) -> PathSet:
        """The paths that may be written or removed."""
        return self.write_set | self.remove_set

    @property
    def tree_set(self) -> PathSet:
        """The paths within output trees."""
        return _path_set(entry for entry in self.writes if isinstance(entry, Tree))

    @property
    def required_outputs(self) -> list[str]:
        """The plain paths and trees among the writes. A pattern may match nothing."""
        paths = (entry.path if isinstance(entry, Tree) else entry for entry in self.writes)
        return [path for path in paths if isinstance(path, str) and "*" not in path]


class CachePolicy(Struct, frozen=True, kw_only=True):
    """How long and how widely a sealed step's result is reused.

    Two different results under one key are an error, unless the action is `nondeterministic`: then
    the first stands.
    """

    ttl: Duration | None = None
    scope: CacheScope = "shared"
    nondeterministic: bool = False

    def __post_init__(self) -> None:
        if self.ttl is not None:
            force_setattr(self, "ttl", checked_seconds(self.ttl, "ttl", below=math.inf))
        if self.scope not in get_args(CacheScope):
            raise ValueError(f"scope must be one of {get_args(CacheScope)}, not {self.scope!r}")

    def is_fresh(self, age_ms: int) -> bool:
        """Say whether a result of this age may be reused. One exactly as old as `ttl` may."""
        return self.ttl is None or age_ms <= milliseconds(self.ttl)


class CacheEnvironment(Struct, frozen=True, kw_only=True):
    """All else that results depend on, such as a toolchain. The order of `layers` matters."""

    layers: Sequence[str] = ()
    capabilities: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        force_setattr(self, "layers", _listed("layers", self.layers))
        named = {name: _listed(name, values) for name, values in sorted(self.capabilities.items())}
        force_setattr(self, "capabilities", named)

    def __hash__(self) -> int:
        return hash((self.layers, *self.capabilities.items()))


def _listed(name: str, values: Iterable[T]) -> tuple[T, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list: write [{values!r}]")
    return tuple(values)


def _flattened(name: str, entries: Iterable[FileEntry]) -> Iterator[FileEntry]:
    for entry in _listed(name, entries):
        if isinstance(entry, Filegroup):
            yield from entry.entries
        else:
            yield entry if isinstance(entry, Glob | Tree) else normal_pattern(entry)


def _path_set(entries: Iterable[FileEntry]) -> PathSet:
    rules = []
    for entry in entries:
        if isinstance(entry, Glob):
            rules.append(Rule(tuple(entry.include), tuple(entry.exclude)))
        elif isinstance(entry, Tree):
            rules.append(Rule((entry.path, f"{entry.path}/**")))
        elif isinstance(entry, str):
            rules.append(Rule((entry,)))
    return PathSet(tuple(rules))
