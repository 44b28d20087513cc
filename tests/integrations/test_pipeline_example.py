"""examples/pipeline.py, killed again and again."""

import sqlite3
import sys
from contextlib import closing, suppress

import pytest

from flowkit import Engine
from tools.harness.processes import PATIENCE, ROOT, eventually, started

DAYS = ["2026-02-28", "2026-03-01", "2026-03-02", "2026-03-03"]
CUSTOMERS = {"acme": [5, 7], "NA": [9], "007": [1, 1, 1]}


def invoices(folder):
    with closing(sqlite3.connect(folder / "shop.db")) as shop, suppress(sqlite3.OperationalError):
        return sorted(shop.execute("SELECT day, customer, cents FROM invoices"))
    return []


@pytest.mark.slow
def test_each_customer_is_billed_once_for_each_night_whenever_it_is_killed(tmp_path):
    (tmp_path / "orders").mkdir()
    lines = [f"{customer},tea,{cents}" for customer, orders in CUSTOMERS.items() for cents in orders]
    for day in DAYS:  # As a spreadsheet saves it.
        text = "\ufeff" + "\r\n".join(["customer,item,cents", *lines, ""])
        (tmp_path / "orders" / f"{day}.csv").write_bytes(text.encode())
    program = sys.executable, ROOT / "examples" / "pipeline.py", "2026-03-01", "2026-03-04"

    for written in (1, 4, 8):
        with started(*program, cwd=tmp_path):
            eventually(lambda written=written: len(invoices(tmp_path)) >= written)
    with started(*program, cwd=tmp_path) as last:
        assert last.communicate(timeout=PATIENCE)[0].count("3 invoices") == 4

    expected = [(day, customer, sum(orders)) for day in DAYS for customer, orders in CUSTOMERS.items()]
    assert invoices(tmp_path) == sorted(expected)
    with Engine(tmp_path / "pipeline.journal", worker=False) as engine:
        assert {run.status for run in engine.runs()} == {"completed"}
        assert max(len(step.attempts) for run in engine.runs() for step in engine.handle(run.id).steps()) > 1
