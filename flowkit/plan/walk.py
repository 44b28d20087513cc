"""The walk: which steps a plan wants next, given the outcomes so far. It does no I/O and never waits.

The walk is driven by demand from the root, so an arm that is not taken is never looked at. Each node
that is wanted gets a cell, and a generator that says what the node does: it asks for other cells, and
is resumed with each of them as it settles. Steps are the leaves, and only count what they still wait
for. The walk hands them out with `take_steps`, and is told their outcomes with `settle`. The cost of
each is constant, whatever the size of the plan.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from flowkit.authority.capabilities import Ceiling
from flowkit.definition import nodes as n
from flowkit.definition.combinators import listed
from flowkit.definition.references import NodeBase, Reference, fill, follow
from flowkit.errors import Defect, Interrupted, PlanError
from flowkit.fault import DECLARED
from flowkit.plan.cells import NO_ARGUMENTS, Cell, Failed, Frame, Process
from flowkit.plan.vertex import Vertex
from flowkit.values.copies import copy_of
from flowkit.values.failures import as_failure, is_among
from flowkit.values.secret import without_secrets


class Handoff(NamedTuple):
    """The result of a round that goes on in another."""

    call: n.Call[Any]
    arguments: dict[str, Any]
    ceiling: Ceiling


UndoCalls: TypeAlias = list[tuple[n.Call[Any], dict[str, Any]]]


class WalkChoices:
    """Records a walk's decisions, so that a replay makes the same. This base class records nothing."""

    def decision(self, address: str) -> tuple[int, ...] | None:
        """Return the members that decided a join, if it has been decided."""
        return None

    def decide(self, address: str, name: str, members: tuple[int, ...]) -> None:
        """Note the members that decide a join."""

    def note_losers(self, losers: list[Vertex]) -> None:
        """Note the members that did not decide a join."""

    def number_items(self, address: str, each: Cell, items: list[Any]) -> Sequence[int] | None:
        """Return the number under which each item of a fan-out runs, or nothing if the items do not fit."""
        return range(len(items))

    def end_item(self, member: Cell) -> None:
        """Note how an item of a fan-out has ended."""

    def arm(self, cell: Cell, calls: UndoCalls) -> None:
        """Note the calls that undo a node which has succeeded."""

    def drop(self, address: str, *, unread: bool) -> bool:
        """Stop the step, or the fan-out's steps, at an address.

        If their results are `unread`, put back the messages that they took, and return whether any did.
        """
        return False

    def drop_undo(self, cell: Cell) -> None:
        """Note that the walk has given up an undo, which must still be armed if its steps complete."""

    def was_returned(self, address: str) -> bool:
        """Return whether a step has lost its result, because that held a message which was put back."""
        return False


class Walk:
    def __init__(self, choices: WalkChoices) -> None:
        self._choices = choices
        self._runnable: deque[tuple[Cell | Callable[[Cell], None], Any]] = deque()
        self._steps: list[Cell] = []

    def demand(self, vertex: Vertex, frame: Frame, reader: Cell | Callable[[Cell], None]) -> Cell:
        """Ask for a node's outcome. `reader` gets its cell once that has settled."""
        cell = self._cell(vertex, frame)
        if cell.settled:
            self._runnable.append((reader, cell))
        elif cell.readers is not None:
            cell.readers.append(reader)
        else:
            cell.readers = [reader]
            cell.process = None if vertex.is_step else self._process(cell)
            self._runnable.append((cell, None))
        return cell

    def settle(self, cell: Cell, value: object = None, error: Exception | None = None) -> None:
        if not cell.settled:
            cell.settled, cell.value, cell.error, cell.process = True, value, error, None
            for reader in cell.readers or ():
                self._runnable.append((reader, cell))
            cell.readers, cell.arguments = None, NO_ARGUMENTS

    def take_steps(self) -> list[Cell]:
        """Go as far as the outcomes so far allow, and return the steps that have become ready."""
        ready: list[Cell] = []
        while self._runnable:
            self._run()
            steps, self._steps = self._steps, []
            for step in steps:
                if step.held_by or not step.vertex.is_step:
                    self._runnable.append((step, step))
                else:
                    ready.append(step)
        return ready

    def drop(self, cell: Cell) -> None:
        """Give up on a node, and on all that nothing else reads."""
        self._drop([(cell.vertex, cell.frame)], replaying=False)

    def continue_after_failure(self, failed: Cell) -> None:
        """Stop what was to be joined with a failed node, if all that it does is take a message.

        The run goes on after the failure, so nobody will read those nodes. The others run on, and any message
        that they take is put back when they end.
        """
        while (vertex := failed.vertex).kind != "join":
            sources = [*(failed.items or ()), *(self._cell(each, failed.frame) for each in vertex.sources())]
            origin_of_error = next((each for each in sources if each.error is failed.error), None)
            if origin_of_error is None:
                return
            joined = vertex.reads if origin_of_error.vertex in vertex.reads else ()
            joined = vertex.parts if isinstance(vertex.node, n.Gather) else joined
            unread = [self._cell(each, failed.frame) for each in _release(vertex, joined, failed.frame)]
            for cell in (*unread, *(failed.items or ())):
                if cell.settled or self._would_only_take_a_message(cell):
                    self._drop_unless_failed(cell)
                elif cell.readers is not None:
                    cell.readers.append(self._drop_unless_failed)
            failed = origin_of_error

    def close(self, frame: Frame) -> None:
        """Cut the cycles, so that a finished walk is freed at once and not by the garbage collector."""
        frame.cells.clear()
        self._runnable.clear()
        del self._choices

    def _run(self) -> None:
        while self._runnable:
            reader, message = self._runnable.popleft()
            if not isinstance(reader, Cell):
                reader(message)
            elif not reader.settled:
                if message is not None and message.order > reader.order:
                    reader.order, reader.last_step = message.order, message.last_step
                try:
                    if reader.process is None:
                        self._step(reader, message)
                    else:
                        reader.process.send(message)
                except StopIteration as finished:
                    if reader.process is None:  # No generator has ended: a property of a value has raised.
                        self.settle(
                            reader,
                            error=RuntimeError(f"an argument of {reader.vertex.name} raised StopIteration"),
                        )
                    else:
                        self.settle(reader, finished.value)
                except Failed as failed:
                    self.settle(reader, error=failed.error)
                except BaseException as error:
                    self.settle(reader, error=as_failure(error))

    def _cell(self, vertex: Vertex, frame: Frame) -> Cell:
        while vertex not in frame.cells and frame.item is not vertex.item and frame.parent is not None:
            frame = frame.parent
        cell = frame.cells.get(vertex)
        if cell is None:
            cell = frame.cells[vertex] = Cell(vertex, frame)
        return cell

    def _one(self, cell: Cell, vertex: Vertex) -> Generator[None, Cell, Cell]:
        self.demand(vertex, cell.frame, cell)
        return (yield)

    def _all(self, cell: Cell, vertices: Iterable[Vertex]) -> Generator[None, Cell, list[Any]]:
        cells = [self.demand(vertex, cell.frame, cell) for vertex in vertices]
        for _ in cells:
            (yield).result()
        return [each.value for each in cells]

    def _step(self, cell: Cell, heard: Cell | None) -> None:
        """Ask for the next nodes that a step needs, and mark it ready once they have all succeeded.

        `heard` is `None` when it is first wanted, the step itself when a `.then` holds it, and otherwise a
        node that it needed.
        """
        if heard is None or heard is cell:
            needed = cell.vertex.reads if heard is None else cell.take_holders()
            cell.missing = len(needed)
            for vertex in needed:
                self.demand(vertex, cell.frame, cell)
        else:
            heard.result()
            cell.missing -= 1
        if not cell.missing:
            if cell.arguments is NO_ARGUMENTS:
                cell.arguments = self._arguments(cell)
            self._steps.append(cell)

    def _arguments(self, step: Cell) -> Mapping[str, Any]:
        call = step.vertex.node
        assert isinstance(call, n.Call)
        if not call.reads:
            return call.arguments
        values = [self._cell(read, step.frame).value for read in step.vertex.reads]
        return _arguments_of(call, _reader_of(call, values))

    def _process(self, cell: Cell) -> Process:
        vertex = cell.vertex
        node, parts = vertex.node, vertex.parts
        if vertex.kind in ("inline", "priority", "timeout"):
            # What a flow is given must succeed even if it is never read, but the body need not wait for it.
            try:
                return (yield from self._all(cell, (*vertex.reads, parts[0])))[-1]
            except Failed as failed:
                self._note_if_declared(cell, failed.error)
                raise
        if isinstance(node, n.Undo):
            yield from self._all(cell, parts)
        value_of = _reader_of(node, (yield from self._all(cell, vertex.reads)))
        match node:
            case n.Call():
                return Handoff(node, _arguments_of(node, value_of), cell.ceiling)
            case n.Then():
                first = self._cell(parts[0], cell.frame)
                for step in vertex.holds:
                    self._cell(step, cell.frame).held_by += (first,)
                (yield from self._one(cell, parts[0])).result()
                return (yield from self._one(cell, parts[1])).result()
            case n.Compute():
                return cell.new_context().run(_computed, node, value_of)
            case n.Fail():
                raise Failed(fill(node.value, value_of))
            case n.Done():
                return fill(node.value, value_of)
            case n.Branch():
                tested = (yield from self._one(cell, parts[0])).result()
                taken = 1 if cell.new_context().run(without_secrets, node.predicate, copy_of(tested)) else 2
                return (yield from self._one(cell, parts[taken])).result()
            case n.Catch():
                body = yield from self._one(cell, parts[0])
                if isinstance(body.error, node.errors) and not isinstance(body.error, Defect):
                    self.continue_after_failure(body)
                    body = yield from self._one(cell, parts[1])
                return body.result()
            case n.Caught():
                return (yield from self._one(cell, parts[0])).error
            case n.Gather():
                results = yield from self._all(cell, parts)
                return (
                    dict(zip(node.names, results, strict=True)) if node.pack is dict else node.pack(results)
                )
            case n.Join():
                return (yield from self._join(cell, node))
            case n.Each():
                return (yield from self._each(cell, node, listed(fill(node.items, value_of), node.site)))
            case n.Undo():
                self._choices.arm(cell, [(call, _arguments_of(call, value_of)) for call in node.calls])
                return self._cell(parts[0], cell.frame).value
        raise AssertionError(node)

    def _note_if_declared(self, cell: Cell, error: Exception) -> None:
        """Mark an error of a flow's body as declared or not, if the flow has `raises=`.

        An argument's is left alone.
        """
        node, given = cell.vertex.node, (self._cell(read, cell.frame) for read in cell.vertex.reads)
        raises = node.target.raises if isinstance(node, n.Call) else None
        if raises is not None and not any(each.error is error for each in given):
            vars(error)[DECLARED] = is_among(error, raises)

    def _await_barriers(self, cell: Cell) -> Process:
        """Let the rest of the walk catch up, and then wait for each `.then` that turns out to hold a cell."""
        while True:
            self._steps.append(cell)
            yield
            if not cell.held_by:
                return
            yield from self._all(cell, cell.take_holders())

    def _join(self, cell: Cell, join: n.Join[Any]) -> Process:
        parts = cell.vertex.parts
        decided = self._choices.decision(cell.address)
        replaying = decided is not None
        if decided is None:
            decided = yield from self._decide(cell, join)
            self._choices.decide(cell.address, join.rule, decided)
        else:
            for index in decided:
                yield from self._one(cell, parts[index])
        deciding = {index: self._cell(parts[index], cell.frame) for index in decided}
        losers = [part for index, part in enumerate(parts) if index not in deciding]
        self._choices.note_losers(losers)
        unread = _release(cell.vertex, losers, cell.frame)
        self._drop([(part, cell.frame) for part in unread], replaying=replaying)
        last = deciding[decided[-1]].result()
        if join.rule != "quorum":
            return last
        if join.names:
            return {join.names[index]: member.value for index, member in deciding.items()}
        return [member.value for member in deciding.values()]

    def _decide(self, cell: Cell, join: n.Join[Any]) -> Generator[None, Cell, tuple[int, ...]]:
        places: dict[Cell, deque[int]] = {}
        for index, part in enumerate(cell.vertex.parts):
            places.setdefault(self.demand(part, cell.frame, cell), deque()).append(index)
        successes: list[int] = []
        failures_to_spare = 0 if join.rule == "race" else len(join.members) - join.needed
        while len(successes) < join.needed:
            member = yield
            index = places[member].popleft()
            if member.error is None:
                successes.append(index)
            elif isinstance(member.error, Defect):
                member.result()
            elif (failures_to_spare := failures_to_spare - 1) < 0:
                return (index,)
        return tuple(successes)

    def _each(self, cell: Cell, each: n.Each[Any], items: list[Any]) -> Process:
        item, body = cell.vertex.parts
        yield from self._await_barriers(cell)
        if items and body.item is not item and body is not item:  # The function gave an outer node.
            return [_item_result(each, (yield from self._one(cell, body)))] * len(items)
        numbers = self._choices.number_items(cell.frame.prefix + item.key, cell, items)
        while numbers is None:
            yield  # Whoever drives the walk is ending it.
        results: list[Any] = [None] * len(items)
        running = cell.items = {}
        unstarted = sorted(range(len(items)), key=numbers.__getitem__, reverse=True)
        while running or unstarted:
            while unstarted and len(running) < (each.concurrency or len(items)):
                index = unstarted.pop()
                frame = cell.frame.for_item(item, numbers[index], items[index])
                frame.collects |= each.collects
                running[self.demand(body, frame, cell)] = index
            member = yield
            self._choices.end_item(member)
            try:
                results[running[member]] = _item_result(each, member)
            except Failed:
                for other in running:  # They go on if the failure is caught.
                    self.demand(body, other.frame, self._choices.end_item)
                raise
            del running[member]
            if member.error is not None:
                self.continue_after_failure(member)
        return results

    def _would_only_take_a_message(self, cell: Cell) -> bool:
        """Return whether a node does nothing else but wait, or has ended and put its message back."""
        steps = [each for each in cell.vertex.upstream(lambda each: not each.is_step) if each.is_step]
        calls = [step.node for step in steps if isinstance(step.node, n.Call) and step.node.target.built_in]
        names = {call.name for call in calls}
        if (
            len(calls) == len(steps)
            and "receive" in names
            and names <= {"receive", "sleep", "timeout", "wait_for"}
        ):
            return True
        return any(self._choices.was_returned(cell.frame.prefix + step.key) for step in steps)

    def _drop_unless_failed(self, cell: Cell) -> None:
        if cell.error is None:
            self.drop(cell)

    def _drop(self, pending: list[tuple[Vertex, Frame]], *, replaying: bool) -> None:
        dropped: dict[Cell, None] = {}
        has_returned = False
        while pending:
            vertex, frame = pending.pop()
            if (cell := self._cell(vertex, frame)) in dropped:
                continue
            dropped[cell] = None
            has_ended = cell.settled and not cell.was_interrupted
            if vertex.is_step or vertex.kind == "each":
                address = frame.prefix + (vertex if vertex.is_step else vertex.parts[0]).key
                # A message that made its step fail would do so again.
                is_unread = not (replaying or (has_ended and cell.error))
                has_returned |= self._choices.drop(address, unread=is_unread)
            pending += [(member.vertex, member.frame) for member in cell.items or ()]
            if not (vertex.is_step and has_ended):  # A step that has run has used what it read.
                sources = vertex.reads if vertex.kind == "each" else vertex.sources()
                pending += [(source, frame) for source in _release(vertex, sources, frame)]
        undos = [cell for cell in dropped if cell.vertex.kind == "undo" and not cell.settled]
        for cell in dropped:
            if not cell.settled or (has_returned and cell.error is None and cell.vertex.kind != "undo"):
                cell.settled = False
                self.settle(cell, error=Interrupted(f"{cell.vertex.name} was interrupted, and has no result"))
        for cell in undos:
            self._choices.drop_undo(cell)


def _release(reader: Vertex, sources: Iterable[Vertex], frame: Frame) -> list[Vertex]:
    """Note that a node no longer reads these, and return those that nothing else does."""
    unread = []
    for source, count in Counter(sources).items():
        # One that belongs to an outer frame may be read by other items.
        if source.item is frame.item and source.kind != "item":
            lost = frame.lost_readers.setdefault(source, {})
            lost[reader] = max(count, lost.get(reader, 0))
            if sum(lost.values()) == source.readers:
                unread.append(source)
    return unread


def _reader_of(node: n.Node[Any], values: list[Any]) -> Callable[[Reference], Any]:
    """Return what resolves a node's references, given the results of the nodes that it reads."""
    results: dict[NodeBase, Any] = dict(zip(node.reads, values, strict=True))

    def value_of(reference: Reference) -> Any:
        result = results[reference.__node__]  # A field of it may be a property, which is the author's code.
        return without_secrets(follow, reference, result) if reference.__steps__ else result

    return value_of


def _arguments_of(call: n.Call[Any], value_of: Callable[[Reference], Any]) -> dict[str, Any]:
    return {name: fill(argument, value_of) for name, argument in call.arguments.items()}


def _item_result(each: n.Each[Any], member: Cell) -> object:
    collected = each.collects and member.error is not None and not isinstance(member.error, Defect)
    return member.error if collected else member.result()


def _computed(node: n.Compute[Any], value_of: Callable[[Reference], Any]) -> object:
    def own_copy(argument: object) -> object:
        return copy_of(fill(argument, value_of), objects=isinstance(argument, Reference))

    named = {name: own_copy(argument) for name, argument in node.named.items()}
    value = without_secrets(node.function, *map(own_copy, node.arguments), **named)
    if isinstance(value, n.Node):
        message = "this function returned a node, which would never run: use `.then` or `.branch`, not `.map`"
        raise PlanError("node_as_value", message, node.site)
    return value
