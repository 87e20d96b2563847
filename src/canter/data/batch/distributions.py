"""PyTorch distributions as values of a batch."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, distributions
from torch.distributions import Distribution, Independent

D = TypeVar("D", bound=Distribution)

_PARAMETERS: dict[type[Distribution], tuple[str, ...]] = {
    distributions.Bernoulli: ("logits",),
    distributions.Beta: ("concentration1", "concentration0"),
    distributions.Categorical: ("logits",),
    distributions.MultivariateNormal: ("loc", "scale_tril"),
    distributions.Normal: ("loc", "scale"),
    Independent: ("base_distribution", "reinterpreted_batch_ndims"),
}
_ATTRIBUTES = {"base_distribution": "base_dist"}


_DEFINING = ("sample", "rsample", "log_prob")
"""A subclass that changes none of these is the same distribution as its base."""


def recipe(dist: Distribution) -> tuple[Any, dict[str, Any]] | None:
    """The class and the arguments that make the same distribution again, if they are known."""
    family = next((kind for kind in type(dist).__mro__ if kind in _PARAMETERS), None)
    if family is None or any(getattr(type(dist), name) is not getattr(family, name) for name in _DEFINING):
        return None
    names = _PARAMETERS[family]
    # Either form is cached once it is read, and the first is the one that was given. Deriving the other clamps it.
    if names == ("logits",):
        names = (next((key for key in vars(dist) if key in ("probs", "logits")), "logits"),)
    return family, {key: getattr(dist, _ATTRIBUTES.get(key, key)) for key in names}


def map_parameters(dist: D, function: Callable[[Tensor], Tensor]) -> D:
    found = recipe(dist)
    if found is None:
        known = ", ".join(kind.__name__ for kind in _PARAMETERS)
        raise NotImplementedError(f"a {type(dist).__name__} cannot be indexed or converted; these can: {known}")
    family, arguments = found
    for key, value in arguments.items():
        if isinstance(value, Distribution):
            arguments[key] = map_parameters(value, function)
        elif isinstance(value, Tensor):
            arguments[key] = function(value)
    return family(**arguments, validate_args=dist._validate_args)


def get_sliced_dist(dist: D, index: Any) -> D:
    """The distribution of the rows at `index`. Gradients flow to the parameters of `dist`."""
    return map_parameters(dist, lambda parameter: parameter[index])
