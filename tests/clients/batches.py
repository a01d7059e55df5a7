"""Looks at stored batches, which every client hides, with a bare Fetch request."""

import socket
import struct

from processes import TIMEOUT_S

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
FETCH = 1
# The first version that may carry zstd.
VERSION = 10
BYTES_MAX = 16 << 20


def stored_batches(bootstrap, topic, partition):
    """Yields the codec and the size of each batch in a partition."""
    name = struct.pack(">h", len(topic)) + topic.encode()
    request = struct.pack(">hhih", FETCH, VERSION, 0, -1)
    # No replica, wait or minimum; a size limit; read uncommitted; no session; one topic.
    request += struct.pack(">iiiibiii", -1, 0, 0, BYTES_MAX, 0, 0, -1, 1) + name
    # One partition, with no epoch, from offset 0; no forgotten topics.
    request += struct.pack(">iiiqqii", 1, partition, -1, 0, -1, BYTES_MAX, 0)
    host, port = bootstrap.rsplit(":", 1)
    with socket.create_connection((host, port), TIMEOUT_S) as peer, peer.makefile("rb") as replies:
        peer.sendall(struct.pack(">i", len(request)) + request)
        reply = replies.read(int.from_bytes(replies.read(4), "big"))

    # Keeps the two error codes and the length of the records.
    front = struct.Struct(f">8x h 8x {len(name)}x 8x h 28x i")
    assert front.unpack_from(reply) == (0, 0, len(reply) - front.size)
    position = front.size
    while position < len(reply):
        length, attributes = struct.unpack_from(">8x i 9x h", reply, position)
        yield CODECS[attributes & 7], 12 + length
        position += 12 + length
