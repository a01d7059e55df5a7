"""Starts either broker with the settings of a setup."""

import contextlib
import socket
import struct

from processes import TIMEOUT_S, Weirlog, apache_kafka


@contextlib.contextmanager
def weirlog(setup, directory, log):
    lines = [
        f"topic_defaults.partitions = {setup.partitions}",
        f"topic_defaults.auto_create = {str(setup.auto_create).lower()}",
        *setup.weirlog,
    ]
    (file := directory / "weirlog.toml").write_text("\n".join(lines) + "\n")
    with Weirlog(directory / "data", file, log=log) as broker:
        yield broker.address


def kafka(setup, directory, log):
    settings = {
        "num.partitions": setup.partitions,
        "auto.create.topics.enable": str(setup.auto_create).lower(),
        "transaction.state.log.num.partitions": 4,
        **dict(setup.kafka),
    }
    return apache_kafka(directory, settings, log)


BROKERS = {"kafka": kafka, "weirlog": weirlog}


def advertised_keys(address):
    """Asks with ApiVersions 0."""
    host, port = address.rsplit(":", 1)
    with socket.create_connection((host, int(port)), TIMEOUT_S) as connection:
        connection.sendall(struct.pack(">ihhih", 10, 18, 0, 0, -1))
        reply = connection.makefile("rb")
        _size, _correlation_id, error, count = struct.unpack(">iihi", reply.read(14))
        assert error == 0
        return {key for key, _, _ in struct.iter_unpack(">hhh", reply.read(6 * count))}
