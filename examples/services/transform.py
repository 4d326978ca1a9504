"""Takes 3,000 orders through a consume-transform-produce service whose workers fail.

usage: transform.py BOOTSTRAP INPUT_TOPIC OUTPUT_TOPIC

Each output record is keyed by its order, which has one receipt, so the identity is `key`.
"""

import json
import multiprocessing
import os
import signal
import sys

from confluent_kafka import Consumer, KafkaException

from sender import Sender

ORDERS = 3000
BATCH = 1000


def work(bootstrap: str, source: str, sink: str, fault: signal.Signals | None) -> None:
    """Commits after each batch. `fault` strikes when the second is written but not committed."""
    sender = Sender(bootstrap)
    consumer = Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": sink,
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            "session.timeout.ms": 6000,
            "heartbeat.interval.ms": 500,
        }
    )
    consumer.subscribe([source])
    handled, order = 0, -1
    while order < ORDERS - 1:
        message = consumer.poll(1)
        if message is None:
            continue
        if message.error():
            raise KafkaException(message.error())
        order = int(message.value() or b"")
        receipt = json.dumps({"order_id": order, "status": "paid"})
        sender.producer.produce(sink, key=f"receipt-{order}", value=receipt)
        handled += 1
        if handled % BATCH == 0:
            sender.flush()
            if fault is not None and handled == 2 * BATCH:
                os.kill(os.getpid(), fault)
            consumer.commit(asynchronous=False)
    consumer.close()


def main(bootstrap: str, source: str, sink: str) -> None:
    orders = Sender(bootstrap)
    for order in range(ORDERS):
        orders.producer.produce(source, value=str(order), partition=0)
    orders.flush()

    def start(fault: signal.Signals | None) -> multiprocessing.context.SpawnProcess:
        worker = multiprocessing.get_context("spawn").Process(
            target=work, args=(bootstrap, source, sink, fault)
        )
        worker.start()
        return worker

    # The first worker freezes, so the group is rebalanced and the second gets its partition.
    frozen = start(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, frozen.pid or 0, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        # The second is killed, and the third finishes the work.
        for fault, expected in [(signal.SIGKILL, -signal.SIGKILL), (None, 0)]:
            worker = start(fault)
            worker.join()
            if worker.exitcode != expected:
                sys.exit(f"a worker ended with status {worker.exitcode}")
    finally:
        frozen.kill()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
