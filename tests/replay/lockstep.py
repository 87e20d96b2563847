"""Trains a scenario eagerly and by replay, and compares all that the two learn.

After each round the replayed model is given the eager one's numbers, in place, so errors do not pile up and the
tolerance can be tight. Rounding may still tip a ReLU, a clip or a choice of action. So a difference is excused if, and
only as far as, eager PyTorch differs from itself when its weights are moved by a unit or two in the last place.
"""

import copy
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from canter.common.callbacks import BaseCallback
from tests.replay.scenarios import apply, make_model, optimizer_owners

TOLERANCE = 2e-4
"""Of the largest change in a weight tensor during a round, or of the largest number in any other result."""
ROUNDING = 1e-6
"""Of the largest weight in a tensor, or of 1."""
TRIALS = 6


class Round(NamedTuple):
    results: dict
    allowed: dict
    fallbacks: dict


class Verdict(NamedTuple):
    worst: float
    """The largest difference, as a share of what is allowed."""
    rounds: int
    excused: int


class Editor(BaseCallback):
    def __init__(self, edits):
        super().__init__()
        self.edits, self.moments = edits, {"step", "rollout end"}

    def reach(self, moment):
        if moment in self.moments:
            self.moments.remove(moment)
            apply(self.model, self.edits, moment)
        return True

    def _on_step(self):
        return self.n_calls < 2 or self.reach("step")

    def _on_rollout_end(self):
        self.reach("rollout end")


def live_tensors(model):
    tensors = {f"weight {name}": tensor for name, tensor in model.policy.state_dict().items()}
    if getattr(model, "log_ent_coef", None) is not None:
        tensors["weight log_ent_coef"] = model.log_ent_coef.detach()
    for number, owner in enumerate(optimizer_owners(model)):
        for index, state in owner.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer {number} {index} {name}": value for name, value in state.items()}
    return tensors


def results_of(model):
    results = {name: tensor.numpy() for name, tensor in live_tensors(model).items()}
    results |= {f"grad {name}": p.grad.numpy() for name, p in model.policy.named_parameters() if p.grad is not None}
    results |= {key: value for key, value in model.logger.name_to_value.items() if key.startswith("train/")}
    results.pop("train/explained_variance", None)
    if hasattr(model, "rollout_buffer"):
        results |= {name: getattr(model.rollout_buffer, name) for name in ("actions", "values", "log_probs", "returns")}
    else:
        results["actions"] = model.replay_buffer.actions
    results["predict"] = model.predict(model._last_obs, deterministic=True)[0]
    results["generators"] = [torch.randint(99, ()), model._runtime.noise.generator.integers(99)]
    return {name: np.array(value, np.float64) for name, value in results.items()}


def largest(array):
    return np.abs(array).max(initial=0)


def allowance(name, value, start):
    if name.startswith("weight"):
        return TOLERANCE * largest(value - start[name]) + ROUNDING * max(largest(value), 0.01)
    return TOLERANCE * largest(value) + (ROUNDING**2 if "sq" in name else ROUNDING)


def train(scenario, backend, anchors=(), before_round=lambda model: None):
    """A `Round` for the first updates, and one for each list of edits."""
    rounds = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning)  # about odd options, which are the point
        model = make_model(scenario, backend)
        for number, edits in enumerate([[], *scenario["edits"]]):
            apply(model, edits, "before")
            before_round(model)
            start = {name: tensor.numpy().copy() for name, tensor in live_tensors(model).items()}
            callback = Editor(edits) if any(when != "before" for _, when, _ in edits) else None
            steps = model.n_steps if hasattr(model, "rollout_buffer") else 8
            model.learn(steps * model.n_envs, callback, log_interval=None, reset_num_timesteps=False)
            results, pieces = results_of(model), model.backend_report().pieces
            allowed = {name: allowance(name, value, start) for name, value in results.items()}
            rounds.append(Round(results, allowed, {k: p.detail for k, p in pieces.items() if p.backend == "eager"}))
            for name, tensor in live_tensors(model).items() if anchors else ():
                if name in anchors[number].results:
                    tensor.copy_(torch.from_numpy(anchors[number].results[name]))
    return rounds


def differences(found, expected):
    """By name, as shares of what is allowed."""
    shares = dict.fromkeys(found.results.keys() ^ expected.results.keys(), np.inf)
    for name in found.results.keys() & expected.results.keys():
        ours, theirs = found.results[name], expected.results[name]
        error = np.where(np.isnan(ours) & np.isnan(theirs), 0, ours - theirs)
        shares[name] = float(np.nan_to_num(largest(error) / expected.allowed[name] if error.any() else 0, nan=np.inf))
    return shares


class OtherRounding(TorchDispatchMode):
    """Moves weights, and each tanh too: of a saturated action, `1 - tanh**2` has no more than that last place."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or it would be imported

    def nudge(self, tensor, by):
        return tensor.mul_(1 + by * torch.randn(tensor.shape, generator=self.generator))

    def move_weights(self, model):
        for parameter in model.policy.parameters():
            self.nudge(parameter.data, 2e-7)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return self.nudge(result, 6e-8).clamp_(-1, 1) if operator is torch.ops.aten.tanh.default else result


def assert_replay_matches_eager(scenario):
    expected = train(scenario, "eager")
    found = train(scenario, "auto", expected)
    if "counting_hook" not in repr(scenario["edits"]):
        reasons = {reason for each in found for name, reason in each.fallbacks.items() if name != "sampling"}
        assert reasons <= {"Adagrad has no native form"}
    shares = [differences(*pair) for pair in zip(found, expected)]
    worst = [max(each.values()) for each in shares]
    spread = np.zeros(len(worst))
    for trial in range(TRIALS):
        if (worst <= 1 + 4 * spread).all():
            break
        with OtherRounding(trial) as rounding:
            nudged = train(scenario, "eager", expected, rounding.move_weights)
        spread = np.maximum(spread, [max(differences(*pair).values()) for pair in zip(nudged, expected)])
    for number, each in enumerate(shares):
        wrong = {name: round(each[name], 1) for name in sorted(each, key=each.get)[:-6:-1]}
        assert worst[number] <= 1 + 4 * spread[number], f"replay differs from eager in round {number}: {wrong}"
    return Verdict(max([0, *(share for share in worst if share <= 1)]), len(worst), sum(share > 1 for share in worst))


def forget(model):
    """Leaves a model as a new process would have it: with no programs, and with optimizer state that was loaded."""
    model._runtime.continue_from(model._runtime.history())
    for owner in optimizer_owners(model):
        owner.optimizer.load_state_dict(copy.deepcopy(owner.optimizer.state_dict()))


def assert_history_changes_no_bit(scenario):
    for plain, forgetful in zip(train(scenario, "auto"), train(scenario, "auto", before_round=forget)):
        assert not {name: share for name, share in differences(forgetful, plain).items() if share}
