"""The method that every algorithm has. What it needs is imported when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from canter.distributed.launch import refuse_ranks
from canter.legacy import guided
from canter.ops.schedules import Schedule

if TYPE_CHECKING:
    from canter.training.cloning.pretraining import History


class Pretrainable:
    @guided
    def pretrain(
        self,
        dataset: Any,
        n_epochs: int = 10,
        learning_rate: float | Schedule = 1e-3,
        adam_epsilon: float = 1e-8,
        val_interval: int | None = None,
        *,
        batch_size: int | None = None,
        validation_split: float | None = None,
        keep_best: bool = False,
        sequence_length: int | None = None,
    ) -> History:
        """Trains the policy to take the actions of demonstrations, and returns the losses. It needs no environment.

        :param dataset: whatever `canter.demonstrations.as_demonstrations` takes.
        :param learning_rate: of an Adam of its own. It may be a function of the progress remaining.
        :param val_interval: epochs between validations; by default 1. The last epoch is always validated.
        :param batch_size: decisions in a minibatch; by default 64, or 256 for a policy with memory.
        :param validation_split: the share of episodes to hold out, which is at least one unless this is 0. By default
            it is 0.1 if there are several.
        :param keep_best: end with the weights that had the lowest validation loss.
        :param sequence_length: for a policy with memory, how many steps it learns from at a time, starting from a
            blank memory; by default 64.
        """
        from canter.training.cloning.pretraining import pretrain

        refuse_ranks("`pretrain`")
        manner = batch_size, validation_split, keep_best, sequence_length
        return pretrain(self, dataset, n_epochs, learning_rate, adam_epsilon, val_interval, *manner)
