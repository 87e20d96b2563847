import pytest

import canter as library
from canter.common.noise import OrnsteinUhlenbeckActionNoise
from canter.common.off_policy_algorithm import OffPolicyAlgorithm
from canter.experiment.algorithms import ALGORITHMS, algorithm_class

SMALL = "--steps 40 --out run --set backend=eager --set learning_starts=20 --set batch_size=8 --set buffer_size=1e3"
SMALL += " --set policy_kwargs.net_arch=[8] --no-tuned --eval-every 0"


@pytest.mark.usefixtures("no_plotting")
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if issubclass(algorithm_class(name), OffPolicyAlgorithm)])
def test_each_algorithm_trains_and_is_evaluated(canter, name):
    env = "CartPole-v1" if name in ("dqn", "qrdqn", "rainbow") else "Pendulum-v1"
    assert canter(f"train {name} {env} {SMALL}").status == 0
    assert getattr(library, ALGORITHMS[name]).load("run/model.zip")._n_updates > 0
    assert canter("eval run --episodes 1").status == 0


@pytest.mark.usefixtures("no_plotting")
def test_noise_frequency_and_options_reach_the_model(canter):
    options = "--set action_noise=ou_0.3 --set train_freq=[1,episode] --set ent_coef=auto_0.5 --set gradient_steps=-1"
    assert canter(f"train sac Pendulum-v1 {SMALL} {options} --set policy_kwargs.layer_norm=true").status == 0
    model = library.SAC.load("run/model.zip")
    assert type(model.action_noise) is OrnsteinUhlenbeckActionNoise and model.action_noise._sigma.tolist() == [0.3]
    assert (model._n_updates, model.ent_coef, model.policy.layer_norm) == (200, "auto_0.5", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("td3 Pendulum-v1 --set action_noise=pink_1", "such as 0.1"),
        ("dqn CartPole-v1 --set train_freq=[1,day]", "train_freq cannot be"),
        ("dqn CartPole-v1 --set tau=2", "from 0 to 1"),
        ("sac Pendulum-v1 --set policy_kwargs.net_arch.vf=[8]", "Did you mean qf?"),
        ("sac CartPole-v1 --set action_noise=0.1", "action_noise is for Box"),
        ("dqn Pendulum-v1", "Discrete"),
    ],
)
def test_mistakes_get_one_line(canter, arguments, message):
    assert message in canter(f"train {arguments} --no-tuned").refusal
