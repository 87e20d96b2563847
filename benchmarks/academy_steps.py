"""What an Academy itself costs on each step, with agents that do next to nothing: python benchmarks/academy_steps.py"""

import time
import timeit
from functools import partial

import numpy as np

from canter.academy import Academy, Agent, LearningBrain


class Idler(Agent):
    max_step = 200

    def collect_observations(self) -> None:
        self.add_vector_obs([0.5] * 8)

    def agent_action(self, vector_action: np.ndarray) -> None:
        self.add_reward(1.0)


def main() -> None:
    for agents in 1, 12, 1000:
        brain = LearningBrain("Idler", vector_size=8, continuous=2)
        academy = Academy(Idler(brain) for _ in range(agents))
        academy.reset(seed=0)
        step, steps = partial(academy.step, {"Idler": np.zeros((agents, 2), np.float32)}), 10_000 // (agents + 5)
        seconds = min(timeit.repeat(step, timer=time.process_time, number=steps, repeat=15)) / steps
        print(f"{agents:5} agents: {seconds * 1e6:7.1f} us a step, {seconds * 1e6 / agents:5.1f} us an agent")


if __name__ == "__main__":
    main()
