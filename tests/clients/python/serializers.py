"""Sends 100 events twice through Confluent's serializers, each time with a new `sent_at`.

usage: serializers.py BOOTSTRAP TOPIC REGISTRY_URL avro|protobuf|json prefix|header

Each record's key is its event's number. The second round has a newer schema, in which the fields have moved.
`price` is of a type that another subject defines.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

from confluent_kafka import Producer
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
    prefix_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, text_format

Event = dict[str, Any]
Serialize = Callable[[Event, SerializationContext], bytes | None]

MONEY_PROTO = """name: "money.proto" package: "common" syntax: "proto3"
message_type { name: "Money" field { name: "cents" number: 1 type: TYPE_INT64 label: LABEL_OPTIONAL } }"""
ORDER_PROTO = """name: "order.proto" package: "shop" syntax: "proto3" dependency: "money.proto"
message_type { name: "Other" field { name: "event_id" number: 9 type: TYPE_STRING label: LABEL_OPTIONAL } }
message_type { name: "Events" nested_type { name: "Order"
  field { name: "event_id" number: %d type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "sent_at" number: %d type: TYPE_INT64 label: LABEL_OPTIONAL }
  field { name: "price" number: 3 type: TYPE_MESSAGE type_name: ".common.Money" label: LABEL_OPTIONAL } } }"""


def avro(registry: SchemaRegistryClient, settings: dict[str, Any], is_newer: bool) -> Serialize:
    money = {"type": "record", "name": "common.Money", "fields": [{"name": "cents", "type": "long"}]}
    registry.register_schema("money", Schema(json.dumps(money), "AVRO"))
    types = [("sent_at", "long"), ("event_id", "string"), ("price", "common.Money")]
    fields = [{"name": name, "type": kind} for name, kind in (types[::-1] if is_newer else types)]
    order = json.dumps({"type": "record", "name": "shop.Order", "fields": fields})
    schema = Schema(order, "AVRO", [SchemaReference("common.Money", "money", 1)])
    serialize: Serialize = AvroSerializer(registry, schema, conf=settings)
    return serialize


def protobuf(registry: SchemaRegistryClient, settings: dict[str, Any], is_newer: bool) -> Serialize:
    pool = descriptor_pool.DescriptorPool()
    for text in [MONEY_PROTO, ORDER_PROTO % ((5, 4) if is_newer else (1, 2))]:
        file = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
        pool.AddSerializedFile(file.SerializeToString())
    order = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Events.Order"))
    serialize: Callable[[Any, SerializationContext], bytes] = ProtobufSerializer(order, registry, settings)
    return lambda event, context: serialize(json_format.ParseDict(event, order()), context)


def json_schema(registry: SchemaRegistryClient, settings: dict[str, Any], is_newer: bool) -> Serialize:
    schema = {"title": "Order", "type": "object", "required": ["event_id"] if is_newer else []}
    schema["$schema"] = "http://json-schema.org/draft-07/schema#"
    serialize: Serialize = JSONSerializer(json.dumps(schema), registry, conf=settings)
    return serialize


def main(bootstrap: str, topic: str, registry_url: str, kind: str, framing: str) -> None:
    registry, producer = (
        SchemaRegistryClient({"url": registry_url}),
        Producer({"bootstrap.servers": bootstrap}),
    )
    name_schema = header_schema_id_serializer if framing == "header" else prefix_schema_id_serializer
    make = {"avro": avro, "protobuf": protobuf, "json": json_schema}[kind]
    for is_newer in [False, True]:
        serialize = make(registry, {"schema.id.serializer": name_schema}, is_newer)
        for number in range(100):
            event = {"sent_at": time.time_ns(), "event_id": f"e{number}", "price": {"cents": number + 1}}
            headers: list[tuple[str, str | bytes | None]] = []
            value = serialize(event, SerializationContext(topic, MessageField.VALUE, headers))
            producer.produce(topic, key=f"{number:03}", value=value, headers=headers)
        producer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
