package example;

import java.time.Instant;
import java.util.Map;
import java.util.UUID;
import org.apache.beam.sdk.Pipeline;
import org.apache.beam.sdk.io.kafka.KafkaIO;
import org.apache.beam.sdk.transforms.MapElements;
import org.apache.beam.sdk.transforms.Values;
import org.apache.beam.sdk.values.TypeDescriptors;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Takes 3,000 orders through a Beam pipeline that is restarted from earlier state. Each try stamps
 * an event with a new id and time, so the identity is json-except:/event_id,/emitted_at.
 */
public record BeamDrill(String bootstrap, String input, String output) {
    public static void main(String[] args) throws Exception {
        if (args.length != 3) {
            System.err.println("usage: BeamDrill BOOTSTRAP INPUT_TOPIC OUTPUT_TOPIC");
            System.exit(2);
        }
        BeamDrill drill = new BeamDrill(args[0], args[1], args[2]);
        drill.placeOrders(3000);
        // The pipeline gets as far as order 2,000, but its last saved position is order 1,000.
        drill.runPipeline(2000);
        drill.savePosition(1000);
        drill.runPipeline(2000);
    }

    /** Reads this many orders from the saved position on. */
    private void runPipeline(int orders) {
        Pipeline pipeline = Pipeline.create();
        pipeline.apply(KafkaIO.<String, String>read()
                        .withBootstrapServers(bootstrap)
                        .withTopic(input)
                        .withKeyDeserializer(StringDeserializer.class)
                        .withValueDeserializer(StringDeserializer.class)
                        .withConsumerConfigUpdates(Map.of("group.id", output, "auto.offset.reset", "earliest"))
                        .withMaxNumRecords(orders)
                        .withoutMetadata())
                .apply(Values.create())
                .apply(MapElements.into(TypeDescriptors.strings()).via(BeamDrill::shipment))
                .apply(KafkaIO.<Void, String>write()
                        .withBootstrapServers(bootstrap)
                        .withTopic(output)
                        .withValueSerializer(StringSerializer.class)
                        .values());
        pipeline.run().waitUntilFinish();
    }

    private static String shipment(String order) {
        return "{\"event_id\":\"%s\",\"emitted_at\":\"%s\",\"order_id\":%s,\"status\":\"shipped\"}"
                .formatted(UUID.randomUUID(), Instant.now(), order);
    }

    /** The direct runner keeps no state of its own, so the position is the consumer group's offset. */
    private void savePosition(long offset) throws Exception {
        try (Admin admin = Admin.create(Map.of("bootstrap.servers", bootstrap))) {
            var position = Map.of(new TopicPartition(input, 0), new OffsetAndMetadata(offset));
            admin.alterConsumerGroupOffsets(output, position).all().get();
        }
    }

    private void placeOrders(int count) {
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            for (int order = 0; order < count; order++) {
                producer.send(new ProducerRecord<>(input, 0, "order-" + order, Integer.toString(order)));
            }
        }
    }
}
