import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.Stores;

/**
 * With exactly_once_v2, copies INPUT to OUTPUT and writes a running count of its records to TOTALS.
 *
 * <p>Arguments: BOOTSTRAP STATE_DIR INPUT OUTPUT TOTALS
 */
public final class StreamsApp {
    public static void main(String[] args) {
        var settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("state.dir", args[1]);
        settings.put("application.id", "copy-" + args[2]);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);

        var topology = new StreamsBuilder();
        KStream<String, String> input = topology.stream(args[2]);
        input.to(args[3]);
        input.groupBy((key, value) -> "total")
                .count(Materialized.as(Stores.inMemoryKeyValueStore("totals")))
                .toStream()
                .mapValues(count -> count.toString())
                .to(args[4]);

        var streams = new KafkaStreams(topology.build(), settings);
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        streams.start();
    }
}
