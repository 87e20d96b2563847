"""Builders with Tianshou's names, parameters and defaults."""

from typing import TypeVar

from canter.experiment.builders.builder import ExperimentBuilder
from canter.experiment.builders.params import (
    A2CParams,
    DDPGParams,
    DiscreteSACParams,
    DQNParams,
    PPOParams,
    SACParams,
    TD3Params,
    TRPOParams,
)

Self = TypeVar("Self", bound=ExperimentBuilder)


class PPOExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "ppo", PPOParams

    def with_ppo_params(self: Self, params: PPOParams) -> Self:
        return self._with_params(params)


class A2CExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "a2c", A2CParams

    def with_a2c_params(self: Self, params: A2CParams) -> Self:
        return self._with_params(params)


class TRPOExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "trpo", TRPOParams

    def with_trpo_params(self: Self, params: TRPOParams) -> Self:
        return self._with_params(params)


class DQNExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "dqn", DQNParams

    def with_dqn_params(self: Self, params: DQNParams) -> Self:
        return self._with_params(params)


class SACExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "sac", SACParams

    def with_sac_params(self: Self, params: SACParams) -> Self:
        return self._with_params(params)


class DiscreteSACExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "sac", DiscreteSACParams

    def with_sac_params(self: Self, params: DiscreteSACParams) -> Self:
        return self._with_params(params)


class TD3ExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "td3", TD3Params

    def with_td3_params(self: Self, params: TD3Params) -> Self:
        return self._with_params(params)


class DDPGExperimentBuilder(ExperimentBuilder):
    _algorithm, _params_class = "ddpg", DDPGParams

    def with_ddpg_params(self: Self, params: DDPGParams) -> Self:
        return self._with_params(params)
