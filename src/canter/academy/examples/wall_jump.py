"""A jumper must cross a wall. It can clear a small one, but for a big one it must push a crate there and climb it."""

import math
from typing import Any

import numpy as np

from canter.academy.academy import Academy
from canter.academy.agent import Agent
from canter.academy.brains import LearningBrain
from canter.academy.window import load_pygame

KEYS = {"left": (0, 1), "right": (0, 2), "space": (1, 1)}
"""For a `PlayerBrain`."""
LENGTH, WALL, GOAL = 12.0, 8.0, 10.0
"""Places along the floor. The wall is 1 thick, from `WALL` on."""
WIDTH = 0.6
CRATE = 1.2
RUN_SPEED, PUSH_SPEED, JUMP_SPEED, GRAVITY = 4.0, 2.5, 9.0, 25.0
"""A jump is 1.53 high, so the crate is needed for any wall above that."""


class Jumper(Agent):
    """Each episode has a small or a big wall, and the brain for it.

    The way to the goal is worth 0.5 and the goal 0.5 more, and each second costs 0.05.
    Places are those of left edges, and heights those of undersides.
    """

    max_step = 500
    decision_frequency = 10

    def agent_reset(self) -> None:
        is_big = self.rng.random() < 0.5
        self.give_brain(self.academy.big_wall if is_big else self.academy.small_wall)
        self.wall = self.reset_parameters["big_wall_height" if is_big else "small_wall_height"]
        self.crate = float(self.rng.uniform(2, WALL - CRATE))
        self.x, self.y = float(self.crate - self.rng.uniform(WIDTH, 2)), 0.0
        self.rise, self.is_standing = 0.0, True
        self.distance = GOAL - self.x

    def collect_observations(self) -> None:
        self.add_vector_obs([WALL - self.x, self.crate - self.x, WALL - CRATE - self.crate])
        self.add_vector_obs([self.y, self.rise, self.is_standing, self.wall])
        if not self.is_standing:
            self.set_action_mask(1, [1])

    def agent_action(self, vector_action: np.ndarray, text_action: str) -> None:
        run, jump = vector_action.tolist()
        seconds = self.academy.fixed_delta_time
        if jump and self.is_standing:
            self.rise = JUMP_SPEED
        before = self.x
        self.run((0, -1, 1)[run], seconds)
        self.fall(seconds)
        self.add_reward(0.5 * (self.x - before) / self.distance - 0.05 * seconds)
        if self.x >= GOAL:
            self.add_reward(0.5)
            self.done()

    def run(self, way: int, seconds: float) -> None:
        x = max(0.0, self.x + way * RUN_SPEED * seconds)
        if self.y < CRATE and self.is_over(x, self.crate, CRATE):
            self.crate = max(0.0, min(WALL - CRATE, self.crate + way * PUSH_SPEED * seconds))
            x = self.crate - WIDTH if way > 0 else self.crate + CRATE
        if self.y < self.wall and self.is_over(x, WALL, 1):
            x = WALL - WIDTH if way > 0 else WALL + 1
        self.x = x

    def fall(self, seconds: float) -> None:
        ground = self.wall if self.is_over(self.x, WALL, 1) else 0.0
        if self.is_over(self.x, self.crate, CRATE):
            ground = max(ground, CRATE)
        self.rise -= GRAVITY * seconds
        self.y += self.rise * seconds
        self.is_standing = self.y <= ground
        if self.is_standing:
            self.y, self.rise = ground, 0.0

    @staticmethod
    def is_over(x: float, left: float, width: float) -> bool:
        return left - WIDTH + 1e-9 < x < left + width - 1e-9


class WallJump(Academy):
    reset_parameters = {"small_wall_height": 1.2, "big_wall_height": 2.5}

    def __init__(self, jumpers: int = 32) -> None:
        self.small_wall = LearningBrain("SmallWall", vector_size=7, branches=[3, 2])
        self.big_wall = LearningBrain("BigWall", like=self.small_wall)
        super().__init__(Jumper(self.small_wall) for _ in range(jumpers))
        self.broadcast_hub.add(self.big_wall)

    def render(self) -> Any:
        """The first six jumpers. Those with the brain for the big wall are purple."""
        pygame, jumpers, scale = load_pygame(), self.agents[:6], 26
        columns = min(2, len(jumpers))
        screen = pygame.Surface((345 * columns, 135 * math.ceil(len(jumpers) / columns)))
        screen.fill("#f4f1ea")
        for index, jumper in enumerate(jumpers):
            left, floor = 12 + 345 * (index % columns), 118 + 135 * (index // columns)
            for colour, x, y, width, height in (
                ("#b9b4a8", 0, -0.25, LENGTH, 0.25),
                ("#3fa34d", GOAL, -0.25, LENGTH - GOAL, 0.25),
                ("#55565a", WALL, 0, 1, jumper.wall),
                ("#e8833a", jumper.crate, 0, CRATE, CRATE),
                ("#8a4fbf" if jumper.brain is self.big_wall else "#2f7fd0", jumper.x, jumper.y, WIDTH, 0.8),
            ):
                box = (left + x * scale, floor - (y + height) * scale, width * scale, height * scale)
                pygame.draw.rect(screen, colour, [round(side) for side in box])
        return screen
