"""Writes the dropped records in an audit trail back to Kafka.

usage: restore.py bootstrap.servers=HOST:PORT [librdkafka.setting=VALUE ...] < audit.jsonl
"""

import base64
import json
import sys

from confluent_kafka import KafkaError, KafkaException, Message, Producer


def decode(field: str | dict[str, str] | None) -> bytes | None:
    if isinstance(field, dict):
        return base64.b64decode(field["base64"])
    return None if field is None else field.encode()


def main() -> None:
    if len(sys.argv) < 2 or not all("=" in setting for setting in sys.argv[1:]):
        sys.exit(__doc__)
    producer = Producer(
        {"enable.idempotence": "true"} | dict(setting.split("=", 1) for setting in sys.argv[1:])
    )
    restored = failed = 0

    def fail(number: int, cause: object) -> None:
        nonlocal failed
        failed += 1
        print(f"line {number} was not restored: {cause}", file=sys.stderr)

    def send(number: int, text: bytes) -> None:
        def count(error: KafkaError | None, _: Message) -> None:
            nonlocal restored
            if error:
                fail(number, error.str())
            else:
                restored += 1

        line = json.loads(text)
        if line["action"] != "drop":
            return
        if "record" not in line:
            raise ValueError("it was written without audit.record")
        record = line["record"]
        producer.produce(
            line["topic"],
            key=decode(record["key"]),
            value=decode(record["value"]),
            partition=line["partition"],
            timestamp=record["timestamp"],
            headers=[(name, decode(value)) for name, value in record["headers"]],
            on_delivery=count,
        )

    for number, text in enumerate(sys.stdin.buffer, start=1):
        try:
            send(number, text)
        # One bad line, such as one torn by a full disk, must not hold back the rest.
        except (ValueError, KeyError, TypeError, KafkaException) as error:
            fail(number, error)
        if number % 1000 == 0:
            producer.flush()
    producer.flush()
    print(f"{restored} records restored, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
