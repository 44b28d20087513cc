"""One of `capacity.py`'s processes. It answers each order with a line, and dies of any error."""

import json
import os
import queue
import random
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from journal.core.watch import RECHECK_SECONDS
from square import Square
from square.application import Application
from square.catch import Wanted
from square.delivery import presenter, receiver
from square.delivery.ledger import Ledger
from square.delivery.ownership import SessionNames
from square.delivery.session import Session


class Worker:
    """Each public method is an order."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._heard: queue.SimpleQueue[tuple[float, str]] = queue.SimpleQueue()

    def wait(self, waiter: str, location: str, ledger: str) -> None:
        # Out of step, so that with waking off somebody has only just looked when the bell lands.
        time.sleep(random.Random(self._name).uniform(0, RECHECK_SECONDS))
        self._ledger, session = Ledger(Path(ledger)), Session(self._name, "pi")
        square = Square.open(location)
        self._app = Application(square, self._name, SessionNames(self._ledger, session, square.journal))
        self._receiver = (
            receiver.Receiver(self._ledger, session, self._take_offer) if waiter == "receiver" else None
        )
        work: Callable[[], None] = self._receiver.run if self._receiver else self._catch_idle
        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()

    def idle(self, seconds: float) -> float:
        time.sleep(1)  # Start-up is not idling.
        before = time.process_time()
        time.sleep(seconds)
        return 100 * (time.process_time() - before) / seconds

    def report(self, bell: str) -> float:
        self._cpu_before_bell = time.process_time()
        at, text = self._heard.get()
        assert bell in text, text
        return at

    def stop(self) -> float:
        if self._receiver:
            self._receiver.stop()
        self._thread.join()
        return 1000 * (time.process_time() - self._cpu_before_bell)

    def catch(self, start: float, bell: str) -> float:
        time.sleep(max(0, start - time.monotonic()))
        _, caught = self._app.catch_now(Wanted())
        assert [say.body for say in caught.activities] == [bell], caught
        return time.monotonic()

    def close(self) -> None:
        self._app.square.close()
        self._ledger.close()

    def _take_offer(self, offer: presenter.Offer) -> None:
        assert self._receiver is not None
        self._receiver.shown(offer.id)
        self._heard.put((time.monotonic(), offer.page.text))

    def _catch_idle(self) -> None:
        _, caught = self._app.catch_idle(Wanted(), 600_000)
        self._heard.put((time.monotonic(), caught.activities[0].body or ""))


def die(failure: threading.ExceptHookArgs) -> None:
    print(f"{sys.argv[1]}: {failure.exc_value!r}", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    # Delivery rides out a lock error and tries again, which would hide it from the probe.
    presenter.ACCESS_ERRORS = receiver.ACCESS_ERRORS = ()  # type: ignore[attr-defined, assignment]
    threading.excepthook = die
    worker = Worker(sys.argv[1])
    os.write(1, b"null\n")
    for order, *arguments in map(json.loads, sys.stdin):
        os.write(1, json.dumps(getattr(worker, order)(*arguments)).encode() + b"\n")
