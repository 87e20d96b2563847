"""Identity environments that forbid some of the wrong actions, for trying out masks."""

import numpy as np
from gymnasium import spaces

from canter.envs.toy.identity import IdentityEnv, State


class _MaskedIdentity(IdentityEnv[State]):
    """An action is one choice from each of `sizes`, and a mask lists the options of every choice, end to end."""

    def __init__(self, space: spaces.Space, sizes: list[int], ep_length: int, n_invalid_actions: int) -> None:
        wrong = sum(sizes) - len(sizes)
        if not 0 <= n_invalid_actions <= wrong:
            kind = AssertionError if isinstance(space, spaces.Discrete) else ValueError
            raise kind(f"{space} has {wrong} wrong options to forbid, so n_invalid_actions={n_invalid_actions} is out.")
        self._offsets = np.cumsum(sizes) - sizes
        self.n_invalid_actions = n_invalid_actions
        self.possible_actions = np.arange(sum(sizes))
        super().__init__(space=space, ep_length=ep_length)

    def _choose_next_state(self) -> None:
        super()._choose_next_state()
        wrong = np.delete(self.possible_actions, self._offsets + self.state)
        self.invalid_actions: list[int] = self.np_random.permutation(wrong)[: self.n_invalid_actions].tolist()

    def action_masks(self) -> list[bool]:
        """Which options are allowed now. The action that pays always is."""
        allowed = np.ones(len(self.possible_actions), bool)
        allowed[self.invalid_actions] = False
        return allowed.tolist()


class InvalidActionEnvDiscrete(_MaskedIdentity[int]):
    """One choice from `dim` (by default 1), of which `n_invalid_actions` are drawn and forbidden on each step."""

    def __init__(self, dim: int | None = None, ep_length: int = 100, n_invalid_actions: int = 0) -> None:
        size = 1 if dim is None else dim
        super().__init__(spaces.Discrete(size), [size], ep_length, n_invalid_actions)


class InvalidActionEnvMultiDiscrete(_MaskedIdentity[np.ndarray]):
    """One choice from each of `dims` (by default [1, 1]), with `n_invalid_actions` options forbidden among them."""

    def __init__(self, dims: list[int] | None = None, ep_length: int = 100, n_invalid_actions: int = 0) -> None:
        sizes = [1, 1] if dims is None else list(dims)
        super().__init__(spaces.MultiDiscrete(sizes), sizes, ep_length, n_invalid_actions)


class InvalidActionEnvMultiBinary(_MaskedIdentity[np.ndarray]):
    """`dims` bits (by default 1). The mask has two entries for each: whether it may be 0, and whether it may be 1."""

    def __init__(self, dims: int | None = None, ep_length: int = 100, n_invalid_actions: int = 0) -> None:
        self.n_dims = 1 if dims is None else dims
        super().__init__(spaces.MultiBinary(self.n_dims), [2] * self.n_dims, ep_length, n_invalid_actions)
