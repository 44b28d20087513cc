"""`Limit`: how much of an action or a flow may run at once, or start in a period."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from msgspec import Raw

from flowkit.definition.contract import Contract
from flowkit.definition.references import Known
from flowkit.errors import DeclarationError, InvalidValue
from flowkit.values.masking import masked, refuse_secret
from flowkit.values.numbers import is_count, is_finite
from journal import Duration
from journal.common.durations import checked_milliseconds
from journal.common.names import name_fault
from journal.common.terminal import one_line
from projections.flows.events import Quota

MAX_RATE_STARTS = 10_000


@dataclass(frozen=True)
class Limit:
    """A `concurrency=` of `count` at once, or a `rate=` of `count` starts in any period of length `per`.

    `key` is a function of the arguments that gives text or a number. Each key has the whole limit to itself.
    """

    count: int
    _: KW_ONLY
    per: Duration | None = None
    key: Callable[..., str | float] | None = None


class Limits:
    """The checked `concurrency=` and `rate=` of one declaration."""

    def __init__(self, contract: Contract, concurrency: object, rate: object) -> None:
        self._contract = contract
        self.concurrency = _checked_concurrency(contract.name, concurrency)
        self.rate = _checked_rate(contract.name, rate)
        self.period = checked_milliseconds(self.rate.per or 0, "the period of a rate") if self.rate else 0
        given = [limit for limit in (self.concurrency, self.rate) if limit]
        self.has_key = any(limit.key is not None for limit in given)
        # The first slot is held in line for the second, so it must not be the one that all keys share.
        self._in_order = sorted(given, key=lambda limit: limit.key is None)
        for key in (limit.key for limit in given if limit.key is not None):
            if not callable(key) or inspect.iscoroutinefunction(key):
                raise DeclarationError(
                    f"{contract.name}: the key of a limit is a plain function of the arguments, not {key!r}"
                )
            contract.check_fit(key, "the key of a limit")

    def quotas(
        self, arguments: Mapping[str, Known], recorded: Callable[[], Iterable[Raw]] = tuple
    ) -> tuple[Quota, ...]:
        """Return the limits of one call, in the order in which it queues. Raises `InvalidValue`."""
        return tuple(
            Quota(
                self._contract.name,
                int(limit.count),
                "" if limit.key is None else self._key_text(limit.key, arguments, recorded()),
                self.period if limit is self.rate else 0,
            )
            for limit in self._in_order
        )

    def _key_text(self, function: Any, arguments: Mapping[str, Known], recorded: Iterable[Raw]) -> str:
        contract = self._contract
        what = f"the key of a limit of {contract.name}"
        try:
            key = contract.invoke(function, contract.fresh(arguments))
        except Exception as error:
            raise InvalidValue(f"{what} raised {one_line(masked(repr(error)), 200)}") from error
        if isinstance(key, str):
            text = str.__str__(key)  # An enum's member stands for its value.
        elif is_finite(key):
            text = str(int(key) if key % 1 == 0 else float(key))
        else:
            shown = repr(key) if key is None or isinstance(key, bool | float) else f"a {type(key).__name__}"
            raise InvalidValue(f"{what} must be text or a number, not {shown}")
        refuse_secret(text, what, recorded=recorded)
        if fault := name_fault(text, what, blank=True):
            raise InvalidValue(fault)
        return text


def limits_of(contract: Contract, options: Mapping[str, Any]) -> Limits | None:
    """Return the limits among a declaration's options, if there are any."""
    concurrency, rate = options.get("concurrency"), options.get("rate")
    return None if concurrency is None and rate is None else Limits(contract, concurrency, rate)


def _checked_concurrency(name: str, given: Any) -> Limit | None:
    limit = given if isinstance(given, Limit | None) else Limit(given)
    if limit and not is_count(limit.count):
        raise DeclarationError(f"{name}: concurrency is a whole number from 1, not {limit.count!r}")
    if limit and limit.per is not None:
        raise DeclarationError(f"{name}: concurrency has no period: give a limit with `per=` as `rate=`")
    return limit


def _checked_rate(name: str, given: Any) -> Limit | None:
    match given:
        case None:
            return None
        case Limit(count, per=per) | (count, per) if is_count(count, MAX_RATE_STARTS) and per is not None:
            return given if isinstance(given, Limit) else Limit(count, per=per)
    raise DeclarationError(
        f"{name}: a rate is 1 to {MAX_RATE_STARTS:,} starts and their period, "
        f"as in (10, 60) or Limit(10, per=60), not {given!r}"
    )
