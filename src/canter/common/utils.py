"""Schedules, seeding, devices and checks on spaces."""

from canter.envs.batching import (
    is_vectorized_box_observation,
    is_vectorized_dict_observation,
    is_vectorized_discrete_observation,
    is_vectorized_multibinary_observation,
    is_vectorized_multidiscrete_observation,
    is_vectorized_observation,
)
from canter.envs.spaces import check_for_correct_spaces, check_shape_equal
from canter.log.logger import configure_logger, get_latest_run_id
from canter.nets.device import get_device, obs_as_tensor
from canter.ops.learning_rate import update_learning_rate
from canter.ops.returns import explained_variance
from canter.ops.schedules import (
    ConstantSchedule,
    FloatSchedule,
    LinearSchedule,
    constant_fn,
    get_linear_fn,
    get_schedule_fn,
)
from canter.training.base import safe_mean
from canter.training.engine import set_random_seed
from canter.training.system import get_system_info

__all__ = [
    "ConstantSchedule",
    "FloatSchedule",
    "LinearSchedule",
    "check_for_correct_spaces",
    "check_shape_equal",
    "configure_logger",
    "constant_fn",
    "explained_variance",
    "get_device",
    "get_latest_run_id",
    "get_linear_fn",
    "get_schedule_fn",
    "get_system_info",
    "is_vectorized_box_observation",
    "is_vectorized_dict_observation",
    "is_vectorized_discrete_observation",
    "is_vectorized_multibinary_observation",
    "is_vectorized_multidiscrete_observation",
    "is_vectorized_observation",
    "obs_as_tensor",
    "safe_mean",
    "set_random_seed",
    "update_learning_rate",
]
