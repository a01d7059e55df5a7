import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** A writer, a transactor and a member of a group. load.py describes them and their events. */
public final class Steady {
    private static final String FILLER = "x".repeat(500);

    private final String bootstrap;
    private final int partitions;
    private final CountDownLatch finishing = new CountDownLatch(1);

    private Steady(String bootstrap, int partitions) {
        this.bootstrap = bootstrap;
        this.partitions = partitions;
    }

    public static void main(String[] arguments) throws Exception {
        var steady = new Steady(arguments[0], Integer.parseInt(arguments[1]));
        start("writer", steady::write);
        start("transactor", steady::transact);
        start("member", steady::read);
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        while (orders.readLine() != null) {
            steady.finishing.countDown();
        }
        System.exit(0);
    }

    private static void start(String role, Callable<Void> work) {
        new Thread(() -> {
            try {
                say(role, "finished", work.call());
            } catch (Exception failure) {
                say(role, "failed", failure + ", from " + failure.getCause());
            }
        }).start();
    }

    private static void say(String role, String kind, Object detail) {
        System.out.println(Driver.JSON.createArrayNode().add("java " + role).add(kind).addPOJO(detail));
    }

    private Map<String, Object> settings(Map<String, Object> own) {
        var settings = new HashMap<>(own);
        settings.put("bootstrap.servers", bootstrap);
        return settings;
    }

    private KafkaProducer<String, String> producer(Map<String, Object> own) {
        return new KafkaProducer<>(settings(own), new StringSerializer(), new StringSerializer());
    }

    private Void write() throws Exception {
        try (var producer = producer(Map.of("enable.idempotence", true))) {
            for (int round = 0; !finishing.await(50, TimeUnit.MILLISECONDS); round++) {
                String value = "java " + round;
                for (int index = 0; index < partitions; index++) {
                    long sent = System.nanoTime();
                    producer.send(new ProducerRecord<>("plain", index, FILLER, value), (stored, failure) -> {
                        if (failure != null) {
                            say("writer", "failed", failure.toString());
                        } else {
                            var row = List.of("plain", stored.partition(), stored.offset(), value);
                            say("writer", "wrote", List.of(List.of(row), (System.nanoTime() - sent) / 1e9));
                        }
                    });
                }
            }
        }
        return null;
    }

    private Void transact() throws Exception {
        try (var producer = producer(Map.of("transactional.id", "java"))) {
            producer.initTransactions();
            for (int round = 0; !finishing.await(100, TimeUnit.MILLISECONDS); round++) {
                long began = System.nanoTime();
                producer.beginTransaction();
                String value = "java " + round;
                var rows = new ArrayList<Object>();
                for (int index : List.of(round % partitions, (round + 1) % partitions)) {
                    var stored = producer.send(new ProducerRecord<>("atomic", index, FILLER, value)).get();
                    rows.add(List.of("atomic", index, stored.offset(), value));
                }
                if (round % 3 == 2) {
                    producer.abortTransaction();
                } else {
                    producer.commitTransaction();
                    say("transactor", "wrote", List.of(rows, (System.nanoTime() - began) / 1e9));
                }
            }
        }
        return null;
    }

    private Void read() {
        var settings = settings(Map.of(
                "group.id", "java",
                "partition.assignment.strategy", RangeAssignor.class.getName(),
                "isolation.level", "read_committed",
                "enable.auto.commit", false,
                "auto.offset.reset", "earliest"));
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of("plain", "atomic"));
            while (true) {
                var rows = new ArrayList<Object>();
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    rows.add(List.of(record.topic(), record.partition(), record.offset(), record.value()));
                }
                if (!rows.isEmpty()) {
                    consumer.commitSync();
                    say("member", "consumed", rows);
                }
            }
        }
    }
}
