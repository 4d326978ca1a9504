import com.google.protobuf.DescriptorProtos.FileDescriptorProto;
import com.google.protobuf.Descriptors.FileDescriptor;
import com.google.protobuf.DynamicMessage;
import com.google.protobuf.TextFormat;
import io.apicurio.registry.serde.avro.AvroKafkaSerializer;
import io.apicurio.registry.serde.protobuf.ProtobufKafkaSerializer;
import java.util.HashMap;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.SchemaBuilder;
import org.apache.avro.generic.GenericRecordBuilder;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Sends the events of serializers.py twice through Apicurio's serializers.
 *
 * <p>usage: ApicurioSender BOOTSTRAP TOPIC REGISTRY_URL avro|protobuf [SETTING=VALUE...]
 */
public final class ApicurioSender {
    private static final String MONEY = """
            name: "money.proto" package: "common" syntax: "proto3"
            message_type { name: "Money" field { name: "cents" number: 1 type: TYPE_INT64 label: LABEL_OPTIONAL } }""";
    private static final String ORDER = """
            name: "order.proto" package: "shop" syntax: "proto3" dependency: "money.proto"
            message_type { name: "Other" field { name: "event_id" number: 9 type: TYPE_STRING label: LABEL_OPTIONAL } }
            message_type { name: "Order"
              field { name: "event_id" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
              field { name: "sent_at" number: 2 type: TYPE_INT64 label: LABEL_OPTIONAL }
              field { name: "price" number: 3 type: TYPE_MESSAGE type_name: ".common.Money" label: LABEL_OPTIONAL } }""";

    private ApicurioSender() {}

    public static void main(String[] args) throws Exception {
        boolean isAvro = args[3].equals("avro");
        Map<String, Object> settings = new HashMap<>(Map.of(
                "bootstrap.servers", args[0],
                "key.serializer", StringSerializer.class,
                "value.serializer", isAvro ? AvroKafkaSerializer.class : ProtobufKafkaSerializer.class,
                "apicurio.registry.url", args[2],
                "apicurio.registry.auto-register", "true",
                "apicurio.registry.artifact.group-id", "a group"));
        for (int at = 4; at < args.length; at++) {
            settings.put(args[at].split("=")[0], args[at].split("=")[1]);
        }
        FileDescriptor file = file(ORDER, file(MONEY));
        try (var producer = new KafkaProducer<String, Object>(settings)) {
            for (int sent = 0; sent < 200; sent++) {
                int number = sent % 100;
                Object value = isAvro ? avro(number) : protobuf(file, number);
                producer.send(new ProducerRecord<>(args[1], "%03d".formatted(number), value)).get();
            }
        }
        // The registry's client leaves threads behind.
        System.exit(0);
    }

    private static Object avro(int number) {
        Schema money = SchemaBuilder.record("common.Money").fields().requiredLong("cents").endRecord();
        Schema order = SchemaBuilder.record("shop.Order").fields().requiredLong("sent_at").requiredString("event_id")
                .name("price").type(money).noDefault().endRecord();
        return new GenericRecordBuilder(order).set("sent_at", System.nanoTime()).set("event_id", "e" + number)
                .set("price", new GenericRecordBuilder(money).set("cents", number + 1L).build()).build();
    }

    private static Object protobuf(FileDescriptor file, int number) throws Exception {
        var order = DynamicMessage.newBuilder(file.findMessageTypeByName("Order"));
        String text = "event_id: 'e%d' sent_at: %d price { cents: %d }";
        TextFormat.merge(text.formatted(number, System.nanoTime(), number + 1), order);
        return order.build();
    }

    private static FileDescriptor file(String text, FileDescriptor... imports) throws Exception {
        return FileDescriptor.buildFrom(TextFormat.parse(text, FileDescriptorProto.class), imports);
    }
}
