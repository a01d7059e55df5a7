"""An uplink to three nodes of Apache Kafka."""

import hashlib
import itertools
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from applications import Topics, long
from processes import TIMEOUT_S, wait_for
from proxy import Api, Drop, Request
from uplink_rig import Centre, Site, centre, write_readings

pytestmark = long

RECORDS = 5_000_000
PARTITIONS = 6
HOUR_MS = 3_600_000
SHAPES = [("lz4", "64KiB"), ("none", "4KiB"), ("zstd", "512KiB"), ("gzip", "16KiB")]
# What fails, and at which request of a transaction.
FAULTS = [
    ("link", Api.PRODUCE),
    ("site", Api.PRODUCE),
    ("node", Api.PRODUCE),
    ("reply", Api.END_TXN),
    ("site", Api.END_TXN),
    ("node", Api.END_TXN),
    ("link", Api.TXN_OFFSET_COMMIT),
    ("silence", Api.END_TXN),
    ("reply", Api.PRODUCE),
    ("site", Api.ADD_OFFSETS_TO_TXN),
]


@pytest.fixture(scope="module")
def kafka_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Centre]:
    with centre(tmp_path_factory.mktemp("centre")) as cluster:
        yield cluster


@pytest.fixture
def site(tmp_path: Path) -> Iterator[Site]:
    with Site(tmp_path) as broker:
        yield broker


def read(address: str, topic: str, partition: int = 0, form: str = "%T %k %h %s\n") -> bytes:
    command = ["kcat", "-b", address, "-C", "-eq", "-t", topic, "-p", str(partition), "-f", form]
    command += ["-X", "isolation.level=read_committed", "-X", "check.crcs=true"]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT_S).stdout


def assert_equal(site: Site, cluster: Centre, topic: str, partition: int = 0) -> int:
    """Returns the number of records."""

    def summary(address: str) -> tuple[int, str]:
        text = read(address, topic, partition)
        return text.count(b"\n"), hashlib.sha256(text).hexdigest()

    ours = summary(site.address)
    # The last commit's markers may still be on their way.
    theirs = wait_for(lambda: (found := summary(cluster.address))[0] >= ours[0] and found)
    assert theirs == ours
    return ours[0]


def at_request(cluster: Centre, api: Api, act: Callable[[int], None]) -> None:
    """Mends the link, and returns once `act` has run, just before a node gets such a request."""
    lock, done = threading.Lock(), threading.Event()
    # Some batches of the transaction have then arrived.
    passing = itertools.count(-2 if api == Api.PRODUCE else 0)

    def tamper(node: int, request: Request) -> None:
        with lock:
            if request.api == api and next(passing) == 0:
                act(node)
                done.set()

    for node, proxy in cluster.proxies.items():
        proxy.tamper = lambda request, node=node: tamper(node, request)
    cluster.mend()
    assert done.wait(2 * TIMEOUT_S)


def strike(site: Site, cluster: Centre, kind: str, api: Api) -> None:
    acts = {
        "link": lambda _: cluster.cut(),
        "site": lambda _: site.kill(),
        "node": cluster.kill,
        "reply": lambda node: cluster.proxies[node].arm("weirlog", Drop(api)),
        # The request arrives after the uplink has given it up.
        "silence": lambda _: time.sleep(12),
    }
    at_request(cluster, api, acts[kind])
    cluster.mend()
    if kind == "site":
        site.start()
    status = site.drain()
    print(f"{kind} failed at {api.name}; the last error: {status['last_error']}")
    for node in cluster.proxies.keys() - cluster.processes.keys():
        cluster.start(node)
        cluster.await_health()


def test_five_million_records_arrive_once_whatever_fails(
    site: Site, kafka_cluster: Centre, tmp_path: Path
) -> None:
    Topics(site.address).create("readings", PARTITIONS)
    site.forward(bootstrap=kafka_cluster.bootstrap, topics=["readings"], timeout="10s")
    share, file = RECORDS // len(FAULTS), tmp_path / "readings"
    for number, (fault, shape) in enumerate(zip(FAULTS, itertools.cycle(SHAPES), strict=False)):
        kafka_cluster.cut()
        write_readings(file, number * share, share)
        site.produce("readings", file, *shape)
        strike(site, kafka_cluster, *fault)
    counts = [assert_equal(site, kafka_cluster, "readings", one) for one in range(PARTITIONS)]
    assert sum(counts) == RECORDS
    status = site.uplink()
    assert (status["lost_records"], status["twin_ms"]) == (0, None)


@pytest.mark.parametrize("delivery", ["exactly_once", "at_least_once"])
def test_what_kafka_refuses_is_encoded_anew_or_held(
    site: Site, kafka_cluster: Centre, delivery: str
) -> None:
    names = [f"{delivery}-{kind}" for kind in ("gaps", "large", "ahead", "strict")]
    gaps, large, ahead, strict = names
    ours, admin = Topics(site.address), Topics(kafka_cluster.address).admin
    ours.create(gaps, settings={"cleanup.policy": "compact"})
    for name, settings in [
        (large, {"max.message.bytes": 10_000}),
        (strict, {"message.timestamp.after.max.ms": 60_000}),
    ]:
        admin.create_topics([NewTopic(name, 1, 3, config=settings)])[name].result(TIMEOUT_S)
    producer = Producer({"bootstrap.servers": site.address, "linger.ms": 1000})
    now_ms = int(time.time() * 1000)
    for number in range(100):
        producer.produce(gaps, key=str(number * number % 17), value=str(number))
        producer.produce(large, value="x" * (20_000 if number == 70 else 1000))
    for name, skew_ms in [(ahead, 2 * HOUR_MS), (strict, HOUR_MS // 2)]:
        producer.produce(name, value="early", timestamp=now_ms + skew_ms)
        producer.produce(name, value="right", timestamp=now_ms)
    assert producer.flush(TIMEOUT_S) == 0
    site.ask("topic", "compact", gaps)

    site.forward(bootstrap=kafka_cluster.bootstrap, topics=names, delivery=delivery)
    wait_for(lambda: [held["refused_offset"] for held in site.uplink()["held"]] == [70])
    site.ask("uplink", "skip", large, 0, "--yes")
    status = site.drain()
    assert (status["lost_records"], status["restamped_records"]) == (1, 2)
    assert assert_equal(site, kafka_cluster, gaps) == 9
    wait_for(lambda: read(kafka_cluster.address, large, form="%S ") == b"1000 " * 99)
    for name, skew_ms in [(ahead, 2 * HOUR_MS), (strict, HOUR_MS // 2)]:
        lines = read(kafka_cluster.address, name, form="%T|%h\n").decode().split()
        [(stamp, header), second] = [line.split("|") for line in lines]
        assert now_ms <= int(stamp) <= time.time() * 1000
        assert (header, second) == (f"weirlog.timestamp={now_ms + skew_ms}", [str(now_ms), ""])
