"""Numbered messages between two processes, over a stream that stays in step wherever an exception lands."""

import os
import select
import socket
import struct
import weakref

_HEADER = struct.Struct("<QQ")
"""A message's number and length."""
_MOST_READ = (1 << 16,)


class Channel:
    """One end of a socket pair. Nothing here blocks for longer than it is told to.

    KeyboardInterrupt may come between any two bytecodes, such as those that call `recv` and store its result. So
    bytes move inside `list.extend(map(...))`, which does both in C, and every other change is a single assignment.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setblocking(False)
        if end.family != getattr(socket, "AF_UNIX", None):  # Windows makes a pair out of TCP
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.has_ended = False
        """Whether the other side has closed its end, and all that it wrote has been read."""
        self._incoming: list[bytes] = []
        self._outgoing: tuple[bytes, list[int]] = b"", []
        """Bytes to send, and how many each write has taken."""
        self._poller = None
        if hasattr(select, "poll"):  # `select.select` refuses descriptors from 1,024 on
            self._poller = select.poll()
            self._poller.register(end, select.POLLIN)

    def post(self, number: int, payload: bytes) -> bool:
        """Queues a message and writes what fits. True if nothing is left for `exchange` to write."""
        data, written = self._outgoing
        self._outgoing = data[sum(written) :] + _HEADER.pack(number, len(payload)) + payload, []
        return self._write()

    @property
    def is_flushed(self) -> bool:
        data, written = self._outgoing
        return sum(written) == len(data)

    def exchange(self, timeout: float | None) -> bool:
        """Waits until bytes can move in either direction, and moves some. False if the time ran out first."""
        writes = not self.is_flushed
        if self._poller is None:
            is_ready = any(select.select([self.socket], [self.socket] * writes, [], timeout))
        else:
            self._poller.modify(self.socket, select.POLLIN | select.POLLOUT if writes else select.POLLIN)
            is_ready = bool(self._poller.poll(None if timeout is None else 1000 * timeout))
        if is_ready:
            if writes:
                self._write()
            self._read()
        return is_ready

    def take(self) -> tuple[int, bytes] | None:
        """The oldest message that has arrived whole, with its number."""
        chunks = self._incoming
        if not chunks:
            return None
        if len(chunks[0]) < _HEADER.size:
            self._incoming = chunks = [b"".join(chunks)]
            if len(chunks[0]) < _HEADER.size:
                return None
        number, length = _HEADER.unpack_from(chunks[0])
        end = _HEADER.size + length
        if sum(map(len, chunks)) < end:
            return None
        data = b"".join(chunks)
        self._incoming = [data[end:]] if len(data) > end else []
        return number, data[_HEADER.size : end]

    def close(self) -> None:
        self.has_ended = True
        self.socket.close()

    def _write(self) -> bool:
        data, written = self._outgoing
        try:
            written.extend(map(self.socket.send, (memoryview(data)[sum(written) :] if written else data,)))
        except BlockingIOError:
            return False
        except OSError:  # nobody is listening, as reading will show
            written.append(len(data) - sum(written))
        return sum(written) == len(data)

    def _read(self) -> None:
        try:
            self._incoming.extend(map(self.socket.recv, _MOST_READ))
        except BlockingIOError:
            return
        except OSError:
            self.has_ended = True
        else:
            self.has_ended = not self._incoming[-1]


PARENT_ENDS: weakref.WeakSet[Channel] = weakref.WeakSet()
"""A forked child closes its copies. One would hide the parent's death from a worker, and could take its replies."""


def _after_fork() -> None:
    for channel in PARENT_ENDS:
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
