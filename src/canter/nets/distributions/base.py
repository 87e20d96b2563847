"""What a policy asks of an action distribution."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from canter import replay


class Distribution(replay.HasScratch, ABC):
    """A family of distributions over actions. `proba_distribution` picks a batch of them for the other methods.

    :ivar distribution: that batch, as a `torch.distributions` object or a list of them. Each thread has its own, and
        deep copies and pickles leave it out.
    """

    distribution: Any = replay.Scratch()

    def __init__(self) -> None:
        super().__init__()

    @abstractmethod
    def proba_distribution_net(self, *args: Any, **kwargs: Any) -> Any:
        """Build the layer that gives this family's parameters, paired with its log standard deviation if it has one."""

    @abstractmethod
    def proba_distribution(self, *args: Any, **kwargs: Any) -> "Distribution":
        """Set `self.distribution` from a batch of parameters, and return `self`."""

    @abstractmethod
    def log_prob(self, actions: Tensor) -> Tensor:
        """The log-likelihood of each row's action, `[batch]`."""

    @abstractmethod
    def entropy(self) -> Tensor | None:
        """Each row's entropy, `[batch]`; None where there is no closed form."""

    @abstractmethod
    def sample(self) -> Tensor:
        """A random action for each row."""

    @abstractmethod
    def mode(self) -> Tensor:
        """The likeliest action for each row."""

    def apply_masking(self, masks: Any) -> None:
        """Rules out the options whose entries are false, in place of any earlier mask. None rules out none.

        :param masks: `[batch, options]`, with the options of each choice end to end.
        """
        raise ValueError(f"Action masks are for discrete choices, which {type(self).__name__} does not make.")

    def get_actions(self, deterministic: bool = False) -> Tensor:
        """`mode()` if `deterministic`, otherwise `sample()`."""
        return self.mode() if deterministic else self.sample()

    def actions_from_params(self, *args: Any, **kwargs: Any) -> Tensor:
        """Set the parameters as `proba_distribution` does, and choose actions as `get_actions` does."""
        deterministic = kwargs.pop("deterministic", False)
        self.proba_distribution(*args, **kwargs)
        return self.get_actions(deterministic)

    def log_prob_from_params(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Set the parameters, and return sampled actions with their log-likelihoods."""
        actions = self.actions_from_params(*args, **kwargs)
        return actions, self.log_prob(actions)


def sum_independent_dims(tensor: Tensor) -> Tensor:
    """Add up the terms of an action's independent entries: `[batch, entries]` to `[batch]`, `[entries]` to a scalar."""
    return tensor.sum(dim=1) if tensor.dim() > 1 else tensor.sum()


def as_rows(actions: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Actions that are shaped `[batch, *space.shape]` as `shape`, which is `[batch, entries]`. Others are untouched."""
    if actions.dim() != 2 and len(shape) == 2 and actions.shape[:1] == shape[:1]:
        return actions.reshape(shape) if actions.numel() == shape[0] * shape[1] else actions
    return actions
