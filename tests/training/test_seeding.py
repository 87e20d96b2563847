import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from canter import A2C, PPO
from canter.common.utils import set_random_seed
from tests.training.twins import CHOICE, PUSH, drifts, logged, reloaded, small, weights

CASES = {
    "discrete": (CHOICE, {}),
    "box": (PUSH, {}),
    "gSDE": (PUSH, dict(use_sde=True, sde_sample_freq=3)),
    "other optimizer": (CHOICE, dict(policy_kwargs=dict(optimizer_class=torch.optim.NAdam))),
}


def trained(algorithm=PPO, case="discrete", callback=None, **options):
    space, own = CASES[case]
    return small(algorithm, drifts(action_space=space), **own | options).learn(80, callback).learn(80, callback)


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("case", CASES)
def test_back_ends_agree_and_a_seed_gives_the_same_bits(algorithm, case):
    model, eager = trained(algorithm, case), trained(algorithm, case, backend="eager")
    np.testing.assert_allclose(weights(model), weights(eager), atol=1e-5)
    assert logged(model) == pytest.approx(logged(eager), rel=1e-3, abs=1e-5)
    np.testing.assert_array_equal(weights(model), weights(trained(algorithm, case)))
    assert model.backend_report().pieces["update"].backend == "replay"


def test_back_ends_agree_when_gsde_updates_stop_early():
    options = dict(target_kl=1e-7, learning_rate=0.01)
    model, eager = (trained(PPO, "gSDE", backend=backend, **options) for backend in ("replay", "eager"))
    assert model._n_updates == eager._n_updates < 20
    np.testing.assert_allclose(weights(model), weights(eager), atol=1e-4)


@pytest.mark.parametrize(
    ("env", "options"), [("CartPole-v1", {}), ("Pendulum-v1", dict(use_sde=True, sde_sample_freq=3))]
)
def test_back_ends_agree_where_no_user_code_runs_and_guards_are_skipped(env, options):
    model, eager = (small(PPO, env, backend=backend, **options).learn(208) for backend in ("replay", "eager"))
    np.testing.assert_allclose(weights(model), weights(eager), atol=1e-5)
    assert [episode["l"] for episode in model.ep_info_buffer] == [episode["l"] for episode in eager.ep_info_buffer]


def test_the_back_end_can_change_in_mid_run():
    def switch(variables, _):
        variables["self"].backend = "eager" if variables["self"].num_timesteps % 50 < 25 else "replay"
        return True

    np.testing.assert_allclose(weights(trained(callback=switch)), weights(trained()), atol=1e-5)


def test_a_cold_cache_gives_the_bits_of_a_warm_one(tmp_path):
    trained()
    script = (
        "import hashlib; from tests.training.test_seeding import trained, weights;"
        "print(hashlib.sha256(weights(trained()).tobytes()).hexdigest())"
    )
    environment = os.environ | {"CANTER_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    root = Path(__file__).parents[2]
    cold = subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, capture_output=True, check=True)
    assert cold.stdout.decode().strip() == hashlib.sha256(weights(trained()).tobytes()).hexdigest()


def test_other_users_of_the_global_generators_change_nothing():
    def meddle(variables, _):
        np.random.random(), torch.rand(1), variables["self"].predict(variables["new_obs"])
        return True

    np.testing.assert_array_equal(weights(trained(callback=meddle)), weights(trained()))


def test_seeding_the_process_makes_an_unseeded_model_repeatable():
    def run(seed):
        set_random_seed(seed)
        env = drifts()
        env.seed(0)
        return weights(small(PPO, env, seed=None).learn(32))

    np.testing.assert_array_equal(run(1), run(1))
    assert not np.array_equal(run(1), run(2))


def test_a_loaded_model_repeats_itself_but_not_its_past():
    model = small(PPO, learning_rate=0).learn(16)
    first, second = (reloaded(model, env=drifts()).learn(16).rollout_buffer for _ in range(2))
    np.testing.assert_array_equal(first.actions, second.actions)
    assert not np.array_equal(first.observations, model.rollout_buffer.observations)
