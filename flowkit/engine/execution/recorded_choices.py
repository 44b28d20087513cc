"""The choices that earlier walks of a run have made, as its history has them."""

from collections.abc import Sequence
from typing import Any

from flowkit.engine.execution.item_numbers import digest_of_item, numbers_for, recorded_items
from flowkit.plan.cells import Cell
from flowkit.plan.walk import WalkChoices
from projections.flows import History


class RecordedChoices(WalkChoices):
    """A walk's memory that reads, and records nothing."""

    def __init__(self, history: History) -> None:
        self._history = history

    def decision(self, address: str) -> tuple[int, ...] | None:
        record = self._history.steps.get(address)
        return record.members if record else None

    def number_items(self, address: str, each: Cell, items: list[Any]) -> Sequence[int] | None:
        digests = tuple(map(digest_of_item, items))
        return numbers_for(digests, recorded_items(self._history, address, each, items))
