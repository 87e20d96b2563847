"""What a player's silence most likely means, at each stage."""

import enum
import os
import sys


class Stage(enum.Enum):
    CONNECTING = enum.auto()
    GREETED = enum.auto()
    RESETTING = enum.auto()
    STEPPING = enum.auto()


def silence(stage: Stage, seconds: float, port: int, *, is_editor: bool, has_graphics: bool) -> str:
    """What follows the player's name in the message of a time-out."""
    wait = "raise --timeout-wait"
    if stage is Stage.CONNECTING and is_editor:
        return (
            f"did not connect to port {port} within {seconds:g} s. Press Play once canter is waiting. If you did, "
            "check that an active Agent has the Behavior Type Default, that Project Settings > ML-Agents has Connect "
            "to Trainer on and this port, and that the editor was not started with an HTTP proxy set."
        )
    if stage is Stage.CONNECTING:
        return (
            f"is running, but did not connect to port {port} within {seconds:g} s.{missing_display(has_graphics)} "
            "Check that the build's first scene has an active Agent, and that it was made with ML-Agents 1.0 or "
            f"later. If it is slow to load, {wait}."
        )
    if stage is Stage.GREETED:
        return (
            f"connected, but did not finish the handshake within {seconds:g} s. Its ML-Agents package has probably "
            "refused this trainer's version, and will have said so in its log."
        )
    if stage is Stage.RESETTING:
        return (
            f"was reset, but no agent asked for a decision within {seconds:g} s. Give each Agent a Decision Requester "
            "or call RequestDecision(), and set its Behavior Type to Default: Heuristic Only and Inference Only "
            "never ask."
        )
    paused = "It may be paused, have crashed, or have lost focus with Run In Background off. " if is_editor else ""
    return (
        f"has sent nothing for {seconds:g} s. {paused}A script may be stuck in a loop, or every agent may have "
        f"stopped asking for decisions. If a step can take that long, {wait}."
    )


def missing_display(has_graphics: bool) -> str:
    if has_graphics and sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        return " There is no display: pass --no-graphics or, if agents have cameras, run under xvfb-run."
    return ""
