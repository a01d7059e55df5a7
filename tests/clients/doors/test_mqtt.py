"""Mosquitto's clients and paho, with the recipes of docs/mqtt.md."""

import contextlib
import os
import queue
import secrets
import subprocess
import threading

import pytest
from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from door_rig import Site, recipe
from processes import TIMEOUT_S, WEIRLOG, wait_for
from secured import issue

VERSIONS = [paho.MQTTv311, paho.MQTTv5]
KILLS = 12


def run(script, **options):
    subprocess.run(["sh", "-ec", script], check=True, timeout=TIMEOUT_S, **options)


@contextlib.contextmanager
def device(site, version, name, prepare=lambda client: None):
    """A paho client with a stored session, which connects again by itself."""
    is_fifth = version == paho.MQTTv5
    client = paho.Client(
        paho.CallbackAPIVersion.VERSION2,
        name,
        clean_session=None if is_fifth else False,
        protocol=version,
    )
    client.reconnect_delay_set(0.05, 0.2)
    prepare(client)
    lasting = Properties(PacketTypes.CONNECT)
    lasting.SessionExpiryInterval = 3600
    options = {"clean_start": False, "properties": lasting} if is_fifth else {}
    client.connect("127.0.0.1", site.port("mqtt"), **options)
    client.loop_start()
    try:
        wait_for(client.is_connected)
        yield client
    finally:
        client.disconnect()
        client.loop_stop()


def test_the_first_recipe(tmp_path):
    rule = "[[mqtt.rule]]" + recipe("mqtt.md", "[[mqtt.rule]]").partition("[[mqtt.rule]]")[2]
    with Site(tmp_path, rule, mqtt="") as site:
        script = recipe("mqtt.md", "-t shop/gate").replace("1883", str(site.port("mqtt")))
        sending, *readings = script.split("weirlog consume")
        run(sending)
        found = [site.consume(reading.split()[0]) for reading in readings]
        assert [[(one.key(), one.value()) for one in topic] for topic in found] == [
            [(b"boiler", b"81.5")],
            [(b"shop/gate", b"open")],
        ]


def test_the_recipe_with_a_password(tmp_path):
    issue(tmp_path, "ca", "/CN=works", signer=None)
    (tmp_path / "ca.pem").write_text((tmp_path / "ca.crt").read_text())
    issue(tmp_path, "cert", "/CN=localhost")
    (tmp_path / "cert.key").rename(tmp_path / "key.pem")
    keys = recipe("mqtt.md", "tls_key").partition('8883"')[2]
    with Site(tmp_path, mqtt=keys) as site:
        script = recipe("mqtt.md", "--cafile").replace("8883", str(site.port("mqtt")))
        script = script.replace("gateway.local", "localhost").replace("sudo ", "")
        script = f'weirlog() {{ "{WEIRLOG}" "$@" --socket data/admin.sock; }}\n{script}'
        password = dict.fromkeys(["password", "WEIRLOG_PASSWORD"], secrets.token_hex())
        run(script, cwd=tmp_path, env=os.environ | password)
        [message] = site.consume("mqtt")
        assert (message.value(), dict(message.headers())["weirlog.user"]) == (b"on", b"pump-7")
        with pytest.raises(subprocess.CalledProcessError):
            run(script.splitlines()[-1], cwd=tmp_path, env=os.environ | {"password": "wrong"})


@pytest.mark.parametrize("version", ["mqttv311", "mqttv5"])
@pytest.mark.parametrize("way", ["-q 0", "-q 1", "-q 2", "-q 2 -c -i pump"])
def test_mosquitto_pub(tmp_path, version, way):
    lines = [f"reading {number} é" for number in range(500)]
    with Site(tmp_path, mqtt="") as site:
        script = f"mosquitto_pub -h 127.0.0.1 -p {site.port('mqtt')} -V {version} {way} -t a/b -l"
        run(script, input="\n".join(lines) + "\n", text=True)
        assert [one.value().decode() for one in site.await_records("mqtt", len(lines))] == lines


@pytest.mark.parametrize("version", ["mqttv311", "mqttv5"])
def test_mosquitto_sub_is_refused(tmp_path, version):
    with Site(tmp_path, mqtt="") as site:
        words = f"mosquitto_sub -h 127.0.0.1 -p {site.port('mqtt')} -V {version} -t #".split()
        ended = subprocess.run(
            words, check=False, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        assert "All subscription requests were denied" in ended.stderr


def test_paho_with_properties_a_refusal_and_a_will(tmp_path):
    codes = queue.Queue()

    def prepare(client):
        client.will_set("pump/state", "gone", qos=1, retain=True)
        client.on_publish = lambda _client, _data, _id, code, _more: codes.put(code)

    with Site(tmp_path, mqtt="") as site, device(site, paho.MQTTv5, "pump", prepare) as client:
        properties = Properties(PacketTypes.PUBLISH)
        properties.ContentType, properties.TopicAlias = "text/plain", 3
        properties.UserProperty = ("unit", "bar")
        client.publish("pump/pressure", "2", qos=1, properties=properties)
        client.publish("pump/image", bytes(2_000_000), qos=1)
        client.publish("", "3", qos=2, properties=properties)
        assert [codes.get(timeout=TIMEOUT_S).is_failure for _ in range(3)] == [False, True, False]
        client.disconnect(paho.ReasonCode(PacketTypes.DISCONNECT, identifier=4))
        _, second, will = site.await_records("mqtt", 3)
        headers = dict(second.headers())
        assert (second.key(), headers["unit"]) == (b"pump/pressure", b"bar")
        assert headers["mqtt.content_type"] == b"text/plain"
        assert (will.value(), dict(will.headers())["mqtt.will"]) == (b"gone", b"true")


class Load:
    """Keeps 20 numbered messages on their way."""

    def __init__(self, name, qos):
        self.name, self.qos = name, qos
        self.sent = self.acknowledged = 0
        self.window = threading.Semaphore(20)
        self.is_stopping = False

    def prepare(self, client):
        client.on_publish = self.note

    def note(self, *_):
        self.acknowledged += 1
        self.window.release()

    def run(self, client):
        while not self.is_stopping:
            if self.window.acquire(timeout=0.1):
                client.publish(self.name, str(self.sent), qos=self.qos)
                self.sent += 1


@pytest.mark.parametrize("version", VERSIONS)
def test_kills_under_load(tmp_path, version):
    loads = [Load(f"device-{index}", qos) for index, qos in enumerate([1, 2, 2])]
    with (
        Site(tmp_path, "[topic_defaults]\npartitions = 3", mqtt="") as site,
        contextlib.ExitStack() as stack,
    ):
        threads = []
        for load in loads:
            client = stack.enter_context(device(site, version, load.name, load.prepare))
            stack.callback(setattr, load, "is_stopping", True)
            threads.append(threading.Thread(target=load.run, args=[client]))
            threads[-1].start()
        for _ in range(KILLS):
            goals = [(load, load.acknowledged + 200) for load in loads]
            wait_for(lambda goals=goals: all(load.acknowledged > goal for load, goal in goals))
            site.kill()
            site.start()
        for load, thread in zip(loads, threads, strict=True):
            load.is_stopping = True
            thread.join()
        wait_for(lambda: all(load.acknowledged == load.sent for load in loads))
        messages = site.consume("mqtt")
    for load in loads:
        numbers = [int(one.value()) for one in messages if one.key() == load.name.encode()]
        assert sorted(numbers if load.qos == 2 else set(numbers)) == list(range(load.sent))


def test_the_benchmark_counts_messages_at_a_consumer(tmp_path):
    words = "bench mqtt --alone --connections 50 --runs 1 -d 300ms --work-dir"
    table = subprocess.check_output(
        [WEIRLOG, *words.split(), tmp_path], text=True, timeout=TIMEOUT_S
    )
    rates = [line.split("|")[2] for line in table.splitlines() if "messages a second" in line]
    assert len(rates) == 2 and all(float(rate) > 0 for rate in rates)
