"""Random conversations, held against a model that shares no code with the product."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from journal import ManualClock
from projections import verify
from projections.square import PROJECTION
from square import Square
from tests.support.oracle.square import Model
from tests.support.square_states import state_of
from tests.support.square_steps import take_step

REGULARS = ["rei", "aoi", "rei/sub", "小明"]
names = st.sampled_from([*REGULARS * 4, "REI", "Aoi", "late", "a b"])
ids = st.sampled_from([*(f"act/{index}" for index in range(16)), "7"])
words = st.sampled_from(
    ["ok", "OK then", "ship", "`", "``", "a@rei", "@rei2", "@小明早", "(@Aoi)", "@rei/sub", "@rei"]
)
bodies = st.lists(words, max_size=3).map(" ".join)
senders = st.lists(names, max_size=2)
pauses = st.sampled_from([0, 1, 1000, 1000, 20_000, 60_000, 90_000, 90_001, 3_600_000, -30_000])


def options(**optional):
    return st.fixed_dictionaries({}, optional=optional)


class Conversation(RuleBasedStateMachine):
    square = None

    @initialize(cap=st.sampled_from([None, None, 4]), throttle=st.sampled_from([None, None, 2]))
    def build(self, cap, throttle):
        self.clock = ManualClock(10**12)
        self.square = Square.in_memory("A model.", cap=cap, throttle=throttle, clock=self.clock)
        self.model = Model(cap, throttle)
        for name in REGULARS:
            self.both("join", name, {})

    def both(self, op, name, args, pause=0):
        self.clock.set(self.clock.now() + pause)
        expected = self.model.step(self.clock.now(), op, name, args)
        assert take_step(self.square, op, name, args) == expected
        assert state_of(self.square) == self.model.state(self.clock.now())

    @rule(name=names, takeover=st.booleans(), pause=pauses)
    def join(self, name, takeover, pause):
        self.both("join", name, {"takeover": takeover}, pause)

    @rule(name=names, op=st.sampled_from(["done", "hold", "resume", "resume", "resume"]), pause=pauses)
    def change(self, name, op, pause):
        self.both(op, name, {"reason": " why "} if op == "hold" else {}, pause)

    @rule(name=names, op=st.sampled_from(["listen", "listen", "ignore"]), other=names)
    def attend(self, name, op, other):
        self.both(op, name, {"target": other})

    @rule(exchanges=st.lists(st.tuples(names, names, st.booleans(), pauses), min_size=1, max_size=4))
    def talk(self, exchanges):
        for speaker, hearer, force, pause in exchanges:
            self.both("express", speaker, {"body": f"@{hearer} hello", "force": force}, pause)

    @rule(
        name=names,
        body=bodies,
        more=options(mentions=senders, reply=ids, no_mention=st.booleans()),
        pause=pauses,
    )
    def express(self, name, body, more, pause):
        self.both("express", name, {"body": body, **more}, pause)

    @rule(
        pair=st.permutations(REGULARS),
        relation=st.sampled_from(["listen", "ignore"]),
        between=st.lists(st.sampled_from(["done", "join", "catch", "express"]), max_size=4),
        pause=pauses,
    )
    def exchange(self, pair, relation, between, pause):
        """Two who concern each other, which independent draws seldom give."""
        hearer, speaker, *_ = pair
        self.both("join", speaker, {})
        self.both("resume", speaker, {})
        self.both(relation, hearer, {"target": speaker})
        self.both("express", speaker, {"body": f"@{hearer} you", "force": True}, 60_000)
        self.both("express", hearer, {"body": "and you"}, pause)
        for op in between:
            self.both(op, hearer, {"body": "hm"} if op == "express" else {})

    @rule(name=names, body=bodies, pause=pauses)
    def ring(self, name, body, pause):
        self.both("express", name, {"body": body, "bell": True, "force": True}, pause)

    @rule(
        name=names,
        args=options(id=ids) | options(mention=st.booleans(), limit=st.integers(0, 3), **{"from": senders}),
        pause=pauses,
    )
    def catch(self, name, args, pause):
        self.both("catch", name, args, pause)

    @rule(
        filters=options(mention=names, fixed=st.sampled_from(["ok", "REI", "t/1"]), **{"from": senders}),
        paging=options(before=ids) | options(after=ids),
        limit=st.integers(1, 4),
        order=st.sampled_from(["asc", "desc"]),
    )
    def history(self, filters, paging, limit, order):
        # Which of two faults is named first is not part of the contract.
        if "7" not in paging.values():
            self.both("history", "rei", {**filters, **paging, "limit": limit, "order": order})

    def teardown(self):
        if self.square is not None:
            with self.square:
                report = verify(self.square.journal, projections=[PROJECTION])
            assert (report.problems, report.checked) == ([], ["square"])


TestConversation = pytest.mark.slow(Conversation.TestCase)
TestConversation.settings = settings(
    max_examples=40, stateful_step_count=25, suppress_health_check=list(HealthCheck)
)
