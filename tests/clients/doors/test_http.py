"""curl, with the recipes of docs/http.md."""

import json
import os
import subprocess
import uuid

from door_rig import Site, recipe
from processes import TIMEOUT_S
from secured import issue


def shell(script, directory, **variables):
    command, environment = ["sh", "-ec", script], os.environ | variables
    return subprocess.check_output(
        command, cwd=directory, env=environment, text=True, timeout=TIMEOUT_S
    )


def test_the_first_recipe(tmp_path):
    with Site(tmp_path, http="") as site:
        script = recipe("http.md", "key_field=device").replace("8080", str(site.port("http")))
        assert shell(script, tmp_path) == recipe("http.md", '"offsets"')
        assert [(message.key(), message.value()) for message in site.consume("readings")] == [
            (b"pump-7", b"21.5"),
            (b"pump-7", b'{"device":"pump-7","bar":2.1}'),
            (b"pump-8", b'{"device":"pump-8","bar":1.9}'),
        ]


def test_a_large_file_by_its_length_and_in_chunks(tmp_path):
    lines = [json.dumps({"n": number, "text": "x" * 200}) for number in range(100_000)]
    (tmp_path / "file").write_text("\n".join(lines))
    with Site(tmp_path, http="") as site:
        for topic, way in {"whole": "--data-binary @file", "chunks": "-X POST -T - <file"}.items():
            url = f"http://{site.doors['http']}/topics/{topic}"
            reply = shell(f"curl -sS {url} -H 'Content-Type: application/jsonl' {way}", tmp_path)
            assert json.loads(reply)["offsets"] == [{"partition": 0, "offset": 0, "count": 100_000}]
            assert [message.value().decode() for message in site.consume(topic)] == lines


def test_the_recipe_with_a_password(tmp_path):
    issue(tmp_path, "ca", "/CN=works", signer=None)
    issue(tmp_path, "broker", "/CN=localhost")
    keys = 'tls_cert = "broker.crt"\ntls_key = "broker.key"\nsasl = ["PLAIN"]'
    (tmp_path / "password").write_text(password := str(uuid.uuid4()))
    with Site(tmp_path, http=keys) as site:
        site.admin("user", "add", "sensor", "--password-file", tmp_path / "password")
        site.admin("acl", "add", "sensor", "--producer", "--topic", "readings")
        script = recipe("http.md", "--cacert")
        script = script.replace("gateway.local:8443", f"localhost:{site.port('http')}")
        shell(script, tmp_path, PASSWORD=password)
        [message] = site.consume("readings")
        assert (message.value(), dict(message.headers())["weirlog.user"]) == (b"21.5", b"sensor")
