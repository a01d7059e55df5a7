import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** The producer and the consumer, on their default settings but for what a request names. */
final class Records {
    record Header(String name, byte[] value) {}

    record Row(int partition, long offset, long timestamp, byte[] key, byte[] value, List<Header> headers) {}

    private Records() {}

    static Map<String, Object> settings(JsonNode request) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", request.get("bootstrap").asText()));
        request.path("security").properties().forEach(entry -> settings.put(entry.getKey(), entry.getValue().asText()));
        return settings;
    }

    static KafkaProducer<byte[], byte[]> producer(Map<String, Object> settings) {
        return new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    /** A consumer of every partition of the request's topic, at its start or at the offset given. */
    static KafkaConsumer<byte[], byte[]> consumer(JsonNode request) {
        var settings = settings(request);
        // Closing waits for the fetch in flight.
        settings.put("fetch.max.wait.ms", 50);
        // A position that the broker calls out of range is a failure, not a reason to start again.
        settings.put("auto.offset.reset", "none");
        if (request.has("fetch_bytes")) {
            settings.put("max.partition.fetch.bytes", request.get("fetch_bytes").asInt());
        }
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var partitions = consumer.partitionsFor(request.get("topic").asText()).stream()
                .map(info -> new TopicPartition(info.topic(), info.partition()))
                .toList();
        consumer.assign(partitions);
        if (request.has("start")) {
            partitions.forEach(partition -> consumer.seek(partition, request.get("start").asLong()));
        } else {
            consumer.seekToBeginning(partitions);
        }
        return consumer;
    }

    /** Returns the offsets that were acknowledged. */
    static List<Long> produce(JsonNode request) throws Exception {
        var settings = settings(request);
        settings.put("compression.type", request.get("codec").asText());
        settings.put("acks", request.get("acks").asText());
        var sent = new ArrayList<Future<RecordMetadata>>();
        try (var producer = producer(settings)) {
            for (Row row : Driver.JSON.treeToValue(request.get("records"), Row[].class)) {
                var record = new ProducerRecord<>(
                        request.get("topic").asText(), row.partition, row.timestamp, row.key, row.value);
                row.headers.forEach(header -> record.headers().add(header.name, header.value));
                sent.add(producer.send(record));
            }
        }
        return offsets(sent);
    }

    static List<Long> offsets(List<Future<RecordMetadata>> sent) throws Exception {
        var offsets = new ArrayList<Long>();
        for (var acknowledgement : sent) {
            offsets.add(acknowledgement.get().offset());
        }
        return offsets;
    }

    static List<Row> consume(JsonNode request) {
        var rows = new ArrayList<Row>();
        try (var consumer = consumer(request)) {
            readToEnd(consumer, rows);
        }
        return rows;
    }

    static void readToEnd(KafkaConsumer<byte[], byte[]> consumer, List<Row> rows) {
        var ends = consumer.endOffsets(consumer.assignment()).entrySet();
        while (ends.stream().anyMatch(end -> consumer.position(end.getKey()) < end.getValue())) {
            poll(consumer, rows);
        }
    }

    static void poll(KafkaConsumer<byte[], byte[]> consumer, List<Row> rows) {
        consumer.poll(Duration.ofMillis(100)).forEach(record -> rows.add(row(record)));
    }

    static long offsetForTime(JsonNode request) {
        var partition = new TopicPartition(request.get("topic").asText(), 0);
        try (var consumer = consumer(request)) {
            var found = consumer.offsetsForTimes(Map.of(partition, request.get("time").asLong())).get(partition);
            return found == null ? -1 : found.offset();
        }
    }

    private static Row row(ConsumerRecord<byte[], byte[]> record) {
        var headers = new ArrayList<Header>();
        record.headers().forEach(header -> headers.add(new Header(header.key(), header.value())));
        return new Row(record.partition(), record.offset(), record.timestamp(), record.key(), record.value(), headers);
    }
}
