"""Scenes written out message by message, and a stand-in editor that plays one in a thread."""

import contextlib
import json
import socket
import threading

import numpy as np

from canter.academy.records import Actions
from canter.academy.unity import UnityWorld
from tests.stand_in.player import Scene, floats, play

A = "A?team=0"


def agent(id, seen=0.0, name=A, **fields):
    return name, {"id": id, "observations": [floats([seen])], **fields}


class Script(Scene):
    """Sends these messages in turn, whatever it is told. A function among them is called for its message."""

    def __init__(self, *messages, behaviors=None, **attributes):
        self.messages, self.behaviors = list(messages), behaviors or {A: (1, ())}
        self.commands, self.heard, self.notes = [], [], {}
        vars(self).update(attributes)

    def note(self, kind, value):
        self.notes[kind] = value

    def hear(self, channel, payload):
        self.heard.append((channel, payload))

    def reset(self):
        return self.step("reset")

    def step(self, actions):
        self.commands.append(actions)
        message = self.messages.pop(0) if self.messages else None
        return message() if callable(message) else message


@contextlib.contextmanager
def playing(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    yield
    thread.join(20)
    assert not thread.is_alive()


@contextlib.contextmanager
def editor(scene, host="localhost", **settings):
    with UnityWorld(base_port=0, **settings) as world, playing(play, scene, world.ports[0], host):
        yield world
        world.close()


def zeros(world, records):
    def for_brain(spec, count):
        return Actions(np.zeros((count, spec.continuous), "f"), np.zeros((count, len(spec.branches)), int))

    return {brain: for_brain(world.specs[brain], len(record.decisions.ids)) for brain, record in records.items()}


def logged(path, kind):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [value for key, value in (json.loads(line) for line in lines if line.endswith("\n")) if key == kind]


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True
