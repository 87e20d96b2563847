"""A grid world that can be solved only by reading both an image and a vector."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class SimpleMultiObsEnv(gym.Env):
    """Walk along the edge of a grid to its last cell: -0.1 a step, and 1 for arriving.

    Cells are numbered row by row, and the inner ones are walls. Each row is shown as a fixed random vector, `"vec"`,
    and each column as a fixed random picture, `"img"`. The moves are left, down, right and up.

    :param random_start: start in any cell but the last; otherwise in the first.
    :param discrete_actions: an action names a move; otherwise it scores all four, and the best is made.
    :param channel_last: where the picture has its channel.
    """

    def __init__(
        self,
        num_col: int = 4,
        num_row: int = 4,
        random_start: bool = True,
        discrete_actions: bool = True,
        channel_last: bool = True,
    ) -> None:
        self.num_col = num_col
        self.num_row = num_row
        self.random_start = random_start
        self.discrete_actions = discrete_actions
        self.vector_size = 5
        self.img_size = [64, 64, 1] if channel_last else [1, 64, 64]
        self.action_space = spaces.Discrete(4) if discrete_actions else spaces.Box(0, 1, (4,))
        self.observation_space = spaces.Dict(
            vec=spaces.Box(0, 1, (self.vector_size,), np.float64), img=spaces.Box(0, 255, self.img_size, np.uint8)
        )
        self.action2str = ["left", "down", "right", "up"]
        self.max_count = 100
        self.max_state = num_col * num_row - 1
        self.state = self.count = 0
        self.log = ""
        self.init_state_mapping(num_col, num_row)
        self.init_possible_transitions()

    def init_state_mapping(self, num_col: int, num_row: int) -> None:
        """Draw what each cell looks like. The draw is always the same, so all copies pose the same task."""
        generator = np.random.default_rng(0)
        vectors = generator.random((num_row, self.vector_size))
        pictures = generator.integers(256, size=(num_col, *self.img_size), dtype=np.uint8)
        self.state_mapping = [{"vec": vector, "img": picture} for vector in vectors for picture in pictures]

    def init_possible_transitions(self) -> None:
        """List the cells from which each move can be made."""
        cells = np.arange(self.max_state + 1).reshape(self.num_row, self.num_col)
        across, along = cells[[0, -1]], cells.T[[0, -1]]
        self.left_possible, self.right_possible = across[:, 1:].ravel().tolist(), across[:, :-1].ravel().tolist()
        self.up_possible, self.down_possible = along[:, 1:].ravel().tolist(), along[:, :-1].ravel().tolist()

    def get_state_mapping(self) -> dict[str, np.ndarray]:
        """The observation of the current cell."""
        return {key: array.copy() for key, array in self.state_mapping[self.state].items()}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(self.max_state)) if self.random_start else 0
        self.count = 0
        return self.get_state_mapping(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        move = int(action if self.discrete_actions else np.argmax(action))
        origin = self.state
        if origin in getattr(self, f"{self.action2str[move]}_possible"):
            self.state += (-1, self.num_col, 1, -self.num_col)[move]
        self.count += 1
        self.log = f"{self.action2str[move]}: cell {origin} to cell {self.state}"
        arrived = self.state == self.max_state
        reward = 1.0 if arrived else -0.1
        return self.get_state_mapping(), reward, arrived, self.count > self.max_count, {"got_to_end": arrived}

    def render(self, mode: str = "human") -> None:
        """Print the last move."""
        print(self.log)
