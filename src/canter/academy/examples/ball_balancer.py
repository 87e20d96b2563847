"""Twelve plates share one brain, and each tilts to keep a ball from rolling off."""

import math
from typing import Any

import numpy as np

from canter.academy.academy import Academy
from canter.academy.agent import Agent
from canter.academy.brains import LearningBrain
from canter.academy.window import load_pygame

KEYS = {"left": (0, -1), "right": (0, 1), "down": (1, -1), "up": (1, 1)}
"""For a `PlayerBrain`."""
MOST_TILT = 0.4
TILT_SPEED = 1.5
ROLLING = 5 / 7
"""The share of gravity that speeds up a solid ball, since the rest spins it."""


class Plate(Agent):
    """It reaches from -1 to 1 both ways. A ball that stays on for all 20 seconds earns 100."""

    max_step = 1000
    decision_frequency = 5

    def agent_reset(self) -> None:
        self.gravity = self.reset_parameters["gravity"]
        self.tilt = self.rng.uniform(-0.15, 0.15, 2).tolist()
        self.place = self.rng.uniform(-0.5, 0.5, 2).tolist()
        self.speed = [0.0, 0.0]

    def collect_observations(self) -> None:
        self.add_vector_obs(self.tilt)
        self.add_vector_obs(self.place)
        self.add_vector_obs(self.speed)

    def agent_action(self, vector_action: np.ndarray, text_action: str) -> None:
        seconds = self.academy.fixed_delta_time
        for axis, turn in enumerate(vector_action.tolist()):
            tilt = self.tilt[axis] = max(-MOST_TILT, min(MOST_TILT, self.tilt[axis] + turn * TILT_SPEED * seconds))
            self.speed[axis] += ROLLING * self.gravity * math.sin(tilt) * seconds
            self.place[axis] += self.speed[axis] * seconds
        if abs(self.place[0]) > 1 or abs(self.place[1]) > 1:
            self.set_reward(-1)
            self.done()
        else:
            self.add_reward(0.1)

    def on_screen(self, x: float, y: float, lift: float = 0.0) -> tuple[float, float]:
        """Where a point of the plate is seen from the front and above, in pixels from its middle."""
        height = lift - x * math.sin(self.tilt[0]) - y * math.sin(self.tilt[1])
        return 52 * x + 16 * y, -26 * y - 46 * height


class BallBalancer(Academy):
    reset_parameters = {"gravity": 9.81}

    def __init__(self, plates: int = 12) -> None:
        brain = LearningBrain("Ball", vector_size=6, continuous=2)
        super().__init__(Plate(brain) for _ in range(plates))

    def render(self) -> Any:
        pygame = load_pygame()
        columns = min(4, len(self.agents))
        screen = pygame.Surface((170 * columns, 130 * math.ceil(len(self.agents) / columns)))
        screen.fill("#f4f1ea")
        for index, plate in enumerate(self.agents):
            middle = np.array([85 + 170 * (index % columns), 62 + 130 * (index // columns)])
            corners = [middle + plate.on_screen(x, y) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
            pygame.draw.polygon(screen, "#b9b4a8", middle + np.array([(0, 0), (-16, 54), (16, 54)]))
            pygame.draw.polygon(screen, "#2f5f8f", [corner + np.array([0, 5]) for corner in corners])
            pygame.draw.polygon(screen, "#5b9bd5", corners)
            pygame.draw.ellipse(screen, "#3f78ad", (*(middle + plate.on_screen(*plate.place) - (10, 4)), 20, 9))
            pygame.draw.circle(screen, "#e8833a", middle + plate.on_screen(*plate.place, 0.22), 11)
        return screen
