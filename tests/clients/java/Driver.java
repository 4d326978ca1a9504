import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Drives Kafka's Java client with the commands of ../README.md. */
public final class Driver {
    private static final Duration POLL = Duration.ofMillis(200);
    private static final Map<String, String> LOGIN_MODULES = Map.of(
            "PLAIN", "plain.PlainLoginModule",
            "SCRAM-SHA-256", "scram.ScramLoginModule",
            "SCRAM-SHA-512", "scram.ScramLoginModule",
            "OAUTHBEARER", "oauthbearer.OAuthBearerLoginModule");

    private final List<Future<RecordMetadata>> sent = new ArrayList<>();
    private JsonNode options;
    private KafkaProducer<String, String> producer;
    private KafkaConsumer<String, String> consumer;
    private KafkaShareConsumer<String, String> shareConsumer;

    public static void main(String[] args) throws IOException {
        var json = new ObjectMapper();
        var driver = new Driver();
        var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = lines.readLine()) != null; ) {
            Map<String, ?> reply;
            try {
                reply = driver.run(json.readTree(line));
            } catch (RuntimeException | InterruptedException error) {
                reply = Map.of("error", describe(error));
            }
            System.out.println(json.writeValueAsString(reply));
        }
        System.exit(0);
    }

    private Map<String, ?> run(JsonNode command) throws IOException, InterruptedException {
        switch (command.get("op").asText()) {
            case "open" -> open(command);
            case "send" -> command.get("records").forEach(this::send);
            case "begin" -> producer.beginTransaction();
            case "commit" -> producer.commitTransaction();
            case "abort" -> producer.abortTransaction();
            case "offsets" -> sendOffsets(command);
            case "flush" -> {
                return Map.of("results", flush());
            }
            case "consume" -> {
                return Map.of("keys", consume(command));
            }
            default -> throw new IllegalArgumentException("unknown op");
        }
        return Map.of();
    }

    private void open(JsonNode command) throws IOException {
        if (producer != null) {
            producer.close(Duration.ZERO);
        }
        if (consumer != null) {
            consumer.close();
            consumer = null;
        }
        if (shareConsumer != null) {
            shareConsumer.close();
            shareConsumer = null;
        }
        options = command;
        var settings = settings(Map.of(
                "codec", "compression.type",
                "idempotent", "enable.idempotence",
                "acks", "acks",
                "linger_ms", "linger.ms",
                "transactional_id", "transactional.id",
                "transaction_timeout_ms", "transaction.timeout.ms"));
        if (options.hasNonNull("timeout_ms")) {
            int timeout = options.get("timeout_ms").asInt();
            settings.putIfAbsent("delivery.timeout.ms", timeout);
            settings.putIfAbsent("max.block.ms", timeout);
            settings.putIfAbsent("request.timeout.ms", Math.min(timeout / 2, 30_000));
        }
        producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        if (options.hasNonNull("transactional_id")) {
            producer.initTransactions();
        }
    }

    /** The settings that all clients share, and the options that {@code names} translates. */
    private Map<String, Object> settings(Map<String, String> names) throws IOException {
        var settings = new HashMap<String, Object>();
        var allNames = new HashMap<>(names);
        allNames.putAll(Map.of("bootstrap", "bootstrap.servers", "client_id", "client.id"));
        allNames.forEach((option, name) -> {
            if (options.hasNonNull(option)) {
                settings.put(name, options.get(option).asText());
            }
        });
        JsonNode tls = options.path("tls");
        JsonNode sasl = options.path("sasl");
        settings.put("security.protocol", (sasl.isObject() ? "SASL_" : "") + (tls.isObject() ? "SSL" : "PLAINTEXT"));
        if (tls.isObject()) {
            settings.put("ssl.truststore.type", "PEM");
            settings.put("ssl.truststore.location", tls.get("ca").asText());
        }
        if (tls.hasNonNull("identity")) {
            settings.put("ssl.keystore.type", "PEM");
            settings.put("ssl.keystore.certificate.chain", Files.readString(Path.of(tls.at("/identity/0").asText())));
            settings.put("ssl.keystore.key", Files.readString(Path.of(tls.at("/identity/1").asText())));
        }
        if (sasl.isObject()) {
            String mechanism = sasl.get("mechanism").asText();
            String login = mechanism.equals("OAUTHBEARER")
                    ? "unsecuredLoginStringClaim_sub=" + sasl.get("username")
                    : "username=" + sasl.get("username") + " password=" + sasl.get("password");
            settings.put("sasl.mechanism", mechanism);
            settings.put("sasl.jaas.config",
                    "org.apache.kafka.common.security." + LOGIN_MODULES.get(mechanism) + " required " + login + ";");
        }
        options.path("properties").forEach(pair -> settings.put(pair.get(0).asText(), pair.get(1).asText()));
        return settings;
    }

    private void send(JsonNode wanted) {
        var record = new ProducerRecord<>(wanted.get("topic").asText(), wanted.get("partition").asInt(),
                wanted.get("timestamp").asLong(), wanted.get("key").textValue(), wanted.get("value").textValue());
        for (JsonNode header : wanted.get("headers")) {
            record.headers().add(header.get(0).asText(), header.get(1).asText().getBytes(StandardCharsets.UTF_8));
        }
        try {
            sent.add(producer.send(record));
        } catch (RuntimeException error) {
            sent.add(CompletableFuture.failedFuture(error));
        }
    }

    private List<Object> flush() throws InterruptedException {
        producer.flush();
        var results = new ArrayList<Object>();
        for (var future : sent) {
            try {
                RecordMetadata written = future.get();
                results.add(List.of(written.partition(), written.offset()));
            } catch (ExecutionException error) {
                results.add(describe(error.getCause()));
            }
        }
        sent.clear();
        return results;
    }

    private void sendOffsets(JsonNode command) throws IOException {
        ConsumerGroupMetadata group;
        try (var member = new KafkaConsumer<>(
                consumerSettings(command), new StringDeserializer(), new StringDeserializer())) {
            group = member.groupMetadata();
        }
        var position = new OffsetAndMetadata(command.get("offset").asLong());
        producer.sendOffsetsToTransaction(Map.of(new TopicPartition(command.get("topic").asText(), 0), position), group);
    }

    private Map<String, Object> consumerSettings(JsonNode command) throws IOException {
        var settings = settings(Map.of());
        settings.put("group.id", command.get("group").asText());
        return settings;
    }

    private List<String> consume(JsonNode command) throws IOException {
        var topics = List.of(command.get("topic").asText());
        var settings = consumerSettings(command);
        String protocol = options.path("group_protocol").asText("classic");
        boolean share = protocol.equals("share");
        if (share && shareConsumer == null) {
            shareConsumer = new KafkaShareConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
            shareConsumer.subscribe(topics);
        } else if (!share && consumer == null) {
            settings.putAll(Map.of(
                    "group.protocol", protocol, "auto.offset.reset", "earliest", "isolation.level", "read_committed"));
            consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
            consumer.subscribe(topics);
        }
        var keys = new ArrayList<String>();
        while (keys.size() < command.get("count").asInt()) {
            (share ? shareConsumer.poll(POLL) : consumer.poll(POLL)).forEach(record -> keys.add(record.key()));
        }
        if (share) {
            shareConsumer.commitSync();
        } else {
            consumer.commitSync();
        }
        return keys;
    }

    private static String describe(Throwable error) {
        return error.getCause() == null ? error.toString() : error + ": " + describe(error.getCause());
    }
}
