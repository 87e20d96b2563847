"""TD3+BC, and learning from datasets."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from benchmarks import offline
from canter import DQN, TD3, TD3BC
from canter.common.vec_env import VecNormalize
from canter.data.collecting import Collector
from canter.demonstrations import DemonstrationError, Demonstrations, Episode, record
from canter.experiment import OfflineTrainer
from canter.experiment.playing import load_model
from canter.experiment.saved import find_saved
from canter.td3.policies import TD3Policy
from canter.training.resume import ResumeError
from tests.experiment.trainers.small import trainer
from tests.resume.runs import At, Crash
from tests.training.twins import CHOICE, VECTOR, drifts, reloaded, weights

WIDE = spaces.Box(-100, 100, (3,), np.float32)
TORQUE = spaces.Box(0, 4, (2,), np.float32)
SMALL = dict(batch_size=8, seed=0, device="cpu", backend="eager", policy_kwargs={"net_arch": [8]})


def dataset(seed=0, seen=WIDE, acted=TORQUE):
    """A terminated episode of 7 steps, and a truncated one of 5."""
    seen, acted = copy.deepcopy((seen, acted))
    seen.seed(seed), acted.seed(seed)

    def rows(space, count):
        drawn = [space.sample() for _ in range(count)]
        return {key: np.array([row[key] for row in drawn]) for key in space} if space.shape is None else np.array(drawn)

    ends = ((7, True), (5, False))
    return Demonstrations(seen, acted, [Episode(rows(seen, n + 1), rows(acted, n), np.arange(n), t) for n, t in ends])


def fit(model, steps=4, **options):
    trainer(model, 1, steps, OfflineTrainer, **options).run()
    return model


@pytest.mark.parametrize("backend", ["replay", "eager"])
def test_an_update_is_the_papers(backend):
    data, options = dataset(), dict(backend=backend, target_policy_noise=0.0, alpha=1.5, gamma=0.9, tau=0.1)
    sgd = {"policy_kwargs": {"net_arch": [8], "optimizer_class": torch.optim.SGD}, "learning_rate": 0.05}
    model, steps = TD3BC.from_dataset("MlpPolicy", data, **SMALL | options | sgd), data.transitions()
    mean, std = steps.observations.mean(0), steps.observations.std(0) + 1e-3
    before, after = (torch.tensor((each - mean) / std) for each in (steps.observations, steps.next_observations))
    actions, rewards = torch.tensor(steps.actions / 2 - 1), torch.tensor(steps.rewards)[:, None]
    goes_on = (torch.arange(12) != 6).float()[:, None]
    nets = torch.nn.ModuleList(copy.deepcopy([model.actor.mu, *model.critic.q_networks]))
    (actor, *critics), slow = nets, copy.deepcopy(nets)

    def descend(loss, network):
        for parameter, gradient in zip(network.parameters(), torch.autograd.grad(loss, list(network.parameters()))):
            parameter.data -= 0.05 * gradient

    for step in range(1, 5):
        ahead = torch.cat([after, slow[0](after)], 1)
        target = (rewards + 0.9 * goes_on * torch.minimum(slow[1](ahead), slow[2](ahead))).detach()
        descend(sum((each(torch.cat([before, actions], 1)) - target).square().mean() for each in critics), nets[1:])
        if step % 2 == 0:
            values = critics[0](torch.cat([before, actor(before)], 1))
            descend((actor(before) - actions).square().mean() - 1.5 / values.abs().mean().item() * values.mean(), actor)
            for fast, copied in zip(nets.parameters(), slow.parameters()):
                copied.data += 0.1 * (fast.data - copied.data)

    fit(model, batch_size=None)
    for ours, theirs in [((model.actor, model.critic), nets), ((model.actor_target, model.critic_target), slow)]:
        found = [parameter for network in ours for parameter in network.parameters()]
        torch.testing.assert_close(found, list(theirs.parameters()), atol=1e-5, rtol=1e-4)
    expected = 2 * actor(before).detach().numpy() + 2
    np.testing.assert_allclose(reloaded(model).predict(steps.observations)[0], expected, atol=1e-4)


class Homing(gym.Env):
    """Each of 10 steps costs the distance from 0. It is learned in a fraction of the time that Pendulum takes."""

    observation_space, action_space = spaces.Box(-5, 5, (1,), np.float32), spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.choice(np.float32([-1, 1]), 1), 10
        return self.place, {}

    def step(self, action):
        self.place, self.left = self.place + 0.2 * action, self.left - 1
        return self.place, -abs(self.place.item()), False, not self.left, {}


def test_it_beats_a_dataset_of_mixed_quality_and_cloning():
    data = offline.mixed_dataset(0, 15, Homing(), lambda place: -5 * place.item())
    options = dict(backend="replay", batch_size=32, gamma=0.8, learning_rate=5e-3, policy_kwargs={"net_arch": [16]})
    models = [offline.trained(name, data, 0, 800, **options) for name in ("TD3+BC", "cloning")]
    ours, cloned = (record(model, Homing(), 6, seed=0).returns.mean() for model in models)
    assert ours > data.returns.mean() / 2 and ours > cloned
    assert models[0].backend_report().pieces["update"].recordings == 2


def test_the_statistics_are_taken_once_and_leave_images_and_choices_alone():
    seen = spaces.Dict(place=WIDE, kind=CHOICE, view=spaces.Box(0, 255, (36, 36, 1), np.uint8))
    first = dataset(seen=seen)
    model = reloaded(fit(TD3BC.from_dataset("MultiInputPolicy", first, **SMALL), 1))
    fit(model, 1, buffer=dataset(1, seen))
    for network in (model.actor, model.actor_target, model.critic, model.critic_target):
        (only,) = network.standardizers
        np.testing.assert_allclose(only.mean, first.transitions().observations["place"].mean(0), rtol=1e-5)
    plain = fit(TD3BC.from_dataset("MlpPolicy", dataset(), normalize_observations=False, **SMALL))
    assert plain.actor.standardizers[0].scale.tolist() == [1, 1, 1]


def test_cloning_first_uses_the_scale_that_training_goes_on_with():
    model = TD3BC.from_dataset("MlpPolicy", data := dataset(), **SMALL)
    model.pretrain(data, 1, validation_split=0)
    np.testing.assert_allclose(model.critic.standardizers[0].mean, data.transitions().observations.mean(0), rtol=1e-5)


def test_under_vec_normalize_the_statistics_are_those_of_scaled_observations():
    model = TD3BC("MlpPolicy", VecNormalize(drifts(WIDE, TORQUE)), learning_starts=60, **SMALL).learn(62)
    np.testing.assert_allclose(model.actor.standardizers[0].scale, 1, atol=0.1)


@pytest.mark.parametrize("name", ["data.demo", "minari-folder"])
def test_a_file_teaches_as_its_contents_do_with_or_without_an_environment(name, tmp_path):
    if name == "minari-folder":
        pytest.importorskip("minari")
    acted = spaces.Box(-1, 1, (2,), np.float32)
    (data := dataset(acted=acted)).save(tmp_path / name)
    model = TD3BC("MlpPolicy", drifts(WIDE, acted), **SMALL)
    fit(model, buffer=tmp_path / name, test_collector=Collector(model, drifts(WIDE, acted)))
    np.testing.assert_array_equal(weights(model), weights(fit(TD3BC.from_dataset("MlpPolicy", data, **SMALL))))
    assert model.replay_buffer.size() == 0


def test_a_run_resumes_exactly_and_only_on_the_same_data(tmp_path):
    def run(data, **options):
        return fit(TD3BC("MlpPolicy", drifts(WIDE, TORQUE), **SMALL), 12, buffer=data, **options).policy.state_dict()

    saving = dict(checkpoint_dir=tmp_path, checkpoint_every=5)
    with pytest.raises(Crash):
        run(dataset(), callback=At(8), **saving)
    with pytest.raises(ResumeError, match="digest of the dataset"):
        run(dataset(1), **saving)
    torch.testing.assert_close(run(dataset(), **saving), run(dataset()), atol=0, rtol=0)


def test_the_command_line_opens_its_file_as_what_it_is(tmp_path):
    fit(TD3BC.from_dataset("MlpPolicy", dataset(), **SMALL)).save(tmp_path / "model.zip")
    assert type(load_model(find_saved(str(tmp_path / "model.zip")))) is TD3BC


def test_what_cannot_work_is_refused():
    with pytest.raises(AssertionError, match="supports actions that are Box"):
        TD3BC.from_dataset("MlpPolicy", dataset(acted=CHOICE))
    with pytest.raises(DemonstrationError, match="observation"):
        fit(TD3("MlpPolicy", drifts(spaces.Box(-1, 1, (4,)), TORQUE), **SMALL), buffer=dataset())
    with pytest.raises(DemonstrationError):
        TD3BC.from_dataset("MlpPolicy", dataset(), buffer_size=5)
    with pytest.raises(ValueError, match="no action masks"):
        fit(DQN("MlpPolicy", drifts(), use_masking=True, **SMALL), buffer=dataset(seen=VECTOR, acted=CHOICE))
    with pytest.raises(ValueError, match="no action masks"):
        DQN.from_dataset("MlpPolicy", dataset(acted=CHOICE), use_masking=True)
    with pytest.raises(TypeError, match="no place for the statistics"):
        TD3BC.from_dataset(TD3Policy, dataset())
    with pytest.raises(ValueError, match="alpha must be at least 0"):
        TD3BC.from_dataset("MlpPolicy", dataset(), alpha=-1)


def test_a_model_from_a_demo_file_tells_of_its_bounds_and_of_how_to_train_it(tmp_path):
    dataset().save(tmp_path / "shown.demo")
    with pytest.warns(UserWarning, match="does not keep the bounds of its actions"):
        model = TD3BC.from_dataset("MlpPolicy", tmp_path / "shown.demo", **SMALL)
    with pytest.raises(AssertionError, match="OfflineTrainer"):
        model.learn(1)
