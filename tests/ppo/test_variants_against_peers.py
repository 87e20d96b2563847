"""Each preset beside the real implementation, over whole calls of `learn`, at small sizes and with limits that bind."""

import functools

import numpy as np
import pytest
import stable_baselines3 as sb3
import yaml
from gymnasium import spaces

from canter import PPO
from canter.common import vec_env
from tests import oracles
from tests.ppo.variant_peers import SPACES, learned_by_cleanrl, learned_by_tianshou, lesson
from tests.training.twins import BACKENDS, assert_alike, drifts, learn_alike, logged

SMALL_IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
NARROW = dict(policy_kwargs=dict(features_extractor_kwargs=dict(features_dim=8)))
CLOSE = 1e-3
"""Of the distance that the weights move. benchmarks/variants.py shows how far each option takes them."""


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", SPACES)
def test_sb3(family, backend):
    sizes, policy, seen, theirs = dict(n_steps=8, batch_size=8, seed=0), "MlpPolicy", SPACES[family][0], {}
    if family == "atari":
        entry = yaml.safe_load((oracles.zoo_hyperparams() / "ppo.yml").read_text())["atari"]
        theirs = {name: entry[name] for name in ("n_epochs", "vf_coef", "ent_coef")}
        falling = oracles.zoo("utils").linear_schedule
        theirs |= {name: falling(entry[name].removeprefix("lin_")) for name in ("learning_rate", "clip_range")}
        sizes, policy, seen = sizes | NARROW, entry["policy"], SMALL_IMAGE
    envs = [drifts(seen, SPACES[family][1], library=library) for library in (vec_env, sb3.common.vec_env)]
    ours = PPO(policy, envs[0], variant="sb3", backend=backend, device="cpu", **sizes)
    peer = sb3.PPO(policy, envs[1], device="cpu", **sizes | theirs)
    peer.policy.load_state_dict(ours.policy.state_dict())
    learn_alike(ours, peer, 40)
    assert_alike(ours, peer, atol=5e-6)
    assert logged(ours)["train/learning_rate"] == pytest.approx(-5e-5 if family == "atari" else 3e-4)


@pytest.mark.parametrize(
    ("family", "n_steps", "epochs", "limit"), [("atari", 4, 1, {}), ("mujoco", 32, 3, dict(target_kl=0.001))]
)
def test_cleanrl(family, n_steps, epochs, limit):
    folder = oracles.cleanrl_scripts()
    teach = functools.partial(lesson, "cleanrl", family, 5 * n_steps, n_steps=n_steps, n_epochs=epochs, **limit)
    lessons = [teach(backend=backend) for backend in BACKENDS]
    learned = learned_by_cleanrl(lessons[0], folder, update_epochs=epochs, **limit)
    assert [each.gap_to(learned) for each in lessons] == pytest.approx([0, 0], abs=CLOSE)
    assert not limit or 2 < lessons[0].model._n_updates < 2 * epochs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("atari", dict(n_steps=3, batch_size=4, n_epochs=2, observation_space=SMALL_IMAGE, **NARROW)),
        ("mujoco", dict(n_steps=10, batch_size=8, n_epochs=3, dual_clip=1.001, clip_range=0.002)),
    ],
)
def test_tianshou(family, options):
    lessons = [lesson("tianshou", family, 5 * options["n_steps"], backend=backend, **options) for backend in BACKENDS]
    names = dict(n_epochs="repeat", dual_clip="dual_clip", clip_range="eps_clip")
    learned = learned_by_tianshou(lessons[0], **{names[name]: options[name] for name in names.keys() & options})
    assert [each.gap_to(learned) for each in lessons] == pytest.approx([0, 0], abs=CLOSE)
