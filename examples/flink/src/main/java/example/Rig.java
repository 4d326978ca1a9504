package example;

import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;
import org.apache.flink.api.common.JobID;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.RestartStrategyOptions;
import org.apache.flink.configuration.StateRecoveryOptions;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.core.execution.SavepointFormatType;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.minicluster.MiniClusterConfiguration;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** A Flink cluster in this process, on which the job takes checkpoints only when told to. */
final class Rig {
    private final MiniCluster flink =
            new MiniCluster(new MiniClusterConfiguration.Builder().withRandomPorts().build());
    private final String bootstrap;
    private final String input;
    private final String output;
    private final String savepoints;
    private JobID job;

    Rig(String bootstrap, String input, String output, Path savepoints) throws Exception {
        this.bootstrap = bootstrap;
        this.input = input;
        this.output = output;
        this.savepoints = savepoints.toUri().toString();
        flink.start();
    }

    /** Starts the job, from a savepoint unless that is null. */
    void start(DeliveryGuarantee guarantee, String savepoint) throws Exception {
        Configuration settings = new Configuration();
        settings.set(RestartStrategyOptions.RESTART_STRATEGY, "fixed-delay");
        if (guarantee != DeliveryGuarantee.NONE) {
            settings.set(CheckpointingOptions.CHECKPOINTING_INTERVAL, Duration.ofDays(1));
            settings.set(CheckpointingOptions.MIN_PAUSE_BETWEEN_CHECKPOINTS, Duration.ofDays(1));
        }
        if (savepoint != null) {
            settings.set(StateRecoveryOptions.SAVEPOINT_PATH, savepoint);
        }
        StreamExecutionEnvironment env = StreamExecutionEnvironment.createLocalEnvironment(1, settings);
        InvoiceJob.define(env, bootstrap, input, output, guarantee);
        job = flink.submitJob(env.getStreamGraph().getJobGraph()).get().getJobID();
    }

    /** Places these orders, and waits until the job has written their invoices. */
    void process(int from, int until) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            for (int order = from; order < until; order++) {
                producer.send(new ProducerRecord<>(input, 0, null, Integer.toString(order)));
            }
        }
        Progress.awaitInvoice(until - 1);
    }

    void checkpoint() throws Exception {
        flink.triggerCheckpoint(job).get();
    }

    /** An exactly-once sink pre-commits at a savepoint, but commits only at the next checkpoint. */
    String savepoint() throws Exception {
        return flink.triggerSavepoint(job, savepoints, false, SavepointFormatType.CANONICAL).get();
    }

    /** Flushes and commits everything. */
    void stop() throws Exception {
        flink.stopWithSavepoint(job, savepoints, false, SavepointFormatType.CANONICAL).get();
        flink.requestJobResult(job).get().toJobExecutionResult(Rig.class.getClassLoader());
    }
}
