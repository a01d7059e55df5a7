"""Certificates as openssl and editors leave them, and the first commands of docs/security.md."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from processes import TIMEOUT_S, WEIRLOG, Weirlog, free_addresses
from secured import Secured, command, issue, openssl

pytestmark = pytest.mark.skipif(not WEIRLOG, reason="needs weirlog's process and files")

# Each makes the file `made`, which then takes the place of another.
BAD = [
    ("x509 -in broker.crt -outform DER", "broker.crt", "must be PEM, and not DER"),
    ("pkey -in broker.key -outform DER", "broker.key", "must be PEM, and not DER"),
    ("x509 -in ca.crt -outform DER", "ca.crt", "must be PEM, and not DER"),
    ("pkey -in broker.key -aes256 -passout env:PATH", "broker.key", "encrypted"),
    ("ec -in broker.key -aes256 -passout env:PATH", "broker.key", "encrypted"),
    ("pkey -in pump.key", "broker.key", "not the key of the first certificate"),
    ("pkey -in broker.key", "broker.crt", "holds no PEM certificate"),
    ("x509 -in broker.crt", "broker.key", "holds no PEM private key"),
    (None, "broker.key", "No such file"),
]


def test_a_bad_file_is_named_and_fails_a_start_or_a_reload(tmp_path):
    with Secured(tmp_path) as broker:
        serve = ["serve", "--config", broker.config_file, "--data-dir", tmp_path / "other"]
        for words, name, cause in BAD:
            file = tmp_path / name
            if words:
                openssl(tmp_path, f"{words} -out made")
            good = file.rename(tmp_path / "good")
            if words:
                (tmp_path / "made").rename(file)
            for failed in (
                command("reload", "--socket", tmp_path / "data/admin.sock"),
                command(*serve),
            ):
                assert failed.returncode == 1
                assert re.search(f'"{file}": .*{cause}', failed.stderr), failed.stderr
            good.rename(file)
        assert command("topic", "list", *broker.way("mutual").flags()).returncode == 0


def test_files_work_however_they_were_saved(tmp_path):
    broker = Secured(tmp_path)
    issue(tmp_path, "middle", "/CN=intermediate", "-CA", "ca.crt", "-CAkey", "ca.key", signer=None)
    issue(tmp_path, "broker", "/CN=broker", signer="middle")
    # The older form of a key.
    openssl(tmp_path, "ec -in broker.key -out broker.key")
    for name in ("broker.crt", "middle.crt", "broker.key", "ca.crt", "pump.pem"):
        lines = (tmp_path / name).read_text().splitlines()
        (tmp_path / name).write_text("\ufeff" + "".join(f"{line} \r\n" for line in lines) + "\r\n")
    with (tmp_path / "broker.crt").open("ab") as chain:
        chain.write((tmp_path / "middle.crt").read_bytes())
    with broker:
        done = command("topic", "list", *broker.way("mutual").flags())
        assert done.returncode == 0, done.stderr


def test_the_first_commands_of_the_manual_work(tmp_path):
    """On loopback, and in a directory of its own. packaging/test-deb runs them unchanged."""
    manual = (Path(__file__).parents[2] / "docs/security.md").read_text()
    script = re.search(r"(?s)```sh\n(.*?)```", manual)[1]
    (address,) = free_addresses(1)
    for printed, here in [
        ("gateway.example.net", "localhost"),
        ("0.0.0.0:9093", address),
        (":9093", address.removeprefix("127.0.0.1")),
        ("/etc/weirlog", str(tmp_path)),
        ("chown weirlog", f"chown {os.getuid()}"),
        ("sudo ", ""),
    ]:
        assert printed in script
        script = script.replace(printed, here)
    config = tmp_path / "weirlog.toml"
    config.write_text('[[listener]]\naddress = "127.0.0.1:0"\n')
    path = f"{Path(WEIRLOG).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "WEIRLOG_PASSWORD": os.urandom(8).hex()}
    with Weirlog(tmp_path / "weirlog-data", config, listen=False) as broker:
        shell = ["bash", "-euo", "pipefail", "-c", script]
        subprocess.run(shell, cwd=tmp_path, env=environment, check=True, timeout=TIMEOUT_S)
        assert command("consume", "readings", "-b", broker.address).stdout == "21.5\n"
