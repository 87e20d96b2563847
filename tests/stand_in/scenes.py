"""What the stand-in plays."""

import math
import os
import random
import signal
import struct
import subprocess
import sys
import time

from tests.stand_in.player import FLOAT_PROPERTIES, PARAMETERS, STATS, Scene, floats, png, text

ECHO = "0f0e0d0c-0b0a-4908-8706-050403020100"
"""A channel of the scene's own, which answers each message with its reverse."""


class Balance(Scene):
    """Agents tilt plates to keep a ball on each. An episode is worth at most 100.

    They decide on every fifth tick, and an episode that ends on another tick is reported in a message of its own.
    The parameter `gravity` may be set to a constant.
    """

    behaviors = {"Balance?team=0": (2, ())}
    PERIOD, TICK_S, RADIUS = 5, 0.02, 3.0

    def __init__(self, agents=12, decisions=200):
        self.count, self.limit, self.gravity = agents, decisions * self.PERIOD, 9.81

    def start(self, seed):
        self.random = random.Random(seed)

    def hear(self, channel, payload):
        if channel == PARAMETERS and payload[:-4] == text("gravity") + bytes(4):
            (self.gravity,) = struct.unpack("<f", payload[-4:])

    def _begin(self, agent):
        """For each of two axes: the plate's tilt, and the ball's place and speed."""
        self.axes[agent] = [[self.random.uniform(-0.2, 0.2), self.random.uniform(-1.5, 1.5), 0.0] for _ in range(2)]
        self.pushes[agent], self.ages[agent], self.rewards[agent] = (0.0, 0.0), 0, 0.0

    def _report(self, agent, **fields):
        first, second = self.axes[agent]
        height = -first[0] * first[1] - second[0] * second[1]
        rise = -first[0] * first[2] - second[0] * second[2]
        reward, self.rewards[agent] = self.rewards[agent], 0.0
        seen = floats([*first, *second, height, rise], properties=[1], name="VectorSensor_size8")
        return "Balance?team=0", dict(id=agent, reward=reward, observations=[seen], **fields)

    def reset(self):
        self.axes, self.pushes, self.ages, self.rewards, self.tick = {}, {}, {}, {}, 0
        for agent in range(self.count):
            self._begin(agent)
        return [self._report(agent) for agent in range(self.count)]

    def step(self, actions):
        for (_, agent), (continuous, _) in actions.items():
            self.pushes[agent] = [0.035 * max(-1.0, min(1.0, value)) for value in continuous]
        reports = []
        while not reports:
            self.tick += 1
            for agent in range(self.count):
                has_fallen = self._roll(agent)
                self.ages[agent] += 1
                self.rewards[agent] += -1.0 if has_fallen else 100 / self.limit
                if has_fallen or self.ages[agent] == self.limit:
                    reports.append(self._report(agent, done=True, max_step=not has_fallen))
                    self._begin(agent)
            if self.tick % self.PERIOD == 0:
                reports += [self._report(agent) for agent in range(self.count)]
        return reports

    def _roll(self, agent):
        has_fallen = False
        for axis, push in zip(self.axes[agent], self.pushes[agent]):
            if -0.5 < axis[0] + push < 0.5:
                axis[0] += push
            axis[2] += self.TICK_S * self.gravity * math.sin(axis[0])
            axis[1] += self.TICK_S * axis[2]
            has_fallen = has_fallen or abs(axis[1]) > self.RADIUS
        return has_fallen


class Tour(Scene):
    """A little of everything in the protocol. Each agent's first sensor shows the action that it was last given."""

    behaviors = {"Runner?team=0": (2, (3, 200)), "Runner?team=1": (2, (3, 200)), "Late Watcher?team=0": (0, (4,))}
    RUNNERS = ((0, 0), (-7, 0), (300, 0), (5, 1))

    def start(self, seed):
        self.random = random.Random(seed)

    def hear(self, channel, payload):
        if channel == ECHO:
            self.say(ECHO, payload[::-1])
        elif channel == FLOAT_PROPERTIES:
            self.say(FLOAT_PROPERTIES, text("doubled") + struct.pack("<f", 2 * struct.unpack("<f", payload[-4:])[0]))

    def reset(self):
        self.time, self.given = 0, {}
        return self._agents()

    def step(self, actions):
        self.time += 1
        self.given.update({agent: [*continuous, *discrete] for (_, agent), (continuous, discrete) in actions.items()})
        self.note("actions", sorted(self.given.items()))
        self.say(STATS, text("Tour/Time") + struct.pack("<fi", self.time, self.time % 4))
        return self._agents()

    def _agents(self):
        reports = []
        for place, (agent, team) in enumerate(self.RUNNERS):
            name = f"Runner?team={team}"
            if self.time and (self.time + place) % 3 == 0:
                reports.append((name, self._runner(agent, team, done=True, max_step=place % 2 == 1)))
            if self.time % 5 != 4:
                mask = [self.random.random() < 0.3 and option not in (0, 3) for option in range(203)]
                reports.append((name, self._runner(agent, team, mask=mask if place else [])))
        if self.time >= 2 and self.time % 2 == 0:
            reports.append(("Late Watcher?team=0", self._watcher(40)))
        return reports

    def _numbers(self, count):
        return [self.random.uniform(-1, 1) for _ in range(count)]

    def _runner(self, agent, team, **fields):
        seen = [
            floats(self.given.get(agent, [0] * 4), name="a_given", properties=[1]),
            floats([*self._numbers(4), 0, 0], [3, 2], name="b_entities", properties=[4, 1]),
            floats(self._numbers(2), name="c_goal", properties=[1], type=1),
        ]
        group = dict(group=2, group_reward=self.time / 4) if team else {}
        return dict(id=agent, reward=self.time % 3 * self.random.random(), observations=seen, **group, **fields)

    def _image(self, name, channels, files, mapping):
        def pixels():
            return [[[self.random.randrange(256) for _ in range(3)] for _ in range(5)] for _ in range(4)]

        content = b"".join(png(pixels()) for _ in range(files))
        return dict(name=name, shape=[channels, 4, 5], compression=1, files=content, mapping=mapping)

    def _watcher(self, agent):
        seen = [
            floats(self.given.get(agent, [0]), name="a_given"),
            self._image("b_colour", 3, 1, []),
            self._image("c_grey", 1, 1, []),
            self._image("d_four", 4, 2, []),
            self._image("e_mapped", 3, 2, [0, 0, 0, 2, -1, 1]),
            floats(self._numbers(40), [2, 4, 5], name="f_plain"),
        ]
        return dict(id=agent, reward=0.5, observations=seen)


class Counter(Scene):
    """Two agents in group 1 see the seed and the steps since the reset.

    :param fault: "crash", "quit", "hang" or "dawdle", at step `at`, for the `seeds` named or for all.
        At step -1 it is before the player connects.
    :param has_child: whether it starts a process of its own.
    """

    behaviors = {"Counter?team=0": (1, ())}

    def __init__(self, fault=None, at=2, seeds=None, has_child=False):
        self.fault, self.at, self.seeds, self.has_child = fault, at, seeds, has_child
        if at == -1:
            print("libgame.so is missing", file=sys.stderr, flush=True)
            sys.exit(3)

    def start(self, seed):
        self.seed = seed
        if self.has_child:
            self.note("child", subprocess.Popen(["sleep", "60"]).pid)

    def reset(self):
        self.time = -1
        return self.step({})

    def step(self, actions):
        self.time += 1
        if self.fault and self.time == self.at and (self.seeds is None or self.seed in self.seeds):
            self.note("fault", self.fault)
            if self.fault == "quit":
                return None
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60 if self.fault == "hang" else 0.5)
        seen = [floats([self.seed, self.time])]
        return [("Counter?team=0", dict(id=agent, reward=1, group=1, observations=seen)) for agent in (0, 1)]


SCENES = {"balance": Balance, "tour": Tour, "counter": Counter}
