"""Drives confluent-kafka (librdkafka), kafka-python and aiokafka with the commands of ../README.md."""

import asyncio
import json
import sys
import threading
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

import aiokafka
import confluent_kafka
import kafka

Json = dict[str, Any]
Result = tuple[int, int] | str
T = TypeVar("T")

# librdkafka leaves these to the application when a commit meets them.
COORDINATOR_MOVING = {
    "COORDINATOR_LOAD_IN_PROGRESS",
    "COORDINATOR_NOT_AVAILABLE",
    "NOT_COORDINATOR",
    "REQUEST_TIMED_OUT",
    "_TRANSPORT",
    "_WAIT_COORD",
}


def rename(options: Json, **names: str) -> Json:
    """The options that are set, under a client's own names."""
    return {name: options[option] for option, name in names.items() if options.get(option) is not None}


def fields(record: Json) -> Json:
    """The arguments that all three clients name alike."""
    return {
        "topic": record["topic"],
        "partition": record["partition"],
        "key": None if record["key"] is None else record["key"].encode(),
        "value": None if record["value"] is None else record["value"].encode(),
        "headers": [(name, value.encode()) for name, value in record["headers"]],
    }


def python_settings(options: Json) -> Json:
    """The settings that kafka-python and aiokafka name alike."""
    settings = rename(
        options,
        codec="compression_type",
        idempotent="enable_idempotence",
        acks="acks",
        linger_ms="linger_ms",
        client_id="client_id",
    )
    if settings.get("compression_type") == "none":
        del settings["compression_type"]
    return settings | {"bootstrap_servers": options["bootstrap"].split(",")}


class Librdkafka:
    def __init__(self, options: Json) -> None:
        self.options = options
        self.results: list[Result] = []
        self.consumer: confluent_kafka.Consumer | None = None
        settings = rename(
            options,
            codec="compression.type",
            idempotent="enable.idempotence",
            acks="acks",
            linger_ms="linger.ms",
            timeout_ms="message.timeout.ms",
            transactional_id="transactional.id",
            transaction_timeout_ms="transaction.timeout.ms",
        )
        self.producer = confluent_kafka.Producer(settings | self.common_settings())
        if "transactional.id" in settings:
            self.producer.init_transactions()

    def common_settings(self) -> Json:
        tls, sasl = self.options.get("tls"), self.options.get("sasl")
        settings = rename(self.options, bootstrap="bootstrap.servers", client_id="client.id")
        settings["security.protocol"] = ("SASL_" if sasl else "") + ("SSL" if tls else "PLAINTEXT")
        settings["error_cb"] = partial(print, file=sys.stderr, flush=True)
        if tls:
            settings["ssl.ca.location"] = tls["ca"]
            if tls["identity"]:
                settings["ssl.certificate.location"], settings["ssl.key.location"] = tls["identity"]
        if sasl and sasl["mechanism"] == "OAUTHBEARER":
            settings["sasl.mechanism"] = "OAUTHBEARER"
            settings["enable.sasl.oauthbearer.unsecure.jwt"] = True
            settings["sasl.oauthbearer.config"] = f"principal={sasl['username']}"
        elif sasl:
            settings |= rename(
                sasl, mechanism="sasl.mechanism", username="sasl.username", password="sasl.password"
            )
        return settings | dict(self.options["properties"])

    def send(self, record: Json) -> None:
        delivered = partial(self.delivered, len(self.results))
        self.results.append("no delivery report")
        while True:
            try:
                self.producer.produce(**fields(record), timestamp=record["timestamp"], on_delivery=delivered)
            except BufferError:
                self.producer.poll(0.1)
                continue
            except confluent_kafka.KafkaException as error:
                self.results[-1] = str(error)
            return

    def delivered(self, index: int, error: object, message: confluent_kafka.Message) -> None:
        offset = message.offset()
        self.results[index] = (
            str(error) if error else (message.partition() or 0, -1 if offset is None else offset)
        )

    def flush(self) -> list[Result]:
        self.producer.flush()
        results, self.results = self.results, []
        return results

    def new_consumer(self, group: str) -> confluent_kafka.Consumer:
        settings = self.common_settings() | rename(self.options, group_protocol="group.protocol")
        return confluent_kafka.Consumer(settings | {"group.id": group, "auto.offset.reset": "earliest"})

    def offsets(self, command: Json) -> None:
        member = self.new_consumer(command["group"])
        position = confluent_kafka.TopicPartition(command["topic"], 0, command["offset"])
        self.producer.send_offsets_to_transaction([position], member.consumer_group_metadata())
        member.close()

    def consume(self, command: Json) -> list[str]:
        if self.consumer is None:
            self.consumer = self.new_consumer(command["group"])
            self.consumer.subscribe([command["topic"]])
        keys: list[str] = []
        while len(keys) < command["count"]:
            for message in self.consumer.consume(1000, 0.2):
                if error := message.error():
                    raise confluent_kafka.KafkaException(error)
                keys.append((message.key() or b"").decode())
        while True:
            try:
                self.consumer.commit(asynchronous=False)
                return keys
            except confluent_kafka.KafkaException as failure:
                if failure.args[0].name() not in COORDINATOR_MOVING:
                    raise
                time.sleep(0.1)

    def close(self) -> None:
        self.producer.purge()
        if self.consumer is not None:
            self.consumer.close()


class KafkaPython:
    def __init__(self, options: Json) -> None:
        self.producer = kafka.KafkaProducer(**python_settings(options))
        self.sent: list[Any] = []

    def send(self, record: Json) -> None:
        self.sent.append(self.producer.send(**fields(record), timestamp_ms=record["timestamp"]))

    def flush(self) -> list[Result]:
        self.producer.flush()
        results: list[Result] = []
        for future in self.sent:
            try:
                written = future.get()
                results.append((written.partition, written.offset))
            except kafka.errors.KafkaError as error:
                results.append(repr(error))
        self.sent.clear()
        return results

    def close(self) -> None:
        self.producer.close()


class Aiokafka:
    def __init__(self, options: Json) -> None:
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.sent: list[asyncio.Future[Any]] = []
        self.run(self.start(options))

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    async def start(self, options: Json) -> None:
        self.producer = aiokafka.AIOKafkaProducer(**python_settings(options))
        await self.producer.start()

    def send(self, record: Json) -> None:
        self.sent.append(self.run(self.producer.send(**fields(record), timestamp_ms=record["timestamp"])))

    def flush(self) -> list[Result]:
        async def outcomes() -> list[Any]:
            return await asyncio.gather(*self.sent, return_exceptions=True)

        results: list[Result] = [
            repr(outcome) if isinstance(outcome, Exception) else (outcome.partition, outcome.offset)
            for outcome in self.run(outcomes())
        ]
        self.sent.clear()
        return results

    def close(self) -> None:
        self.run(self.producer.stop())


class Driver:
    def __init__(self) -> None:
        self.client: Librdkafka | KafkaPython | Aiokafka | None = None

    def run(self, command: Json) -> Json:
        match command["op"], self.client:
            case "open", old:
                if old:
                    old.close()
                clients: Json = {"Librdkafka": Librdkafka, "KafkaPython": KafkaPython, "Aiokafka": Aiokafka}
                self.client = clients[command["client"]](command)
            case "send", client if client:
                for record in command["records"]:
                    client.send(record)
            case "flush", client if client:
                return {"results": client.flush()}
            case "begin", Librdkafka() as client:
                client.producer.begin_transaction()
            case "commit", Librdkafka() as client:
                client.producer.commit_transaction()
            case "abort", Librdkafka() as client:
                client.producer.abort_transaction()
            case "offsets", Librdkafka() as client:
                client.offsets(command)
            case "consume", Librdkafka() as client:
                return {"keys": client.consume(command)}
            case op, _:
                raise ValueError(f"this client cannot {op}")
        return {}


def main() -> None:
    driver = Driver()
    for line in sys.stdin:
        try:
            reply = driver.run(json.loads(line))
        except (confluent_kafka.KafkaException, kafka.errors.KafkaError, aiokafka.errors.KafkaError) as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
