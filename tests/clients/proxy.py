"""A loopback proxy that knows Kafka's framing, and loses, delays and replays what it is told to."""

import contextlib
import enum
import socket
import struct
import threading
import time
from collections import defaultdict
from dataclasses import dataclass

from processes import TIMEOUT_S


class Api(enum.IntEnum):
    PRODUCE = 0
    FETCH = 1
    INIT_PRODUCER_ID = 22
    ADD_PARTITIONS_TO_TXN = 24
    ADD_OFFSETS_TO_TXN = 25
    END_TXN = 26
    TXN_OFFSET_COMMIT = 28


class Request:
    def __init__(self, frame):
        self.frame = bytearray(frame)
        self.api, self.version, self.correlation, length = struct.unpack_from(">hhih", frame, 4)
        # Where the body starts, or the header's tagged fields if it has any.
        self.header_end = 14 + max(length, 0)
        self.client = frame[14 : self.header_end].decode()


@dataclass
class Drop:
    """The broker acts on the request, but the client loses its connection in place of the reply."""

    api: Api


@dataclass
class Delay:
    api: Api
    seconds: float


@dataclass
class Replay:
    """The client loses its connection, and the request stays on the broker's half of it. It
    arrives just before that client gets its `count`th reply to a request of the kind `until`."""

    api: Api
    until: Api
    count: int


def _frames(peer):
    with contextlib.suppress(OSError), peer.makefile("rb") as stream:
        while len(prefix := stream.read(4)) == 4:
            length = int.from_bytes(prefix, "big")
            if len(body := stream.read(length)) < length:
                return
            yield prefix + body


def _hang_up(*peers):
    for peer in peers:
        with contextlib.suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)


class Proxy:
    """`note(kind, detail)` hears of each fault as it strikes. `tamper` may change each Request."""

    def __init__(self, note):
        self.note = note
        self.tamper = lambda request: None
        # The broker's address, while there is one.
        self.upstream = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._armed, self._held, self._links = defaultdict(list), [], set()

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def cut(self):
        """Nothing passes until `upstream` is set again."""
        self.upstream = None
        for link in list(self._links):
            _hang_up(link.client, link.broker)

    def arm(self, client, fault):
        """The fault strikes once, at the next request of its kind that has this client id."""
        with self._lock:
            self._armed[client, fault.api].append(fault)

    def heal(self):
        with self._lock:
            self._armed.clear()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError):
            if upstream := self.upstream:
                with socket.create_connection(upstream.rsplit(":", 1)) as broker:
                    link = _Link(self, client, broker)
                    self._links.add(link)
                    link.run()
                    self._links.remove(link)

    def fault_for(self, request):
        with self._lock:
            if armed := self._armed[request.client, request.api]:
                fault = armed.pop(0)
                self.note(type(fault).__name__.lower(), f"{fault.api.name} of {request.client}")
                return fault

    def hold(self, link, request, fault):
        with self._lock:
            self._held.append((link, request, fault))

    def before_reply(self, answered):
        with self._lock:
            for _, request, fault in self._held:
                fault.count -= (request.client, fault.until) == (answered.client, answered.api)
            due = [held for held in self._held if held[2].count == 0]
            self._held = [held for held in self._held if held[2].count > 0]
        for link, request, fault in due:
            if link.replay(request):
                self.note("replayed", f"{fault.api.name} of {request.client}")


class _Link:
    """A client's connection, and the one to the broker that belongs to it."""

    def __init__(self, proxy, client, broker):
        self.proxy, self.client, self.broker = proxy, client, broker
        # By correlation id: the request, and its fault if it has one.
        self._asked = {}
        self._holds = False
        self._ended = threading.Event()

    def run(self):
        for peer in (self.client, self.broker):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = threading.Thread(target=self._pass_requests, daemon=True)
        requests.start()
        self._pass_replies()
        _hang_up(self.client, self.broker)
        self._ended.set()
        requests.join()

    def replay(self, request):
        """Waits until the broker answers or hangs up. False if it had hung up before."""
        if self._ended.is_set():
            return False
        with contextlib.suppress(OSError):
            self.broker.sendall(request.frame)
        return self._ended.wait(TIMEOUT_S)

    def _pass_requests(self):
        with contextlib.suppress(OSError):
            for request in map(Request, _frames(self.client)):
                self.proxy.tamper(request)
                fault = self.proxy.fault_for(request)
                self._asked[request.correlation] = (request, fault)
                if isinstance(fault, Replay):
                    self._holds = True
                    self.proxy.hold(self, request, fault)
                    _hang_up(self.client)
                    return
                if isinstance(fault, Delay):
                    time.sleep(fault.seconds)
                self.broker.sendall(request.frame)
        _hang_up(self.broker)

    def _pass_replies(self):
        for frame in _frames(self.broker):
            request, fault = self._asked.pop(struct.unpack_from(">i", frame, 4)[0])
            if isinstance(fault, Drop | Replay):
                return
            if not self._holds:
                self.proxy.before_reply(request)
                with contextlib.suppress(OSError):
                    self.client.sendall(frame)
