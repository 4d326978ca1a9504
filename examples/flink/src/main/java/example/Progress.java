package example;

import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.clients.producer.ProducerInterceptor;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;

/** Watches the sink's producer, so that a drill can strike at an exact point. */
public final class Progress implements ProducerInterceptor<byte[], byte[]> {
    private static final Object LOCK = new Object();
    private static String lastSent = "";
    private static int unanswered;

    /** Returns once the sink has sent this order's invoice, and Kafka has answered all it sent. */
    static void awaitInvoice(int order) throws InterruptedException, TimeoutException {
        long deadline = System.nanoTime() + TimeUnit.MINUTES.toNanos(5);
        synchronized (LOCK) {
            while (unanswered > 0 || !lastSent.contains(":" + order + ",")) {
                long left = deadline - System.nanoTime();
                if (left <= 0) {
                    throw new TimeoutException("the invoice for order " + order + " was not written");
                }
                TimeUnit.NANOSECONDS.timedWait(LOCK, left);
            }
        }
    }

    @Override
    public ProducerRecord<byte[], byte[]> onSend(ProducerRecord<byte[], byte[]> record) {
        synchronized (LOCK) {
            lastSent = new String(record.value(), StandardCharsets.UTF_8);
            unanswered++;
        }
        return record;
    }

    @Override
    public void onAcknowledgement(RecordMetadata metadata, Exception error) {
        synchronized (LOCK) {
            unanswered--;
            LOCK.notifyAll();
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
