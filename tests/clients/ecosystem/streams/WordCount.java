import java.io.FileReader;
import java.nio.charset.StandardCharsets;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.CloseOptions.GroupMembershipOperation;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.KeyValueStore;

/** Turns each "WORD SERIAL" in `words` into the key WORD with "COUNT SERIAL" in `counts`. */
public final class WordCount {
    private WordCount() {}

    public static void main(String[] arguments) throws Exception {
        var settings = new Properties();
        try (var file = new FileReader(arguments[0], StandardCharsets.UTF_8)) {
            settings.load(file);
        }
        var text = Serdes.String();
        var totals = Materialized.<String, String, KeyValueStore<Bytes, byte[]>>as("totals").withValueSerde(text);
        var builder = new StreamsBuilder();
        builder.stream("words", Consumed.with(text, text))
                .groupBy((key, line) -> line.split(" ")[0], Grouped.with("by-word", text, text))
                .aggregate(() -> "0", WordCount::count, totals)
                .toStream()
                .to("counts");
        var streams = new KafkaStreams(builder.build(), settings);
        // Without its state it is another instance, which needs a new assignment.
        var leave = CloseOptions.groupMembershipOperation(GroupMembershipOperation.LEAVE_GROUP);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> streams.close(leave)));
        streams.start();
    }

    private static String count(String word, String line, String before) {
        return (Long.parseLong(before.split(" ")[0]) + 1) + " " + line.split(" ")[1];
    }
}
