"""A site with an uplink, and three nodes of Apache Kafka behind a link that can be cut."""

import base64
import contextlib
import json
import random
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from confluent_kafka.admin import AdminClient

from processes import (
    JAVA,
    TIMEOUT_S,
    WEIRLOG,
    Weirlog,
    free_addresses,
    wait_for,
    write_properties,
)
from proxy import Proxy

NODES = (1, 2, 3)
SMALL_JAVA = [word.replace("-Xmx1g", "-Xmx384m") for word in JAVA]


def write_readings(file: Path, first: int, count: int) -> None:
    """Lines of about 170 bytes, each a key, a tab and a value that is numbered."""
    rng = random.Random(first)
    with file.open("w") as out:
        for number in range(first, first + count):
            device, level = rng.randrange(5000), rng.random()
            out.write(
                f'pump-{device}\t{{"number":{number},"device":"pump-{device}","site":"north",'
                f'"pressure":{level * 9:.4f},"flow":{level * 317 % 50:.3f},"unit":"bar",'
                f'"state":"running","firmware":"4.{device % 7}.1",'
                f'"trace":"{rng.getrandbits(64):x}"}}\n'
            )


class Site(Weirlog):
    def __init__(self, home: Path) -> None:
        super().__init__(home / "site", home / "weirlog.toml")
        self.config_file.write_text("")

    def run(self, *words: object) -> str:
        done = subprocess.run([WEIRLOG, *map(str, words)], stdout=subprocess.PIPE, check=True)
        return done.stdout.decode()

    def ask(self, *words: object) -> str:
        return self.run(*words, "--socket", self.data_dir / "admin.sock")

    def forward(self, **uplink: object) -> None:
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in uplink.items()]
        draft = self.config_file.with_suffix(".draft")
        draft.write_text("".join(["[[uplink]]\n", *lines]))
        draft.replace(self.config_file)
        self.ask("reload")

    def produce(self, topic: str, file: Path, codec: str, batch_size: str) -> None:
        flags = ["-K", r"\t", "-H", f"codec={codec}", "-z", codec, "--batch-size", batch_size]
        self.run("produce", topic, file, "-b", self.address, *flags)

    def uplink(self) -> dict:
        return json.loads(self.ask("uplink", "status", "--json"))[0]

    def drain(self) -> dict:
        def drained() -> dict | None:
            status = self.uplink()
            return status if status["backlog_records"] == 0 else None

        try:
            return wait_for(drained, 3 * TIMEOUT_S)
        except TimeoutError as timeout:
            raise TimeoutError(self.ask("uplink", "status")) from timeout


class Centre:
    """Uplinks reach each node through its proxy. `address` is for the test's own clients."""

    def __init__(self, home: Path, proxies: dict[int, Proxy]) -> None:
        self.home, self.proxies = home, proxies
        free = iter(free_addresses(3 * len(NODES)))
        self.inner, self.outer, self.voters = ({n: next(free) for n in NODES} for _ in range(3))
        self.address = ",".join(self.inner.values())
        self.bootstrap = proxies[1].address
        self.processes: dict[int, subprocess.Popen] = {}

    def settings(self, node: int) -> dict[str, object]:
        inner, outer = f"INNER://{self.inner[node]}", self.outer[node]
        plain = ",".join(f"{name}:PLAINTEXT" for name in ("INNER", "OUTER", "CONTROLLER"))
        return {
            "process.roles": "broker,controller",
            "node.id": node,
            "log.dirs": self.home / f"kafka-{node}",
            "listeners": f"{inner},OUTER://{outer},CONTROLLER://{self.voters[node]}",
            "advertised.listeners": f"{inner},OUTER://{self.proxies[node].address}",
            "listener.security.protocol.map": plain,
            "inter.broker.listener.name": "INNER",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{n}@{at}" for n, at in self.voters.items()),
            "default.replication.factor": 3,
            "min.insync.replicas": 2,
            "offsets.topic.num.partitions": 3,
            "transaction.state.log.num.partitions": 3,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            "broker.heartbeat.interval.ms": 1000,
            "broker.session.timeout.ms": 5000,
        }

    def format(self) -> None:
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        for node in NODES:
            write_properties(file := self.home / f"{node}.properties", self.settings(node))
            storage = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}"]
            subprocess.run([*JAVA, *storage, "--config", file], check=True, timeout=TIMEOUT_S)

    def start(self, node: int) -> None:
        file = self.home / f"{node}.properties"
        self.processes[node] = subprocess.Popen([*SMALL_JAVA, "kafka.Kafka", file])

    def kill(self, node: int) -> None:
        process = self.processes.pop(node)
        process.kill()
        process.wait()

    def await_health(self) -> None:
        admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})

        def is_healthy() -> bool:
            cluster = admin.list_topics(timeout=2 * TIMEOUT_S)
            partitions = [one for t in cluster.topics.values() for one in t.partitions.values()]
            in_sync = all(len(one.isrs) == len(one.replicas) for one in partitions)
            return in_sync and len(cluster.brokers) == len(NODES)

        wait_for(is_healthy, 3 * TIMEOUT_S)

    def cut(self) -> None:
        for proxy in self.proxies.values():
            proxy.cut()

    def mend(self) -> None:
        for node, proxy in self.proxies.items():
            proxy.upstream = self.outer[node]


@contextlib.contextmanager
def centre(home: Path) -> Iterator[Centre]:
    with contextlib.ExitStack() as stack:
        cluster = Centre(home, {node: stack.enter_context(Proxy(print)) for node in NODES})
        stack.callback(lambda: [cluster.kill(node) for node in list(cluster.processes)])
        cluster.format()
        for node in NODES:
            cluster.start(node)
        cluster.await_health()
        cluster.mend()
        yield cluster
