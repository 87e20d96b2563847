"""Trainers, experiments, launchers and tuning (docs/trainers.md, docs/experiments.md, docs/many-runs.md)."""

from typing import TYPE_CHECKING

from canter.legacy import lazy_names

# Each is imported on first use: most need PyTorch, which the commands load only when they have to.
_NAMES = {
    "ablating.entry": ["ablate"],
    "ablating.results": ["Ablation"],
    "aggregate": ["Band", "Estimate", "aggregate_curves", "aggregate_logs", "estimate"],
    "builders.builder": ["ExperimentBuilder"],
    "builders.collection": ["ExperimentCollection", "FailedExperiment"],
    "builders.config": ["ExperimentConfig", "SamplingConfig"],
    "builders.environments": ["EnvFactory", "EnvFactoryRegistered", "EnvMode", "Environments", "VectorEnvType"],
    "builders.experiment": ["Experiment", "ExperimentResult"],
    "builders.factories": [
        "AutoAlphaFactoryDefault",
        "LRSchedulerFactoryLinear",
        "MaxActionScaled",
        "MaxActionScaledGaussian",
        "OptimizerFactory",
        "OptimizerFactoryAdam",
        "OptimizerFactoryRMSprop",
        "OptimizerFactoryTorch",
    ],
    "builders.hooks": [
        "EpochStopCallback",
        "EpochStopCallbackRewardThreshold",
        "EpochTestCallback",
        "EpochTestCallbackDQNSetEps",
        "EpochTrainCallback",
        "EpochTrainCallbackDQNEpsLinearDecay",
        "EpochTrainCallbackDQNSetEps",
        "TrainingContext",
    ],
    "builders.loggers": ["LoggerFactory", "LoggerFactoryDefault"],
    "builders.named": [
        "A2CExperimentBuilder",
        "DDPGExperimentBuilder",
        "DiscreteSACExperimentBuilder",
        "DQNExperimentBuilder",
        "PPOExperimentBuilder",
        "SACExperimentBuilder",
        "TD3ExperimentBuilder",
        "TRPOExperimentBuilder",
    ],
    "builders.params": [
        "A2CParams",
        "DDPGParams",
        "DiscreteSACParams",
        "DQNParams",
        "PPOParams",
        "SACParams",
        "TD3Params",
        "TRPOParams",
    ],
    "builders.parts": ["NotSupportedError"],
    "builders.world": ["World"],
    "comparing.comparison": ["compare"],
    "comparing.results": ["Comparison"],
    "errors": ["RunError"],
    "launch": [
        "ExpLauncher",
        "JoblibConfig",
        "JoblibExpLauncher",
        "Launcher",
        "LocalLauncher",
        "RayLauncher",
        "RegisteredExpLauncher",
        "SequentialExpLauncher",
        "SequentialLauncher",
        "make_launcher",
    ],
    "running": ["RunJob"],
    "trainers": [
        "BaseTrainer",
        "EpochStats",
        "InfoStats",
        "OfflineTrainer",
        "OffpolicyTrainer",
        "OnpolicyTrainer",
        "TimingStats",
        "TrainingStats",
        "test_episode",
    ],
    "tuning": ["tune"],
    "tuning.results": ["SearchResult", "TrialRecord"],
    ".log": [
        "BaseLogger",
        "LazyLogger",
        "TensorboardLogger",
        "TrainerLogger",
        "restore_logged_data",
        "restore_series",
    ],
    ".data.collecting.modes": ["policy_within_training_step", "torch_train_mode"],
    ".training.interludes": ["Interlude"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from canter.data.collecting.modes import policy_within_training_step as policy_within_training_step
    from canter.data.collecting.modes import torch_train_mode as torch_train_mode
    from canter.experiment.ablating.entry import ablate as ablate
    from canter.experiment.ablating.results import Ablation as Ablation
    from canter.experiment.aggregate import Band as Band
    from canter.experiment.aggregate import Estimate as Estimate
    from canter.experiment.aggregate import aggregate_curves as aggregate_curves
    from canter.experiment.aggregate import aggregate_logs as aggregate_logs
    from canter.experiment.aggregate import estimate as estimate
    from canter.experiment.builders.builder import ExperimentBuilder as ExperimentBuilder
    from canter.experiment.builders.collection import ExperimentCollection as ExperimentCollection
    from canter.experiment.builders.collection import FailedExperiment as FailedExperiment
    from canter.experiment.builders.config import ExperimentConfig as ExperimentConfig
    from canter.experiment.builders.config import SamplingConfig as SamplingConfig
    from canter.experiment.builders.environments import EnvFactory as EnvFactory
    from canter.experiment.builders.environments import EnvFactoryRegistered as EnvFactoryRegistered
    from canter.experiment.builders.environments import Environments as Environments
    from canter.experiment.builders.environments import EnvMode as EnvMode
    from canter.experiment.builders.environments import VectorEnvType as VectorEnvType
    from canter.experiment.builders.experiment import Experiment as Experiment
    from canter.experiment.builders.experiment import ExperimentResult as ExperimentResult
    from canter.experiment.builders.factories import AutoAlphaFactoryDefault as AutoAlphaFactoryDefault
    from canter.experiment.builders.factories import LRSchedulerFactoryLinear as LRSchedulerFactoryLinear
    from canter.experiment.builders.factories import MaxActionScaled as MaxActionScaled
    from canter.experiment.builders.factories import MaxActionScaledGaussian as MaxActionScaledGaussian
    from canter.experiment.builders.factories import OptimizerFactory as OptimizerFactory
    from canter.experiment.builders.factories import OptimizerFactoryAdam as OptimizerFactoryAdam
    from canter.experiment.builders.factories import OptimizerFactoryRMSprop as OptimizerFactoryRMSprop
    from canter.experiment.builders.factories import OptimizerFactoryTorch as OptimizerFactoryTorch
    from canter.experiment.builders.hooks import EpochStopCallback as EpochStopCallback
    from canter.experiment.builders.hooks import EpochStopCallbackRewardThreshold as EpochStopCallbackRewardThreshold
    from canter.experiment.builders.hooks import EpochTestCallback as EpochTestCallback
    from canter.experiment.builders.hooks import EpochTestCallbackDQNSetEps as EpochTestCallbackDQNSetEps
    from canter.experiment.builders.hooks import EpochTrainCallback as EpochTrainCallback
    from canter.experiment.builders.hooks import (
        EpochTrainCallbackDQNEpsLinearDecay as EpochTrainCallbackDQNEpsLinearDecay,
    )
    from canter.experiment.builders.hooks import EpochTrainCallbackDQNSetEps as EpochTrainCallbackDQNSetEps
    from canter.experiment.builders.hooks import TrainingContext as TrainingContext
    from canter.experiment.builders.loggers import LoggerFactory as LoggerFactory
    from canter.experiment.builders.loggers import LoggerFactoryDefault as LoggerFactoryDefault
    from canter.experiment.builders.named import A2CExperimentBuilder as A2CExperimentBuilder
    from canter.experiment.builders.named import DDPGExperimentBuilder as DDPGExperimentBuilder
    from canter.experiment.builders.named import DiscreteSACExperimentBuilder as DiscreteSACExperimentBuilder
    from canter.experiment.builders.named import DQNExperimentBuilder as DQNExperimentBuilder
    from canter.experiment.builders.named import PPOExperimentBuilder as PPOExperimentBuilder
    from canter.experiment.builders.named import SACExperimentBuilder as SACExperimentBuilder
    from canter.experiment.builders.named import TD3ExperimentBuilder as TD3ExperimentBuilder
    from canter.experiment.builders.named import TRPOExperimentBuilder as TRPOExperimentBuilder
    from canter.experiment.builders.params import A2CParams as A2CParams
    from canter.experiment.builders.params import DDPGParams as DDPGParams
    from canter.experiment.builders.params import DiscreteSACParams as DiscreteSACParams
    from canter.experiment.builders.params import DQNParams as DQNParams
    from canter.experiment.builders.params import PPOParams as PPOParams
    from canter.experiment.builders.params import SACParams as SACParams
    from canter.experiment.builders.params import TD3Params as TD3Params
    from canter.experiment.builders.params import TRPOParams as TRPOParams
    from canter.experiment.builders.parts import NotSupportedError as NotSupportedError
    from canter.experiment.builders.world import World as World
    from canter.experiment.comparing.comparison import compare as compare
    from canter.experiment.comparing.results import Comparison as Comparison
    from canter.experiment.errors import RunError as RunError
    from canter.experiment.launch import ExpLauncher as ExpLauncher
    from canter.experiment.launch import JoblibConfig as JoblibConfig
    from canter.experiment.launch import JoblibExpLauncher as JoblibExpLauncher
    from canter.experiment.launch import Launcher as Launcher
    from canter.experiment.launch import LocalLauncher as LocalLauncher
    from canter.experiment.launch import RayLauncher as RayLauncher
    from canter.experiment.launch import RegisteredExpLauncher as RegisteredExpLauncher
    from canter.experiment.launch import SequentialExpLauncher as SequentialExpLauncher
    from canter.experiment.launch import SequentialLauncher as SequentialLauncher
    from canter.experiment.launch import make_launcher as make_launcher
    from canter.experiment.running import RunJob as RunJob
    from canter.experiment.trainers import BaseTrainer as BaseTrainer
    from canter.experiment.trainers import EpochStats as EpochStats
    from canter.experiment.trainers import InfoStats as InfoStats
    from canter.experiment.trainers import OfflineTrainer as OfflineTrainer
    from canter.experiment.trainers import OffpolicyTrainer as OffpolicyTrainer
    from canter.experiment.trainers import OnpolicyTrainer as OnpolicyTrainer
    from canter.experiment.trainers import TimingStats as TimingStats
    from canter.experiment.trainers import TrainingStats as TrainingStats
    from canter.experiment.trainers import test_episode as test_episode
    from canter.experiment.tuning import tune as tune
    from canter.experiment.tuning.results import SearchResult as SearchResult
    from canter.experiment.tuning.results import TrialRecord as TrialRecord
    from canter.log import BaseLogger as BaseLogger
    from canter.log import LazyLogger as LazyLogger
    from canter.log import TensorboardLogger as TensorboardLogger
    from canter.log import TrainerLogger as TrainerLogger
    from canter.log import restore_logged_data as restore_logged_data
    from canter.log import restore_series as restore_series
    from canter.training.interludes import Interlude as Interlude
else:
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)
