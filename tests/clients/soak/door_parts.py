"""The load on MQTT, HTTP, OTLP and syslog. A part yields after each round that it has checked."""

import base64
import contextlib
import http.client
import itertools
import json
import socket
import ssl

from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from processes import TIMEOUT_S, wait_for
from secured import USER
from soak_rig import expect, new_name, new_values, receive


@contextlib.contextmanager
def door_topic(site, name):
    site.create_topic(name, settings={"segment.ms": 5000})
    with site.reader(name) as reader:
        yield reader


def request(site, door, path, body=None, content_type="application/json"):
    """On a connection of its own, with TLS and a password. Returns the body of the reply."""
    trust = ssl.create_default_context(cafile=site.scram.ca)
    token = base64.b64encode(f"{USER}:{site.password}".encode()).decode()
    headers = {"Authorization": f"Basic {token}", "Content-Type": content_type}
    link = http.client.HTTPSConnection(
        "localhost", site.port(door), timeout=TIMEOUT_S, context=trust
    )
    with contextlib.closing(link):
        link.request("POST" if body else "GET", path, body, headers)
        reply = link.getresponse()
        text = reply.read()
    assert reply.status == 200, text
    return text


def await_true(device, condition):
    wait_for(lambda: device.loop(0.1) == paho.MQTT_ERR_SUCCESS and condition())


def connect(site, version, name, will=None):
    """A device with a stored session. Also returns whether the broker had that already."""
    is_fifth, present = version == paho.MQTTv5, []
    device = paho.Client(
        paho.CallbackAPIVersion.VERSION2, name, None if is_fifth else False, protocol=version
    )
    device.on_connect = lambda _device, _data, flags, *_: present.append(flags.session_present)
    device.tls_set(site.scram.ca)
    device.username_pw_set(USER, site.password)
    if will:
        device.will_set(name, will, 1)
    lasting = Properties(PacketTypes.CONNECT)
    lasting.SessionExpiryInterval = 3600
    options = {"clean_start": False, "properties": lasting} if is_fifth else {}
    device.connect("localhost", site.port("mqtt"), **options)
    await_true(device, device.is_connected)
    return device, present[0]


def publish(device, topic, reader):
    values = new_values(6)
    sent = [device.publish(topic, value, 1 + index % 2) for index, value in enumerate(values)]
    await_true(device, lambda: all(message.is_published() for message in sent))
    expect(reader, values)


def mqtt(site):
    """New sessions, each resumed once, and one that lasts. Every other connection breaks."""
    with door_topic(site, "mqtt") as reader:
        for number, version in enumerate(itertools.cycle((paho.MQTTv311, paho.MQTTv5))):
            new, (will,) = new_name("device"), new_values(1)
            for name, is_known in ((new, False), (new, True), ("lasting", number > 0)):
                device, is_present = connect(site, version, name, will)
                assert is_present == is_known
                publish(device, name, reader)
                if is_known:
                    device.disconnect()
                else:
                    device.socket().close()
                    expect(reader, [will])
            yield


def posts(site):
    with door_topic(site, "posts") as reader:
        while True:
            lines = [json.dumps({"id": new_name("sensor")}).encode() for _ in range(10)]
            path = "/topics/posts?key_field=id"
            reply = request(site, "http", path, b"\n".join(lines), "application/jsonl")
            assert json.loads(reply)["records"] == len(lines)
            expect(reader, lines)
            yield


def otlp(site):
    with door_topic(site, "otlp_logs") as reader:
        while True:
            text = new_name("log")
            logs = [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": text}}]}]}]
            request(site, "otlp", "/v1/logs", json.dumps({"resourceLogs": logs}))
            assert text.encode() in receive(1, reader)[0].value()
            yield


def syslog(site):
    """From ever new hosts, over TCP and UDP."""
    with door_topic(site, "syslog") as reader:
        for kind in itertools.cycle((socket.SOCK_STREAM, socket.SOCK_DGRAM)):
            lines = [f"<14>1 - {new_name('host', 200)} soak - - - on".encode() for _ in range(5)]
            with socket.socket(type=kind) as sender:
                sender.connect(("127.0.0.1", site.port("syslog")))
                for line in lines:
                    sender.sendall(line + b"\n")
            expect(reader, lines)
            yield


PARTS = {mqtt: 2, posts: 1, otlp: 1, syslog: 1}
