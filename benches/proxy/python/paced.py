"""Runs librdkafka producers for the commands that ../delay/pump.rs describes."""

import os
import sys
import threading
import time
from functools import partial

import confluent_kafka


class Lane:
    def __init__(
        self, bootstrap: str, acks: str, linger_ms: str, name: str, prefix: str, topics: str
    ) -> None:
        self.name, self.prefix, self.topics = name, prefix, int(topics)
        self.micros: list[int] = []
        # Java's batches, requests in flight and sockets, so that the round trip is what limits both.
        like_java = {"batch.size": 16384, "max.in.flight": 5, "socket.nagle.disable": True}
        self.producer = confluent_kafka.Producer(
            {"bootstrap.servers": bootstrap, "acks": acks, "linger.ms": linger_ms, **like_java}
        )
        self.is_open = True
        threading.Thread(target=self.poll, daemon=True).start()

    def poll(self) -> None:
        while self.is_open:
            self.producer.poll(0.01)

    def send(self, number: str, value: bytes) -> None:
        topic = f"{self.prefix}-{int(number) % self.topics}"
        delivered = partial(self.delivered, time.perf_counter_ns())
        self.producer.produce(topic, value, f"{self.name}/{number}", partition=0, on_delivery=delivered)

    def delivered(self, sent: int, error: object, _message: confluent_kafka.Message) -> None:
        if error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        self.micros.append((time.perf_counter_ns() - sent) // 1000)


def send(lanes: list[Lane], interval_micros: str, value_bytes: str, *plans: str) -> str:
    step, value = int(interval_micros) / 1e6 / len(lanes), bytes(int(value_bytes))
    numbers = [plan.split(",") for plan in plans]
    due = time.perf_counter()
    for turn in zip(*numbers, strict=True):
        for lane, number in zip(lanes, turn, strict=True):
            if step:
                time.sleep(max(0, due - time.perf_counter()))
                due += step
            lane.send(number, value)
    # flush() would compete with the polling thread, and then sleep through the last report.
    while any(len(lane.micros) < len(numbers[0]) for lane in lanes):
        time.sleep(0.001)
    reply = " ".join(",".join(map(str, lane.micros)) for lane in lanes) if step else ""
    for lane in lanes:
        lane.micros = []
    return reply


def main() -> None:
    lanes: list[Lane] = []
    for line in sys.stdin:
        command, *words = line.split()
        reply = ""
        if command == "open":
            lanes.append(Lane(*words))
        elif command == "send":
            reply = send(lanes, *words)
        else:
            while lanes:
                lanes.pop().is_open = False
        print(reply, flush=True)


if __name__ == "__main__":
    main()
