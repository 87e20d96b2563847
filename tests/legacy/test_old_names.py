"""Programs for Stable-Baselines 2 and early Stable-Baselines3 fail with an error that says what to write."""

import importlib
import inspect
import pickle
import pkgutil
import re

import pytest
from torch import nn

import canter
from canter import A2C, DDPG, DQN, PPO, SAC, TRPO, HerReplayBuffer
from canter.common.atari_wrappers import AtariWrapper
from canter.common.env_util import make_atari_env, make_vec_env
from canter.common.envs import BitFlippingEnv
from canter.common.logger import configure
from canter.common.utils import LinearSchedule
from canter.common.vec_env import VecFrameStack, VecNormalize
from canter.legacy.table import OLD_NAMES
from canter.training.sealing import is_stock_method

ENVS = {DDPG: "Pendulum-v1", SAC: "Pendulum-v1"}


def make(cls=PPO, env=None, **options):
    return cls("MlpPolicy", env or ENVS.get(cls, "CartPole-v1"), **options)


def message(error, call, *args, **kwargs):
    with pytest.raises(error) as caught:
        call(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize(
    ("cls", "old", "new"),
    [
        (PPO, dict(cliprange=0.1), "clip_range=0.1"),
        (PPO, dict(cliprange=lambda progress: 0.1), "clip_range=..."),
        (PPO, dict(nminibatches=4, n_steps=64), "batch_size=16."),
        (PPO, dict(nminibatches=4), "batch_size=32, with n_steps=128"),
        (PPO, dict(nminibatches=0), "n_steps * n_envs / nminibatches."),
        (PPO, dict(cliprange_vf=-1), "clip_range_vf=None"),
        (PPO, dict(cliprange_vf=None), "the value of clip_range"),
        (PPO, dict(create_eval_env=True), "EvalCallback"),
        (PPO, dict(gama=0.9), "Did you mean gamma?"),
        (PPO, dict(policy_kwargs=dict(cnn_extractor=None)), "features_extractor_class"),
        (PPO, dict(policy_kwargs=dict(activation=nn.ReLU)), "Did you mean activation_fn?"),
        (A2C, dict(lr_schedule="linear", learning_rate=0.01), "LinearSchedule(0.01, 0, 1)"),
        (TRPO, dict(lam=0.9), "gae_lambda=0.9"),
        (SAC, dict(policy_kwargs=dict(sde_net_arch=[8])), "gSDE reads"),
        (SAC, dict(policy_kwargs=dict(layers=[8, 8])), "net_arch=[8, 8]"),
    ],
)
def test_an_old_argument_gets_todays_spelling(cls, old, new):
    assert new in message(TypeError, make, cls, **old)


def test_every_old_argument_of_a_call_gets_a_line_and_minibatches_count_all_envs():
    lines = message(TypeError, make, env=make_vec_env("CartPole-v1", 3), n_steps=8, nminibatches=2, lam=0.9, zzz=1)
    assert [line.removeprefix("PPO() got an unexpected keyword argument ") for line in lines.splitlines()] == [
        "'nminibatches'. Give batch_size, which is n_steps * n_envs / nminibatches: here batch_size=12.",
        "'lam'. Write gae_lambda=0.9.",
        "'zzz'.",
    ]


@pytest.mark.filterwarnings("ignore:.*truncated mini-batch")
@pytest.mark.parametrize(
    ("cls", "places"),
    [(PPO, ["OnPolicyAlgorithm()"]), (A2C, []), (TRPO, []), (DQN, []), (DDPG, ["OffPolicyAlgorithm()"])],
)
def test_what_the_advice_says_to_write_is_accepted(cls, places):
    followed = 0
    for old in (old for place in [f"{cls.__name__}()", *places] for old in OLD_NAMES[place]):
        advice = message(TypeError, make, cls, **{old: 2})
        if (
            (written := re.search(r"\. Write (\w+=.*)\.$", advice))
            and ", which" not in advice
            and old != "memory_policy"
        ):
            names = {"LinearSchedule": LinearSchedule, "total_timesteps": 10}
            make(cls, **eval(f"dict({written[1]})", names))
            followed += 1
    assert followed >= 3


def test_other_calls_explain_their_old_arguments():
    model = make(A2C)
    assert "EvalCallback" in message(TypeError, model.learn, 1, eval_freq=10)
    assert "episode_start" in message(TypeError, model.predict, [0] * 4, mask=[True])
    assert "episode_start" in message(TypeError, model.action_probability, [0] * 4, mask=[True])
    assert "one format" in message(TypeError, model.save, "unused", cloudpickle=True)
    assert "n_envs=4" in message(TypeError, make_atari_env, "unused", num_env=4)
    assert "terminal_on_life_loss=False" in message(TypeError, AtariWrapper, None, episode_life=False)
    assert "format_strings=['csv']" in message(TypeError, configure, format_strs=["csv"])
    assert "Did you mean norm_reward?" in message(TypeError, VecNormalize, model.env, norm_rewards=False)
    hindsight = dict(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=dict(online_sampling=True))
    assert "always drawn" in message(TypeError, DQN, "MultiInputPolicy", BitFlippingEnv(), **hindsight)
    assert "layer_norm=True" in message(ValueError, DQN, "LnMlpPolicy", "CartPole-v1")
    assert "RecurrentPPO" in message(ValueError, DQN, "MlpLstmPolicy", "CartPole-v1")


def test_an_old_attribute_is_absent_and_says_what_took_its_place():
    model = make(A2C, VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2))
    for owner, old, new in [
        (model, "load_parameters", "set_parameters"),
        (A2C, "get_parameter_list", "model.policy.parameters()"),
        (model.logger, "logkv", "record(key, value)"),
        (model.env, "save_running_average", "save(path)"),
        (model.env.venv, "load_running_average", "VecNormalize.load"),
        (canter.common.logger, "record", "model.logger.record"),
        (canter, "ACKTR", "TRPO"),
    ]:
        assert not hasattr(owner, old)
        assert new in message(AttributeError, getattr, owner, old)
    assert not hasattr(A2C, "__getattr__")


def test_a_users_class_keeps_its_own_use_of_an_old_name():
    class Loads:
        def load_parameters(self):
            return "mine"

    class Mine(PPO, Loads):
        def __init__(self, *args, lam, **kwargs):
            super().__init__(*args, **kwargs)
            self.graph = lam

    model = make(Mine, lam=3)
    assert (model.load_parameters(), model.graph) == ("mine", 3)
    assert "Mine() got an unexpected keyword argument 'noptepochs'. Write n_epochs=4" in message(
        TypeError, make, Mine, lam=3, noptepochs=4
    )
    assert is_stock_method(model.learn) and not is_stock_method(model.__init__)
    assert pickle.loads(pickle.dumps(PPO.learn)) is PPO.learn
    assert list(inspect.signature(PPO).parameters)[:2] == ["policy", "env"]


@pytest.mark.parametrize(
    ("statement", "error", "advice"),
    [
        ("from canter import PPO2", ImportError, "Use canter.PPO."),
        ("from canter import ACER", ImportError, "nearest is PPO"),
        ("from canter import Ppo", ImportError, "Did you mean PPO?"),
        ("from canter import HER; HER('MlpPolicy')", ImportError, "HerReplayBuffer"),
        ("from canter.common import set_global_seeds", ImportError, "set_random_seed"),
        ("from canter.common.policies import MlpPolicy", ImportError, 'the name, "MlpPolicy"'),
        ("from canter.deepq.policies import MlpPolicy", ModuleNotFoundError, "canter.dqn"),
        ("import canter.common.cmd_util", ModuleNotFoundError, "env_util"),
    ],
)
def test_an_old_import_gets_the_new_one(statement, error, advice):
    assert advice in message(error, exec, statement, {})


@pytest.mark.parametrize("module", [place for place in OLD_NAMES if place.startswith("canter")])
def test_each_old_name_of_a_module_is_explained_and_the_paths_in_its_advice_exist(module):
    for name, advice in OLD_NAMES[module].items():
        if name == "obs_dict_wrapper":  # only ever imported as a module
            assert advice in message(ImportError, importlib.import_module, f"{module}.{name}")
        else:
            assert advice in message(ImportError, exec, f"from {module} import {name}", {})
        for path in re.findall(r"canter(?:\.\w+)+", advice):
            pkgutil.resolve_name(path)
