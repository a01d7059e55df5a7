import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.lang.reflect.InvocationTargetException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.utils.internals.Exit;

/** Runs the main class that each line of JSON on stdin names, as its script would, in this one JVM. */
public final class Tools {
    private static final ObjectMapper JSON = new ObjectMapper();

    /** Unwinds a tool that asks to end the process. */
    private static final class Exited extends Error {
        private static final long serialVersionUID = 1;
    }

    private final List<Runnable> shutdownHooks = new ArrayList<>();
    private Integer status;

    private Tools() {}

    public static void main(String[] arguments) throws Exception {
        var replies = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        // The notice that there is no logger would otherwise be in the first tool's output.
        org.slf4j.LoggerFactory.getLogger(Tools.class);
        for (String line; (line = requests.readLine()) != null; ) {
            var result = new Tools().run(JSON.readTree(line));
            replies.println(JSON.writeValueAsString(Map.of("result", result)));
        }
        System.exit(0);
    }

    private Map<String, Object> run(JsonNode request) throws Exception {
        var main = Class.forName(request.get("main").asText()).getMethod("main", String[].class);
        Object arguments = JSON.treeToValue(request.get("arguments"), String[].class);
        var output = new ByteArrayOutputStream();
        var terminal = new PrintStream(output, true, StandardCharsets.UTF_8);
        var input = request.get("input").asText().getBytes(StandardCharsets.UTF_8);
        var errors = System.err;
        System.setIn(new ByteArrayInputStream(input));
        System.setOut(terminal);
        System.setErr(terminal);
        Exit.setShutdownHookAdder((name, hook) -> shutdownHooks.add(hook));
        Exit.setExitProcedure((code, message) -> {
            endWith(code);
            // A tool that catches everything would report this unwinding.
            System.setErr(new PrintStream(OutputStream.nullOutputStream()));
            throw new Exited();
        });
        try {
            main.invoke(null, arguments);
            endWith(0);
        } catch (InvocationTargetException failure) {
            if (!(failure.getCause() instanceof Exited)) {
                terminal.println(failure.getCause());
                endWith(1);
            }
        } finally {
            shutdownHooks.forEach(Runnable::run);
            System.setOut(errors);
            System.setErr(errors);
        }
        return Map.of("status", status, "output", output.toString(StandardCharsets.UTF_8));
    }

    /** The first call counts, as it would have ended the process. */
    private void endWith(int code) {
        if (status == null) {
            status = code;
        }
    }
}
