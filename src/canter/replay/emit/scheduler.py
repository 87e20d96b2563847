"""The native side of the thread pool: how the tasks of one kernel reach several threads.

The calling thread deals the tasks out in runs, one run to a seat, and then works through seat 0. Each worker watches
its own seat. Whoever has emptied theirs takes from the far end of the others, so the caller waits only for tasks that
are under way, never for a worker that is asleep or has no core. While all keep up, a thread gets the same part of
each kernel every time, and finds its weights in its own cache.

A seat is one word, the first task left and the end, and a task is claimed by swapping that word. Only then is the job
read, which cannot change before the task is counted as done. So a thread that stalls at any point, for any time, can
at worst go on to claim a task of a later job, and that is as good as any other. Dealing releases and claiming acquires;
counting releases and the caller's wait acquires.
"""

from __future__ import annotations

import enum

from canter.replay.emit.mode import flushing_denormals, function_attributes
from canter.replay.memory import Slot
from canter.replay.target import Target

ENTRY = "canter_run"
SHARE = "canter_share"
MOST_THREADS = 32
LINE = 16
"""Words between two that different threads write: a pair of x86's cache lines, or one of Apple's."""
SPINS = 32
"""Looks at a word, a microsecond or so in all, between offers of the core to other threads."""
IDLE_YIELDS = 1000
"""Such offers, with no task in between, after which a worker sleeps. They count CPU time, not time on the clock."""


class Word(enum.IntEnum):
    """Positions in the pool's memory. The first five are addresses of functions."""

    YIELD = 0
    ACQUIRE_LOCK = 1
    RELEASE_LOCK = 2
    OPENMP_PARALLEL = 3
    OPENMP_THREAD = 4
    BUSY = LINE
    KERNEL = 2 * LINE
    ARGUMENTS = 2 * LINE + 1
    THREADS = 2 * LINE + 2
    PENDING = 3 * LINE
    FAILURE = 3 * LINE + 1
    """The lowest `task << 32 | status`: the failure that one thread would have met first."""
    SEATS = 4 * LINE


class Seat(enum.IntEnum):
    TASKS = 0
    ASLEEP = 1
    LOCK = 2


POOL_WORDS = Word.SEATS + MOST_THREADS * LINE


def _pointers(base: str, positions: type[enum.IntEnum], prefix: str = "") -> str:
    return "\n".join(f"%{prefix}{at.name} = getelementptr i64, ptr %{base}, i64 {at.value}" for at in positions)


def _seat(number: str) -> str:
    return f"%seat = getelementptr [{LINE} x i64], ptr %SEATS, i64 {number}\n{_pointers('seat', Seat)}"


_WORDS = _pointers("pool", Word)

_DRAIN = f"""
define internal void @drain(ptr %pool, i64 %own) #0 {{
start:
  {_WORDS}
  %threads = load atomic i64, ptr %THREADS monotonic, align 8
  br label %visit
visit:
  %visited = phi i64 [0, %start], [%following, %empty]
  %ahead = add i64 %own, %visited
  %number = urem i64 %ahead, %threads
  %is_own = icmp eq i64 %visited, 0
  {_seat("%number")}
  br label %look
look:
  %run = load atomic i64, ptr %TASKS monotonic, align 8
  %first = and i64 %run, {(1 << 32) - 1}
  %end = lshr i64 %run, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %claim, label %empty
claim:
  %last = sub i64 %end, 1
  %task = select i1 %is_own, i64 %first, i64 %last
  %change = select i1 %is_own, i64 1, i64 {-(1 << 32)}
  %rest = add i64 %run, %change
  %swap = cmpxchg ptr %TASKS, i64 %run, i64 %rest acq_rel monotonic
  %claimed = extractvalue {{i64, i1}} %swap, 1
  br i1 %claimed, label %work, label %look
work:
  %kernel = load ptr, ptr %KERNEL
  %arguments = load ptr, ptr %ARGUMENTS
  %status = call i32 %kernel(ptr %arguments, i64 %task)
  %passed = icmp eq i32 %status, 0
  br i1 %passed, label %count, label %failed
failed:
  %low = zext i32 %status to i64
  %high = shl i64 %task, 32
  %failure = or i64 %high, %low
  atomicrmw umin ptr %FAILURE, i64 %failure monotonic
  br label %count
count:
  atomicrmw sub ptr %PENDING, i64 1 release
  br label %look
empty:
  %following = add i64 %visited, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}}"""

_ALONE = """
define internal i32 @alone(ptr %kernel, ptr %arguments, i64 %tasks) #0 {
start:
  br label %work
work:
  %task = phi i64 [0, %start], [%following, %work]
  %status = call i32 %kernel(ptr %arguments, i64 %task)
  %following = add i64 %task, 1
  %more = icmp ult i64 %following, %tasks
  %passed = icmp eq i32 %status, 0
  %again = and i1 %more, %passed
  br i1 %again, label %work, label %done
done:
  ret i32 %status
}"""


def _relax(target: Target) -> str:
    """One turn of a waiting loop."""
    pause, declaration = "", ""
    if target.is_x86:
        pause, declaration = "call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()"
    elif target.is_arm:  # `yield` takes no time on most cores
        pause, declaration = "call void @llvm.aarch64.isb(i32 15)", "declare void @llvm.aarch64.isb(i32)"
    return f"""
{declaration}
define internal void @relax(ptr %pool, i64 %turn) #0 {{
start:
  {_WORDS}
  {pause}
  %spins = urem i64 %turn, {SPINS}
  %is_due = icmp eq i64 %spins, 0
  br i1 %is_due, label %offer, label %done
offer:
  %yield = load ptr, ptr %YIELD
  call {target.calling_convention} i32 %yield()
  br label %done
done:
  ret void
}}"""


def _share(target: Target) -> str:
    """Runs `kernel(arguments, task)` for each task, on up to `most` threads; returns the first status but 0, or 0.

    The pool has one job at a time. A second caller does its own tasks, since the other cores are taken anyway.
    """
    return f"""
define i32 @{SHARE}(ptr %table, ptr %kernel, ptr %arguments, i64 %tasks, i64 %most) #0 {{
start:
  {_pointers("table", Slot, "slot.")}
  %pool = load ptr, ptr %slot.POOL
  %allowed = load i64, ptr %slot.THREADS
  %use_openmp = load i64, ptr %slot.USE_OPENMP
  %with_openmp = icmp ne i64 %use_openmp, 0
  {_WORDS}
  %is_capped = icmp ult i64 %allowed, %most
  %threads = select i1 %is_capped, i64 %allowed, i64 %most
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %reserve, label %alone
reserve:
  %swap = cmpxchg ptr %BUSY, i64 0, i64 1 acquire monotonic
  %reserved = extractvalue {{i64, i1}} %swap, 1
  br i1 %reserved, label %describe, label %alone
alone:
  %own_status = call i32 @alone(ptr %kernel, ptr %arguments, i64 %tasks)
  ret i32 %own_status
describe:
  store ptr %kernel, ptr %KERNEL
  store ptr %arguments, ptr %ARGUMENTS
  store atomic i64 %threads, ptr %THREADS monotonic, align 8
  store atomic i64 %tasks, ptr %PENDING monotonic, align 8
  store atomic i64 {-(1 << 32)}, ptr %FAILURE monotonic, align 8
  br label %deal
deal:
  %number = phi i64 [0, %describe], [%dealt, %next]
  %first = phi i64 [0, %describe], [%end, %next]
  %dealt = add i64 %number, 1
  %scaled = mul i64 %dealt, %tasks
  %end = udiv i64 %scaled, %threads
  %high = shl i64 %end, 32
  %run = or i64 %high, %first
  {_seat("%number")}
  store atomic i64 %run, ptr %TASKS release, align 8
  %asleep = load atomic i64, ptr %ASLEEP acquire, align 8
  %needs_waking = icmp ugt i64 %asleep, %use_openmp
  br i1 %needs_waking, label %wake, label %next
wake:
  store atomic i64 0, ptr %ASLEEP monotonic, align 8
  %lock = load ptr, ptr %LOCK
  %release = load ptr, ptr %RELEASE_LOCK
  call {target.calling_convention} void %release(ptr %lock)
  br label %next
next:
  %more = icmp ult i64 %dealt, %threads
  br i1 %more, label %deal, label %dealt_all
dealt_all:
  br i1 %with_openmp, label %team, label %work
team:
  %parallel = load ptr, ptr %OPENMP_PARALLEL
  call {target.calling_convention} void %parallel(ptr @team_member, ptr %pool, i32 0, i32 0)
  br label %work
work:
  call void @drain(ptr %pool, i64 0)
  br label %wait
wait:
  %turn = phi i64 [1, %work], [%later, %relax]
  %pending = load atomic i64, ptr %PENDING acquire, align 8
  %finished = icmp eq i64 %pending, 0
  br i1 %finished, label %done, label %relax
relax:
  call void @relax(ptr %pool, i64 %turn)
  %later = add i64 %turn, 1
  br label %wait
done:
  %failure = load atomic i64, ptr %FAILURE monotonic, align 8
  store atomic i64 0, ptr %BUSY release, align 8
  %status = trunc i64 %failure to i32
  ret i32 %status
}}"""


def _threads(target: Target) -> str:
    """What OpenMP's threads run for one job, and what a worker runs for ever.

    A worker may fall asleep just as its seat is filled. Others then do those tasks, and the next job wakes it.
    """
    convention, mode = target.calling_convention, flushing_denormals(target)
    enter, leave, declarations = map("\n".join, (mode.enter, mode.leave, sorted(mode.declarations)))
    return f"""
{declarations}
define internal {convention} void @team_member(ptr %pool) #0 {{
start:
  {enter}
  {_WORDS}
  %ask = load ptr, ptr %OPENMP_THREAD
  %number = call {convention} i32 %ask()
  %own = zext i32 %number to i64
  %threads = load atomic i64, ptr %THREADS monotonic, align 8
  %has_seat = icmp ult i64 %own, %threads
  br i1 %has_seat, label %work, label %done
work:
  call void @drain(ptr %pool, i64 %own)
  br label %done
done:
  {leave}
  ret void
}}

define {convention} i32 @{ENTRY}(ptr %pool, i32 %number) #0 {{
start:
  {enter}
  {_WORDS}
  %own = zext i32 %number to i64
  {_seat("%own")}
  br label %look
look:
  %turn = phi i64 [1, %start], [1, %work], [1, %sleep], [%later, %relax]
  %run = load atomic i64, ptr %TASKS acquire, align 8
  %first = and i64 %run, {(1 << 32) - 1}
  %end = lshr i64 %run, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %work, label %relax
work:
  call void @drain(ptr %pool, i64 %own)
  br label %look
relax:
  call void @relax(ptr %pool, i64 %turn)
  %later = add i64 %turn, 1
  %is_idle = icmp ugt i64 %later, {SPINS * IDLE_YIELDS}
  br i1 %is_idle, label %sleep, label %look
sleep:
  %lock = load ptr, ptr %LOCK
  %acquire = load ptr, ptr %ACQUIRE_LOCK
  store atomic i64 1, ptr %ASLEEP release, align 8
  call {convention} i32 %acquire(ptr %lock, i32 1)
  br label %look
}}"""


def module_text(target: Target) -> str:
    """The entry point, `run(pool, seat)`, is a worker's life, and never returns."""
    return "\n".join([_DRAIN, _ALONE, _relax(target), _share(target), _threads(target), function_attributes(target)])
