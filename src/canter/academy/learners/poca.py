"""MA-POCA (Cohen et al. 2021): PPO, whose advantage is the group's return less a counterfactual baseline."""

from statistics import fmean
from typing import Any, ClassVar

import torch

from canter.academy.learners.poca_segments import GroupedRows, GroupExperience
from canter.academy.learners.ppo import PPOLearner
from canter.data.samples import row_weights
from canter.nets.mlagents import POCAPolicy, POCARecurrentPolicy
from canter.ops.losses import batch_mean, larger_value_error
from canter.ppo import PPO
from canter.training.hyper import Hyper
from canter.training.minibatches import Loss
from canter.training.on_policy import Evaluation

BASELINE_WEIGHT = 0.5
"""Of the baseline's loss, beside the value's."""


class GroupPPO(PPO):
    """Adds the baseline's loss where a minibatch has groups. On any other it is PPO, and its files are PPO's."""

    _saves_as_its_base = True
    _statistics: ClassVar[Any] = (*PPO._statistics, "baseline_loss")
    policy: Any

    def _loss(self, batch: Any, hyper: Hyper) -> Loss:
        if not isinstance(batch.observations, GroupedRows):
            return super()._loss(batch, hyper)
        states, masks = getattr(batch, "lstm_states", None), getattr(batch, "action_masks", None)
        evaluation = Evaluation(*self.policy.evaluate_group(batch.observations.view, batch.actions, states, masks))
        return self._total_loss(*self._as_judged(batch, evaluation, hyper), hyper)

    def _policy_and_value_losses(self, batch: Any, evaluation: Evaluation, hyper: Hyper) -> Loss:
        if isinstance(batch.observations, GroupedRows):
            values, baselines = evaluation.values.unbind(1)
            evaluation, targets = evaluation._replace(values=values.flatten()), batch.returns.view(baselines.shape)
            errors = larger_value_error(baselines, targets, batch.observations.old_baselines, hyper.clip_range)
            baseline_loss = batch_mean(errors, row_weights(batch))
        else:
            baseline_loss = evaluation.values.new_zeros(())
        total, statistics, stop = super()._policy_and_value_losses(batch, evaluation, hyper)
        total = total + hyper.vf_coef * BASELINE_WEIGHT * baseline_loss
        return Loss(total, torch.cat([statistics, baseline_loss.detach()[None]]), stop)


class POCALearner(PPOLearner):
    wants_mates = True
    _algorithm, _experience_class, _policies = GroupPPO, GroupExperience, (POCAPolicy, POCARecurrentPolicy)

    def update(self, progress: float) -> None:
        before = self.model._n_updates
        super().update(progress)
        if self.model._n_updates > before:
            self._report("Losses/Baseline Loss", fmean(self.model._runtime.last_statistics["baseline_loss"]))
