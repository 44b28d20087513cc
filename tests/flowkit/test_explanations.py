"""A test that goes wrong is told why."""

import pytest

from flowkit import Stuck, WaitTimeout, action, confirm, receive, wait_for
from flowkit.errors import HumanTaskFailed, InDoubt
from flowkit.testing import TestEngine


@pytest.mark.parametrize(("wait", "deliver"), [(wait_for, TestEngine.signal), (receive, TestEngine.send)])
def test_a_value_of_the_wrong_type_is_logged_before_the_wait_times_out(virtual, caplog, wait, deliver):
    @action
    async def ship() -> str:
        return await wait("address", str, timeout=3600)

    handle = virtual.start(ship())
    deliver(virtual, handle.id, "address", 3)
    with pytest.raises(WaitTimeout):
        handle.result()
    [logged] = [line for line in caplog.messages if "was set aside" in line]
    assert "Expected `str`, got `int`" in logged


def test_a_run_that_time_will_not_end_names_its_signal(virtual):
    @action
    async def ship() -> str:
        return await wait_for("address", str)

    with pytest.raises(Stuck, match="address"):
        virtual.run(ship())


def test_answers_that_were_all_sent_back_give_the_reason():
    @action
    async def approve() -> bool:
        return await confirm("Ship?")

    engine = TestEngine(fakes={confirm: lambda question: "yes"})
    with engine, pytest.raises(HumanTaskFailed, match=r"sent back, the last because .*(bool|true)"):
        engine.run(approve())


def test_a_run_in_doubt_in_memory_points_to_its_handle():
    @action(tier="irreversible")
    def pay() -> None: ...

    def lose_reply():
        raise InDoubt("no reply")

    with TestEngine(fakes={pay: lose_reply}) as engine, pytest.raises(Stuck, match="the handle's method"):
        engine.run(pay())
