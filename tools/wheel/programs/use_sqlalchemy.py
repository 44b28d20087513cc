"""A run that is asked for twice writes to its own database once."""

from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from flowkit import Engine
from flowkit.integrations.sqlalchemy import Database

shop = create_engine("sqlite:///shop.db")
with shop.begin() as connection:
    connection.execute(text("CREATE TABLE payments (cents INTEGER)"))


@Database(shop).action
def pay(session: Session, cents: int) -> None:
    session.execute(text("INSERT INTO payments VALUES (:cents)"), {"cents": cents})


for _ in range(2):
    with Engine("shop.journal") as engine:
        engine.run(pay(500), id="order-1")

with shop.connect() as connection:
    assert connection.scalars(text("SELECT cents FROM payments")).all() == [500]
