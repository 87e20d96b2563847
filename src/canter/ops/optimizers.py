"""Optimizer steps as functions of tensors, which can be recorded.

`torch.optim` takes its settings and step counts into Python, so a recording would hold them as constants. The rules
here do the same arithmetic on the optimizer's own state, with the settings as inputs.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from canter import replay
from canter.replay.step import CPU

SETTINGS = 5
Scalar = Tensor | float
State = dict[str, Tensor]
Member = tuple[Tensor, Tensor, State]
"""A parameter, its gradient and its state."""


class Switches(NamedTuple):
    """The options of one parameter group that change which operators run."""

    maximize: bool = False
    momentum: bool = False
    variant: bool = False
    """AMSGrad for Adam, centred for RMSprop, Nesterov for SGD."""
    decoupled: bool = False


def _decayed(parameter: Tensor, gradient: Tensor, decay: Scalar, switches: Switches) -> Tensor:
    return (-gradient if switches.maximize else gradient) + parameter * decay


def _adam(members: list[Member], settings: Sequence[Any], switches: Switches, eps_first: bool = False) -> None:
    """Kingma and Ba 2015, algorithm 1; AMSGrad from Reddi et al. 2018; AdamW from Loshchilov and Hutter 2019.

    TensorFlow adds `eps` before it corrects the bias, as at the end of that paper's section 2.
    """
    rate, decay, eps, beta1, beta2 = settings
    steps = torch.stack([state["step"].add_(1) for _, _, state in members]).double()
    sizes, corrections = rate / (1 - (steps * beta1.log()).exp()), (1 - (steps * beta2.log()).exp()).rsqrt()
    rest1, rest2, shrink = 1 - beta1, 1 - beta2, 1 - rate * decay
    for (parameter, gradient, state), size, correction in zip(members, sizes.unbind(), corrections.unbind()):
        if switches.decoupled:
            gradient = -gradient if switches.maximize else gradient
            parameter.mul_(shrink)
        else:
            gradient = _decayed(parameter, gradient, decay, switches)
        mean = state["exp_avg"].mul_(beta1).addcmul_(gradient, rest1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient * rest2, gradient)
        if switches.variant:
            square = state["max_exp_avg_sq"].clamp_min_(square)
        move, root = mean * size, square.sqrt()
        root = root.add_(eps).mul_(correction) if eps_first else root.mul_(correction).add_(eps)
        parameter.addcdiv_(move, root, value=-1)


def _rmsprop(members: list[Member], settings: Sequence[Any], switches: Switches, eps_inside: bool = False) -> None:
    """Tieleman and Hinton 2012; centred as in Graves 2013. TensorFlow has `eps` inside the square root."""
    rate, decay, eps, alpha, momentum = settings
    rest = 1 - alpha
    for parameter, gradient, state in members:
        state["step"] += 1
        gradient = _decayed(parameter, gradient, decay, switches)
        square = state["square_avg"].mul_(alpha).addcmul_(gradient * rest, gradient)
        if switches.variant:
            mean = state["grad_avg"].mul_(alpha).add_(gradient * rest)
            square = square - mean * mean
        move = gradient / ((square + eps).sqrt() if eps_inside else square.sqrt() + eps)
        if switches.momentum:
            move = state["momentum_buffer"].mul_(momentum).add_(move)
        parameter.sub_(move * rate)


def _sgd(members: list[Member], settings: Sequence[Any], switches: Switches) -> None:
    rate, decay, _, _, momentum = settings
    for parameter, gradient, state in members:
        move = _decayed(parameter, gradient, decay, switches)
        if switches.momentum:
            velocity = state["momentum_buffer"].mul_(momentum).add_(move)
            move = move + velocity * momentum if switches.variant else velocity
        parameter.sub_(move * rate)


class RMSpropTFLike(Optimizer):
    """RMSprop as TensorFlow 1 has it: `eps` is inside the square root, and the mean square starts at 1.

    A2C learned more steadily with it in Stable-Baselines 2. The arguments are those of `torch.optim.RMSprop`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        for name, value in numbers.items():
            if not value >= 0:
                label = {"lr": "learning rate", "eps": "epsilon value"}.get(name, f"{name} value")
                raise ValueError(f"Invalid {label}: {value}")
        super().__init__(params, numbers | {"centered": centered})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        rule = _RULES[RMSpropTFLike]
        for group in self.param_groups:
            switches = _switches(group, rule)
            rule.apply(_members(self, group, rule, switches), _settings(group), switches)
        return loss


class AdamTFLike(Adam):
    """Adam as TensorFlow 1 has it, whose `eps` counts for `1 / sqrt(1 - beta2 ** step)` times as much as PyTorch's.

    The arguments and the state are those of `torch.optim.Adam`.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        rule = _RULES[AdamTFLike]
        for group in self.param_groups:
            switches = _switches(group, rule)
            if members := [_as_real(*member) for member in _members(self, group, rule, switches)]:
                settings = torch.tensor(
                    [*map(float, _settings(group))], dtype=torch.float64, device=members[0][0].device
                )
                rule.apply(members, settings.unbind(), switches)
        return loss


class _Rule(NamedTuple):
    apply: Callable[[list[Member], Sequence[Any], Switches], None]
    variant: str
    state: dict[str, float]
    """The tensors that it always keeps, with their first values."""
    variant_state: tuple[str, ...] = ()


_ADAM = _Rule(_adam, "amsgrad", {"step": 0, "exp_avg": 0, "exp_avg_sq": 0}, ("max_exp_avg_sq",))
_RULES: dict[type, _Rule] = {
    Adam: _ADAM,
    AdamW: _ADAM,
    AdamTFLike: _ADAM._replace(apply=functools.partial(_adam, eps_first=True)),
    RMSprop: _Rule(_rmsprop, "centered", {"step": 0, "square_avg": 0}, ("grad_avg",)),
    RMSpropTFLike: _Rule(
        functools.partial(_rmsprop, eps_inside=True), "centered", {"step": 0, "square_avg": 1}, ("grad_avg",)
    ),
    SGD: _Rule(_sgd, "nesterov", {}),
}
for _function in (_adam, _rmsprop, _sgd, _decayed):
    replay.trusted(_function)


def _settings(group: dict[str, Any]) -> tuple[float, ...]:
    rest = group.get("betas") or (group.get("alpha", 0), group["momentum"])
    return group["lr"], group["weight_decay"], group.get("eps", 0), *rest


def _switches(group: dict[str, Any], rule: _Rule) -> Switches:
    flags = group.get("maximize"), group.get("momentum"), group[rule.variant], group.get("decoupled_weight_decay")
    return Switches(*map(bool, flags))


@replay.trusted
def _members(optimizer: Optimizer, group: dict[str, Any], rule: _Rule, switches: Switches) -> list[Member]:
    """The parameters that have a gradient, with any missing state made as the optimizer itself would make it."""
    wanted = rule.state | dict.fromkeys(
        ("momentum_buffer",) * switches.momentum + rule.variant_state * switches.variant, 0
    )
    members = []
    for parameter in group["params"]:
        if parameter.grad is None:
            continue
        with replay.unrecorded():
            state = optimizer.state[parameter]
            for name, first in wanted.items():
                if not isinstance(state.get(name), Tensor):
                    is_count = name == "step"
                    state[name] = (
                        torch.tensor(float(state.get(name, 0))) if is_count else torch.full_like(parameter, first)
                    )
            if "step" in wanted and state["step"].device != parameter.device:  # a graph cannot count on the host
                state["step"] = state["step"].to(parameter.device)
        members.append((parameter, parameter.grad, state))
    return members


@functools.lru_cache(maxsize=64)
def _is_stock(step: Any) -> bool:
    """Whether nobody has wrapped or replaced a class's `step`."""
    module = getattr(step, "__globals__", {}).get("__name__", "")
    inner = getattr(step, "__wrapped__", None)
    return module.startswith(("torch.", "canter.")) and (inner is None or _is_stock(inner))


def why_not_recordable(optimizer: Optimizer) -> str | None:
    """Why `optimizer.step` has to run in Python, or None if `step` below can take its place."""
    cls = type(optimizer)
    if cls not in _RULES:
        return f"{cls.__name__} has no native form"
    if "step" in vars(optimizer) or not _is_stock(cls.step):
        return f"{cls.__name__}.step has been wrapped or replaced"
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any(hooks) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return f"{cls.__name__} has step hooks"
    for group in optimizer.param_groups:
        if group.get("dampening") or group.get("differentiable") or group.get("capturable"):
            return f"{cls.__name__} has no native form with dampening, differentiable or capturable"
    return None


def read_settings(optimizer: Optimizer) -> np.ndarray:
    """The numbers that a recordable optimizer is set to now, [group, SETTINGS]."""
    return np.array([*map(_settings, optimizer.param_groups)], np.float64)


def read_switches(optimizer: Optimizer) -> tuple[Switches, ...]:
    rule = _RULES[type(optimizer)]
    return tuple([_switches(group, rule) for group in optimizer.param_groups])


@replay.trusted
def step(optimizer: Optimizer, settings: Tensor, switches: Sequence[Switches]) -> None:
    """`optimizer.step()`, in a form that can be recorded. Eagerly PyTorch's own is the faster, and the reference."""
    rule, members = _RULES[type(optimizer)], []
    if replay.is_recording():
        members = [_members(optimizer, group, rule, on) for group, on in zip(optimizer.param_groups, switches)]
        replay.watch(vars(optimizer), "state")  # which may refuse the recording
    if not replay.is_recording():
        _step_eagerly(optimizer)
        return
    with torch.no_grad():
        for group_members, row, group_switches in zip(members, settings.unbind(), switches):
            if group_members:
                rule.apply([_as_real(*member) for member in group_members], row.unbind(), group_switches)


@replay.trusted
def _step_eagerly(optimizer: Optimizer) -> None:
    """PyTorch has quicker steps than the one that it takes by default on a CPU. The user's own choice stands."""
    chosen = [(group, way) for group in optimizer.param_groups if (way := _quickest_way(optimizer, group))]
    try:
        for group, way in chosen:
            group[way] = True
        optimizer.step()
    finally:
        for group, way in chosen:
            group[way] = None


@replay.trusted
def _quickest_way(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    is_open = group.get("foreach", False) is group.get("fused") is None
    if not is_open or any(isinstance(number, Tensor) for number in _settings(group)):
        return None
    if "betas" not in group or group["amsgrad"] or group["maximize"]:
        return "foreach"
    for parameter in group["params"]:
        if (gradient := parameter.grad) is not None:
            state, shape = optimizer.state.get(parameter), parameter.shape
            has_kernel = parameter.is_cpu or replay.has_graphs(parameter.device)
            if not has_kernel or (state and getattr(state["step"], "device", CPU) != parameter.device):
                return "foreach"
            # The fused kernel walks through the memory of these side by side, whatever their shapes and strides.
            for tensor in (parameter, gradient, *((state["exp_avg"], state["exp_avg_sq"]) if state else ())):
                is_plain = tensor.dtype is torch.float32 and tensor.layout is torch.strided
                if not (is_plain and tensor.shape == shape and tensor.is_contiguous()):
                    return "foreach"
    return "fused"


@replay.trusted
def _as_real(parameter: Tensor, gradient: Tensor, state: State) -> Member:
    """Complex numbers as pairs, which is how `torch.optim` treats them."""
    if not parameter.is_complex():
        return parameter, gradient, state
    pairs = {name: torch.view_as_real(value) if value.is_complex() else value for name, value in state.items()}
    return torch.view_as_real(parameter), torch.view_as_real(gradient), pairs
