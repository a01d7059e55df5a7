"""A broker with each kind of listener, its certificates, and each client's settings for them."""

import functools
import json
import os
import secrets
import subprocess
from dataclasses import asdict, dataclass
from types import SimpleNamespace

from clients import Confluent, Kcat
from processes import TIMEOUT_S, WEIRLOG, Weirlog, free_addresses

MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
# SCRAM has to escape the first name. kafka-python does not, so it is the second.
USER, PYTHON_USER = "a,b=c", "python"


def openssl(directory, words, *more):
    command = ["openssl", *words.split(), *more]
    subprocess.run(command, cwd=directory, check=True, capture_output=True, timeout=TIMEOUT_S)


def issue(directory, name, subject, *more, signer="ca"):
    """Writes NAME.key, NAME.crt and NAME.pem, which has both. No signer makes an authority."""
    words = f"req -x509 -utf8 -days 30 -nodes -keyout {name}.key -out {name}.crt"
    words += " -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    if signer:
        words += f" -CA {signer}.crt -CAkey {signer}.key -addext subjectAltName=DNS:localhost"
        words += " -addext basicConstraints=CA:FALSE"
    else:
        words += " -addext keyUsage=keyCertSign"
    openssl(directory, words, "-subj", subject, *more)
    both = directory / f"{name}.pem"
    both.write_text("".join(both.with_suffix(end).read_text() for end in (".key", ".crt")))
    return str(both)


def command(*words, password="", typed=None):
    """Runs weirlog, and returns how it ended."""
    return subprocess.run(
        [WEIRLOG, *words],
        env=os.environ | {"WEIRLOG_PASSWORD": password},
        input=typed,
        capture_output=True,
        text=True,
        check=False,
        timeout=TIMEOUT_S,
    )


@dataclass(frozen=True)
class Way:
    """One way in. Every client verifies the broker's name."""

    address: str
    ca: str = ""
    identity: str = ""
    mechanism: str = ""
    user: str = ""
    password: str = ""

    def protocol(self):
        return ("SASL_" if self.mechanism else "") + ("SSL" if self.ca else "PLAINTEXT")

    def java(self):
        settings = {"security.protocol": self.protocol()}
        for store, file in (("truststore", self.ca), ("keystore", self.identity)):
            if file:
                settings |= {f"ssl.{store}.type": "PEM", f"ssl.{store}.location": file}
        if self.mechanism:
            module = "plain.Plain" if self.mechanism == "PLAIN" else "scram.Scram"
            settings["sasl.mechanism"] = self.mechanism
            settings["sasl.jaas.config"] = (
                f"org.apache.kafka.common.security.{module}LoginModule required "
                f'username="{self.user}" password="{self.password}";'
            )
        return settings

    def librdkafka(self):
        settings = {
            "security.protocol": self.protocol(),
            "broker.address.family": "v4",
            "ssl.endpoint.identification.algorithm": "https",
            "ssl.ca.location": self.ca,
            "ssl.certificate.location": self.identity,
            "ssl.key.location": self.identity,
            "sasl.mechanism": self.mechanism,
            "sasl.username": self.user,
            "sasl.password": self.password,
        }
        return {name: value for name, value in settings.items() if value}

    def kafka_python(self):
        settings = {
            "security_protocol": self.protocol(),
            "ssl_check_hostname": True,
            "ssl_cafile": self.ca,
            "ssl_certfile": self.identity,
            "ssl_keyfile": self.identity,
            "sasl_mechanism": self.mechanism,
            "sasl_plain_username": self.user and PYTHON_USER,
            "sasl_plain_password": self.password,
        }
        return {name: value for name, value in settings.items() if value}

    def flags(self):
        flags = {"-b": self.address, "--tls-ca": self.ca, "--tls-cert": self.identity}
        flags |= {"--sasl": self.mechanism, "--user": self.user}
        return [word for pair in flags.items() if pair[1] for word in pair]

    def client(self, name, driven):
        """The client of that name. driven holds those that run in a process of their own."""
        if name in ("confluent", "kcat"):
            return {"confluent": Confluent, "kcat": Kcat}[name](self.address, self.librdkafka())
        security = {"java": self.java(), "franz": asdict(self)}.get(name, self.kafka_python())
        methods = {
            method: functools.partial(
                getattr(driven[name], method), bootstrap=self.address, security=security
            )
            for method in ("call", "produce", "consume")
        }
        return SimpleNamespace(**methods)


class Secured(Weirlog):
    """Its certificate holds only the name localhost. Its users and CN=pump may use every topic."""

    def __init__(self, directory, settings=""):
        self.directory = directory
        self.password = secrets.token_hex(8) + ",= é"
        issue(directory, "ca", "/CN=authority", signer=None)
        self.pump = issue(directory, "pump", "/CN=pump")
        issue(directory, "broker", "/CN=broker")
        self.addresses = dict(zip(("sasl", "bare", "mutual"), free_addresses(3), strict=True))
        tls = f'tls_cert = "{directory}/broker.crt"\ntls_key = "{directory}/broker.key"\n'
        sasl = f"sasl = {json.dumps(MECHANISMS)}\n"
        mutual = f'{tls}tls_client_ca = "{directory}/ca.crt"\n'
        for name, more in (("sasl", tls + sasl), ("bare", sasl), ("mutual", mutual)):
            settings += f'\n[[listener]]\naddress = "{self.addresses[name]}"\n{more}'
        (directory / "weirlog.toml").write_text(settings)
        super().__init__(directory / "data", directory / "weirlog.toml", listen=False)

    def __enter__(self):
        self.start()
        for user in (USER, PYTHON_USER):
            self.admin("user", "add", user)
        for user in (USER, PYTHON_USER, "CN=pump"):
            self.admin("acl", "add", user, "--producer", "--consumer", "--topic=*", "--group=*")
        return self

    def admin(self, *words):
        socket = self.data_dir / "admin.sock"
        done = command(*words, "--json", "--socket", socket, password=self.password)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def way(self, name):
        """name is mutual, a mechanism, or a mechanism and " without TLS"."""
        mechanism = name.removesuffix(" without TLS")
        listener = "mutual" if name == "mutual" else "sasl" if name == mechanism else "bare"
        address = self.addresses[listener].replace("127.0.0.1", "localhost")
        ca = "" if listener == "bare" else str(self.directory / "ca.crt")
        if name == "mutual":
            return Way(address, ca, self.pump)
        return Way(address, ca, "", mechanism, USER, self.password)
