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
from canter.ops.losses import quantile_huber_loss
from canter.ops.natural_gradient import conjugate_gradient_solver, flat_grad
from canter.ops.returns import explained_variance
from canter.ops.schedules import (
    ConstantSchedule,
    FloatSchedule,
    LinearSchedule,
    constant_fn,
    get_linear_fn,
    get_schedule_fn,
)
from canter.ops.targets import get_parameters_by_name, polyak_update, zip_strict
from canter.store.system import get_system_info
from canter.training.engine import set_random_seed
from canter.training.reporting import safe_mean
from canter.training.transitions import should_collect_more_steps

__all__ = [
    "ConstantSchedule",
    "FloatSchedule",
    "LinearSchedule",
    "check_for_correct_spaces",
    "check_shape_equal",
    "configure_logger",
    "conjugate_gradient_solver",
    "constant_fn",
    "explained_variance",
    "flat_grad",
    "get_device",
    "get_latest_run_id",
    "get_linear_fn",
    "get_parameters_by_name",
    "get_schedule_fn",
    "get_system_info",
    "is_vectorized_box_observation",
    "is_vectorized_dict_observation",
    "is_vectorized_discrete_observation",
    "is_vectorized_multibinary_observation",
    "is_vectorized_multidiscrete_observation",
    "is_vectorized_observation",
    "obs_as_tensor",
    "polyak_update",
    "quantile_huber_loss",
    "safe_mean",
    "set_random_seed",
    "should_collect_more_steps",
    "update_learning_rate",
    "zip_strict",
]
