"""Choosing a variant or an option, changing it, and keeping it."""

import copy
import inspect
import io
import warnings

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

from canter import PPO, MaskablePPO, RecurrentPPO
from canter.common.buffers import RolloutBuffer
from canter.common.callbacks import BaseCallback
from canter.foreign import NotInPeerError, write_model
from canter.ops.schedules import LinearSchedule, value_at
from canter.ppo.options import CHECKS
from canter.ppo.variants import FAMILIES, VARIANTS, family_of, preset
from canter.training.resume import ResumeError
from tests.training.twins import CHOICE, VECTOR, Drift, drifts, logged, reloaded, small, weights

IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
WIDE = spaces.Box(np.float32([0, -3]), np.float32([0.5, 1]))
NARROW_CNN = dict(features_extractor_kwargs=dict(features_dim=8))
MEMORY = dict(policy="MlpLstmPolicy", policy_kwargs=dict(lstm_hidden_size=4))
EVERYTHING = dict(
    variant="baselines",
    truncation="bootstrap",
    recompute_advantage=True,
    return_scaling=True,
    dual_clip=1.01,
    minibatch_remainder="merge",
    learning_rate="lin_0.01",
    kl_stop="epoch",
    target_kl=5.0,
)


def eager(algorithm=PPO, env=None, **options):
    return small(algorithm, env, **dict(backend="eager") | options)


def pushing(**options):
    return eager(PPO, drifts(VECTOR, WIDE), **options)


class Handing(PPO):
    def __init__(self, *args, note=None, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "mlagents"])  # which test_mlagents.py has
def test_a_model_has_its_presets_options_and_keeps_them_in_its_file(name, family):
    n_envs = {"atari": 10 if name == "tianshou" else 8, "mujoco": 8 if name == "tianshou" else 1}[family]
    policy, seen, more = ("CnnPolicy", IMAGE, NARROW_CNN) if family == "atari" else ("MlpPolicy", VECTOR, {})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = PPO(policy, drifts(seen, WIDE, n_envs), variant=name, policy_kwargs=more, device="cpu")
    for each in (model, reloaded(model), reloaded(model, env=drifts(seen, WIDE))):
        assert each.variant == name
        for option, value in preset(name, family).items():
            if str(value).startswith("lin_"):
                assert getattr(each, option)(-0.5) == -0.5 * float(value[4:])
            else:
                assert value == (value_at(each.clip_range, 0) if option == "clip_range" else getattr(each, option))


def test_a_bare_model_is_the_sb3_preset_with_its_progress_clamped():
    bare, named = (PPO("MlpPolicy", drifts(VECTOR, WIDE), seed=1, variant=name) for name in (None, "sb3"))
    assert [name for name in CHECKS if getattr(bare, name) != getattr(named, name)] == ["variant", "clamp_progress"]
    assert np.array_equal(weights(bare), weights(named))


def test_the_family_follows_the_observations():
    scaled = spaces.Box(0, 1, (4, 84, 84))
    assert {family_of(space) for space in (IMAGE, scaled, spaces.Dict(i=IMAGE, v=VECTOR))} == {"atari"}
    assert {family_of(space) for space in (VECTOR, CHOICE, spaces.Box(0, 255, (128,), np.uint8))} == {"mujoco"}


@pytest.mark.parametrize("algorithm", [PPO, Handing, MaskablePPO, RecurrentPPO])
def test_an_argument_wins_although_it_is_the_default(algorithm):
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    model = algorithm(policy, drifts(), 3e-4, vf_coef=0.5, value_clip=None, return_scaling=False, variant="tianshou")
    assert (model.learning_rate, model.vf_coef, model.value_clip, model.return_scaling) == (3e-4, 0.5, "none", False)
    assert (model.n_steps, model.batch_size, model.normalize_advantage, model.adam_eps) == (256, 64, False, 1e-8)
    assert algorithm is Handing or CHECKS.keys() < inspect.signature(algorithm).parameters.keys()


def test_a_preset_gives_way_to_the_arguments_that_bear_on_it():
    assert PPO("MlpPolicy", drifts(n_envs=4), n_steps=64, variant="cleanrl").batch_size == 8
    assert eager(variant="sb3", clip_range_vf=0.1).value_clip == "clipped_only"
    own = dict(log_std_init=-2, optimizer_kwargs=dict(eps=1e-3), ortho_init=False, scale_actions=False)
    model = pushing(variant="tianshou", policy_kwargs=own)
    assert (model.log_std_init, model.adam_eps, model.action_bounds) == (-2, 1e-3, "clip")
    assert np.array_equal(weights(model), weights(pushing(policy_kwargs=own)))
    assert pushing(variant="cleanrl", policy_kwargs=dict(optimizer_kwargs=dict(weight_decay=0.1))).adam_eps == 1e-5


@pytest.mark.parametrize("name", CHECKS)
def test_a_bad_value_is_refused_wherever_it_is_given(name):
    model = eager()
    for attempt in (eager, lambda **bad: setattr(model, name, bad[name]), lambda **bad: reloaded(model, **bad)):
        with pytest.raises(ValueError, match=f"{name} must be (one of .*, |.*number).*not 'nonsense'"):
            attempt(**{name: "nonsense"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(value_clip="none", clip_range_vf=0.1), "clip_range_vf has no effect"),
        (dict(log_std_init=-1, policy_kwargs=dict(log_std_init=-2)), "policy_kwargs makes it -2"),
        (dict(adam_eps_mode="tf1", policy_kwargs=dict(optimizer_class=torch.optim.SGD)), "optimizer is SGD"),
        (dict(pixel_divisor=2), "only uint8 images"),
        (dict(update_count="floor"), "Nothing will be learned"),
    ],
)
def test_an_option_that_has_no_effect_says_so(options, message):
    with pytest.warns(UserWarning, match=message):
        pushing(**options).learn(8)


def test_a_collection_loop_of_the_users_is_told_what_it_leaves_out():
    class Own(PPO):
        def collect_rollouts(self, *args, **kwargs):
            self.num_timesteps += 16
            self.rollout_buffer.full = True
            return True

    with pytest.warns(UserWarning, match="no effect: truncation='terminal'"):
        eager(Own, variant="cleanrl").learn(16)


def test_a_remainder_can_be_refused():
    with pytest.raises(ValueError, match="16 steps, and minibatches of 5 leave 1 over"):
        eager(variant="baselines", batch_size=5)
    model = eager(variant="baselines")
    model.batch_size = 5
    with pytest.raises(ValueError, match="leave 1 over"):
        model.learn(16)


def test_first_weights():
    policy = pushing(variant="tianshou").policy
    for head, gain in ((policy.action_net, 0.01 * 2**0.5), (policy.value_net, 2**0.5)):
        assert torch.linalg.svdvals(head.weight.detach()).numpy() == pytest.approx(gain, rel=1e-5)
        assert not head.bias.any()
    assert policy.log_std.tolist() == [-0.5, -0.5]
    policy = pushing(policy_head_gain="default").policy
    assert policy.action_net.bias.all() and 0.1 < policy.action_net.weight.abs().max() <= 8**-0.5


@pytest.mark.parametrize("change", [dict(variant="sb3"), dict(policy_head_gain=1), dict(log_std_init=-1)])
def test_what_made_the_first_weights_cannot_be_changed(change):
    model = pushing()
    for attempt in (lambda: setattr(model, *next(iter(change.items()))), lambda: reloaded(model, **change)):
        with pytest.raises(AttributeError, match="only to a new model"):
            attempt()


CHANGES = dict(
    value_loss_scale=0.1,
    value_clip="max",
    dual_clip=1.001,
    advantage_std_ddof=0,
    truncation="terminal",
    bootstrap_obs="current",
    recompute_advantage=True,
    return_scaling=True,
    adam_eps=1e-2,
    adam_eps_mode="tf1",
    schedule_timing="before_rollout",
    update_count="floor",
    clamp_progress=False,
    action_bounds="clip_rescale",
)


@pytest.mark.parametrize(("name", "value"), CHANGES.items())
def test_assigning_an_option_or_giving_it_to_load_is_like_building_with_it(name, value):
    usual = dict(learning_rate=LinearSchedule(0.01, 0, 2), clip_range=0.01)
    bare, built, assigned = pushing(**usual), pushing(**usual, **{name: value}), pushing(**usual)
    loaded = reloaded(bare, env=drifts(VECTOR, WIDE), backend="eager", **{name: value})
    setattr(assigned, name, value)
    again = reloaded(assigned, env=drifts(VECTOR, WIDE), backend="eager")
    bare, built, *others = (weights(model.learn(40)) for model in (bare, built, assigned, loaded, again))
    assert not np.array_equal(bare, built) and all(np.array_equal(built, other) for other in others)


def test_a_replayed_model_follows_options_assigned_in_mid_run():
    def change(variables, _):
        if variables["self"].num_timesteps == 20:
            for name, value in CHANGES.items():
                setattr(variables["self"], name, value)
        return True

    with pytest.warns(UserWarning, match="until the next rollout"):
        replayed, reference = (pushing(backend=backend).learn(48, change) for backend in ("replay", "eager"))
    np.testing.assert_allclose(weights(replayed), weights(reference), atol=2e-6)
    assert {int(state["step"]) for state in replayed.policy.optimizer.state.values()} == {12}


def test_pixels_are_divided_in_the_model_its_file_and_its_policys_file():
    model, pixels = eager(env=drifts(IMAGE), pixel_divisor=65025), torch.full((1, 1, 36, 36), 255, dtype=torch.uint8)
    model.policy.save(file := io.BytesIO())
    for policy in (model.policy, reloaded(model).policy, type(model.policy).load(io.BytesIO(file.getvalue()))):
        assert float(policy.extract_features(pixels).max()) == pytest.approx(1 / 255)


class Masked(Drift):
    def action_masks(self):
        return np.arange(3) != self.left % 3


KINDS = {
    "masks": lambda **options: eager(MaskablePPO, Masked(), n_steps=16, **options),
    "memory": lambda **options: eager(RecurrentPPO, drifts(n_envs=3), batch_size=16, **MEMORY, **options),
    "gSDE": lambda **options: pushing(use_sde=True, **options),
    "nested": lambda **options: eager(
        env=drifts(spaces.Dict(c=CHOICE, v=VECTOR)), policy="MultiInputPolicy", **options
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_unchanged_critic_recomputes_what_the_rollout_had(kind):
    once, again = (KINDS[kind](learning_rate=0, recompute_advantage=on, minibatch_remainder="merge") for on in (0, 1))
    for model in (once, again):
        model.learn(40)
    for name in ("values", "advantages", "returns"):
        np.testing.assert_allclose(getattr(again.rollout_buffer, name), getattr(once.rollout_buffer, name), atol=2e-6)


def test_all_options_at_once_replay_with_memory():
    replayed, reference = (KINDS["memory"](backend=each, **EVERYTHING).learn(48) for each in ("replay", "eager"))
    np.testing.assert_allclose(weights(replayed), weights(reference), atol=2e-5)
    assert logged(replayed) == pytest.approx(logged(reference), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("kind", ["masks", "memory"])
def test_a_buffer_of_the_users_gets_the_same_options(kind):
    stock, own = (KINDS[kind](**EVERYTHING) for _ in range(2))
    buffer = own.rollout_buffer
    buffer.get = lambda size: RolloutBuffer.get(buffer, size)
    buffer.compute_returns_and_advantage = lambda **given: RolloutBuffer.compute_returns_and_advantage(buffer, **given)
    np.testing.assert_allclose(weights(own.learn(48)), weights(stock.learn(48)), atol=2e-6)


@pytest.mark.parametrize("n_envs", [2, 4])
def test_the_environment_may_change_in_the_middle_of_a_rollout(n_envs):
    def advantages(**options):
        def change(variables, _):
            if variables["self"].num_timesteps == 12:
                env = drifts(n_envs=n_envs)
                env.seed(3)
                variables["self"].set_env(env)
            return True

        return eager(learning_rate=0, **options).learn(16, change).rollout_buffer.advantages

    np.testing.assert_allclose(advantages(recompute_advantage=True), advantages(), atol=2e-6)


class Crash(BaseCallback):
    at = None

    def _on_step(self):
        if self.num_timesteps == Crash.at:
            raise KeyboardInterrupt
        if self.num_timesteps == 20:
            self.model.adam_eps_mode, self.model.action_bounds = "torch", "clip_rescale"
        return True


def test_a_run_resumes_exactly(tmp_path, monkeypatch):
    def run(folder, **changes):
        return pushing(**EVERYTHING | changes).learn(70, Crash(), checkpoint_dir=tmp_path / folder, checkpoint_every=16)

    whole = run("whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Crash, "at", 40)
        run("cut")
    with pytest.raises(ResumeError, match=r"dual_clip was 1\.01, and is now not set"):
        run("cut", dual_clip=None)
    resumed = run("cut")
    assert np.array_equal(weights(resumed), weights(whole)) and resumed.num_timesteps == 64
    assert resumed.return_scale == reloaded(whole).return_scale == copy.deepcopy(whole).return_scale != 1


def test_stable_baselines3_gets_a_variant_that_acts_as_its_own_would(tmp_path):
    model, obs = pushing(**EVERYTHING).learn(16), np.float32([0.1, 0.2, 0.3])
    with pytest.warns(UserWarning, match=r"has no value_loss_scale=0\.5.*return_scaling=True, adam_eps_mode='tf1'"):
        write_model(model, tmp_path / "model")
    peer = sb3.PPO.load(tmp_path / "model")
    assert peer.predict(obs, deterministic=True)[0] == pytest.approx(
        model.predict(obs, deterministic=True)[0], abs=1e-6
    )
    assert peer.lr_schedule(0.5) == 0.005 and CHECKS.keys().isdisjoint(vars(peer))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write_model(pushing(variant="sb3", clip_range_vf=0.1), tmp_path / "plain")
    with pytest.raises(NotInPeerError, match="action_bounds='clip_rescale'"):
        write_model(pushing(variant="tianshou"), tmp_path / "stretched")
