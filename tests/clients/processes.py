"""The brokers' processes, and waiting with a deadline."""

import base64
import contextlib
import os
import select
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

from confluent_kafka.admin import AdminClient

TIMEOUT_S = 60
CACHE = Path(os.environ["CLIENTS_CACHE"])
WEIRLOG = os.environ.get("WEIRLOG")
JVM = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g"]
# Takes a main class and its arguments.
JAVA = [*JVM, "-cp", f"{CACHE}/classes:{CACHE}/jars/*"]


def wait_for(condition, timeout_s=TIMEOUT_S):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} is still false after {timeout_s} s")
        time.sleep(0.02)
    return value


def read_line(process):
    """Reads from a process that writes one line at a time, and only when it is expected to."""
    if not select.select([process.stdout], [], [], TIMEOUT_S)[0]:
        raise TimeoutError(f"{process.args[0]} said nothing for {TIMEOUT_S} s")
    if not (line := process.stdout.readline()):
        raise ChildProcessError(f"{process.args[0]} ended with status {process.wait()}")
    return line


class Weirlog:
    """Takes a free port at its first start, and the same one at each later start.

    With listen=False the config file names the listener.
    """

    def __init__(self, data_dir, config_file=None, listen=True, log=None):
        self._stderr = log
        self.listen = listen
        self.data_dir = data_dir
        self.config_file = config_file
        self.address = "127.0.0.1:0"
        self.process = None

    def start(self):
        command = [WEIRLOG, "serve", "--shards", "2"]
        command += ["--data-dir", self.data_dir] + ["--listen", self.address] * self.listen
        command += ["--config", self.config_file] if self.config_file else []
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._stderr, text=True
        )
        self.address = read_line(self.process).removeprefix("weirlog is ready on ").strip()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_S) == 0

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL, "weirlog had already ended"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self.process.kill()


def free_addresses(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]


def write_properties(file, settings):
    file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))


@contextlib.contextmanager
def apache_kafka(directory, more_settings=None, output=None, more_listeners=()):
    """Runs one node of Apache Kafka with node id 1, and yields its address."""
    address, controller = free_addresses(2)
    listeners = [f"PLAINTEXT://{address}", f"CONTROLLER://{controller}", *more_listeners]
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "log.dirs": directory / "data",
        "listeners": ",".join(listeners),
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.bootstrap.servers": controller,
        "offsets.topic.num.partitions": 4,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "group.initial.rebalance.delay.ms": 0,
        # It keeps ACLs and allows everything, as weirlog does on a listener without logins.
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        **(more_settings or {}),
    }
    file = directory / "server.properties"
    write_properties(file, settings)
    cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
    storage = ["kafka.tools.StorageTool", "format", "--standalone", f"--cluster-id={cluster_id}"]
    streams = {"stdout": output, "stderr": output}
    subprocess.run([*JAVA, *storage, "--config", file], check=True, timeout=TIMEOUT_S, **streams)
    with subprocess.Popen([*JAVA, "kafka.Kafka", file], **streams) as process:
        try:
            quiet = {"bootstrap.servers": address, "log_level": 0}
            wait_for(lambda: AdminClient(quiet).list_topics(timeout=TIMEOUT_S).brokers)
            yield address
        finally:
            process.kill()
