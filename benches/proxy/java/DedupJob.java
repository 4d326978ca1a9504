import java.time.Duration;
import java.util.Map;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.Stores;
import org.apache.kafka.streams.state.WindowStore;
import org.apache.kafka.streams.state.WindowStoreIterator;

/** Deduplicates by key with a window store on RocksDB. Arguments: bootstrap, input, output, state folder. */
public final class DedupJob {
    private static final Duration WINDOW = Duration.ofMinutes(10);
    private static final String STORE = "seen";

    private DedupJob() {}

    public static void main(String[] args) {
        StreamsBuilder builder = new StreamsBuilder();
        builder.addStateStore(Stores.windowStoreBuilder(
                Stores.persistentWindowStore(STORE, WINDOW, WINDOW, false), Serdes.Bytes(), Serdes.Long()));
        builder.stream(args[1], Consumed.with(Serdes.Bytes(), Serdes.ByteArray()))
                .processValues(FirstOnly::new, STORE)
                .to(args[2], Produced.with(Serdes.Bytes(), Serdes.ByteArray()));
        StreamsConfig settings = new StreamsConfig(
                Map.of("application.id", args[1], "bootstrap.servers", args[0], "state.dir", args[3]));
        new KafkaStreams(builder.build(), settings).start();
    }

    private static final class FirstOnly extends ContextualFixedKeyProcessor<Bytes, byte[], byte[]> {
        private WindowStore<Bytes, Long> seen;

        @Override
        public void process(FixedKeyRecord<Bytes, byte[]> record) {
            if (seen == null) {
                seen = context().getStateStore(STORE);
            }
            long now = record.timestamp();
            try (WindowStoreIterator<Long> twins = seen.fetch(record.key(), now - WINDOW.toMillis(), now)) {
                if (twins.hasNext()) {
                    return;
                }
            }
            seen.put(record.key(), now, now);
            context().forward(record);
        }
    }
}
