package example;

import java.util.concurrent.atomic.AtomicReference;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** Turns order numbers into invoices. It writes values only, so its identity is json:/order_id. */
final class InvoiceJob {
    /** The job fails, once, when it meets this order. */
    static final AtomicReference<String> FAIL_AT = new AtomicReference<>();

    private InvoiceJob() {}

    static void define(
            StreamExecutionEnvironment env, String bootstrap, String input, String output,
            DeliveryGuarantee guarantee) {
        KafkaSource<String> orders = KafkaSource.<String>builder()
                .setBootstrapServers(bootstrap)
                .setTopics(input)
                .setStartingOffsets(OffsetsInitializer.earliest())
                .setValueOnlyDeserializer(new SimpleStringSchema())
                .build();
        KafkaSink<String> invoices = KafkaSink.<String>builder()
                .setBootstrapServers(bootstrap)
                .setRecordSerializer(KafkaRecordSerializationSchema.builder()
                        .setTopic(output)
                        .setValueSerializationSchema(new SimpleStringSchema())
                        .build())
                .setDeliveryGuarantee(guarantee)
                .setTransactionalIdPrefix(output)
                .setProperty("transaction.timeout.ms", "600000")
                .setProperty("interceptor.classes", Progress.class.getName())
                .build();
        env.fromSource(orders, WatermarkStrategy.noWatermarks(), "orders").uid("orders")
                .map(InvoiceJob::invoice).uid("invoice")
                .sinkTo(invoices).uid("invoices");
    }

    private static String invoice(String order) {
        if (order.equals(FAIL_AT.get())) {
            FAIL_AT.set(null);
            throw new IllegalStateException("injected failure at order " + order);
        }
        return "{\"order_id\":" + order + ",\"status\":\"invoiced\"}";
    }
}
