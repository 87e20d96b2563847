"""A walker sees a board only through a camera, and must reach the goal without falling into a pit."""

from typing import Any

import numpy as np

from canter.academy.academy import Academy
from canter.academy.agent import Agent
from canter.academy.brains import LearningBrain
from canter.envs.rendering import tile_images

KEYS = {"up": 1, "down": 2, "left": 3, "right": 4}
"""For a `PlayerBrain`."""
MOVES = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))
SIZE = 5
CELL_PIXELS = 4
WALKER, GOAL, PIT = (0, 0, 255), (0, 255, 0), (255, 0, 0)


class Walker(Agent):
    """The goal is worth 1, a pit -1, and each move costs 0.01."""

    max_step = 30

    def agent_reset(self) -> None:
        cells = self.rng.permutation(SIZE * SIZE)[: 2 + round(self.reset_parameters["pits"])]
        self.place, self.goal, *self.pits = (divmod(cell, SIZE) for cell in cells.tolist())

    def board(self) -> np.ndarray:
        board = np.zeros((SIZE, SIZE, 3), np.uint8)
        for pit in self.pits:
            board[pit] = PIT
        board[self.goal] = GOAL
        board[self.place] = WALKER
        return board

    def collect_observations(self) -> None:
        self.add_visual_obs(enlarged(self.board(), CELL_PIXELS))
        row, column = self.place
        inside = [0 <= row + down < SIZE and 0 <= column + right < SIZE for down, right in MOVES]
        self.set_action_mask(0, [move for move, is_inside in enumerate(inside) if not is_inside])

    def agent_action(self, vector_action: np.ndarray, text_action: str) -> None:
        down, right = MOVES[vector_action[0]]
        self.place = (self.place[0] + down, self.place[1] + right)
        self.add_reward(-0.01)
        if self.place == self.goal or self.place in self.pits:
            self.add_reward(1 if self.place == self.goal else -1)
            self.done()


class GridWorld(Academy):
    reset_parameters = {"pits": 1}
    fixed_delta_time = 0.2

    def __init__(self, boards: int = 32) -> None:
        brain = LearningBrain("Grid", cameras=[(SIZE * CELL_PIXELS, SIZE * CELL_PIXELS, 3)], branches=[len(MOVES)])
        super().__init__(Walker(brain) for _ in range(boards))

    def render(self) -> Any:
        """The first six cameras, with lines between the cells."""
        pictures = []
        for walker in self.agents[:6]:
            picture = np.pad(enlarged(walker.board(), 32), ((0, 1), (0, 1), (0, 0)))
            picture[::32] = picture[:, ::32] = 70
            pictures.append(np.pad(picture, ((10, 10), (10, 10), (0, 0)), constant_values=240).swapaxes(0, 1))
        return tile_images(pictures).swapaxes(0, 1)


def enlarged(picture: np.ndarray, times: int) -> np.ndarray:
    return picture.repeat(times, axis=0).repeat(times, axis=1)
