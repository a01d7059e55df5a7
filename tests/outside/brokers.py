"""Starts either broker with the settings of a setup."""

import contextlib
import socket
import struct

from confluent_kafka import admin

from processes import TIMEOUT_S, Weirlog, apache_kafka, free_addresses
from suite import PASSWORD, USER


@contextlib.contextmanager
def weirlog(setup, directory, log):
    lines = [
        f"topic_defaults.partitions = {setup.partitions}",
        f"topic_defaults.auto_create = {str(setup.auto_create).lower()}",
        *setup.weirlog,
    ]
    plain, secured = free_addresses(2)
    lines += ["[[listener]]", f'address = "{plain}"']
    if setup.login:
        lines += ["[[listener]]", f'address = "{secured}"', 'sasl = ["SCRAM-SHA-256"]']
    (file := directory / "weirlog.toml").write_text("\n".join(lines) + "\n")
    with Weirlog(directory / "data", file, listen=False, log=log):
        yield admit(plain, secured) if setup.login else plain


@contextlib.contextmanager
def kafka(setup, directory, log):
    settings = {
        "num.partitions": setup.partitions,
        "auto.create.topics.enable": str(setup.auto_create).lower(),
        "transaction.state.log.num.partitions": 4,
        **dict(setup.kafka),
    }
    [secured] = free_addresses(1)
    listeners = [f"SASL_PLAINTEXT://{secured}"] * setup.login
    settings["listener.security.protocol.map"] = (
        "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"
    )
    settings["sasl.enabled.mechanisms"] = "SCRAM-SHA-256"
    settings["listener.name.sasl_plaintext.scram-sha-256.sasl.jaas.config"] = (
        "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    )
    with apache_kafka(directory, settings, log, listeners) as plain:
        yield admit(plain, secured) if setup.login else plain


def admit(plain, secured):
    """Makes the user and its ACLs over the plain listener, and returns the other's address."""
    client = admin.AdminClient({"bootstrap.servers": plain, "log_level": 3})
    scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_256, 4096)
    user = admin.UserScramCredentialUpsertion(USER, scram, PASSWORD.encode())
    resources = {"TOPIC": "*", "GROUP": "*", "TRANSACTIONAL_ID": "*", "BROKER": "kafka-cluster"}
    acls = [
        admin.AclBinding(kind, name, "LITERAL", f"User:{USER}", "*", "ALL", "ALLOW")
        for kind, name in resources.items()
    ]
    for futures in (client.alter_user_scram_credentials([user]), client.create_acls(acls)):
        for future in futures.values():
            future.result(TIMEOUT_S)
    return secured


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
