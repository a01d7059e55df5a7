"""What a CPU second forwards: the uplink beside MirrorMaker 2, on the same backlogs.

Both send from one weirlog to one node of Apache Kafka. The uplink is charged the whole of weirlog's
process, and is exactly once. MirrorMaker is charged only its JVM, after a warm-up, and neither
compresses nor uses transactions.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from confluent_kafka import Consumer, KafkaException, TopicPartition

from applications import Application, Topics
from processes import apache_kafka
from uplink_rig import Site, write_readings

PARTITIONS = 6
LINES = 250_000
RECORDS = int(os.environ.get("UPLINK_RECORDS", "3000000")) // LINES * LINES
SHAPES = {"plain": ("none", "16KiB"), "lz4": ("lz4", "64KiB")}


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cost(pid: int, work: Callable[[], None]) -> tuple[float, float]:
    """Seconds of the process's CPU, and of the clock."""
    cpu, began = cpu_seconds(pid), time.monotonic()
    work()
    return cpu_seconds(pid) - cpu, time.monotonic() - began


def mirror_maker(directory: Path, site: str, kafka: str) -> Application:
    settings = {
        "clusters": "site,kafka",
        "site.bootstrap.servers": site,
        "kafka.bootstrap.servers": kafka,
        "site->kafka.enabled": "true",
        "site->kafka.topics": "warm,plain,lz4",
        "emit.heartbeats.enabled": "false",
        "emit.checkpoints.enabled": "false",
        "session.timeout.ms": 120_000,
        "kafka.producer.batch.size": 512 << 10,
        "kafka.producer.linger.ms": 50,
        "site.consumer.max.poll.records": 5000,
        "replication.factor": 1,
    }
    for store in ("config", "offset", "status"):
        settings[f"{store}.storage.replication.factor"] = 1
    mirror = Application(
        "mirror", "org.apache.kafka.connect.mirror.MirrorMaker", directory, settings
    )
    mirror.command.remove("-XX:TieredStopAtLevel=1")
    return mirror


class Bench:
    def __init__(self, site: Site, kafka: str, file: Path) -> None:
        self.site, self.kafka, self.file = site, kafka, file
        self.reader = Consumer({"bootstrap.servers": kafka, "group.id": "bench", "log_level": 0})

    def fill(self, topic: str, shape: tuple[str, str], records: int) -> None:
        for _ in range(records // LINES):
            self.site.produce(topic, self.file, *shape)

    def stored(self, topic: str) -> int:
        """Offsets, markers included."""
        time.sleep(0.1)
        with contextlib.suppress(KafkaException):
            partitions = [TopicPartition(topic, index) for index in range(PARTITIONS)]
            return sum(self.reader.get_watermark_offsets(one, 1)[1] for one in partitions)
        return 0

    def mirrored(self, mirror: Application, topic: str) -> tuple[float, float]:
        mirror.process.send_signal(signal.SIGSTOP)
        self.fill(topic, SHAPES[topic], RECORDS)

        def work() -> None:
            mirror.process.send_signal(signal.SIGCONT)
            mirror.wait_for(lambda: self.stored(f"site.{topic}") >= RECORDS)

        return cost(mirror.process.pid, work)

    def forwarded(self, topic: str) -> tuple[float, float]:
        def work() -> None:
            self.site.forward(bootstrap=self.kafka, topics=[topic])
            while self.site.uplink()["backlog_records"]:
                time.sleep(0.1)

        spent = cost(self.site.process.pid, work)
        assert self.stored(topic) >= RECORDS
        return spent


def test_cost(tmp_path: Path) -> None:
    write_readings(file := tmp_path / "readings", 0, LINES)
    with Site(tmp_path) as site, apache_kafka(tmp_path) as kafka:
        bench = Bench(site, kafka, file)
        for topic in ("warm", *SHAPES):
            Topics(site.address).create(topic, PARTITIONS)
        warm = max(RECORDS // 3 // LINES, 1) * LINES
        for shape in SHAPES.values():
            bench.fill("warm", shape, warm)
        with mirror_maker(tmp_path, site.address, kafka) as mirror:
            mirror.wait_for(lambda: bench.stored("site.warm") >= 2 * warm)
            theirs = {topic: bench.mirrored(mirror, topic) for topic in SHAPES}
        ours = {topic: bench.forwarded(topic) for topic in SHAPES}
        bench.reader.close()
    megabytes = file.stat().st_size * RECORDS / LINES / 1e6
    print(f"\n{RECORDS:,} records, {megabytes:.0f} MB before compression, in each backlog")
    print("| backlog | uplink, MB a CPU second | MirrorMaker 2 | ratio | uplink, MB/s | MM2 |")
    for topic in SHAPES:
        (cpu, wall), (their_cpu, their_wall) = ours[topic], theirs[topic]
        costs = f"{megabytes / cpu:.0f} | {megabytes / their_cpu:.0f} | {their_cpu / cpu:.1f}x"
        print(f"| {topic} | {costs} | {megabytes / wall:.0f} | {megabytes / their_wall:.0f} |")
