"""Publishes the 3,000 rows of an outbox table, and marks them as sent.

usage: outbox.py BOOTSTRAP TOPIC DATABASE [--crash]

With --crash it is killed after sending its second batch and before marking those rows. Run it again
to finish. The key names a customer, who has many events, so the identity is `header:event-id`.
"""

import json
import os
import signal
import sqlite3
import sys
import uuid

from sender import Sender

ORDERS = 3000
BATCH = 1000


def open_outbox(path: str) -> sqlite3.Connection:
    """The first run fills the table, as an application does in the transactions of its orders."""
    database = sqlite3.connect(path)
    with database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS outbox"
            " (id INTEGER PRIMARY KEY, event_id TEXT, customer TEXT, payload TEXT, sent INTEGER DEFAULT 0)"
        )
        database.executemany(
            "INSERT OR IGNORE INTO outbox (id, event_id, customer, payload) VALUES (?, ?, ?, ?)",
            (
                (order, str(uuid.uuid4()), f"customer-{order % 50}", json.dumps({"order_id": order}))
                for order in range(ORDERS)
            ),
        )
    return database


def relay(bootstrap: str, topic: str, database: sqlite3.Connection, crash: bool) -> None:
    sender = Sender(bootstrap)
    unsent = "SELECT id, event_id, customer, payload FROM outbox WHERE NOT sent ORDER BY id LIMIT ?"
    batches = 0
    while rows := database.execute(unsent, [BATCH]).fetchall():
        for _, event_id, customer, payload in rows:
            sender.producer.produce(topic, key=customer, value=payload, headers={"event-id": event_id})
        sender.flush()
        batches += 1
        if crash and batches == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with database:
            database.executemany("UPDATE outbox SET sent = 1 WHERE id = ?", (row[:1] for row in rows))


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[4:] not in ([], ["--crash"]):
        sys.exit(__doc__)
    relay(sys.argv[1], sys.argv[2], open_outbox(sys.argv[3]), crash=len(sys.argv) == 5)
