"""The floating-point mode that generated code runs in, on whichever thread."""

from __future__ import annotations

from typing import NamedTuple

from canter.replay.target import Target


class ModeChange(NamedTuple):
    """Lines for the start and the end of a function, and what they need declared."""

    enter: list[str]
    leave: list[str]
    declarations: set[str]


def flushing_denormals(target: Target) -> ModeChange:
    """Adam's decaying moments would otherwise make an update several times slower."""
    if target.is_x86:
        enter = [
            "%saved = alloca i32",
            "%changed = alloca i32",
            "call void @llvm.x86.sse.stmxcsr(ptr %saved)",
            "%mode = load i32, ptr %saved",
            f"%flushing = or i32 %mode, {1 << 15 | 1 << 6}",  # MXCSR's flush-to-zero and denormals-are-zero
            "store i32 %flushing, ptr %changed",
            "call void @llvm.x86.sse.ldmxcsr(ptr %changed)",
        ]
        declarations = {f"declare void @llvm.x86.sse.{verb}mxcsr(ptr)" for verb in ("st", "ld")}
        return ModeChange(enter, ["call void @llvm.x86.sse.ldmxcsr(ptr %saved)"], declarations)
    if target.is_arm:
        enter = [
            "%mode = call i64 @llvm.aarch64.get.fpcr()",
            f"%flushing = or i64 %mode, {1 << 24}",  # FPCR.FZ
            "call void @llvm.aarch64.set.fpcr(i64 %flushing)",
        ]
        declarations = {"declare i64 @llvm.aarch64.get.fpcr()", "declare void @llvm.aarch64.set.fpcr(i64)"}
        return ModeChange(enter, ["call void @llvm.aarch64.set.fpcr(i64 %mode)"], declarations)
    return ModeChange([], [], set())


def function_attributes(target: Target) -> str:
    """Defines `#0`. Windows grows a stack page by page, and may overwrite whatever lies beyond its pointer."""
    stack = 'noredzone "probe-stack"="inline-asm"' if target.is_windows else ""
    return f'attributes #0 = {{ noinline nounwind "no-builtins" {stack} }}'
