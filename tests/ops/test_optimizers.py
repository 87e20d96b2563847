import numpy as np
import pytest
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike as PeerRMSprop
from torch.optim import SGD, Adam, AdamW, RMSprop

from canter import replay
from canter.ops import optimizers
from canter.ops.gradients import clipped_backward
from canter.ops.optimizers import RMSpropTFLike
from tests.training.twins import assert_same_optimizer_state

CASES = [
    (Adam, {}),
    (Adam, dict(betas=(0.0, 0.9), eps=1e-2, weight_decay=0.1, foreach=True)),
    (Adam, dict(betas=(0.5, 0.5), amsgrad=True, maximize=True, weight_decay=0.1)),
    (Adam, dict(decoupled_weight_decay=True, weight_decay=0.3, fused=True)),
    (AdamW, dict(weight_decay=0.3)),
    (AdamW, dict(betas=(0.5, 0.5), amsgrad=True, maximize=True)),
    (RMSprop, dict(alpha=0.9, eps=1e-2, weight_decay=0.1)),
    (RMSprop, dict(momentum=0.8, centered=True, maximize=True, weight_decay=0.1)),
    (RMSpropTFLike, dict(alpha=0.5, eps=1e-1)),
    (RMSpropTFLike, dict(momentum=0.8, centered=True, weight_decay=0.1)),
    (SGD, dict(weight_decay=0.1)),
    (SGD, dict(momentum=0.8)),
    (SGD, dict(momentum=0.8, nesterov=True, maximize=True, weight_decay=0.1)),
]


def build(cls, options):
    """Two groups, in which one parameter gets no gradient."""
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.randn(shape, generator=generator).requires_grad_() for shape in [(3, 5), (5,), (2,)]]
    return parameters, cls([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.03}], lr=0.01, **options)


def loss(matrix, bias, x):
    return (x @ matrix + bias).sin().sum()


@pytest.mark.parametrize("backend", ["replay", "eager"])
@pytest.mark.parametrize(("cls", "options"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_native_steps_equal_the_optimizers_own(cls, options, backend):
    (matrix, bias, unused), ours = build(cls, options)
    expected, theirs = build(PeerRMSprop if cls is RMSpropTFLike else cls, options)
    assert optimizers.why_not_recordable(ours) is None

    def descend(x, max_norm, settings, switches):
        clipped_backward(loss(matrix, bias, x), ours, max_norm)
        optimizers.step(ours, settings, switches)

    step = replay.Runtime(backend).step("descend", descend, grad=True)
    for x in np.random.default_rng(0).normal(size=(8, 4, 3)).astype(np.float32):
        step(x, np.array(7, np.float32), optimizers.read_settings(ours), optimizers.read_switches(ours))
        theirs.zero_grad()
        loss(*expected[:2], torch.from_numpy(x)).backward()
        torch.nn.utils.clip_grad_norm_(expected, 7)
        theirs.step()
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] *= 0.9
            optimizer.param_groups[1]["weight_decay"] += 0.01

    torch.testing.assert_close([matrix, bias, unused], expected, rtol=1e-5, atol=1e-5)
    assert_same_optimizer_state(ours, theirs, rtol=1e-4, atol=1e-4)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert step.recordings == (backend == "replay")


def test_an_optimizer_that_could_behave_otherwise_is_left_to_python():
    class Mine(Adam):
        pass

    hooked, wrapped = build(Adam, {})[1], build(Adam, {})[1]
    hooked.register_step_post_hook(print)
    torch.optim.lr_scheduler.StepLR(wrapped, 1)
    for optimizer, reason in [
        (build(Mine, {})[1], "Mine has no native form"),
        (build(SGD, dict(momentum=0.5, dampening=0.5))[1], "dampening"),
        (hooked, "hooks"),
        (wrapped, "wrapped"),
    ]:
        assert reason in optimizers.why_not_recordable(optimizer)


@pytest.mark.parametrize("name", ["lr", "eps", "momentum", "alpha", "weight_decay"])
def test_tensorflow_style_rmsprop_refuses_negative_settings(name):
    with pytest.raises(ValueError, match="Invalid"):
        RMSpropTFLike([torch.zeros(1)], **{name: -1})


@pytest.mark.parametrize(
    ("rate", "options", "fused"),
    [
        (0.01, {}, True),
        (torch.tensor(0.01), {}, None),
        (0.01, {"fused": False}, False),
        (0.01, {"amsgrad": True}, None),
    ],
)
def test_an_eager_adam_step_gives_pytorchs_bits_and_leaves_its_options(rate, options, fused):
    parameters, ours = build(Adam, {"weight_decay": 0.1, **options})
    expected, theirs = build(Adam, {"weight_decay": 0.1, **options, "fused": fused})
    for tensors, optimizer in [(parameters, ours), (expected, theirs)]:
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss(*tensors[:2], torch.ones(4, 3)).backward()
    for _ in range(3):
        optimizers.step(ours, torch.empty(0), ())
        theirs.step()
    torch.testing.assert_close(parameters, expected, rtol=0, atol=0)
    groups = [group | {"fused": options.get("fused")} for group in theirs.state_dict()["param_groups"]]
    assert ours.state_dict()["param_groups"] == groups


def test_an_eager_adam_step_is_right_when_a_gradient_is_laid_out_unlike_its_weight():
    weights = [torch.arange(64.0).view(8, 8).clone().requires_grad_() for _ in range(2)]
    ours, theirs = (Adam([weight], lr=0.1) for weight in weights)
    for weight in weights:
        weight.grad = (torch.arange(64.0).view(8, 8) - 20).t()
    optimizers.step(ours, torch.empty(0), ())
    theirs.step()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_an_eager_adam_step_refuses_state_of_another_shape():
    (matrix, bias, _), optimizer = build(Adam, {})
    loss(matrix, bias, torch.ones(4, 3)).backward()
    optimizers.step(optimizer, torch.empty(0), ())
    optimizer.state[matrix]["exp_avg"] = torch.zeros(2)
    with pytest.raises(RuntimeError, match="size"):
        optimizers.step(optimizer, torch.empty(0), ())
