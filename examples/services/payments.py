"""Publishes 3,000 payments in Avro, and notes in a file how far it has come.

usage: payments.py BOOTSTRAP TOPIC REGISTRY_URL POSITION_FILE [--crash]

With --crash it is killed after sending its second batch and before noting that. Run it again to finish.
Each try has a new `sent_at`, so the identity is `field:/event_id`.
"""

import datetime
import os
import pathlib
import signal
import sys
import uuid

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from sender import Sender

ORDERS = 3000
BATCH = 1000


def publish(bootstrap: str, topic: str, registry_url: str, position: pathlib.Path, crash: bool) -> None:
    schema = pathlib.Path(__file__).with_name("payment.avsc").read_text()
    serialize = AvroSerializer(SchemaRegistryClient({"url": registry_url}), schema)
    context = SerializationContext(topic, MessageField.VALUE)
    sender = Sender(bootstrap)
    for start in range(int(position.read_text()) if position.exists() else 0, ORDERS, BATCH):
        for order in range(start, start + BATCH):
            payment = {
                "sent_at": datetime.datetime.now(datetime.UTC),
                # Made from the order, so that a second try has the same.
                "event_id": uuid.uuid5(uuid.NAMESPACE_URL, f"payment/{order}"),
                "order_id": order,
                "cents": 100 * (order % 20 + 1),
            }
            sender.producer.produce(topic, key=f"customer-{order % 50}", value=serialize(payment, context))
        sender.flush()
        if crash and start == BATCH:
            os.kill(os.getpid(), signal.SIGKILL)
        position.write_text(str(start + BATCH))


if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[5:] not in ([], ["--crash"]):
        sys.exit(__doc__)
    publish(sys.argv[1], sys.argv[2], sys.argv[3], pathlib.Path(sys.argv[4]), crash=len(sys.argv) == 6)
