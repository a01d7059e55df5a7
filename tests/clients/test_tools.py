"""Kafka's own tools print the same against weirlog as against Apache Kafka.

Each scenario runs against both, under the same names, and the two transcripts must be equal.
"""

import contextlib
import difflib
import functools
import json
import re
import tempfile
import uuid
from datetime import UTC, datetime

import pytest
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from clients import Driven
from processes import JAVA, TIMEOUT_S, wait_for
from records import START_MS
from tool_runs import Site

PROTOCOLS = ["classic", "consumer"]
# Where these two are not set, each broker shows a default of its own.
PINNED = "--config segment.bytes=2000000 --config min.insync.replicas=1"
# weirlog puts a client's text in quotes where it repeats it.
QUOTES = ('"', "")
MEMBER_ID = (r"\S+(?= /127\.0\.0\.1 )", "MEMBER")
# Epochs count from a start of the coordinator's choosing.
MEMBER_EPOCH = (r"\d+ (NAME:[\d,]+)", r"EPOCH \1")
GROUP_EPOCHS = (r"Stable (\d+) \1 ", "Stable EPOCH EPOCH ")


@pytest.fixture(scope="module")
def jvm():
    with contextlib.closing(Driven([*JAVA, "-Duser.timezone=UTC", "Tools"], None)) as driven:
        yield driven


@pytest.fixture
def compare(jvm, bootstrap, kafka):
    name = f"tools{uuid.uuid4().hex}"

    def run_against_both(scenario):
        sites = [Site(jvm, address, name) for address in (bootstrap, kafka)]
        for site in sites:
            scenario(site)
        ours, theirs = (site.transcript for site in sites)
        if ours != theirs:
            pytest.fail("\n".join(difflib.unified_diff(ours, theirs, "weirlog", "Kafka")))

    yield run_against_both
    # A Kafka that outlives the run is left as it was found.
    admin = AdminClient({"bootstrap.servers": kafka})
    topics = [one for one in admin.list_topics(timeout=TIMEOUT_S).topics if one.startswith(name)]
    deletions = [*admin.delete_consumer_groups([name]).values()]
    deletions += admin.delete_topics(topics).values() if topics else []
    for deletion in deletions:
        with contextlib.suppress(KafkaException):
            deletion.result(TIMEOUT_S)


def on_both(scenario):
    """Makes a test of a function whose argument is a Site."""

    def test(compare):
        compare(scenario)

    return test


def on_both_with_each_protocol(scenario):
    @pytest.mark.parametrize("protocol", PROTOCOLS)
    def test(compare, protocol):
        compare(functools.partial(scenario, protocol=protocol))

    return test


def create(site, topic="NAME", counts=(0,)):
    """Makes a topic with this many records in each partition, one to a batch, a second apart."""
    site.run(f"topics --create --topic {topic} --partitions {len(counts)} {PINNED}", "Created")
    site.read(f"get-offsets --topic {topic}", f":{len(counts) - 1}:0")
    producer = Producer({"bootstrap.servers": site.address, "batch.num.messages": 1})
    for partition, count in enumerate(counts):
        for offset in range(count):
            time = START_MS + 1000 * offset
            name = topic.replace("NAME", site.name)
            producer.produce(name, f"p{partition}o{offset}", partition=partition, timestamp=time)
    assert producer.flush(TIMEOUT_S) == 0


@contextlib.contextmanager
def member(site, protocol, topic, offsets):
    """A member of the group NAME that owns all of a topic and has committed these offsets."""
    topic = topic.replace("NAME", site.name)
    settings = {"bootstrap.servers": site.address, "group.id": site.name, "client.id": "member"}
    settings |= {"group.protocol": protocol, "enable.auto.commit": False}
    with contextlib.closing(Consumer(settings)) as consumer:
        consumer.subscribe([topic])
        wait_for(lambda: consumer.poll(0.02) or consumer.assignment())
        positions = [TopicPartition(topic, *position) for position in enumerate(offsets)]
        consumer.commit(offsets=positions, asynchronous=False)
        yield


@on_both
def test_topics(site):
    site.run(f"topics --create --topic NAME-a --partitions 2 --config retention.ms=5000 {PINNED}")
    site.run(f"topics --create --topic NAME-b --replica-assignment 1,1,1 {PINNED}", "Created")
    site.read("topics --list", "NAME-a\nNAME-b", own_lines=True)
    site.run("topics --create --topic NAME-a", "already exists")
    site.run("topics --create --topic NAME-a --if-not-exists")
    site.run("topics --create --topic NAME-c --config segment.ms=0", "at least 1", masks=[QUOTES])
    site.read("topics --describe --topic NAME-.*", "PartitionCount: 2 .*retention.ms=5000")
    site.run("topics --describe --topic NAME-.* --topics-with-overrides", "NAME-b")
    for trouble in ["under-replicated", "unavailable", "under-min-isr"]:
        site.run(f"topics --describe --topic NAME-.* --{trouble}-partitions", r"\A\Z")
    site.run("topics --describe --topic NAME-a --at-min-isr-partitions", "Partition: 1")
    site.run("topics --alter --topic NAME-a --partitions 4")
    site.read("topics --describe --topic NAME-a --partition-size-limit-per-response 3", "Count: 4")
    site.run("topics --alter --topic NAME-a --partitions 3", "Error")
    site.run("topics --alter --topic NAME-a --partitions 4", "Error")
    site.run("topics --delete --topic NAME-a")
    site.read("topics --list --topic NAME-.*", r"\ANAME-b\Z")
    site.run("topics --delete --topic NAME-a", "does not exist")
    site.run("topics --describe --topic NAME-a", "does not exist")


def test_a_topic_without_settings_shows_weirlogs_smaller_segments(jvm, own_broker):
    site = Site(jvm, own_broker.address, "plain")
    site.run("topics --create --topic NAME", "Created")
    site.run("topics --describe", "ReplicationFactor: 1 Configs: segment.bytes=268435456\n")


@on_both
def test_topic_settings(site):
    create(site)
    alter, describe = "configs --alter --topic NAME", "configs --describe --topic NAME"
    site.run(f"{alter} --add-config retention.ms=5000,cleanup.policy=[compact,delete]", "Completed")
    # Kafka gives the first a default for the cluster, and the other two have weirlog's defaults.
    own_defaults = r"^((min.insync.replicas|segment.bytes)=\d+|message.timestamp.after.max.ms)\b.*"
    masks = [(own_defaults, r"\1")]
    site.read(describe, "cleanup.policy=compact,delete .*DYNAMIC_TOPIC_CONFIG", masks=masks)
    site.run(f"{alter} --delete-config retention.ms --add-config max.message.bytes=99", "Completed")
    site.read(f"{describe} --all", "retention.ms=604800000", masks=masks)
    site.run(f"{alter} --add-config retention.ms=soon", "Not a number", masks=[QUOTES])
    site.run(f"{alter} --add-config colour=red", "Unknown topic config name", masks=[QUOTES])
    site.run(f"{alter}-none --add-config retention.ms=1", "does not exist")
    site.run(f"{describe}-none", "doesn't exist")
    site.run("configs --describe --entity-type topics", "topic NAME are", own_lines=True)


@on_both
def test_broker_settings(site):
    site.run("configs --describe --entity-type brokers", "broker 1 are", masks=[("^min.ins.*", "")])
    site.run("configs --describe --broker 2", "doesn't exist")
    # Kafka has hundreds that weirlog lacks, and the machine decides some of the others.
    shared = "num.partitions|auto.create.topics.enable|message.max.bytes|log.cleanup.policy"
    shared += "|node.id|socket.request.max.bytes|group.(min|max|consumer).session.timeout.ms"
    others = (f"^(?!({shared})=).*", "")
    site.run("configs --describe --broker 1 --all", "num.partitions=1", masks=[others])
    cause = (r"(InvalidRequestException): .*node\.id.*", r"\1")
    site.run("configs --alter --broker 1 --add-config node.id=2", "node.id", masks=[cause])
    site.run("configs --describe --group NAME", "NAME")


def test_a_change_to_the_broker_names_the_key_of_the_config_file(jvm, own_broker):
    site = Site(jvm, own_broker.address, "unused")
    for broker in ["--broker 1", "--broker-defaults"]:
        status, lines = site.call(f"configs --alter {broker} --add-config log.retention.ms=1000")
        assert status == 1 and "set topic_defaults.retention in" in "\n".join(lines)


@on_both
def test_get_offsets(site):
    create(site, counts=(3, 5, 0))
    site.run("get-offsets --topic NAME", "NAME:0:3\nNAME:1:5\nNAME:2:0")
    site.run("get-offsets --topic NAME --time earliest", "NAME:1:0")
    site.run("get-offsets --topic NAME --time earliest-local", "NAME:1:0")
    site.run("get-offsets --topic NAME --time latest-tiered")
    site.run("get-offsets --topic NAME --time max-timestamp", "NAME:1:4")
    site.run(f"get-offsets --topic NAME --time {START_MS + 2500}", r"\ANAME:1:3\Z")
    site.run("get-offsets --topic-partitions NAME:1-", r"\ANAME:1:5\nNAME:2:0\Z")
    site.run("get-offsets --topic NAME-none", "Could not match")


@on_both
def test_log_dirs(site):
    create(site, counts=(3, 5, 0))
    for brokers in ["", "--broker-list 1"]:
        status, lines = site.call(f"log-dirs --describe --topic-list NAME {brokers}")
        [broker] = json.loads(lines.pop())["brokers"]
        [directory] = broker.pop("logDirs")
        assert directory.pop("logDir").startswith("/")
        directory["partitions"].sort(key=lambda partition: partition["partition"])
        assert [one["size"] > 0 for one in directory["partitions"]] == [True, True, False]
        site.transcript += [*lines, json.dumps([status, broker, directory])]
    site.run("log-dirs --describe --broker-list 2", "do not exist")


def test_configs_shows_and_changes_our_own_settings_though_they_are_read_only(jvm, own_broker):
    site = Site(jvm, own_broker.address, "ours")
    create(site)
    site.run("configs --alter --topic NAME --add-config weirlog.copies=3", "Completed")
    site.run("configs --describe --topic NAME", "weirlog.copies=3")
    site.run("configs --alter --topic NAME --delete-config weirlog.copies", "Completed")
    assert "weirlog.copies" not in str(site.call("configs --describe --topic NAME"))


def test_kafkas_formatter_reads_the_offsets_topic(jvm, own_broker):
    site = Site(jvm, own_broker.address, "ours")
    create(site, counts=(3,))
    site.run("consumer-groups --reset-offsets --group g --topic NAME --to-offset 2 --execute")
    _, lines = site.call(
        "console-consumer --topic __consumer_offsets --from-beginning --max-messages 1"
        " --formatter org.apache.kafka.tools.consumer.OffsetsMessageFormatter"
    )
    record, _ = json.JSONDecoder().raw_decode(next(one for one in lines if one.startswith("{")))
    assert record["key"]["data"] == {"group": "g", "topic": "NAME", "partition": 0}
    assert record["value"]["data"].pop("commitTimestamp") > START_MS
    assert record["value"]["data"] == {"offset": 2, "leaderEpoch": -1, "metadata": ""}


@on_both
def test_reassignment_to_where_it_is(site):
    create(site, counts=(3,))
    _, lines = site.call("log-dirs --describe --topic-list NAME")
    here = json.loads(lines[-1])["brokers"][0]["logDirs"][0]["logDir"]
    plan = {"topic": site.name, "partition": 0, "replicas": [1], "log_dirs": [here]}
    masks = [(re.escape(here), "DIRECTORY")]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"version": 1, "partitions": [plan]}, file)
        file.flush()
        for step, said in [("execute", "started moving log dir"), ("verify", "completed success")]:
            command = f"reassign-partitions --{step} --reassignment-json-file {file.name}"
            site.run(command, said, masks=masks)
        site.transcript = [line.replace(file.name, "PLAN") for line in site.transcript]


@on_both
def test_leader_election(site):
    create(site)
    for kind in ["preferred", "unclean"]:
        elect = f"leader-election --election-type {kind}"
        site.run(f"{elect} --topic NAME --partition 0", "Valid replica already elected")
        site.run(f"{elect} --all-topic-partitions", "^$")
        wording = (r"(?<=UnknownTopicOrPartitionException): .*", "")
        site.run(f"{elect} --topic NAME --partition 1", "could not be elected", masks=[wording])


@on_both
def test_metadata_quorum(site):
    create(site)
    describe = "metadata-quorum describe"
    own = [
        (r"[\w-]{22}(?![\w:-])", "ID"),
        (r"(?<=Epoch: )\d+|(?<=mark: )[1-9]\d*|\w+(?=://)", "OWN"),
    ]
    site.run(f"{describe} --status", r"LeaderId: 1\n(.*\n)+CurrentObservers: \[\]", masks=own)
    row = (r"^1 \S+ [1-9]\d* 0 \d+ ms ago \d+ ms ago", "1 ID END 0 NOW NOW")
    site.run(f"{describe} --replication --human-readable", "ago Leader$", masks=[row])


@on_both_with_each_protocol
def test_console_clients(site, protocol):
    create(site)
    typed = "h:1\tk1\tfirst\nh:2\tk2\tsecond, with ü\nh:3\tk1\tthird\n"
    parse = "--reader-property parse.key=true --reader-property parse.headers=true"
    site.run(f"console-producer --topic NAME {parse} --compression-codec zstd", typed=typed)
    shown = ["key", "headers", "offset", "partition"]
    consume = "console-consumer --topic NAME --timeout-ms 30000 "
    consume += " ".join(f"--formatter-property print.{what}=true" for what in shown)
    site.run(f"{consume} --partition 0 --offset 1 --max-messages 1", "h:2 k2 second, with ü")
    consume += f" --group NAME --from-beginning --command-property group.protocol={protocol}"
    site.run(f"{consume} --max-messages 2", "first\n.*second.*\nProcessed a total of 2")
    site.run(f"{consume} --max-messages 1", "Offset:2 h:3 k1 third")
    site.read("consumer-groups --describe --group NAME", "NAME 0 3 3 0 - - -")


@on_both_with_each_protocol
def test_perf_tests(site, protocol):
    create(site, counts=(0, 0))
    speeds = [(r"(records sent), .*", r"\1")]
    produce = "producer-perf-test --topic NAME --num-records 5000 --record-size 100 --throughput -1"
    site.run(produce, "5000 records sent", masks=speeds)
    # Of the figures, only the megabytes and the records do not depend on time.
    speeds = [(r"^[-\d :]+, [-\d :]+, ([\d.]+), [^,]+, (\d+), .*", r"\1 \2")]
    consume = "consumer-perf-test --topic NAME --group NAME --num-records 5000 --timeout 30000"
    consume += f" --command-property group.protocol={protocol}"
    site.run(consume, ", 0.4768, [^,]+, 5000, ", masks=speeds)


@on_both_with_each_protocol
def test_a_live_group_is_listed_and_described(site, protocol):
    create(site, counts=(3, 5))
    group = "consumer-groups --group NAME"
    options = {"masks": [MEMBER_ID, MEMBER_EPOCH, GROUP_EPOCHS], "ordered": False}
    with member(site, protocol, "NAME", [1, 5]):
        site.read(f"{group} --describe --state", "Stable 1")
        site.run("consumer-groups --list", "NAME", own_lines=True)
        site.run("consumer-groups --list --state --type", "NAME .*Stable", own_lines=True)
        site.run(f"consumer-groups --list --state stable --type {protocol}", "NAME", own_lines=True)
        site.run("consumer-groups --list --state empty", own_lines=True)
        site.run("consumer-groups --describe --all-groups", "NAME 1 5 5", own_lines=True, **options)
        site.run("configs --describe --entity-type groups", "group NAME are", own_lines=True)
        for verbose in ["", "--verbose"]:
            site.run(f"{group} --describe --offsets {verbose}", "NAME NAME 0 .*1 3 2 ", **options)
            site.run(f"{group} --describe --members {verbose}", "/127.0.0.1 member 2", **options)
            site.run(f"{group} --describe --state {verbose}", "Stable", **options)
        site.run(f"{group} --reset-offsets --topic NAME --to-earliest --execute", "is Stable")
        site.run(f"{group} --delete-offsets --topic NAME", "(?i)subscribed")
        site.run(f"{group} --delete", "GroupNotEmpty")
    site.read(f"{group} --describe --state", "Empty 0")
    site.run(f"{group} --describe --members", "no active members")
    site.run(f"{group} --describe", "NAME NAME 0 1 3 2 - - -", **options)
    site.run(f"{group} --delete", "successful")
    site.run(f"{group} --describe", "GroupIdNotFound", masks=[("(NotFoundException): .*", r"\1")])
    site.run(f"{group} --delete", "GroupIdNotFound")


def test_records_are_deleted(compare, tmp_path):
    def scenario(site):
        create(site, counts=(6, 8))
        plan = tmp_path / "cuts.json"
        for offsets, expected in [((4, -1), "low_watermark: 4"), ((7, 2), "OffsetOutOfRange")]:
            cuts = [{"topic": site.name, "partition": n, "offset": offsets[n]} for n in (0, 1)]
            plan.write_text(json.dumps({"version": 1, "partitions": cuts}))
            site.run(f"delete-records --offset-json-file {plan}", expected, ordered=False)
            site.run("get-offsets --topic NAME --time earliest", "NAME:0:4\nNAME:1:8")

    compare(scenario)


def test_every_kind_of_reset(compare, tmp_path):
    compare(functools.partial(reset_in_every_way, plan=tmp_path / "plan.csv"))


def reset_in_every_way(site, plan):
    create(site, counts=(6, 8))
    create(site, "NAME-b", counts=(2,))
    group = "consumer-groups --group NAME"
    plan.write_text(f"{site.name},0,5\n{site.name},1,1\n")
    between = datetime.fromtimestamp(START_MS / 1000 + 2.5, UTC).strftime("%FT%T.500")
    for how, offsets in [
        ("--topic NAME --topic NAME-b --to-latest --execute", (6, 8)),
        ("--topic NAME --to-earliest --dry-run", (6, 8)),
        ("--topic NAME --to-earliest --execute", (0, 0)),
        ("--topic NAME --to-offset 7 --execute", (6, 7)),
        ("--topic NAME:1 --shift-by -3 --execute", (6, 4)),
        ("--all-topics --to-current --execute", (6, 4)),
        (f"--topic NAME --to-datetime {between} --execute", (3, 3)),
        ("--topic NAME --by-duration PT10M --execute", (6, 8)),
        ("--topic NAME --by-duration P1D --execute --export", (0, 0)),
        (f"--from-file {plan} --execute", (5, 1)),
    ]:
        site.run(f"{group} --reset-offsets {how}", "NAME.?[ ,]1[ ,]", ordered=False)
        committed = "(?s)(?=.*NAME NAME 0 {} 6 )(?=.*NAME NAME 1 {} 8 )".format(*offsets)
        site.run(f"{group} --describe", committed, ordered=False)
    site.run(f"{group} --describe --state", "Empty 0")
    site.run("consumer-groups --list --state --type", "NAME .*Empty", own_lines=True)
    site.run(f"{group} --delete-offsets --topic NAME:0 --topic NAME-b", "Successful", ordered=False)
    site.run(f"{group} --delete-offsets --topic NAME-none", "NAME-none")
    site.run(f"{group} --describe", r"CLIENT-ID\nNAME NAME 1 1 8 7 - - -\Z")
    site.run(f"{group}-none --delete-offsets --topic NAME", "does not exist")
