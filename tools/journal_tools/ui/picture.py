"""A run's stored plan as boxes and arrows, coloured by what has happened.

Most nodes of an outline only pass values on, and are not drawn: an arrow passes through them to the boxes
behind. A box stands in the column after its furthest source. An `each` is one box, and so are many
equal steps side by side. An arrow that the others imply is dropped, and one that skips columns gets
a lane in each, so that it crosses no box.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from journal_tools.ui.timeline import Row, overall
from projections.flows import History, Labels
from projections.flows.events import OutlineNode

MAX_BOXES = 120
MOST_SIDE_BY_SIDE = 6
"""More equal steps than this, with the same sources, are drawn as one."""

_STEPS = ("step", "child", "detached", "handoff", "each")
_CHOICES = ("join", "branch", "catch")
_SIZES = {"box": (164, 56), "pill": (76, 28), "lane": (0, 4)}
_GAP_ACROSS, _GAP_DOWN, _MARGIN = 36, 16, 6


@dataclass(eq=False)
class Box:
    """One thing in the picture. It is `unreached` until it has a record, and `plain` if it never does."""

    shape: str
    column: int
    label: str = ""
    state: str = "plain"
    kind: str = ""
    address: str = ""
    counts: Counter[str] | None = None
    """For a fan-out, how many of its items are in each state."""
    sources: list["Box"] = field(default_factory=list)
    x: float = 0
    y: float = 0
    """The middle of its left edge."""
    width: int = field(init=False)
    height: int = field(init=False)

    def __post_init__(self) -> None:
        self.width, self.height = _SIZES[self.shape]
        if self.counts is not None:
            self.height += 16 * len(self.counts) + 12 if self.counts else 0
        if self.shape == "pill":
            self.width = max(self.width, 8 * len(self.label) + 20)


class Arrow(NamedTuple):
    """An SVG path, and whether the run has gone that way."""

    path: str
    taken: bool


class Picture(NamedTuple):
    """A plan, laid out. `is_whole` is false if only the first `MAX_BOXES` boxes are drawn."""

    boxes: list[Box]
    arrows: list[Arrow]
    width: float
    height: float
    is_whole: bool


def draw(history: History, labels: Labels, rows: Iterable[Row], ending: str) -> Picture | None:
    """Return the picture of a round, which ends in a box of the state `ending`, if it has been planned."""
    if history.plan is None:
        return None
    boxes: list[Box] = []
    for box in _Boxes(history.plan.outline, labels, rows, ending).in_order():
        if len(boxes) == MAX_BOXES:
            return _lay_out(boxes, is_whole=False)
        boxes.append(box)
    return _lay_out(boxes, is_whole=True)


class _Boxes:
    def __init__(
        self, outline: Sequence[OutlineNode], labels: Labels, rows: Iterable[Row], ending: str
    ) -> None:
        self._outline, self._labels, self._ending = outline, labels, ending
        self._rows = {row.address: row for row in rows}
        self._boxes_of: dict[int, frozenset[Box]] = {}
        arms = {index for node in outline if node.kind in _CHOICES for index in node.after}
        self._drawn = [
            node.inside is None
            and (node.kind in (*_STEPS, *_CHOICES, "fail") or (node.kind == "done" and index in arms))
            for index, node in enumerate(outline)
        ]

    def in_order(self) -> Iterator[Box]:
        depths: list[int] = []
        for node, is_drawn in zip(self._outline, self._drawn, strict=True):
            depths.append(max((depths[index] for index in node.after), default=-1) + int(is_drawn))
        for column, members in groupby(
            sorted(range(len(depths)), key=depths.__getitem__), depths.__getitem__
        ):
            indexes = list(members)
            yield from self._column(column, (index for index in indexes if self._drawn[index]))
            for index in indexes:
                if not self._drawn[index]:
                    self._boxes_of[index] = self._sources(index)
        last = self._boxes_of[len(depths) - 1]
        yield Box("pill", max(depths) + 1, "result", self._ending, sources=list(last))

    def _sources(self, index: int) -> frozenset[Box]:
        return frozenset().union(*(self._boxes_of[source] for source in self._outline[index].after))

    def _column(self, column: int, indexes: Iterable[int]) -> Iterator[Box]:
        alike: dict[tuple[str, str, frozenset[Box]], list[int]] = defaultdict(list)
        for index in indexes:
            alike[self._outline[index].kind, self._outline[index].name, self._sources(index)].append(index)
        for (kind, name, sources), members in alike.items():
            merged = len(members) > MOST_SIDE_BY_SIDE and kind in ("step", "child", "detached")
            for group in [members] if merged else [[index] for index in members]:
                if merged:
                    counts = Counter(self._state(self._outline[index].key) for index in group)
                    state = overall(counts, self._ending != "unreached")
                    box = Box("box", column, name, state, "many", name, counts)
                else:
                    box = self._box(column, group[0])
                box.sources = list(sources)
                self._boxes_of.update(dict.fromkeys(group, frozenset([box])))
                yield box

    def _box(self, column: int, index: int) -> Box:
        node = self._outline[index]
        if node.kind == "each":
            siblings = [source for source in node.after if self._outline[source].inside == node.inside]
            item = next(source for source in reversed(siblings) if self._outline[source].kind == "item")
            key = self._outline[item].key
            body = [inner.name for inner in self._outline[item:index] if inner.kind in _STEPS[:3]]
            counts = (key in self._rows and self._rows[key].counts) or Counter()
            return Box("box", column, f"each {', '.join(body)}", self._state(key), "each", key, counts)
        if node.kind == "handoff":
            return Box("box", column, node.name, kind=node.kind)
        label = self._labels[node.key] if node.key else node.kind
        state = self._state(node.key) if node.key else "plain"
        address = node.key if node.key in self._rows else ""
        return Box("box" if node.kind in _STEPS else "pill", column, label, state, node.kind, address)

    def _state(self, key: str) -> str:
        return self._rows[key].state if key in self._rows else "unreached"


def _lay_out(boxes: list[Box], *, is_whole: bool) -> Picture:
    columns: dict[int, list[Box]] = defaultdict(list)
    routes: list[list[Box]] = []
    for box, sources in _direct_sources(boxes):
        columns[box.column].append(box)
        box.sources = []
        for source in sources:
            route = [source, *(Box("lane", at) for at in range(source.column + 1, box.column)), box]
            for before, after in pairwise(route):
                after.sources.append(before)
            for lane in route[1:-1]:
                columns[lane.column].append(lane)
            routes.append(route)

    height = max(map(_height_of, columns.values())) + 2 * _MARGIN
    left = _MARGIN
    for _, column in sorted(columns.items()):
        column.sort(key=lambda box: sum(source.y for source in box.sources) / (len(box.sources) or 1))
        width, top = max(box.width for box in column), (height - _height_of(column)) / 2
        for box in column:
            box.width = box.width or width
            box.x, box.y = left + (width - box.width) / 2, top + box.height / 2
            top += box.height + _GAP_DOWN
        left += width + _GAP_ACROSS
    passed = _reached_boxes(routes)
    arrows = [Arrow(_path(route), passed.issuperset((route[0], route[-1]))) for route in routes]
    return Picture(boxes, arrows, left - _GAP_ACROSS + _MARGIN, height, is_whole)


def _reached_boxes(routes: list[list[Box]]) -> set[Box]:
    """Return the boxes that the run has come to. One that leaves no record is judged by its neighbours."""
    ends = [(route[0], route[-1]) for route in routes]
    passed = {box for pair in ends for box in pair if box.state not in ("unreached", "plain")}
    decided = {target for source, target in ends if source in passed and target.kind in ("branch", "catch")}
    for source, target in reversed(ends):
        is_idle_arm = source.kind in ("done", "fail") and target in decided
        if source.state == "plain" and target in passed and not is_idle_arm:
            passed.add(source)
    return passed


def _direct_sources(boxes: list[Box]) -> Iterator[tuple[Box, list[Box]]]:
    """Yield each box with the sources that no other source of its own follows from."""
    ancestors: dict[Box, set[Box]] = {}
    for box in boxes:
        implied = set().union(*(ancestors[source] for source in box.sources))
        ancestors[box] = implied.union(box.sources)
        direct = set(box.sources) - implied
        yield box, [source for source in ancestors if source in direct]


def _height_of(column: list[Box]) -> int:
    return sum(box.height + _GAP_DOWN for box in column) - _GAP_DOWN


def _path(route: list[Box]) -> str:
    path = f"M{route[0].x + route[0].width:g} {route[0].y:g}"
    for before, after in pairwise(route):
        middle = (before.x + before.width + after.x) / 2
        path += f"C{middle:g} {before.y:g} {middle:g} {after.y:g} {after.x - 7:g} {after.y:g}"
        path += f"h{after.width + 7}" if after.shape == "lane" else "h6"
    return path
