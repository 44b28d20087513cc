"""A nightly pipeline: each customer's orders are summed with pandas, and billed in the shop's own database.

    python pipeline.py                          serves, and runs every night at 02:00
    python pipeline.py 2026-03-01 2026-03-03    runs the nights that have had no run, and exits

It reads orders/DAY.csv, with the columns `customer`, `item` and `cents`, and writes invoices to shop.db.
Kill it whenever you like, and start it again: no invoice is written twice. It needs pandas, pyarrow and the
extra `sqlalchemy`. `flowkit --journal pipeline.journal schedules` shows how the nights stand.
"""

import sys
from datetime import date, datetime, timedelta

import pandas as pd
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from flowkit import Engine, Limit, Node, action, compute, each, flow
from flowkit.integrations.sqlalchemy import Database


class Base(DeclarativeBase):
    pass


class Invoice(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    day: Mapped[date]
    cents: Mapped[int]


shop = create_engine("sqlite:///shop.db")
database = Database(shop)


@action
def read_orders(day: date) -> list[pd.DataFrame]:
    orders = pd.read_csv(f"orders/{day}.csv", dtype={"customer": str}, keep_default_na=False)
    return [of_customer for _, of_customer in orders.groupby("customer")]


@action(process=True, timeout=timedelta(minutes=10))
def total(orders: pd.DataFrame) -> int:
    return int(orders["cents"].sum())


@database.action
def write_invoice(session: Session, customer: str, day: date, cents: int) -> int:
    session.add(invoice := Invoice(customer=customer, day=day, cents=cents))
    session.flush()
    return invoice.id


@flow(concurrency=Limit(1, key=lambda customer, day, orders: customer))
def bill(customer: str, day: date, orders: pd.DataFrame) -> Node[int]:
    """Several nights may be under way at once, but each customer is billed for one at a time."""
    return write_invoice(customer, day, total(orders).output)


def customer_of(orders: pd.DataFrame) -> str:
    return str(orders["customer"].iloc[0])


@flow
def night(day: date) -> Node[list[int]]:
    return each(
        read_orders(day).output, lambda orders: bill.child(compute(customer_of, orders).output, day, orders)
    )


def night_before(at: datetime) -> Node[list[int]]:
    return night(at.date() - timedelta(days=1))


def main(days: list[date]) -> None:
    Base.metadata.create_all(shop)
    with Engine("pipeline.journal", flows=[night]) as engine:
        engine.schedule("nightly", night_before, cron="0 2 * * *", tz="UTC", overlap="queue", missed="all")
        if not days:
            engine.serve()
            return
        engine.backfill("nightly", days[0], days[-1], concurrency=2)
        for at in pd.date_range(days[0], days[-1]):
            invoices = engine.handle(f"nightly@{at:%F}T02:00:00+00:00").result()
            print(f"{at:%F}: {len(invoices)} invoices")


if __name__ == "__main__":
    main([date.fromisoformat(day) for day in sys.argv[1:]])
