"""A producer whose flush fails unless every record was acknowledged."""

from confluent_kafka import KafkaError, KafkaException, Message, Producer


class Sender:
    def __init__(self, bootstrap: str) -> None:
        self.errors: list[KafkaError] = []
        self.producer = Producer({"bootstrap.servers": bootstrap, "on_delivery": self.note})

    def note(self, error: KafkaError | None, _: Message) -> None:
        if error is not None:
            self.errors.append(error)

    def flush(self) -> None:
        self.producer.flush()
        if self.errors:
            raise KafkaException(self.errors[0])
