//! Questions about the broker itself.

use kafka_protocol::messages::alter_partition_reassignments_request::*;
use kafka_protocol::messages::alter_replica_log_dirs_request::*;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::list_partition_reassignments_request::*;

use crate::records::filled_topic;
use crate::side::*;

pub fn api_versions(s: &mut Side) {
    let named = new!(
        ApiVersionsRequest,
        client_software_name = text("tests"),
        client_software_version = text("1.0")
    );
    s.ask("good", &named);
    s.ask("bad name", &with!(named, client_software_name = text("a b")));
    if s.version >= 5 {
        s.ask("node without cluster", &with!(named, node_id = 1));
        s.ask("other cluster", &with!(named, node_id = 1, cluster_id = Some(text("other"))));
    }
}

pub fn describe_cluster(s: &mut Side) {
    let plain = DescribeClusterRequest::default();
    s.ask("plain", &plain);
    s.ask("operations", &with!(plain, include_cluster_authorized_operations = true));
    s.ask("fenced too", &with!(plain, include_fenced_brokers = true));
    s.ask("controllers", &with!(plain, endpoint_type = 2));
    s.ask("unknown endpoint", &with!(plain, endpoint_type = 9));
}

pub fn find_coordinator(s: &mut Side) {
    for (case, key, key_type) in [
        ("group", "g", 0),
        ("empty key", "", 0),
        ("transaction", "g", 1),
        ("empty id", "", 1),
        ("share", "g", 2),
        ("unknown kind", "g", 9),
    ] {
        let request = new!(FindCoordinatorRequest, key_type = key_type);
        match s.version {
            ..4 => s.ask(case, &with!(request, key = text(key))),
            _ => s.ask(case, &with!(request, coordinator_keys = vec![text(key), text("h")])),
        }
    }
    s.ask("no keys", &FindCoordinatorRequest::default());
}

pub fn describe_log_dirs(s: &mut Side) {
    let (name, missing) = (filled_topic(s).name, s.missing_topic().name);
    let topic = |name: &TopicName, partitions: &[i32]| {
        vec![new!(DescribableLogDirTopic, topic = name.clone(), partitions = partitions.to_vec())]
    };
    for (case, topics) in [
        ("all", None),
        ("none", Some(vec![])),
        ("some", Some(topic(&name, &[0, 2]))),
        ("no partitions", Some(topic(&name, &[]))),
        ("missing topic", Some(topic(&missing, &[0]))),
    ] {
        s.ask_then(case, &new!(DescribeLogDirsRequest, topics = topics), |s, answer| {
            let is_own = s.is_own();
            answer.results.iter_mut().for_each(|dir| dir.topics.retain(|one| is_own(&one.name)));
        });
    }
}

pub fn alter_replica_log_dirs(s: &mut Side) {
    let (name, missing) = (filled_topic(s).name, s.missing_topic().name);
    let here = s.connect().call(1, &DescribeLogDirsRequest::default()).results.remove(0).log_dir;
    let (elsewhere, relative) = (text("/no/such/directory"), text("data"));
    for (case, path, name, partitions) in [
        ("where it is", &here, &name, vec![0, 1, 1]),
        ("unknown directory", &elsewhere, &name, vec![0]),
        ("relative directory", &relative, &name, vec![0]),
        ("missing partition", &here, &name, vec![0, 99]),
        ("missing topic", &here, &missing, vec![0]),
        ("both unknown", &elsewhere, &missing, vec![0]),
        ("no partitions", &here, &name, vec![]),
    ] {
        let topics =
            vec![new!(AlterReplicaLogDirTopic, name = name.clone(), partitions = partitions)];
        let dirs = vec![new!(AlterReplicaLogDir, path = path.clone(), topics = topics)];
        s.ask(case, &new!(AlterReplicaLogDirsRequest, dirs = dirs));
    }
    s.ask("nothing", &AlterReplicaLogDirsRequest::default());
}

pub fn alter_partition_reassignments(s: &mut Side) {
    let (name, missing) = (s.topic("t", &[]).name, s.missing_topic().name);
    for (case, name, partition, nodes) in [
        ("as it is", &name, 0, Some(&[1][..])),
        ("other node", &name, 0, Some(&[2])),
        ("two nodes", &name, 0, Some(&[1, 2])),
        ("node twice", &name, 0, Some(&[1, 1])),
        ("no node", &name, 0, Some(&[])),
        ("cancel", &name, 0, None),
        ("missing partition", &name, 99, Some(&[1])),
        ("missing topic", &missing, 0, Some(&[1])),
    ] {
        let replicas = nodes.map(|nodes| nodes.iter().map(|&node| node.into()).collect());
        let partitions =
            vec![new!(ReassignablePartition, partition_index = partition, replicas = replicas)];
        let topics = vec![new!(ReassignableTopic, name = name.clone(), partitions = partitions)];
        let request = new!(AlterPartitionReassignmentsRequest, topics = topics);
        s.ask(case, &request);
        if s.version >= 1 {
            s.ask(
                &format!("{case}, same factor"),
                &with!(request, allow_replication_factor_change = false),
            );
        }
    }
}

pub fn list_partition_reassignments(s: &mut Side) {
    let all = new!(ListPartitionReassignmentsRequest, topics = None);
    s.ask("all", &all);
    for (case, name) in [("one", s.topic("t", &[]).name), ("missing", s.missing_topic().name)] {
        let topic =
            new!(ListPartitionReassignmentsTopics, name = name, partition_indexes = vec![0, 5]);
        s.ask(case, &with!(all, topics = Some(vec![topic])));
    }
}

pub fn elect_leaders(s: &mut Side) {
    let (topic, missing) = (s.topic("t", &[]), s.missing_topic());
    for (case, request) in [
        ("some", election_request(&[(&topic, &[1, 0])])),
        ("twice", election_request(&[(&topic, &[0, 0]), (&topic, &[0])])),
        ("missing", election_request(&[(&topic, &[2, -1]), (&missing, &[0])])),
        ("no partitions", election_request(&[(&topic, &[]), (&missing, &[])])),
        ("none", election_request(&[])),
        ("all", new!(ElectLeadersRequest, topic_partitions = None)),
    ] {
        for (kind, code) in [("preferred", 0), ("unclean", 1), ("unknown kind", 9)] {
            let request = with!(request, election_type = code);
            s.ask_then(&format!("{case}, {kind}"), &request, |s, answer| {
                let is_own = s.is_own();
                answer.replica_election_results.retain(|one| is_own(&one.topic));
            });
        }
    }
}

pub fn describe_quorum(s: &mut Side) {
    // So that the log is not empty.
    let name = s.topic("t", &[]).name;
    for (case, topics) in [
        ("metadata", &[(METADATA_LOG, &[0][..])][..]),
        ("other partition", &[(METADATA_LOG, &[1])]),
        ("twice", &[(METADATA_LOG, &[0, 0])]),
        ("no partitions", &[(METADATA_LOG, &[])]),
        ("topic", &[(&name, &[0])]),
        ("both", &[(METADATA_LOG, &[0]), (&name, &[0])]),
        ("none", &[]),
    ] {
        s.ask_then(case, &quorum_request(topics), |s, answer| {
            for log in answer.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
                // Each broker has a log of its own length.
                log.high_watermark = log.high_watermark.signum();
                for voter in &mut log.current_voters {
                    voter.log_end_offset = voter.log_end_offset.signum();
                    s.alias(voter.replica_directory_id, "directory");
                }
            }
        });
    }
}
