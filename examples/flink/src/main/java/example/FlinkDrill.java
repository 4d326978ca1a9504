package example;

import static org.apache.flink.connector.base.DeliveryGuarantee.AT_LEAST_ONCE;
import static org.apache.flink.connector.base.DeliveryGuarantee.EXACTLY_ONCE;
import static org.apache.flink.connector.base.DeliveryGuarantee.NONE;

import java.nio.file.Files;
import java.nio.file.Path;

/** Takes 3,000 orders through {@link InvoiceJob}, with one of the failures that Flink jobs meet. */
public final class FlinkDrill {
    private static final String USAGE = "usage: FlinkDrill BOOTSTRAP INPUT_TOPIC OUTPUT_TOPIC STATE_DIR "
            + "at-least-once|no-checkpoints|older-savepoint|die-before-commit|resume";
    private static final int KILLED = 137;

    private FlinkDrill() {}

    public static void main(String[] args) {
        // Flink's threads would keep the process alive, so every path exits.
        try {
            if (args.length != 5) {
                throw new IllegalArgumentException(USAGE);
            }
            Path state = Files.createDirectories(Path.of(args[3]));
            run(args[4], new Rig(args[0], args[1], args[2], state), state.resolve("latest"));
            System.exit(0);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    private static void run(String drill, Rig rig, Path latestSavepoint) throws Exception {
        switch (drill) {
            // Flink goes back to the checkpoint, and writes the second thousand again.
            case "at-least-once" -> {
                rig.start(AT_LEAST_ONCE, null);
                rig.process(0, 1000);
                rig.checkpoint();
                rig.process(1000, 2000);
                InvoiceJob.FAIL_AT.set("2000");
            }
            // Flink has nothing to go back to, and starts from the first order.
            case "no-checkpoints" -> {
                rig.start(NONE, null);
                rig.process(0, 2000);
                InvoiceJob.FAIL_AT.set("2000");
            }
            // A release is rolled back. What was committed since the savepoint is written again.
            case "older-savepoint" -> {
                rig.start(EXACTLY_ONCE, null);
                rig.process(0, 1000);
                String older = rig.savepoint();
                rig.process(1000, 2000);
                rig.stop();
                rig.start(EXACTLY_ONCE, older);
            }
            // The second thousand is left in an open transaction, which "resume" commits.
            case "die-before-commit" -> {
                rig.start(EXACTLY_ONCE, null);
                rig.process(0, 1000);
                rig.checkpoint();
                rig.process(1000, 2000);
                Files.writeString(latestSavepoint, rig.savepoint());
                Runtime.getRuntime().halt(KILLED);
            }
            case "resume" -> rig.start(EXACTLY_ONCE, Files.readString(latestSavepoint));
            default -> throw new IllegalArgumentException(USAGE);
        }
        rig.process(2000, 3000);
        rig.stop();
    }
}
