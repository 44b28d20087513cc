"""Power cuts, a full disk and I/O errors, at every point of one workload."""

import asyncio
import shutil
from contextlib import suppress
from itertools import count

import pytest

from journal import Journal
from journal.errors import JournalError, StorageFailed
from projections import verify
from tools.harness.bank import Deposited, Noted, balances_projection, deposit, envelopes
from tools.harness.faulty_disk import BROKEN, FULL, Disk

BALANCES = balances_projection()


def prune(journal):
    with journal.write() as tx:
        tx.prune(["account/a", "notes"])


def note(journal):
    with journal.write() as tx:
        tx.append("notes", Noted("x" * 6000))


STEPS = [
    lambda journal: deposit(journal, "a", 1, 2),
    lambda journal: journal.attach(projections=[BALANCES]),
    lambda journal: deposit(journal, "b", 3),
    note,
    prune,
    Journal.compact,
    lambda journal: deposit(journal, "b", 4, 5),
]


def log_of(journal):
    return [envelope._replace(at=0, checksum=0) for envelope in envelopes(journal)]


@pytest.fixture(scope="module")
def logs():
    """The log before the first step, and after each."""
    with Journal(":memory:") as journal:
        return [[], *((step(journal), log_of(journal))[1] for step in STEPS)]


def losses(folder, logs, *, seed=0, syncs=True, durability="full"):
    """Run the workload, and return how many of the possible power cuts broke a promise, and of how many."""
    with Disk(folder / f"{seed}.journal", seed=seed, syncs=syncs) as disk:
        for done, step in enumerate(STEPS, 1):
            # Opened anew now and then, so that cuts also fall in checkpoints and in a log's first commit.
            if done in (1, 4):
                journal = Journal(disk.store(durability=durability), projections=[BALANCES] * (done > 1))
            step(journal)
            disk.acknowledge(done)
            if done in (3, len(STEPS)):
                journal.close()

    def keeps_its_promises(cut):
        done = cut.acknowledged or 0
        with suppress(JournalError), Journal(cut.restore(folder), durability="normal") as recovered:
            return (
                log_of(recovered) in logs[done : done + 2] and verify(recovered, projections=[BALANCES]).clean
            )
        return False

    return sum(not keeps_its_promises(cut) for cut in disk.cuts), len(disk.cuts)


@pytest.mark.parametrize("seed", range(4))
def test_no_power_cut_loses_an_acknowledged_commit(tmp_path, logs, seed):
    lost, cuts = losses(tmp_path, logs, seed=seed)
    assert lost == 0
    assert cuts > 3 * len(STEPS)


@pytest.mark.parametrize("weakness", [{"syncs": False}, {"durability": "normal"}])
def test_without_syncs_the_same_power_cuts_do_lose_commits(tmp_path, logs, weakness):
    assert losses(tmp_path, logs, **weakness)[0] > 0


@pytest.mark.parametrize(("error", "words"), [(FULL, "is full: free some space"), (BROKEN, "disk failed")])
@pytest.mark.slow
def test_a_failure_at_any_write_is_clear_leaves_no_half_state_and_passes(tmp_path, logs, error, words):
    def once_more_if_it_fails(disk, work, check=lambda: None):
        try:
            return work()
        except StorageFailed as failure:
            messages.append(str(failure))
        disk.repair()
        check()
        return work()

    def run(disk):
        with once_more_if_it_fails(disk, lambda: Journal(disk.store())) as journal:
            for step, log in zip(STEPS, logs, strict=False):

                def unchanged(log=log):
                    assert log_of(journal) == log

                once_more_if_it_fails(disk, lambda step=step: step(journal), unchanged)
            disk.repair()
            assert log_of(journal) == logs[-1]
            assert verify(journal).clean

    messages, number = [], 0
    while True:
        with Disk(tmp_path / f"{number}.journal", fail_at=number, error=error) as disk:
            run(disk)
        if not disk.failures:
            break
        number += 1
    assert len(messages) == number > 50
    assert all(words in message for message in messages)


def test_a_commit_that_failed_only_at_its_sync_may_be_found_whole_after_a_crash(tmp_path):
    found = []
    for number in count():
        Journal(path := tmp_path / f"{number}.journal").close()
        with Disk(path, fail_at=number, error=BROKEN) as disk, Journal(disk.store()) as journal:
            with suppress(StorageFailed):
                deposit(journal, "a", 1, 2)
            disk.repair()
            if not disk.failures:
                break
            for suffix in ("", "-wal"):  # What a process that died now would leave.
                shutil.copy(f"{path}{suffix}", f"{path}.left{suffix}")
        with Journal(f"{path}.left") as recovered:
            found.append(len(envelopes(recovered)))
    assert found == [0] * (number - 1) + [2]


def test_a_lost_transaction_fails_every_member_of_its_group(tmp_path):
    Journal(tmp_path / "full.journal").close()

    async def three_writes(journal):
        writes = [journal.awrite(lambda tx: tx.append("s", Deposited("a", 1))) for _ in range(3)]
        return await asyncio.gather(*writes, return_exceptions=True)

    with Disk(tmp_path / "full.journal", fail_at=0) as disk, Journal(disk.store()) as journal:
        assert [type(outcome) for outcome in asyncio.run(three_writes(journal))] == [StorageFailed] * 3
        disk.repair()
        assert asyncio.run(three_writes(journal)) == [1, 2, 3]


def test_a_failure_in_the_middle_of_a_large_transaction_cannot_be_caught_into_a_commit(tmp_path):
    Journal(tmp_path / "full.journal").close()

    def outgrow_the_cache(tx):
        tx.append("s", Noted("x" * 8_000_000))
        tx.execute("SELECT count(*) FROM events")

    def carry_on_regardless(journal):
        with journal.write() as tx:
            tx.append("before", Noted())
            with pytest.raises(StorageFailed):
                tx.isolated(outgrow_the_cache)
            disk.repair()
            tx.append("after", Noted())

    with Disk(tmp_path / "full.journal", fail_at=0) as disk, Journal(disk.store()) as journal:
        with suppress(StorageFailed):
            carry_on_regardless(journal)
        assert [record.stream for record in journal.events()] in ([], ["before", "after"])
        assert verify(journal).clean


@pytest.mark.slow
def test_the_doctor_finds_every_flipped_bit_of_a_stored_event(tmp_path):
    path = tmp_path / "flipped.journal"
    with Journal(path) as journal:
        for account in ("a", "é", "c"):
            deposit(journal, account, 1)
        victim = envelopes(journal)[1]
    whole = path.read_bytes()
    # The row: its length, its position, the types of its columns, and their values.
    start = whole.index(b"account/\xc3\xa9bank") - 13
    assert whole[start + 1] == victim.position
    found = 0
    for bit in range(start * 8, (start + 2 + whole[start]) * 8):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with Journal(path, mode="read") as journal:
            report = verify(journal)
            # Some bits of a row's header hold nothing.
            assert not report.clean or envelopes(journal)[1] == victim, bit - start * 8
            found += not report.clean
    assert found >= 8 * (len(victim.data) + len(victim.stream) + len(victim.type))
