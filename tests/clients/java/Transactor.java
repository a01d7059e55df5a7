import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Takes the steps of transactions. transaction_rig.py describes them. */
final class Transactor {
    private static final int PATIENCE_MS = 10_000;
    private static final Duration POLL = Duration.ofMillis(10);

    private KafkaConsumer<String, String> reader;
    private KafkaConsumer<String, String> consumer;
    private KafkaProducer<String, String> producer;
    private ConsumerRecords<String, String> polled = ConsumerRecords.empty();

    Object perform(JsonNode request) throws Exception {
        var step = request.get("step");
        switch (step.get("name").asText()) {
            case "open" -> open(Records.settings(request), step);
            case "begin" -> {
                polled = ConsumerRecords.empty();
                producer.beginTransaction();
            }
            case "send" -> {
                return send(step);
            }
            case "read" -> {
                return rows(reader.poll(POLL));
            }
            case "poll" -> {
                polled = consumer.poll(POLL);
                return rows(polled);
            }
            case "send_offsets" -> {
                var offsets = new HashMap<TopicPartition, OffsetAndMetadata>();
                polled.forEach(record -> offsets.put(
                        new TopicPartition(record.topic(), record.partition()),
                        new OffsetAndMetadata(record.offset() + 1)));
                producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
            }
            case "commit" -> producer.commitTransaction();
            case "abort" -> {
                producer.abortTransaction();
                polled.partitions().forEach(each -> consumer.seek(each, polled.records(each).get(0).offset()));
            }
            default -> throw new IllegalArgumentException("unknown step " + step);
        }
        return true;
    }

    private void open(Map<String, Object> common, JsonNode step) {
        String id = step.get("id").asText();
        common.putAll(Map.of("client.id", id, "reconnect.backoff.max.ms", 200, "retry.backoff.max.ms", 200));
        var reading = new HashMap<>(common);
        reading.putAll(Map.of(
                "isolation.level", "read_committed",
                "enable.auto.commit", false,
                "auto.offset.reset", "earliest",
                "fetch.max.wait.ms", 100));
        if (reader == null) {
            reader = new KafkaConsumer<>(reading, new StringDeserializer(), new StringDeserializer());
            var every = new ArrayList<TopicPartition>();
            for (int index = 0; index < step.get("partitions").asInt(); index++) {
                for (var topic : step.get("topics")) {
                    every.add(new TopicPartition(topic.asText(), index));
                }
            }
            reader.assign(every);
        } else {
            producer.close(Duration.ZERO);
            consumer.close(CloseOptions.timeout(Duration.ofSeconds(1)));
        }
        reading.putAll(Map.of(
                "group.id", step.get("group").asText(),
                "partition.assignment.strategy", RangeAssignor.class.getName(),
                "session.timeout.ms", step.get("session_ms").asInt(),
                "heartbeat.interval.ms", step.get("heartbeat_ms").asInt(),
                "max.poll.interval.ms", PATIENCE_MS,
                "max.poll.records", step.get("most").asInt()));
        consumer = new KafkaConsumer<>(reading, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of(step.get("topics").get(0).asText()));
        common.putAll(Map.of(
                "transactional.id", id,
                "transaction.timeout.ms", step.get("timeout_ms").asInt(),
                "linger.ms", 0,
                "max.block.ms", PATIENCE_MS,
                "request.timeout.ms", PATIENCE_MS,
                "delivery.timeout.ms", PATIENCE_MS));
        producer = new KafkaProducer<>(common, new StringSerializer(), new StringSerializer());
        producer.initTransactions();
    }

    private List<List<Object>> send(JsonNode step) throws Exception {
        var writes = step.get("writes");
        var pending = new ArrayList<Future<RecordMetadata>>();
        for (var write : writes) {
            pending.add(producer.send(new ProducerRecord<>(
                    write.get("topic").asText(), write.get("partition").asInt(), null, write.get("value").asText())));
        }
        var rows = new ArrayList<List<Object>>();
        for (int index = 0; step.get("wait").asBoolean() && index < writes.size(); index++) {
            var stored = pending.get(index).get();
            rows.add(row(stored.topic(), stored.partition(), stored.offset(), writes.get(index).get("value").asText()));
        }
        return rows;
    }

    private static List<List<Object>> rows(ConsumerRecords<String, String> records) {
        var rows = new ArrayList<List<Object>>();
        records.forEach(record -> rows.add(row(record.topic(), record.partition(), record.offset(), record.value())));
        return rows;
    }

    private static List<Object> row(String topic, int partition, long offset, String value) {
        return List.of(topic + "-" + partition, offset, value);
    }
}
