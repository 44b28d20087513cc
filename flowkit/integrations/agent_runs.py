"""One run of an agent as steps, whichever framework drives it.

The framework's own loop is plain code, and runs again in each replay. What it sends to a model or a tool
holds times and made-up ids, so a step is not matched by its input. A first step stands for the prompt and
gives the run an id. Each later one is known by that id, its name, its tool call and a count.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from hashlib import sha256
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from flowkit import Action, Node, PlanError, RetryAfter, RetryPolicy, Step, confirm, step
from flowkit.extending import ClosureCall
from flowkit.integrations.shared_state import SharedState, describe

Ask: TypeAlias = Callable[[Node[bool]], Awaitable[bool]]
"""Takes a `confirm` and gives its answer, as `ask_in_square` does."""
Work: TypeAlias = Callable[[], Awaitable[Any]]

MODEL_RETRY = RetryPolicy(max_attempts=6, initial=1, factor=3, max_delay=60, jitter=0.25)

_CHANGES = "context_changes"

_counts: WeakKeyDictionary[Step, Counter[str]] = WeakKeyDictionary()


def count_in_attempt(what: str) -> int:
    """Return how often this has been asked in the attempt that is running, from 1."""
    counts = _counts.setdefault(step(), Counter())
    counts[what] += 1
    return counts[what]


def is_transient_status(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def retrying_only(
    policy: RetryPolicy | None, is_transient: Callable[[Exception], bool]
) -> RetryPolicy | None:
    """Return a policy that gives up at once on a lasting error, unless it has a `retry_if` of its own."""
    if not isinstance(policy, RetryPolicy | None):
        raise TypeError(f"retry takes a policy, as in RetryPolicy(max_attempts=3), or None, not {policy!r}")
    return policy and dataclasses.replace(policy, retry_if=policy.retry_if or is_transient)


class AgentRun:
    """Makes the steps of one run of an agent. Any of its tasks may use it."""

    def __init__(self, agent: str, id: str, now: float = 0) -> None:
        self.agent = agent
        self.now = now
        """When the latest step that the loop has seen had ended. A replay sees the same."""
        self._id = id
        self._state = SharedState()

    @classmethod
    async def begin(cls, agent: str, prompt: object, context: object) -> Self:
        """Record that an agent was given a prompt, and the object that its tools will be handed."""
        about: dict[str, object] = {"prompt": _json(prompt)[:200].decode(errors="ignore")}
        about["digest"] = digest = digest_of(prompt)
        if (repeat := count_in_attempt(agent + digest)) > 1:
            # If runs of one prompt ever start in another order, the replay stops, and none trade results.
            about["repeat"] = [repeat, digest_of(describe(context))]

        async def start() -> object:
            return {"id": step().idempotency_key, "now": time.time()}

        return cls(agent, **await ClosureCall(f"{agent}.start", start, about))

    async def step(
        self, name: str, work: Work, *, about: object = None, call: str = "", retry: RetryPolicy | None = None
    ) -> Any:
        """Give the JSON data that `work` gives. `call` is the id of the tool call that it is part of."""
        return self._result_of(await self._node(name, partial(_timed, work), about, call, retry))

    async def step_with_state(
        self, name: str, work: Work, objects: dict[str, object], *, about: object = None, call: str = ""
    ) -> Any:
        """Like `step`, for the author's own code, which may change the objects that it is handed.

        The changes are recorded with the outcome. If there are more by the time that the loop goes on, from
        a hook or another tool, or if there is no outcome, they are left in a remark.
        """
        state, has_run = self._state, False

        async def watched() -> object:
            nonlocal has_run
            has_run = True
            try:
                timed = await _timed(work)
            except Exception as error:
                vars(error)[_CHANGES] = state.changes()
                raise
            return timed | {_CHANGES: changes} if (changes := state.changes()) else timed

        node, outcome = self._node(name, watched, about, call), {}
        state.begin_step(objects)
        try:
            outcome = await node
            return self._result_of(outcome)
        except Exception as error:
            outcome = vars(error)
            raise
        finally:
            state.end_step()
            recorded = outcome.get(_CHANGES, [])
            if not has_run:
                state.apply(recorded if node.remark is None else node.remark)
            elif (changes := state.changes()) != recorded:
                node.leave_remark(changes)

    async def request(
        self,
        name: str,
        work: Work,
        retry: RetryPolicy | None,
        wait_asked_by: Callable[[Exception], float | None],
    ) -> Any:
        """Like `step`, for a request to a model. A retry waits for as long as the provider has asked."""

        async def attempt() -> object:
            try:
                return await work()
            except Exception as error:
                if retry and retry.retry_if and retry.retry_if(error) and (wait := wait_asked_by(error)):
                    raise RetryAfter(wait) from error
                raise

        try:
            return await self.step(name, attempt, retry=retry)
        except RetryAfter as given_up:
            error = given_up.__cause__ or given_up
        raise error  # The framework and its user know only the provider's own.

    async def is_approved(self, ask: Ask, agent: str, tool: str, arguments: object, call: str) -> bool:
        question = partial(confirm, f"May {agent} call {tool}?", context=arguments)
        return (
            await self.step(f"approval.{tool}", lambda: ask(question()), about=arguments, call=call) is True
        )

    def _node(
        self, name: str, work: Work, about: object, call: str, retry: RetryPolicy | None = None
    ) -> ClosureCall:
        identity = digest_of([self._id, name, call, about])
        node = ClosureCall(f"{self.agent}.{name}", work, about, retry=retry)
        node.key(f"{identity} {count_in_attempt(identity)}")
        return node

    def _result_of(self, timed: dict[str, Any]) -> Any:
        self.now = max(self.now, timed["at"])
        return timed["result"]


async def _timed(work: Work) -> dict[str, object]:
    return {"result": await work(), "at": time.time()}


def refuse_actions_outside_a_run(actions: Iterable[object]) -> None:
    """Raise if a tool is an action. Some frameworks would only tell the model that it had failed."""
    if found := next((each for each in actions if isinstance(each, Action)), None):
        raise PlanError(
            "outside_step",
            f"the tool {found.name} is an action, so its agent must run inside a sealed action: "
            "call the agent from one, and give that to `engine.run`. "
            "A test must call the action, not its `.fn`",
        )


def ask_directly(question: Node[bool]) -> Node[bool]:
    """Leave a question to the console, the `flowkit` command and `Engine.answer`."""
    return question


def _json(value: object) -> bytes:
    return to_json(value, bytes_mode="base64", fallback=lambda unknown: type(unknown).__name__)


def digest_of(value: object) -> str:
    return sha256(_json(value)).hexdigest()[:16]
