"""A broker on several disks, and what an operator does to it."""

import contextlib
import json
import subprocess

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from load import PARTITIONS, TOPICS, Load
from processes import TIMEOUT_S, WEIRLOG, Weirlog, read_line, wait_for

SERVING = ("leader", "in_sync")


class Appliance(Weirlog):
    """Its config file, socket, log and witness are in `home`, which is on none of the disks."""

    def __init__(self, home, disks, witness=False, **storage):
        super().__init__(None, home / "weirlog.toml")
        self.home, self.disks, self.shards = home, disks, 2
        self.storage, self.other_config = storage, ""
        if witness:
            (home / "witness").mkdir()
            self.storage["witness"] = str(home / "witness")

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self.stop()
        finally:
            # Not waited for: a stalled disk holds it until that is released.
            self.process.kill()

    def _write_config(self):
        storage = self.storage | {"dirs": [str(disk.path) for disk in self.disks]}
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in storage.items()]
        self.config_file.write_text("".join(["[storage]\n", *lines, self.other_config]))

    def launch(self):
        self._write_config()
        # If it outlived a test that is killed, so would its mounts.
        command = ["setpriv", "--pdeathsig", "KILL", WEIRLOG, "serve", "--listen", self.address]
        command += ["--config", self.config_file, "--shards", str(self.shards)]
        command += ["--socket", self.home / "admin.sock"]
        with open(self.home / "weirlog.log", "a") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)

    def await_ready(self):
        self.address = read_line(self.process).removeprefix("weirlog is ready on ").strip()

    def start(self):
        self.launch()
        self.await_ready()

    def log(self):
        """Since the last start."""
        return (self.home / "weirlog.log").read_bytes()[self._log_start :].decode()

    def run(self, *arguments):
        command = [WEIRLOG, *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False
        )
        assert done.returncode == 0, f"{arguments}: {done.stderr}"
        return done.stdout

    def ask(self, *arguments):
        return self.run(*arguments, "--socket", self.home / "admin.sock")

    def reload(self, **storage):
        self.storage |= storage
        self._write_config()
        self.ask("reload")

    def status(self):
        return json.loads(self.ask("status", "--json"))

    def errors(self):
        """The broker's count of replies with an error, which clients may retry and not report."""
        counts = {api["name"]: api["errors"] for api in self.status()["apis"]}
        return [counts[api] for api in ("Produce", "Fetch", "OffsetCommit")]

    def copies(self, topic=None):
        """For each partition, the state of its copy on each disk."""
        disks = {str(disk.path): disk for disk in self.disks}
        return [
            {disks[copy["disk"]]: copy["state"] for copy in partition["copies"]}
            for partition in self.status()["partitions"]
            if topic in (None, partition["topic"])
        ]

    def await_copies(self, condition, topic=None):
        def holds_for_all():
            copies = self.copies(topic)
            return copies and all(map(condition, copies))

        try:
            wait_for(holds_for_all)
        except TimeoutError as timeout:
            disks = [(disk["path"], disk["state"]) for disk in self.status()["disks"]]
            raise TimeoutError(f"{self.copies(topic)}, {disks}") from timeout

    def await_in_sync(self, count=2, topic=None):
        self.await_copies(
            lambda copies: len(copies) == count and set(copies.values()) <= {*SERVING}, topic
        )
        # The catalog and the groups' offsets have copies too.
        wait_for(lambda: not any(disk["copies_arriving"] for disk in self.status()["disks"]))

    def await_disk(self, disk, *states):
        def is_in_state():
            known = {each["path"]: each["state"] for each in self.status()["disks"]}
            return known.get(str(disk.path)) in states

        wait_for(is_in_state)

    def create_topic(self, name, partitions=1, on=(), settings=None):
        """With a copy on each disk of `on`, or else as the broker chooses."""
        pins = {"weirlog.disks": ",".join(str(disk.path) for disk in on)} if on else {}
        topic = NewTopic(name, partitions, len(on) or -1, config=pins | (settings or {}))
        admin = AdminClient({"bootstrap.servers": self.address})
        admin.create_topics([topic])[name].result(TIMEOUT_S)

    @contextlib.contextmanager
    def loaded(self):
        for topic in TOPICS:
            # Small segments, so that copies also differ in whole files.
            self.create_topic(topic, PARTITIONS, settings={"segment.bytes": 1 << 20})
        with Load(self.address) as load:
            load.flow()
            yield load

    def write(self, topic, value, partition=0, acks="all"):
        return Write(self.address, topic, value, partition, acks)


class Write:
    """One record, sent once, on a connection of its own."""

    def __init__(self, address, topic, value, partition, acks, more=None):
        self._reports = []
        settings = {"bootstrap.servers": address, "acks": acks, "retries": 0, "log_level": 2}
        self._producer = Producer(settings | (more or {}))
        self._producer.list_topics(topic, TIMEOUT_S)
        self._producer.produce(topic, value, partition=partition, on_delivery=self._report)

    def _report(self, error, message):
        self._reports.append(error.name() if error else message.offset())

    def outcome(self, patience_s=TIMEOUT_S):
        """The record's offset, the name of its error, or None if there is no answer yet."""
        self._producer.flush(patience_s)
        return self._reports[0] if self._reports else None
