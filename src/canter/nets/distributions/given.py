"""A distribution that the user's `dist_fn` makes from the actor's output."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch import distributions as families

from canter import replay
from canter.envs.spaces import get_action_dim
from canter.nets.distributions.base import Distribution
from canter.nets.distributions.discrete import sample_categorical

DistFn = Callable[[Any], families.Distribution]
"""Takes logits, `[batch, options]`, or for Box actions the pair `(loc, scale)`, each `[batch, action_dim]`."""

_TRIAL_ROWS = 5
_EXAMPLES = {
    True: "the pair (loc, scale), as in `lambda pair: Normal(*pair)`",
    False: "logits, as in `lambda logits: Categorical(logits=logits)`",
}


class GivenDistribution(Distribution):
    """Acting, likelihoods and entropy all come from what `dist_fn` returns."""

    def __init__(self, space: spaces.Space, dist_fn: DistFn) -> None:
        super().__init__()
        self.dist_fn = dist_fn
        self.is_continuous = isinstance(space, spaces.Box)
        self.start: int | tuple[int, ...] = 0
        if isinstance(space, spaces.Discrete):
            self.width, self.start = int(space.n), int(space.start)
        elif isinstance(space, spaces.MultiDiscrete):
            self.width = int(space.nvec.sum())
            self.start = tuple(space.start.ravel().tolist()) if space.start.any() else 0
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            self.width = get_action_dim(space)
        else:
            raise ValueError(f"dist_fn is for one Box, Discrete, MultiDiscrete or MultiBinary action, not for {space}.")
        self.action_shape = () if isinstance(space, spaces.Discrete) else (get_action_dim(space),)
        # The first argument of PyTorch's own classes is `probs`.
        self.names_logits = isinstance(dist_fn, type) and "logits" in inspect.signature(dist_fn).parameters
        self.has_entropy = True
        self._try_out(space)

    def _try_out(self, space: spaces.Space) -> None:
        """Outputs of both signs show up a function that expects probabilities, which near zero it might not."""
        outputs = torch.linspace(-1, 1, self.width, device="cpu").repeat(_TRIAL_ROWS, 1)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), replay.supplying(None):
            try:
                made = self._make(outputs, torch.ones_like(outputs))
                _check_probabilities(made)
            except (TypeError, ValueError, AttributeError) as error:
                raise ValueError(
                    f"dist_fn must take one argument, {_EXAMPLES[self.is_continuous]}. Given that, it raised "
                    f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
                ) from error
            if not isinstance(made, families.Distribution):
                raise TypeError(f"dist_fn must return a torch.distributions object, not a {type(made).__name__}.")
            shape, wanted = tuple(made.batch_shape + made.event_shape), (_TRIAL_ROWS, *self.action_shape)
            if shape != wanted or made.batch_shape[:1] != wanted[:1]:
                raise ValueError(
                    f"For {_TRIAL_ROWS} observations and {space}, dist_fn must give actions of shape {wanted}, with "
                    f"the observations in its batch_shape. It gave {made}, whose actions have shape {shape}."
                )
            try:
                made.entropy()
            except NotImplementedError:
                self.has_entropy = False

    def _make(self, outputs: Tensor, scale: Tensor | None) -> Any:
        make: Any = self.dist_fn
        if self.is_continuous:
            return make((outputs, scale))
        return make(logits=outputs) if self.names_logits else make(outputs)

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> Any:
        layer = nn.Linear(latent_dim, self.width)
        return (layer, nn.Parameter(torch.ones(self.width) * log_std_init)) if self.is_continuous else layer

    def proba_distribution(self, outputs: Tensor, log_std: Tensor | None = None) -> "GivenDistribution":
        self.distribution = self._make(outputs, None if log_std is None else log_std.exp().expand_as(outputs))
        return self

    def apply_masking(self, masks: Any) -> None:
        if masks is not None:
            raise ValueError("Action masks cannot be used with dist_fn, which could give a masked action a chance.")

    def log_prob(self, actions: Tensor) -> Tensor:
        actions = actions.reshape(-1, *self.action_shape)
        return per_row(self.distribution.log_prob(actions - self._offset(actions) if self.start else actions))

    def entropy(self) -> Tensor | None:
        return per_row(self.distribution.entropy()) if self.has_entropy else None

    def sample(self) -> Tensor:
        return self._numbered(_sample(self.distribution))

    def mode(self) -> Tensor:
        return self._numbered(_mode(self.distribution))

    def _numbered(self, choices: Tensor) -> Tensor:
        return choices + self._offset(choices) if self.start else choices

    def _offset(self, like: Tensor) -> Any:
        return like.new_tensor(self.start) if isinstance(self.start, tuple) else self.start


def _check_probabilities(family: Any) -> None:
    """PyTorch's own check may have been switched off."""
    while hasattr(family, "base_dist"):
        family = family.base_dist
    probs = getattr(family, "__dict__", {}).get("probs")
    if isinstance(probs, Tensor) and not ((probs >= 0) & (probs <= 1)).all():
        raise ValueError(f"{type(family).__name__} was given probs outside [0, 1]")


def per_row(terms: Tensor) -> Tensor:
    """From `[batch, ...]` to `[batch]`."""
    return terms.flatten(1).sum(1) if terms.dim() > 1 else terms


def _sample(family: Any) -> Tensor:
    """The usual families draw from the model's own noise, in native code. Any other draws for itself."""
    kind = type(family)
    if kind is families.Independent:
        return _sample(family.base_dist)
    if kind is families.TransformedDistribution:
        return _transformed(family, _sample(family.base_dist))
    if kind is families.Normal:
        return family.loc + family.scale * replay.draw("normal", family.loc.shape, like=family.loc)
    if kind is families.Categorical:
        return sample_categorical(family, 0)
    return family.sample()


def _mode(family: Any) -> Tensor:
    """PyTorch knows no mode of a transformed distribution. Its base's, transformed, is what SAC acts on too."""
    if type(family) is families.Independent:
        return _mode(family.base_dist)
    if type(family).mode is families.Distribution.mode:
        is_transformed = isinstance(family, families.TransformedDistribution)
        return _transformed(family, _mode(family.base_dist)) if is_transformed else family.mean
    if isinstance(family, families.Bernoulli):  # PyTorch's is NaN at even odds
        return (family.probs > 0.5).to(family.probs.dtype)
    return family.mode


def _transformed(family: Any, values: Tensor) -> Tensor:
    for transform in family.transforms:
        values = transform(values)
    return values
