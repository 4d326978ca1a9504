import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Collectors;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Runs Java producers for the commands that ../delay/pump.rs describes. */
public final class Paced {
    private record Lane(KafkaProducer<String, byte[]> producer, String name, String prefix, int topics) {}

    private Paced() {}

    public static void main(String[] args) throws Exception {
        var lanes = new ArrayList<Lane>();
        var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = lines.readLine()) != null; ) {
            String[] words = line.split(" ");
            String reply = "";
            switch (words[0]) {
                case "open" -> lanes.add(open(words));
                case "send" -> reply = send(lanes, words);
                default -> {
                    lanes.forEach(lane -> lane.producer.close());
                    lanes.clear();
                }
            }
            System.out.println(reply);
        }
    }

    private static Lane open(String[] words) {
        Map<String, Object> settings = Map.of("bootstrap.servers", words[1], "acks", words[2], "linger.ms", words[3]);
        var producer = new KafkaProducer<>(settings, new StringSerializer(), new ByteArraySerializer());
        return new Lane(producer, words[4], words[5], Integer.parseInt(words[6]));
    }

    private static String send(List<Lane> lanes, String[] words) {
        long interval = Long.parseLong(words[1]) * 1000;
        byte[] value = new byte[Integer.parseInt(words[2])];
        String[][] plans = Arrays.stream(words).skip(3).map(plan -> plan.split(",")).toArray(String[][]::new);
        long[][] micros = new long[lanes.size()][plans[0].length];
        long started = System.nanoTime();
        for (int turn = 0; turn < lanes.size() * plans[0].length; turn++) {
            int index = turn / lanes.size();
            Lane lane = lanes.get(turn % lanes.size());
            long[] times = micros[turn % lanes.size()];
            String number = plans[turn % lanes.size()][index];
            String topic = lane.prefix + "-" + Integer.parseInt(number) % lane.topics;
            long due = started + interval * turn / lanes.size();
            while (System.nanoTime() < due) {
                LockSupport.parkNanos(due - System.nanoTime());
            }
            long sent = System.nanoTime();
            lane.producer.send(new ProducerRecord<>(topic, 0, lane.name + "/" + number, value), (written, error) -> {
                if (error != null) {
                    error.printStackTrace();
                    Runtime.getRuntime().halt(1);
                }
                times[index] = (System.nanoTime() - sent) / 1000;
            });
        }
        lanes.forEach(lane -> lane.producer.flush());
        return interval == 0 ? "" : Arrays.stream(micros)
                .map(times -> Arrays.stream(times).mapToObj(Long::toString).collect(Collectors.joining(",")))
                .collect(Collectors.joining(" "));
    }
}
