"""The classic control tasks as tensors, with the spaces, constants, rewards and time limits of Gymnasium's.

They compute in float32. The keywords of each are those of `TensorEnv`, and the constants are attributes.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.envs.tensor import TensorEnv

Stepped = tuple[Tensor, Tensor, Tensor]


def _box(low: list[float], high: list[float]) -> spaces.Box:
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))


def _symmetric(*limits: float) -> spaces.Box:
    return _box([-limit for limit in limits], [*limits])


def _wrapped(angle: Tensor) -> Tensor:
    """The same direction, between -pi and pi."""
    return angle - math.tau * (angle / math.tau).round()


class CartPole(TensorEnv):
    """`CartPole-v1` (Barto, Sutton and Anderson 1983). The state is position, velocity, angle and angular velocity."""

    gravity = 9.8
    masscart = 1.0
    masspole = 0.1
    length = 0.5
    """From the hinge to the middle of the pole."""
    force_mag = 10.0
    tau = 0.02
    x_threshold = 2.4
    theta_threshold_radians = math.radians(12)

    def __init__(self, num_envs: int = 1, *, max_episode_steps: int | None = 500, **options: Any) -> None:
        seen = _symmetric(2 * self.x_threshold, math.inf, 2 * self.theta_threshold_radians, math.inf)
        super().__init__(num_envs, seen, spaces.Discrete(2), max_episode_steps=max_episode_steps, **options)

    def reset_state(self) -> Tensor:
        return self.uniform(-0.05, 0.05, 4)

    def step_state(self, state: Tensor, action: Tensor) -> Stepped:
        _, velocity, angle, spin = state.unbind(1)
        sin, cos, mass = angle.sin(), angle.cos(), self.masscart + self.masspole
        share = self.masspole / mass
        drive = (2 * action - 1).float() * (self.force_mag / mass) + share * self.length * spin**2 * sin
        spin_rate = (self.gravity * sin - drive * cos) / (self.length * (4 / 3 - share * cos**2))
        acceleration = drive - share * self.length * spin_rate * cos
        state = state + self.tau * torch.stack([velocity, acceleration, spin, spin_rate], 1)
        has_failed = (state[:, 0].abs() > self.x_threshold) | (state[:, 2].abs() > self.theta_threshold_radians)
        return state, torch.ones_like(angle), has_failed


class Pendulum(TensorEnv):
    """`Pendulum-v1`: a uniform rod to swing up. The state is its angle from upright, and its angular velocity."""

    g = 10.0
    m = 1.0
    l = 1.0  # noqa: E741
    dt = 0.05
    max_speed = 8.0
    max_torque = 2.0

    def __init__(self, num_envs: int = 1, *, max_episode_steps: int | None = 200, **options: Any) -> None:
        seen, torques = _symmetric(1, 1, self.max_speed), _symmetric(self.max_torque)
        super().__init__(num_envs, seen, torques, max_episode_steps=max_episode_steps, **options)

    def reset_state(self) -> Tensor:
        return torch.stack([self.uniform(-math.pi, math.pi), self.uniform(-1, 1)], 1)

    def step_state(self, state: Tensor, action: Tensor) -> Stepped:
        angle, spin = state.unbind(1)
        torque = action[:, 0].clamp(-self.max_torque, self.max_torque)
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        inertia, weight_torque = self.m * self.l**2 / 3, self.m * self.g * self.l / 2 * angle.sin()
        spin = (spin + self.dt / inertia * (weight_torque + torque)).clamp(-self.max_speed, self.max_speed)
        state = torch.stack([_wrapped(angle + self.dt * spin), spin], 1)
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)


class Acrobot(TensorEnv):
    """`Acrobot-v1` (Sutton 1996): two links, driven at the elbow. The state is both angles, then both velocities."""

    gravity = 9.8
    dt = 0.2
    LINK_LENGTH_1 = 1.0
    LINK_MASS_1 = LINK_MASS_2 = 1.0
    LINK_COM_POS_1 = LINK_COM_POS_2 = 0.5
    LINK_MOI = 1.0
    MAX_VEL_1, MAX_VEL_2 = 4 * math.pi, 9 * math.pi

    def __init__(self, num_envs: int = 1, *, max_episode_steps: int | None = 500, **options: Any) -> None:
        seen = _symmetric(1, 1, 1, 1, self.MAX_VEL_1, self.MAX_VEL_2)
        super().__init__(num_envs, seen, spaces.Discrete(3), max_episode_steps=max_episode_steps, **options)

    def reset_state(self) -> Tensor:
        return self.uniform(-0.1, 0.1, 4)

    def _rates(self, state: list[Tensor], torque: Tensor) -> list[Tensor]:
        """Solves the manipulator equation, inertia @ accelerations = forces, for the two joints."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        upper, lower, reach = self.LINK_MASS_1, self.LINK_MASS_2, self.LINK_LENGTH_1
        upper_centre, lower_centre = self.LINK_COM_POS_1, self.LINK_COM_POS_2
        coupling = lower * reach * lower_centre
        along, across = coupling * elbow.cos(), coupling * elbow.sin()

        at_elbow = self.LINK_MOI + lower * lower_centre**2
        mutual = at_elbow + along
        at_shoulder = self.LINK_MOI + upper * upper_centre**2 + lower * reach**2 + at_elbow + 2 * along

        lower_weight = self.gravity * lower * lower_centre * (shoulder + elbow).sin()
        upper_weight = self.gravity * (upper * upper_centre + lower * reach) * shoulder.sin()
        on_shoulder = across * elbow_spin * (elbow_spin + 2 * shoulder_spin) - upper_weight - lower_weight
        on_elbow = torque - across * shoulder_spin**2 - lower_weight

        determinant = at_shoulder * at_elbow - mutual**2
        shoulder_rate = (at_elbow * on_shoulder - mutual * on_elbow) / determinant
        elbow_rate = (at_shoulder * on_elbow - mutual * on_shoulder) / determinant
        return [shoulder_spin, elbow_spin, shoulder_rate, elbow_rate]

    def step_state(self, state: Tensor, action: Tensor) -> Stepped:
        start, torque = list(state.unbind(1)), (action - 1).float()
        slopes = [self._rates(start, torque)]
        for ahead in (self.dt / 2, self.dt / 2, self.dt):  # one step of the classical Runge-Kutta method
            slopes.append(self._rates([x + ahead * rate for x, rate in zip(start, slopes[-1])], torque))
        end = [x + self.dt / 6 * (a + 2 * (b + c) + d) for x, a, b, c, d in zip(start, *slopes)]
        shoulder, elbow = _wrapped(end[0]), _wrapped(end[1])
        spins = end[2].clamp(-self.MAX_VEL_1, self.MAX_VEL_1), end[3].clamp(-self.MAX_VEL_2, self.MAX_VEL_2)
        is_high = shoulder.cos() + (shoulder + elbow).cos() < -1
        return torch.stack([shoulder, elbow, *spins], 1), is_high.float() - 1, is_high

    def observe(self, state: Tensor) -> Tensor:
        shoulder, elbow, *spins = state.unbind(1)
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], 1)


class _Valley(TensorEnv):
    """A car too weak to drive straight up the hill (Moore 1990). The state is its position and velocity."""

    min_position, max_position = -1.2, 0.6
    max_speed = 0.07
    gravity = 0.0025
    goal_position: float
    goal_velocity = 0.0

    def _seen(self) -> spaces.Box:
        return _box([self.min_position, -self.max_speed], [self.max_position, self.max_speed])

    def reset_state(self) -> Tensor:
        position = self.uniform(-0.6, -0.4)
        return torch.stack([position, torch.zeros_like(position)], 1)

    def _drive(self, state: Tensor, thrust: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and whether the car has arrived."""
        position, velocity = state.unbind(1)
        velocity = (velocity + thrust - self.gravity * (3 * position).cos()).clamp(-self.max_speed, self.max_speed)
        position = (position + velocity).clamp(self.min_position, self.max_position)
        velocity = torch.where(position <= self.min_position, velocity.clamp(min=0), velocity)  # the wall stops it
        return torch.stack([position, velocity], 1), (position >= self.goal_position) & (velocity >= self.goal_velocity)


class MountainCar(_Valley):
    """`MountainCar-v0`: the actions are left, nothing and right, and each step costs 1."""

    force = 0.001
    goal_position = 0.5

    def __init__(self, num_envs: int = 1, *, max_episode_steps: int | None = 200, **options: Any) -> None:
        super().__init__(num_envs, self._seen(), spaces.Discrete(3), max_episode_steps=max_episode_steps, **options)

    def step_state(self, state: Tensor, action: Tensor) -> Stepped:
        state, has_arrived = self._drive(state, self.force * (action - 1).float())
        return state, torch.full_like(state[:, 0], -1), has_arrived


class MountainCarContinuous(_Valley):
    """`MountainCarContinuous-v0`: arriving earns 100, and an action costs a tenth of its square."""

    power = 0.0015
    goal_position = 0.45

    def __init__(self, num_envs: int = 1, *, max_episode_steps: int | None = 999, **options: Any) -> None:
        super().__init__(num_envs, self._seen(), _symmetric(1), max_episode_steps=max_episode_steps, **options)

    def step_state(self, state: Tensor, action: Tensor) -> Stepped:
        state, has_arrived = self._drive(state, self.power * action[:, 0].clamp(-1, 1))
        return state, 100 * has_arrived.float() - 0.1 * action[:, 0] ** 2, has_arrived


BY_ID: dict[str, type[Any]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
}
"""By the Gymnasium id of the same task."""
