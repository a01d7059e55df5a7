import com.fasterxml.jackson.databind.JsonNode;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Semaphore;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;

/** An idempotent producer of the numbers 0, 1, 2... and a consumer, running until told to finish. */
final class Stream {
    private static final int UNACKNOWLEDGED_MAX = 200;

    private final Future<List<Long>> acknowledged;
    private final Future<List<Records.Row>> consumed;
    private volatile boolean finishing;
    private volatile int consumedCount;

    Stream(JsonNode request) {
        acknowledged = start(() -> produce(request));
        consumed = start(() -> consume(request));
    }

    /** The number of records that the consumer has read. Throws if either side has failed. */
    int progress() throws Exception {
        for (Future<?> side : List.of(acknowledged, consumed)) {
            if (side.isDone()) {
                side.get();
            }
        }
        return consumedCount;
    }

    Map<String, Object> finish() throws Exception {
        finishing = true;
        return Map.of("acknowledged", acknowledged.get(), "consumed", consumed.get());
    }

    private static <T> Future<T> start(Callable<T> work) {
        var task = new FutureTask<>(work);
        new Thread(task).start();
        return task;
    }

    private List<Long> produce(JsonNode request) throws Exception {
        var settings = Records.settings(request);
        // Small batches keep several requests in flight, so that a kill loses some replies.
        settings.put("batch.size", 256);
        String topic = request.get("topic").asText();
        int partitions = request.get("partitions").asInt();
        var window = new Semaphore(UNACKNOWLEDGED_MAX);
        var sent = new ArrayList<Future<RecordMetadata>>();
        try (var producer = Records.producer(settings)) {
            for (int number = 0; !finishing; number++) {
                window.acquire();
                byte[] value = Integer.toString(number).getBytes(StandardCharsets.UTF_8);
                var record = new ProducerRecord<byte[], byte[]>(topic, number % partitions, null, value);
                sent.add(producer.send(record, (metadata, failure) -> window.release()));
            }
        }
        return Records.offsets(sent);
    }

    private List<Records.Row> consume(JsonNode request) {
        var rows = new ArrayList<Records.Row>();
        try (var consumer = Records.consumer(request)) {
            while (!acknowledged.isDone()) {
                Records.poll(consumer, rows);
                consumedCount = rows.size();
            }
            Records.readToEnd(consumer, rows);
        }
        return rows;
    }
}
