"""Three prisoners can open the gate only by the weight of one of them, on a plate at the bottom of a pit."""

import math
from typing import Any

import numpy as np

from canter.academy.academy import Academy
from canter.academy.agent import Agent
from canter.academy.brains import LearningBrain
from canter.academy.groups import AgentGroup
from canter.academy.window import load_pygame

KEYS = {"left": 1, "right": 2}
"""For a `PlayerBrain`."""
LENGTH = 6.0
"""The pit is before 0, and the gate here. A step is 1 long."""
PRISONERS = 3
FALL, ESCAPE = -0.1, 0.5
"""The first is the faller's own reward, and the second the group's."""


class Prisoner(Agent):
    """It leaves the game when it falls or escapes, and the rest play on without it."""

    max_step = 20
    reset_on_done = False

    def __init__(self, brain: LearningBrain, cell: "Cell") -> None:
        super().__init__(brain, group=cell.group)
        self.cell, self.x = cell, 0.0

    def agent_reset(self) -> None:
        self.x = float(self.rng.uniform(1, LENGTH - 1))

    def collect_observations(self) -> None:
        nearer_the_pit = sum(other.x < self.x for other in self.cell.inside)
        self.add_vector_obs([2 * self.x / LENGTH - 1, self.cell.is_open, nearer_the_pit / (PRISONERS - 1)])

    def agent_action(self, vector_action: np.ndarray, text_action: str) -> None:
        cell, x = self.cell, self.x + (0, -1, 1)[vector_action[0]]
        if x < LENGTH or cell.is_open:
            self.x = x
        if self.x < 0:
            cell.fallen += 1
            self.add_reward(FALL)
            self.done()
        elif self.x >= LENGTH:
            cell.escaped += 1
            cell.group.add_reward(ESCAPE)
            self.done()

    def agent_on_done(self) -> None:
        cell = self.cell
        cell.inside.remove(self)
        if not cell.inside:
            self.academy.finish(cell)


class Cell:
    def __init__(self, brain: LearningBrain) -> None:
        self.group = AgentGroup()
        self.prisoners = [Prisoner(brain, self) for _ in range(PRISONERS)]
        self.inside: list[Prisoner] = []
        self.fallen = self.escaped = 0

    @property
    def is_open(self) -> bool:
        return self.fallen > 0


class Dungeon(Academy):
    """At best one falls and two escape, which earns their group 1. The one that falls never sees any of that."""

    fixed_delta_time = 0.2

    def __init__(self, cells: int = 16) -> None:
        brain = LearningBrain("Prisoner", vector_size=3, branches=[3])
        self.cells = [Cell(brain) for _ in range(cells)]
        super().__init__(prisoner for cell in self.cells for prisoner in cell.prisoners)

    def academy_reset(self) -> None:
        for cell in self.cells:
            self.fill(cell)

    def fill(self, cell: Cell) -> None:
        cell.inside, cell.fallen, cell.escaped = list(cell.prisoners), 0, 0
        for prisoner in cell.prisoners:
            self.add_agent(prisoner)

    def finish(self, cell: Cell) -> None:
        self.add_stat("Dungeon/Escaped", cell.escaped)
        self.fill(cell)

    def render(self) -> Any:
        """The first six cells. Those that have fallen are grey, and those that have escaped green."""
        pygame, cells, scale = load_pygame(), self.cells[:6], 36
        columns = min(2, len(cells))
        screen = pygame.Surface((360 * columns, 135 * math.ceil(len(cells) / columns)))
        screen.fill("#f4f1ea")
        for index, cell in enumerate(cells):
            left, floor = 66 + 360 * (index % columns), 80 + 135 * (index // columns)
            boxes = [
                ("#b9b4a8", -1.5, -1.3, LENGTH + 3.3, 1.3),
                ("#f4f1ea", -1.3, -1.0, 1.3, 1.0),
                ("#3fa34d" if cell.is_open else "#e8833a", -1.3, -1.1, 1.3, 0.12),
                ("#55565a", LENGTH, 1.1 * cell.is_open, 0.2, 1.8 - 1.1 * cell.is_open),
            ]
            boxes += [("#77787c", -1.25 + 0.42 * each, -1.0, 0.36, 0.7) for each in range(cell.fallen)]
            boxes += [("#3fa34d", LENGTH + 0.5 + 0.5 * each, 0, 0.36, 0.7) for each in range(cell.escaped)]
            boxes += [("#2f7fd0", prisoner.x - 0.18, 0, 0.36, 0.7) for prisoner in cell.inside]
            for colour, x, y, width, height in boxes:
                box = (left + x * scale, floor - (y + height) * scale, width * scale, height * scale)
                pygame.draw.rect(screen, colour, [round(side) for side in box])
        return screen
