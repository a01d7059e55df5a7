import com.fasterxml.jackson.databind.JsonNode;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;

/** The Admin client's calls. */
final class Administration {
    private Administration() {}

    static Object perform(JsonNode request) throws Exception {
        String action = request.get("action").asText();
        String topic = request.path("topic").asText();
        int partitions = request.path("partitions").asInt();
        try (var admin = Admin.create(Records.settings(request))) {
            return switch (action) {
                case "create_topic" -> create(admin, new NewTopic(topic, partitions, (short) 1), request);
                case "describe_topic" -> describe(admin, topic);
                case "list_topics" -> admin.listTopics().names().get();
                case "delete_topic" -> admin.deleteTopics(List.of(topic)).all().get();
                case "grow_topic" ->
                    admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(partitions))).all().get();
                case "describe_cluster" -> describeCluster(admin);
                case "list_offsets" -> listOffsets(admin, new TopicPartition(topic, 0));
                default -> throw new IllegalArgumentException("unknown action " + action);
            };
        }
    }

    /** Returns all the settings that the broker reports for the new topic. */
    private static Map<String, String> create(Admin admin, NewTopic topic, JsonNode request) throws Exception {
        var given = new HashMap<String, String>();
        request.path("settings").properties().forEach(entry -> given.put(entry.getKey(), entry.getValue().asText()));
        var reported = new HashMap<String, String>();
        var config = admin.createTopics(List.of(topic.configs(given))).config(topic.name()).get();
        config.entries().forEach(entry -> reported.put(entry.name(), entry.value()));
        return reported;
    }

    private static Map<String, Object> describe(Admin admin, String topic) throws Exception {
        var description = admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic);
        var partitions = description.partitions().stream()
                .map(info -> Map.of(
                        "index", info.partition(),
                        "leader", info.leader().id(),
                        "replicas", info.replicas().stream().map(Node::id).toList(),
                        "in_sync", info.isr().stream().map(Node::id).toList()))
                .toList();
        var id = description.topicId();
        String hex = String.format("%016x%016x", id.getMostSignificantBits(), id.getLeastSignificantBits());
        return Map.of("id", hex, "partitions", partitions);
    }

    private static Map<String, Object> describeCluster(Admin admin) throws Exception {
        var cluster = admin.describeCluster();
        var nodes = cluster.nodes().get().stream()
                .map(node -> Map.of("id", node.id(), "address", node.host() + ":" + node.port()))
                .toList();
        return Map.of("id", cluster.clusterId().get(), "controller", cluster.controller().get().id(), "nodes", nodes);
    }

    private static Map<String, List<Long>> listOffsets(Admin admin, TopicPartition partition) throws Exception {
        var queries = Map.of(
                "earliest", OffsetSpec.earliest(), "latest", OffsetSpec.latest(), "newest", OffsetSpec.maxTimestamp());
        var answers = new HashMap<String, List<Long>>();
        for (var query : queries.entrySet()) {
            var found = admin.listOffsets(Map.of(partition, query.getValue())).partitionResult(partition).get();
            answers.put(query.getKey(), List.of(found.offset(), found.timestamp()));
        }
        return answers;
    }
}
