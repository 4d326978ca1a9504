import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.Scanner;
import java.util.SplittableRandom;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * For each line "BOOTSTRAP TOPIC COUNT", sends 1 KiB records with default settings, a tenth of them
 * duplicates, and prints the nanoseconds taken and the number of distinct keys.
 */
public final class Pump {
    private Pump() {}

    public static void main(String[] args) throws Exception {
        Scanner orders = new Scanner(System.in, StandardCharsets.UTF_8);
        while (orders.hasNext()) {
            pump(orders.next(), orders.next(), orders.nextLong());
        }
    }

    private static void pump(String bootstrap, String topic, long count) throws Exception {
        SplittableRandom random = new SplittableRandom(1);
        byte[] value = new byte[1024];
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap);
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            producer.send(new ProducerRecord<>(topic, key(0), value)).get();
            long distinct = 1;
            long started = System.nanoTime();
            for (long sent = 1; sent < count; sent++) {
                long number = random.nextInt(10) == 0 ? random.nextLong(distinct) : distinct++;
                producer.send(new ProducerRecord<>(topic, key(number), value));
            }
            producer.flush();
            System.out.println(System.nanoTime() - started + " " + distinct);
        }
    }

    private static byte[] key(long number) {
        String digits = Long.toString(1_000_000_000_000L + number).substring(1);
        return ("00000000-0000-4000-8000-" + digits).getBytes(StandardCharsets.US_ASCII);
    }
}
