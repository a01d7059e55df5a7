import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.ByteArrayOutputStream;
import java.io.FileInputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.util.Collections;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.tools.DumpLogSegments;

/** Does what each line of JSON on stdin asks and answers in one line, so one JVM serves all tests. */
public final class Driver {
    static final ObjectMapper JSON = new ObjectMapper();

    private final Transactor transactor = new Transactor();
    private Stream stream;

    private Driver() {}

    public static void main(String[] arguments) throws Exception {
        var replies = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var driver = new Driver();
        for (String line; (line = requests.readLine()) != null; ) {
            Map<String, Object> reply;
            try {
                reply = Collections.singletonMap("result", driver.perform(JSON.readTree(line)));
            } catch (ExecutionException failure) {
                reply = Map.of("error", failure.getCause().toString());
            } catch (Exception failure) {
                reply = Map.of("error", failure.toString());
            }
            replies.println(JSON.writeValueAsString(reply));
        }
        // A failed test can leave a stream's threads running.
        System.exit(0);
    }

    private Object perform(JsonNode request) throws Exception {
        return switch (request.get("action").asText()) {
            case "produce" -> Records.produce(request);
            case "consume" -> Records.consume(request);
            case "offset_for_time" -> Records.offsetForTime(request);
            case "start_stream" -> {
                stream = new Stream(request);
                yield null;
            }
            case "stream_progress" -> stream.progress();
            case "finish_stream" -> stream.finish();
            case "transact" -> transactor.perform(request);
            case "dump_segment" -> dumpSegment(request.get("path").asText());
            case "subject" -> subject(request.get("path").asText());
            default -> Administration.perform(request);
        };
    }

    /** What Kafka takes for the name of a client with this certificate. */
    private static String subject(String path) throws Exception {
        try (var file = new FileInputStream(path)) {
            var certificate = (X509Certificate) CertificateFactory.getInstance("X.509").generateCertificate(file);
            return certificate.getSubjectX500Principal().getName();
        }
    }

    private static String dumpSegment(String path) throws Exception {
        var output = new ByteArrayOutputStream();
        System.setOut(new PrintStream(output, true, StandardCharsets.UTF_8));
        try {
            DumpLogSegments.main(new String[] {"--print-data-log", "--files", path});
        } finally {
            System.setOut(System.err);
        }
        return output.toString(StandardCharsets.UTF_8);
    }
}
