"""The connections among the ranks, and what becomes of the others when one of them fails."""

import atexit
import contextlib
import contextvars
import functools
import json
import os
import pickle
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from canter.distributed.launch import WAY_OUT, RankError, has_default_group, is_launched, timeout, world_size

Value = TypeVar("Value")

ROLL_CALL = 2.0
"""Seconds that the ranks which are left spend on finding out who is missing, and why."""
_BLOCK = 4096
"""Bytes. A message that fits takes one round, and a longer one two."""
_MOST_DIRECT_RANKS, _MOST_DIRECT_BYTES = 8, 1 << 18
"""Up to here each rank sends to each other, which takes one round where gloo's collectives take several."""
_OFFER = "an offer of "
_WAITING = "waiting"
_MEMBER = "_CANTER_RANK_PID"
"""In the environment, so that a child process, which inherits RANK too, can tell that it is not the rank."""
_open: contextvars.ContextVar["Group | None"] = contextvars.ContextVar("open_group", default=None)


class PeerFailed(RankError):
    """Another rank has raised. `kind` is the name of its exception's class, and `told` that exception's message."""

    rank = 0
    kind = told = ""


def open_group() -> "Group | None":
    """The one whose `together` this thread is in."""
    return _open.get() if world_size() > 1 else None


def choose_gpu() -> None:
    """Makes "cuda" mean this rank's own, unless the script has chosen, or has set the ranks up by itself."""
    if is_launched() and not has_default_group() and torch.cuda.is_available() and not torch.cuda.current_device():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


@contextlib.contextmanager
def together() -> Iterator["Group"]:
    """A block that all ranks enter and leave together. If one raises inside, the others do at their next exchange."""
    if _is_child():
        raise RankError(f"This process is a child of a rank, and cannot train in that rank's place. {WAY_OUT}")
    if _open.get() is not None:
        raise RankError(
            "A model cannot begin to train while the ranks are training another. For one that is this rank's own, "
            "use `with canter.distributed.alone():`."
        )
    group = Group.kept
    if group is None or not has_default_group() or group.world is not dist.group.WORLD:
        group = Group.kept = Group()
    token, group.is_open = _open.set(group), True
    try:
        group.end_saving()
        yield group
        group.gather("the end", None)
        group.blocks, group.saves = group.blocks + 1, 0
    except BaseException as error:
        group.abandon(f"{type(error).__name__}\n{error}")
        raise
    finally:
        _open.reset(token)
        group.is_open = False


def _is_child() -> bool:
    return int(os.environ.get(_MEMBER, os.getpid())) != os.getpid()


class Group:
    """The default group's ranks, on connections of their own.

    So a callback may use the default group meanwhile, and a rank that fails can hang up, which the others notice at
    once. Messages and tensors have a connection each: gloo ends the process if it gets more bytes than it expects.
    """

    kept: ClassVar["Group | None"] = None

    def __init__(self) -> None:
        self.timeout = timeout()
        limit = timedelta(seconds=self.timeout)
        try:
            if not has_default_group():
                _make_default_group(limit)
            with _new_threads_do_not_preempt():
                self._links: dict[str, Any] = {
                    name: dist.new_group(backend="gloo", timeout=limit) for name in ("messages", "cpu")
                }
        except RuntimeError as error:
            raise RankError(
                f"The ranks did not all meet within {self.timeout:g} s ({_gist(error)}). Every rank must call `learn`, "
                f"and be able to reach the others. {WAY_OUT}"
            ) from error
        self.world, self.rank, self.size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
        self._store = self._links["messages"].get_group_store()
        self.blocks = self.saves = self.averages = 0
        """Counts of `together`, of files since the last of those, and of `average`."""
        self.is_open, os.environ[_MEMBER] = False, str(os.getpid())

    def use_gpus(self) -> None:
        """Every rank must call this before any gives `average` a CUDA tensor."""
        if "cuda" not in self._links:
            self._links["cuda"] = dist.new_group(backend="nccl", timeout=timedelta(seconds=self.timeout))

    # Exchanges

    def average(self, values: Tensor) -> None:
        """In place. Every rank gets the same bits."""
        if self._is_small(values):
            total = functools.reduce(torch.add, self._gather_tensors("cpu", values))
        else:
            self._call(values.device.type, ("allreduce", [total := values]))
        torch.div(total, self.size, out=values)
        self.averages += 1

    def gather(self, occasion: str, value: Value) -> list[Value]:
        """Each rank's value, in order."""
        while True:
            occasions, values = zip(*self._exchange((occasion, value)))
            if len(set(occasions)) == 1:
                return list(values)
            if not any(other.startswith(_OFFER) for other in occasions):
                places = ", ".join(f"rank {number} is at {other}" for number, other in enumerate(occasions))
                raise RankError(f"The ranks are out of step: {places}. All must make the same calls of `learn`.")

    def broadcast(self, occasion: str, value: Any) -> Any:
        """Rank 0's value, which may be large."""
        data = pickle.dumps(value) if self.rank == 0 else b""
        block = _as_tensor(data, self.gather(occasion, len(data))[0])
        self._call("messages", ("broadcast", [block]))
        return value if self.rank == 0 else pickle.loads(block.numpy().tobytes())

    def first_ranks(self, occasion: str, compute: Callable[[], Value]) -> Value:
        """What rank 0 computes on this occasion or, if it does not come to the same one, what this rank does.

        Unlike `gather`, some ranks may call this while others have gone ahead to their next one.
        """
        own = compute() if self.rank == 0 else None
        theirs, value = self._exchange((_OFFER + occasion, own))[0]
        return value if theirs == _OFFER + occasion else compute()

    def agree(self, occasion: str, settings: dict[str, str]) -> None:
        """Raises on every rank unless all have the same."""
        first, *others = self.gather(occasion, settings)
        for number, theirs in enumerate(others, 1):
            pairs = [(name, first.get(name, "not set"), theirs.get(name, "not set")) for name in first | theirs]
            if found := [f"{name} is {a} on rank 0 and {b} on rank {number}" for name, a, b in pairs if a != b]:
                raise RankError(f"The ranks differ at {occasion}: {'; '.join(found)}. Give them all the same.")

    def _exchange(self, message: Any) -> list[Any]:
        body = pickle.dumps(message)
        data = len(body).to_bytes(8, "little") + body
        blocks = self._gather_bytes(data[:_BLOCK], _BLOCK)
        longest = 8 + max(int.from_bytes(block[:8], "little") for block in blocks)
        if longest > _BLOCK:
            blocks = self._gather_bytes(data, longest)
        return [pickle.loads(block[8:]) for block in blocks]

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        return [block.numpy().tobytes() for block in self._gather_tensors("messages", _as_tensor(data, size))]

    def _is_small(self, own: Tensor) -> bool:
        return own.is_cpu and self.size <= _MOST_DIRECT_RANKS and own.nbytes * (self.size - 1) <= _MOST_DIRECT_BYTES

    def _gather_tensors(self, link: str, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        if not self._is_small(own):
            self._call(link, ("allgather", [parts], [own]))
            return parts
        parts[self.rank], others = own, [number for number in range(self.size) if number != self.rank]
        receipts = [("recv", [parts[number]], number, 0) for number in others]
        self._call(link, *receipts, *[("send", [own], number, 0) for number in others])
        return parts

    def _call(self, link: str, *calls: tuple[Any, ...]) -> None:
        """Starts each, which is a method's name and its arguments, and waits for all.

        A connection closes with its last reference, so no frame that a traceback could keep may hold one, or its work.
        """
        if not self._links:
            raise RankError("The ranks have parted after an earlier error. Call `learn` again on all of them.")
        began, pending = time.monotonic(), []
        try:
            try:
                for name, *args in calls:
                    pending.append(getattr(self._links[link], name)(*args))
                while pending:
                    pending.pop().wait(timedelta(seconds=self.timeout))
            finally:
                pending.clear()
        except RuntimeError as error:
            raise self._explain(error, time.monotonic() - began) from None

    # Files

    @classmethod
    def after_saving(cls, path: str) -> None:
        """Between two calls of `learn`, has the others wait for rank 0's file, which they may be about to load.

        Rank 0 does not wait, so a script may save on that rank alone. The others pass over such files: theirs is the
        next with the same path or, since a path may hold the time or the rank, from the same place in the script.
        """
        if (self := cls.kept) is None or self.is_open or _is_child():
            return
        lines = [line for _, line in traceback.walk_stack(sys._getframe())]
        if self.rank == 0:
            self._post_save(json.dumps([path, lines]))
            return
        cause = None
        try:
            while posted := self._await_save():
                their_path, their_lines = json.loads(posted)
                if path == their_path or lines == their_lines:
                    return
            self.saves -= 1  # so that another file meets the same end
        except dist.DistNetworkError:  # rank 0 held the store, and has finished
            return
        except RuntimeError as error:
            cause = error
        raise RankError(
            f"Only rank 0 saves, and it has {f'taken {self.timeout:g} s' if cause else 'gone on'} without writing rank "
            f"{self.rank}'s {path}. For a file of this rank's own, use `with canter.distributed.alone():`."
        ) from cause

    def end_saving(self) -> None:
        """Tells a rank that waits for one more file that it will not come."""
        if self.rank == 0:
            self._post_save("")

    def _post_save(self, text: str) -> None:
        self.saves += 1
        with contextlib.suppress(RuntimeError):  # nobody waits in a store that has gone
            self._store.set(f"saved/{self.blocks}/{self.saves}", text)

    def _await_save(self) -> bytes:
        self._store.wait([key := f"saved/{self.blocks}/{self.saves + 1}"], timedelta(seconds=self.timeout))
        self.saves += 1
        return self._store.get(key)

    # Failures

    def abandon(self, word: str) -> None:
        """Leaves word for the others, and hangs up."""
        if not self._links:
            return
        _at_most(ROLL_CALL, lambda: self._store.set(f"word/{self.rank}", word))
        self.hang_up()

    def hang_up(self) -> None:
        Group.kept = None
        while self._links:
            with contextlib.suppress(ValueError, RuntimeError):  # the script may have destroyed all groups
                dist.destroy_process_group(self._links.popitem()[1])

    def _explain(self, error: RuntimeError, waited: float) -> RankError:
        self.abandon(_WAITING)
        words = {self.rank: _WAITING}
        _at_most(ROLL_CALL + 0.5, lambda: self._call_the_roll(words))
        advice = "With a checkpoint_dir, start the same command again to go on from the last checkpoint."
        for number, word in sorted(words.copy().items()):
            if word != _WAITING:
                kind, _, told = word.partition("\n")
                failure = PeerFailed(f"Rank {number} has stopped with {kind}: {told.rstrip('.')}. {advice}")
                failure.rank, failure.kind, failure.told = number, kind, told
                return failure
        silent = " or ".join(f"rank {number}" for number in range(self.size) if number not in words) or "another rank"
        advice += " A model that only one rank trains belongs inside `with canter.distributed.alone():`."
        if waited >= 0.99 * self.timeout:
            return RankError(
                f"Rank {self.rank} has waited {self.timeout:g} s for {silent}, which may hang. If it is only slow, "
                f"raise CANTER_DISTRIBUTED_TIMEOUT. {advice}"
            )
        return RankError(
            f"Rank {self.rank} has lost {silent}, which was killed, hangs or cannot be reached "
            f"({_gist(error)}). {advice}"
        )

    def _call_the_roll(self, words: dict[int, str]) -> None:
        end = time.monotonic() + ROLL_CALL
        while time.monotonic() < end:
            for number in range(self.size):
                if number not in words and self._store.check([f"word/{number}"]):
                    words[number] = self._store.get(f"word/{number}").decode(errors="replace")
            if len(words) == self.size or set(words.values()) != {_WAITING}:
                return
            time.sleep(0.05)


@contextlib.contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Where every core has a rank, gloo's socket thread takes the core from the thread that has just woken it, and
    stalls the exchange for milliseconds. A thread inherits Linux's batch policy, under which it waits its turn.
    """
    with contextlib.ExitStack() as restore:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _make_default_group(limit: timedelta) -> None:
    store, number, size = next(dist.rendezvous("env://", timeout=limit))
    prefix = _fresh_prefix(dist.PrefixStore("canter", store), number, size, limit)
    dist.init_process_group("gloo", store=dist.PrefixStore(prefix, store), rank=number, world_size=size, timeout=limit)
    atexit.register(_leave_default_group)


def _fresh_prefix(store: Any, number: int, size: int, limit: timedelta) -> str:
    """One that all ranks have, and no earlier ones had.

    `torchrun` keeps its store when it starts the ranks again, and gloo would dial the addresses that the dead have left
    there. Its count of restarts will not do, since each machine has its own.
    """
    own, end = secrets.token_hex(8), time.monotonic() + limit.total_seconds()
    if number:
        store.set(f"asks/{number}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.set(f"{prefix}/has/{number}", "")
        return prefix
    while absent := [other for other in range(1, size) if not store.check([f"{own}/has/{other}"])]:
        if time.monotonic() > end:
            raise RuntimeError(f"rank {absent[0]} has not come")
        for other in absent:
            if store.check([f"asks/{other}"]):  # perhaps a dead rank's question, to answer which does no harm
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.01)
    return own


def _at_most(seconds: float, work: Callable[[], object]) -> None:
    """The store may be on the very machine that has gone, and does not then keep to its own time limit."""

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            work()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)


def _as_tensor(data: bytes, size: int) -> Tensor:
    block = np.zeros(size, np.uint8)
    block[: len(data)] = np.frombuffer(data, np.uint8)
    return torch.from_numpy(block)


def _gist(error: Exception) -> str:
    """The first sentence, without the place in gloo's source."""
    text = str(error).strip().partition("\n")[0]
    return (text.partition("] ")[2] if text.startswith("[") else text).partition(". ")[0]


@atexit.register
def _leave() -> None:
    """Gloo's threads may abort a process that ends while they run."""
    if Group.kept is not None and not _is_child():
        Group.kept.end_saving()
        Group.kept.hang_up()


def _leave_default_group() -> None:
    _leave()
    if has_default_group():
        dist.destroy_process_group()
