"""Every feature at once under a light load of ever new names, while nothing may grow."""

import contextlib
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import door_parts
import gauges
import kafka_parts
import operator_parts
from processes import TIMEOUT_S
from secured import command
from soak_rig import Node, Site

SECONDS = int(os.environ.get("WEIRLOG_SOAK_SECONDS", "1800"))
SAMPLE_EVERY_S = 3
PARTS = kafka_parts.PARTS | door_parts.PARTS | operator_parts.PARTS


def play(part, site, ending):
    """Returns how many rounds it made. A part that fails or stalls ends the run."""
    rounds, began = 0, time.monotonic()
    try:
        with contextlib.closing(part(site)) as playing:
            for _ in playing:
                rounds += 1
                took = time.monotonic() - began
                assert took < 2 * TIMEOUT_S, f"a round took {took:.0f} s"
                if ending.wait(PARTS[part] - took):
                    return rounds
                began = time.monotonic()
    finally:
        ending.set()


def soak(site, nodes, record):
    """Returns each node's samples. They are also written to `record` as they are taken."""
    samples, ending, began = {name: [] for name in nodes}, threading.Event(), time.monotonic()
    with ThreadPoolExecutor(len(PARTS)) as pool, record.open("w", buffering=1) as out:
        playing = {part.__name__: pool.submit(play, part, site, ending) for part in PARTS}
        try:
            while not ending.wait(SAMPLE_EVERY_S) and (at := time.monotonic() - began) < SECONDS:
                for name, node in nodes.items():
                    samples[name].append(sample := gauges.sample(node))
                    print(json.dumps({"node": name, "second": round(at)} | sample), file=out)
        finally:
            ending.set()
    if failures := list(filter(None, (one.exception() for one in playing.values()))):
        raise BaseExceptionGroup("parts of the load failed", failures)
    print("\nRounds:", ", ".join(f"{name} {one.result()}" for name, one in playing.items()))
    return samples


def test_nothing_grows(tmp_path):
    print(f"\nThe samples and the brokers' logs are in {tmp_path}")
    with Node(tmp_path / "centre", 1) as centre, Site(tmp_path / "site", centre) as site:
        nodes = {"site": site, "centre": centre}
        # So that each new user and client id is counted by itself.
        site.admin("quota", "set", "--user=*", "--client-id=*", "--consume=50MB")
        samples = soak(site, nodes, tmp_path / "samples.jsonl")
    rising = {}
    for name, node in nodes.items():
        lines, rising[name] = gauges.judge(samples[name])
        print(f"\nThe {name}", *lines, sep="\n")
        verified = command("verify", *node.disks)
        assert verified.returncode == 0, verified.stdout
    assert not any(rising.values()), f"these are not flat: {rising}"
