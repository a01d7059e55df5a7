import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.ExactlyOnceSupport;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/** Sends the lines of `file` to `topic`. Only the offset that Connect stores says where to go on. */
public final class LineSource extends SourceConnector {
    private Map<String, String> settings;

    @Override
    public String version() {
        return "1";
    }

    @Override
    public ConfigDef config() {
        return new ConfigDef();
    }

    @Override
    public ExactlyOnceSupport exactlyOnceSupport(Map<String, String> settings) {
        return ExactlyOnceSupport.SUPPORTED;
    }

    @Override
    public void start(Map<String, String> settings) {
        this.settings = settings;
    }

    @Override
    public Class<? extends Task> taskClass() {
        return Reading.class;
    }

    @Override
    public List<Map<String, String>> taskConfigs(int most) {
        return List.of(settings);
    }

    @Override
    public void stop() {}

    public static final class Reading extends SourceTask {
        // A trickle, so that a kill finds it at work.
        private static final int LINES_PER_POLL = 5;
        private static final int PAUSE_MS = 20;

        private Map<String, String> partition;
        private String topic;
        private long sent;

        @Override
        public String version() {
            return "1";
        }

        @Override
        public void start(Map<String, String> settings) {
            partition = Map.of("file", settings.get("file"));
            topic = settings.get("topic");
            var stored = context.offsetStorageReader().offset(partition);
            sent = stored == null ? 0 : (Long) stored.get("lines");
        }

        @Override
        public List<SourceRecord> poll() throws InterruptedException {
            Thread.sleep(PAUSE_MS);
            var records = new ArrayList<SourceRecord>();
            try (var lines = Files.lines(Path.of(partition.get("file")))) {
                for (String line : lines.skip(sent).limit(LINES_PER_POLL).toList()) {
                    var offset = Map.of("lines", ++sent);
                    records.add(new SourceRecord(partition, offset, topic, Schema.STRING_SCHEMA, line));
                }
            } catch (IOException failure) {
                throw new UncheckedIOException(failure);
            }
            return records;
        }

        @Override
        public void stop() {}
    }
}
