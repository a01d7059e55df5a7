import com.fasterxml.jackson.databind.JsonNode;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

/** Hosts members of groups, one thread each. group_rig.py describes its orders and its events. */
public final class Members implements ConsumerRebalanceListener {
    private static final FileOutputStream EVENTS = new FileOutputStream(FileDescriptor.out);

    private final String name;
    private final Map<TopicPartition, OffsetAndMetadata> positions = new HashMap<>();
    private KafkaConsumer<String, String> consumer;
    private volatile boolean leaving;

    private Members(String name) {
        this.name = name;
    }

    public static void main(String[] arguments) throws IOException {
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var members = new HashMap<String, Members>();
        for (String line; (line = orders.readLine()) != null; ) {
            var order = Driver.JSON.readTree(line);
            String name = order.get("name").asText();
            if (order.get("action").asText().equals("leave")) {
                members.remove(name).leaving = true;
            } else {
                var member = new Members(name);
                members.put(name, member);
                var thread = new Thread(() -> member.run(order));
                thread.setUncaughtExceptionHandler((ended, failure) -> member.say("failed", failure.toString()));
                thread.start();
            }
        }
        System.exit(0);
    }

    private void run(JsonNode order) {
        var settings = Records.settings(order);
        order.get("settings").properties().forEach(entry -> settings.put(entry.getKey(), entry.getValue().asText()));
        consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        String topic = order.get("topic").asText();
        if (!topic.startsWith("^")) {
            consumer.subscribe(List.of(topic), this);
        } else if (settings.get("group.protocol").equals("consumer")) {
            consumer.subscribe(new SubscriptionPattern(topic), this);
        } else {
            consumer.subscribe(Pattern.compile(topic), this);
        }
        boolean committed = true;
        while (!leaving) {
            var records = consumer.poll(Duration.ofMillis(100));
            for (var record : records) {
                say("read", record.value());
                var partition = new TopicPartition(record.topic(), record.partition());
                positions.put(partition, new OffsetAndMetadata(record.offset() + 1));
            }
            if (!records.isEmpty() || !committed) {
                committed = commit();
            }
        }
        consumer.close();
        say("left", name);
    }

    private boolean commit() {
        if (positions.isEmpty()) {
            return true;
        }
        var offsets = new HashMap<String, Long>();
        positions.forEach((partition, position) -> offsets.put(partition.toString(), position.offset()));
        say("committing", offsets);
        try {
            consumer.commitSync(Map.copyOf(positions), Duration.ofSeconds(5));
            say("committed", offsets);
            return true;
        } catch (KafkaException refusal) {
            say("refused", refusal.getClass().getSimpleName());
            return false;
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        say("generation", consumer.groupMetadata().generationId());
        change("assigned", partitions);
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        commit();
        change("revoked", partitions);
    }

    @Override
    public void onPartitionsLost(Collection<TopicPartition> partitions) {
        change("lost", partitions);
    }

    private void change(String kind, Collection<TopicPartition> partitions) {
        positions.keySet().removeAll(partitions);
        say(kind, partitions.stream().map(TopicPartition::toString).toList());
    }

    private void say(String kind, Object detail) {
        try {
            String line = Driver.JSON.writeValueAsString(List.of(name, kind, detail)) + "\n";
            EVENTS.write(line.getBytes(StandardCharsets.UTF_8));
        } catch (IOException failure) {
            throw new UncheckedIOException(failure);
        }
    }
}
