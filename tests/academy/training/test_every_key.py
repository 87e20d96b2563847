"""Each trainer, with every key that a behavior can have, trains and resumes."""

import dataclasses

import numpy as np
import pytest

from canter.academy import Academy, Agent, AgentGroup, LearningBrain, learn
from canter.academy.settings import SettingsWarning, load_settings
from canter.academy.settings.behaviors import hyperparameter_names
from canter.demonstrations import Demonstrations, Episode
from tests.academy.training.mocks import column


class Puller(Agent):
    def collect_observations(self):
        self.add_vector_obs([self.academy.rope * (1 - 2 * self.team), self.academy.pulls / 4])
        self.set_action_mask(0, [0])

    def agent_action(self, vector_action, text_action):
        assert vector_action.discrete[0] != 0
        self.academy.rope += float(vector_action.continuous[0]) * (1 - 2 * self.team)


class TugOfWar(Academy):
    """Two against two, for four pulls."""

    def __init__(self):
        self.brain, self.sides = LearningBrain("Puller", 2, continuous=1, branches=[3]), [AgentGroup(), AgentGroup()]
        super().__init__(Puller(self.brain, team=team, group=self.sides[team]) for team in (0, 0, 1, 1))

    def academy_reset(self):
        self.rope, self.pulls = 0.0, 0

    def academy_step(self):
        self.pulls += 1
        if self.pulls == 4:
            for side, sign in zip(self.sides, (1, -1)):
                side.add_reward(sign * float(np.sign(self.rope)))
                side.done()
            self.academy_reset()


ON_POLICY = {"batch_size": 16, "buffer_size": 32, "learning_rate": 1e-3, "beta": 0.01, "epsilon": 0.3, "lambd": 0.9}
ON_POLICY |= {"num_epoch": 1, "learning_rate_schedule": "constant"}
ON_POLICY |= {"beta_schedule": "linear", "epsilon_schedule": "constant"}
OFF_POLICY = {"batch_size": 16, "buffer_size": 64, "learning_rate": 1e-3, "learning_rate_schedule": "linear"}
OFF_POLICY |= {"buffer_init_steps": 16, "tau": 0.01, "steps_per_update": 16, "init_entcoef": 0.5}
OFF_POLICY |= {"save_replay_buffer": True, "reward_signal_steps_per_update": 24}
HYPERPARAMETERS = {"ppo": ON_POLICY | {"shared_critic": True}, "poca": ON_POLICY, "sac": OFF_POLICY}
TAGS = [
    *("Losses/Policy Loss", "Losses/Curiosity Forward Loss", "Losses/RND Loss", "Losses/GAIL Loss"),
    *("Losses/Pretraining Loss", "Environment/Group Cumulative Reward", "Self-play/ELO"),
    *(f"Policy/{signal} Reward" for signal in ("Extrinsic", "Curiosity", "Gail", "Rnd")),
]


def behavior(trainer, demo_path):
    network = {"normalize": True, "hidden_units": 8, "num_layers": 1, "vis_encode_type": "simple"}
    network |= {"goal_conditioning_type": "none", "deterministic": False}
    signal = {"gamma": 0.9, "strength": 0.1, "learning_rate": 1e-3, "network_settings": network}
    return {
        "trainer_type": trainer,
        "hyperparameters": HYPERPARAMETERS[trainer],
        "network_settings": network | {"memory": {"sequence_length": 4, "memory_size": 4}},
        "reward_signals": {
            "extrinsic": {"gamma": 0.95, "strength": 2},
            "curiosity": signal,
            "rnd": signal,
            "gail": signal | {"demo_path": demo_path, "use_actions": True, "use_vail": True},
        },
        "behavioral_cloning": {"demo_path": demo_path, "strength": 0.5, "steps": 1000}
        | {"samples_per_update": 16, "batch_size": 8, "num_epoch": 1},
        "self_play": {"save_steps": 24, "team_change": 32, "swap_steps": 12, "window": 2}
        | {"play_against_latest_model_ratio": 0.1, "initial_elo": 500},
        **{"max_steps": 96, "time_horizon": 8, "summary_freq": 96, "step_unit": "agent_steps", "threaded": True},
        **{"checkpoint_interval": 96, "keep_checkpoints": 1, "even_checkpoints": False, "init_path": None},
        **{"target_reward": 10, "target_episodes": 5},
    }


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("trainer", HYPERPARAMETERS)
def test_every_key_at_once(tmp_path, monkeypatch, trainer):
    monkeypatch.setenv("CANTER_BACKEND", "eager")
    spec, actions = TugOfWar().specs["Puller"], (np.full((4, 1), 0.5), np.ones((4, 1), int))
    episodes = [Episode(np.zeros((5, 2)), actions, np.zeros(4), terminated=True)] * 5
    Demonstrations(spec.observation_space, spec.action_space, episodes).save(demo := str(tmp_path / "pull.demo"))
    written = behavior(trainer, demo)
    resolved = load_settings({"behaviors": {"Puller": written}}).behavior("Puller")
    for block in ("network_settings", "behavioral_cloning", "self_play", None):
        fields = dataclasses.fields(getattr(resolved, block) if block else resolved)
        assert {field.name for field in fields} == set(written[block] if block else written)
    assert set(hyperparameter_names(trainer)) == set(written["hyperparameters"])

    first = learn({"behaviors": {"Puller": written}}, TugOfWar(), seed=0, results_dir=tmp_path, verbose=0)
    with pytest.warns(SettingsWarning, match="max_steps"):
        longer = {"behaviors": {"Puller": written | {"max_steps": 192}}}
        brain = learn(longer, TugOfWar(), resume=True, results_dir=tmp_path, verbose=0).brains["Puller"]
    logged = {tag: column(first.folder / "Puller", tag) for tag in TAGS}
    assert [tag for tag, values in logged.items() if len(values) != 2 or not np.isfinite(values).all()] == []
    assert brain.steps == brain.model.num_timesteps == 192 and brain.onnx_file.exists()
    assert 500 != brain.elo != first.brains["Puller"].elo
