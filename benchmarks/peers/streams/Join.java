import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Repartitioned;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;
import org.apache.kafka.streams.state.WindowStore;
import org.apache.kafka.streams.state.internals.RocksDbWindowBytesStoreSupplier;
import org.apache.kafka.streams.state.internals.RocksDbWindowBytesStoreSupplier.WindowStoreTypes;

/**
 * Kafka Streams, exactly once: events are keyed anew by decision id, and one processor joins them on RocksDB.
 *
 * <p>It is given its best case. It validates nothing and keeps no segments or time buckets. Each partition has
 * its own sums, which go nowhere but to their changelog. It commits every second, where the default is ten
 * times as often. Decisions are kept in generations of one window, and RocksDB drops a generation whole.
 */
public class Join {
    static final String NAMESPACE = System.getenv("BANDIT_NAMESPACE");
    static final long WINDOW_MS = 1000 * Long.parseLong(System.getenv("BANDIT_ATTRIBUTION_WINDOW").replace("s", ""));
    static final JsonFactory JSON = new JsonFactory();

    public static void main(String[] args) {
        // With Stores.persistentWindowStore, no generation could be dropped sooner than after a minute.
        var generations = new RocksDbWindowBytesStoreSupplier(
            "decisions", WINDOW_MS + 1, WINDOW_MS, WINDOW_MS, false, WindowStoreTypes.DEFAULT_WINDOW_STORE);
        var builder = new StreamsBuilder();
        builder.addStateStore(Stores.windowStoreBuilder(generations, Serdes.String(), Serdes.ByteArray()));
        builder.addStateStore(
            Stores.keyValueStoreBuilder(Stores.inMemoryKeyValueStore("sums"), Serdes.String(), Serdes.ByteArray())
                .withCachingEnabled());
        builder
            .stream(
                List.of(NAMESPACE + ".impressions", NAMESPACE + ".rewards"),
                Consumed.with(Serdes.ByteArray(), Serdes.ByteArray()))
            .map((key, json) -> byDecision(json))
            .repartition(Repartitioned.with(Serdes.String(), Serdes.ByteArray()).withName("by-id"))
            .process(Joiner::new, "decisions", "sums");

        var config = new Properties();
        config.put("application.id", NAMESPACE);
        config.put("bootstrap.servers", System.getenv("BANDIT_KAFKA"));
        config.put("state.dir", System.getenv("SCRATCH") + "/streams");
        config.put("processing.guarantee", "exactly_once_v2");
        config.put("commit.interval.ms", "1000");
        config.put("producer.transaction.timeout.ms", "60000");
        config.put("producer.batch.size", "262144");
        config.put("consumer.max.poll.records", "5000");
        var streams = new KafkaStreams(builder.build(), config);
        streams.setStateListener((state, before) -> {
            if (state == KafkaStreams.State.RUNNING) System.out.println("ready");
        });
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        streams.start();
    }

    /** An impression has an arm and no reward, and a reward no arm. A decision has its arm and its best reward. */
    record Report(String arm, double reward) {
        static Report of(byte[] bytes) {
            var arm = new String(bytes, Double.BYTES, bytes.length - Double.BYTES, StandardCharsets.UTF_8);
            return new Report(arm, ByteBuffer.wrap(bytes).getDouble());
        }

        byte[] bytes() {
            byte[] name = arm.getBytes(StandardCharsets.UTF_8);
            return ByteBuffer.allocate(Double.BYTES + name.length).putDouble(reward).put(name).array();
        }
    }

    /** The key is "EXPERIMENT\nID". */
    static KeyValue<String, byte[]> byDecision(byte[] json) {
        String experiment = "", id = "", arm = "";
        double reward = 0;
        try (JsonParser parser = JSON.createParser(json)) {
            parser.nextToken();
            for (String field; (field = parser.nextFieldName()) != null; ) {
                parser.nextToken();
                switch (field) {
                    case "experiment" -> experiment = parser.getText();
                    case "decision_id" -> id = parser.getText();
                    case "arm" -> arm = parser.getText();
                    case "reward" -> reward = parser.getDoubleValue();
                    default -> parser.skipChildren();
                }
            }
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        return KeyValue.pair(experiment + "\n" + id, new Report(arm, reward).bytes());
    }

    static class Joiner extends ContextualProcessor<String, byte[], Void, Void> {
        private static final Report NOTHING = new Report("", 0);
        private WindowStore<String, byte[]> decisions;
        private KeyValueStore<String, byte[]> sums;
        /** What this task has put into `sums`, so that it need not read that back. */
        private final Map<String, ByteBuffer> known = new HashMap<>();

        @Override
        public void init(ProcessorContext<Void, Void> context) {
            super.init(context);
            decisions = context.getStateStore("decisions");
            sums = context.getStateStore("sums");
        }

        @Override
        public void process(Record<String, byte[]> record) {
            String key = record.key();
            long generation = context().currentStreamTimeMs() / WINDOW_MS * WINDOW_MS + WINDOW_MS / 2;
            byte[] stored = decisions.fetch(key, generation);
            if (stored == null) stored = decisions.fetch(key, generation - WINDOW_MS);
            Report before = stored == null ? NOTHING : Report.of(stored), event = Report.of(record.value());
            boolean wasShown = !before.arm().isEmpty();
            var after = new Report(wasShown ? before.arm() : event.arm(), Math.max(before.reward(), event.reward()));
            if (after.equals(before)) return;
            decisions.put(key, after.bytes(), generation);
            if (after.arm().isEmpty()) return;
            String cell = key.substring(0, key.indexOf('\n') + 1) + after.arm();
            add(cell, wasShown ? 0 : 1, after.reward() - (wasShown ? before.reward() : 0));
        }

        /** Under "EXPERIMENT\nARM" are two doubles: the impressions and the sum of the rewards. */
        private void add(String cell, int impressions, double reward) {
            ByteBuffer totals = known.computeIfAbsent(cell, missing -> {
                byte[] stored = sums.get(missing);
                return ByteBuffer.wrap(stored == null ? new byte[2 * Double.BYTES] : stored.clone());
            });
            totals.putDouble(0, totals.getDouble(0) + impressions);
            totals.putDouble(Double.BYTES, totals.getDouble(Double.BYTES) + reward);
            sums.put(cell, totals.array().clone());
        }
    }
}
