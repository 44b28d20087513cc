"""What a plan means, by plain recursion. It knows no journal, no keys and no scheduler.

A plan is a nested list whose head names a rule below, and every value in it is text. Which member of
a concurrent node settles first is not the plan's to say, so `possibilities` tries every choice.
"""

from collections import Counter
from itertools import permutations
from typing import NamedTuple


class Outcome(NamedTuple):
    """A value, or the kind and message of a failure, and the steps without which it could not be known."""

    value: str | None
    failure: tuple[str, str] | None
    steps: frozenset

    def after(self, *earlier):
        return self._replace(steps=self.steps.union(*(outcome.steps for outcome in earlier)))


class Possibility(NamedTuple):
    """One way for a plan to go. The calls that it `needs` must be made, and those it `allows` may be."""

    result: str | tuple[str, str]
    needs: Counter
    allows: Counter


def perform(label, argument):
    """Return a step's value and its failure. The label `a` or `b` fails with that kind, and `odd` may."""
    text = f"{label}({argument})"
    if label in ("a", "b"):
        return None, (label, text)
    return (None, ("a", text)) if label == "odd" and is_odd(argument) else (text, None)


def is_odd(text):
    return sum(text.encode()) % 2 == 1


def items_of(text, count):
    return [f"{text}{index}" for index in range(count)]


def possibilities(plan, argument):
    """Yield every way in which a plan may go."""
    pending = [[]]
    while pending:
        evaluation = Evaluation(pending.pop())
        outcome = evaluation.of(plan, [given(argument)])
        pending += evaluation.roads_not_taken
        calls = evaluation.calls
        yield Possibility(
            outcome.failure or outcome.value, Counter(calls[n] for n in outcome.steps), Counter(calls)
        )


def given(value):
    return lambda: Outcome(value, None, frozenset())


def read(names, place):
    return names[-1 - place % len(names)]()


def known(names):
    """The names that already have values. Only those may be read behind a barrier."""
    return [name for name in names if not hasattr(name, "is_shared")]


class Evaluation:
    """`names` holds what a plan may read, innermost last: each is a function that gives an outcome."""

    def __init__(self, choices):
        self.calls = []
        self.roads_not_taken = []
        self._planned = iter(choices)
        self._made = []

    def of(self, plan, names):
        rule, *parts = plan
        return getattr(self, f"_{rule}")(names, *parts)

    def _choose(self, options):
        options = list(options)
        choice = next(self._planned, None)
        if choice is None:
            choice = 0
            self.roads_not_taken += [[*self._made, other] for other in range(1, len(options))]
        self._made.append(choice)
        return options[choice]

    def _done(self, names, place):
        return read(names, place)

    def _fail(self, names, kind, place):
        source = read(names, place)
        return source if source.failure else Outcome(None, (kind, source.value), source.steps)

    def _step(self, names, label, place):
        source = read(names, place)
        if source.failure:
            return source
        self.calls.append((label, source.value))
        return Outcome(*perform(label, source.value), source.steps | {len(self.calls) - 1})

    def _map(self, names, plan):
        source = self.of(plan, names)
        return source if source.failure else source._replace(value=f"<{source.value}>")

    def _then(self, names, first, following):
        source = self.of(first, names)
        if source.failure:
            return source
        return self.of(following, [*known(names), given(source.value)]).after(source)

    def _share(self, names, shared, body):
        outcome = []

        def once():
            outcome[:] = outcome or [self.of(shared, names)]
            return outcome[0]

        once.is_shared = True
        return self.of(body, [*names, once])

    def _branch(self, names, plan, then, otherwise):
        source = self.of(plan, names)
        if source.failure:
            return source
        return self.of(then if is_odd(source.value) else otherwise, [*names, given(source.value)]).after(
            source
        )

    def _catch(self, names, plan, kind, handler):
        body = self.of(plan, names)
        if not body.failure or body.failure[0] != kind:
            return body
        return self.of(handler, [*names, given(body.failure[1])]).after(body)

    def _gather(self, names, members):
        return self._all([self.of(member, names) for member in members])

    def _race(self, names, members):
        return self._choose([self.of(member, names) for member in members])

    def _first_success(self, names, members):
        return self._quorum(names, 1, members)

    def _quorum(self, names, needed, members):
        outcomes = [self.of(member, names) for member in members]
        successes = [outcome for outcome in outcomes if not outcome.failure]
        if len(successes) >= needed:
            return self._all(self._choose(permutations(successes, needed)))
        failures = [outcome for outcome in outcomes if outcome.failure]
        ruling_out = self._choose(permutations(failures, len(members) - needed + 1))
        return ruling_out[-1].after(*ruling_out)

    def _each(self, names, place, count, concurrency, errors, body):
        source = read(names, place)
        if source.failure:
            return source
        outcomes = []
        for item in items_of(source.value, count):
            outcome = self.of(body, [*names, given(item)])
            if outcome.failure and errors == "collect":
                outcome = Outcome(f"!{outcome.failure[1]}", None, outcome.steps)
            if outcome.failure and concurrency == 1:
                return outcome.after(source, *outcomes)
            outcomes.append(outcome)
        return self._all(outcomes).after(source)

    def _inline(self, names, plan):
        return self.of(plan, names)

    def _child(self, names, place, plan):
        source = read(names, place)
        return source if source.failure else self.of(plan, [given(source.value)]).after(source)

    _code = _child

    def _all(self, outcomes):
        if failures := [outcome for outcome in outcomes if outcome.failure]:
            return self._choose(failures)
        return Outcome("+".join(outcome.value for outcome in outcomes), None, frozenset()).after(*outcomes)
