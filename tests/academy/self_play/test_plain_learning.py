"""`SelfPlayVecEnv` and `SelfPlayCallback`."""

import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import ARS, DQN, PPO, MaskablePPO, RecurrentPPO
from canter.academy import SelfPlayCallback, SelfPlayVecEnv
from canter.common.callbacks import BaseCallback
from canter.common.vec_env import VecFrameStack, VecMonitor, VecNormalize
from canter.demonstrations import as_demonstrations, record
from canter.experiment.errors import RunError
from canter.store.state import ResumeWarning
from canter.training.resume import ResumeError

tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe").raw_env


class Auction:
    """Parallel, for two rounds. The higher bid of the second wins."""

    possible_agents = ("bidder_0", "bidder_1")

    def __init__(self, truncates=False):
        self.truncates = truncates

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None):
        self.agents, self.round = list(self.possible_agents), 0
        return self.seen(), {}

    def seen(self):
        return {agent: np.array([seat, self.round], "f4") for seat, agent in enumerate(self.possible_agents)}

    def step(self, actions):
        self.round += 1
        lead = float(np.sign(actions["bidder_0"] - actions["bidder_1"])) * (is_over := self.round == 2)
        ends = dict.fromkeys(self.agents, is_over), dict.fromkeys(self.agents, False)
        return self.seen(), {"bidder_0": lead, "bidder_1": -lead}, *ends[:: -1 if self.truncates else 1], {}

    def close(self):
        pass


class Watch(BaseCallback):
    _not_state = (*BaseCallback._not_state, "look")

    def __init__(self, look):
        super().__init__()
        self.look = look

    def _on_step(self):
        self.look(self.n_calls)
        return True


def small(algorithm, env, policy="MlpPolicy", **options):
    usual = {"n_steps": 8, "batch_size": 16, "n_epochs": 1, "learning_rate": 0.01, "backend": "eager", "seed": 0}
    return algorithm(policy, env, policy_kwargs={"net_arch": [8]} | options.pop("network", {}), **usual | options)


def test_a_step_is_a_move_and_the_reply_and_the_seats_alternate():
    env, random, endings = SelfPlayVecEnv(tictactoe, 2, opponent="random"), np.random.default_rng(0), [[], []]
    env.seed(0)
    assert env.action_space == spaces.Discrete(9) and env.reset().sum(1).tolist() == [0, 1]
    for _ in range(40):
        _, rewards, dones, infos = env.step([random.choice(np.flatnonzero(mask)) for mask in env.action_masks()])
        assert not rewards[~dones].any()
        for slot in np.flatnonzero(dones):
            own, others = infos[slot]["terminal_observation"].reshape(3, 3, 2).transpose(2, 0, 1)
            lines = [max(*own.sum(0), *own.sum(1), own.trace(), own[::-1].trace()) == 3 for own in (own, others)]
            assert rewards[slot] == int(lines[0]) - int(lines[1])
            endings[slot].append(infos[slot]["seat"])
    assert (endings[0][:6], endings[1][:6]) == ([0, 1] * 3, [1, 0] * 3)


def test_the_games_own_observations_and_actions_are_translated():
    env, game = SelfPlayVecEnv(tictactoe, opponent="random"), tictactoe()
    game.reset()
    game.step(env.game_action(np.int64(4)))
    observation, mask = env.translate(game.last()[0])
    assert (np.flatnonzero(observation).tolist(), np.flatnonzero(~mask).tolist()) == ([9], [4])


def test_a_game_that_is_cut_short_is_bootstrapped_and_not_rated():
    env = SelfPlayVecEnv(lambda: Auction(truncates=True), opponent="random")
    env.reset()
    env.step([0])
    assert env.step([0])[3][0]["TimeLimit.truncated"] and env.results == []


def test_the_model_outbids_its_past_selves_and_gains_their_points():
    callback = SelfPlayCallback(save_steps=10_000, swap_steps=8, play_against_latest_model_ratio=0)
    model = small(PPO, VecMonitor(SelfPlayVecEnv(Auction, 4)), learning_rate=0.05).learn(640, callback)
    assert model.predict(np.array([[0, 1], [1, 1]], "f4"), deterministic=True)[0].tolist() == [2, 2]
    assert callback.elo > 1230 and callback.elo + callback.pool.window[0].rating == pytest.approx(2400)
    assert model.logger.name_to_value.get("self_play/elo", callback.elo) == callback.elo


def test_an_opponent_has_the_normaliser_of_its_time_and_its_weights_are_copied_in_place():
    env = VecNormalize(games := SelfPlayVecEnv(Auction, 2))
    callback, seen = SelfPlayCallback(save_steps=8, swap_steps=2, window=1, play_against_latest_model_ratio=0), []
    model = small(PPO, env)

    def look(step):
        ghost = games.lender()
        pairs = zip(ghost.policy.parameters(), model.policy.parameters())
        is_current = np.array_equal(ghost.normalizer.obs_rms.var, env.obs_rms.var)
        seen.append((is_current, all(torch.equal(*pair) for pair in pairs), ghost.policy.action_net.weight.data_ptr()))

    model.learn(32, [callback, Watch(look)])
    normalisers, networks, addresses = zip(*seen)
    assert normalisers == (False, False, False, True) * 4
    assert networks == (True,) * 8 + (False,) * 3 + (True,) * 5 and len(set(addresses)) == 1


KINDS = {
    "masks": lambda: small(MaskablePPO, VecNormalize(SelfPlayVecEnv(tictactoe, 2))),
    "memory": lambda: small(RecurrentPPO, SelfPlayVecEnv(Auction, 2), "MlpLstmPolicy", network={"lstm_hidden_size": 4}),
    "replay buffer": lambda: DQN("MlpPolicy", SelfPlayVecEnv(Auction, 2), learning_starts=8, backend="eager", seed=0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_same_run(tmp_path, kind):
    def run(folder, fail_at=None):
        def look(step):
            if step == fail_at:
                raise OSError("power cut")

        model, callback = KINDS[kind](), SelfPlayCallback(save_steps=10, swap_steps=5, window=3)
        model.learn(80, [callback, Watch(look)], checkpoint_dir=folder, checkpoint_every=folder and 16)
        return (
            [each.rating for each in callback.pool.window],
            callback.elo,
            model.policy.parameters_to_vector().tolist(),
        )

    whole = run(None)
    with pytest.raises(OSError, match="power cut"):
        run(tmp_path, 27)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        assert run(tmp_path) == whole and whole[1] != 1200


def test_games_that_cannot_be_copied_start_again_with_a_warning(tmp_path):
    def run(steps):
        def make():
            game = Auction()
            game.engine = iter(range(9))
            return game

        def look(step):
            if step == steps:
                raise OSError("power cut")

        model = small(PPO, SelfPlayVecEnv(make, 2))
        return model.learn(48, [SelfPlayCallback(), Watch(look)], checkpoint_dir=tmp_path, checkpoint_every=16)

    with pytest.raises(OSError, match="power cut"):
        run(12)
    with pytest.warns(ResumeWarning, match="range_iterator.*cut short"):
        assert run(None).num_timesteps == 48


def test_what_cannot_work_is_refused():
    for env, callback, message in [
        (SelfPlayVecEnv(Auction, 2), None, "Nobody has the other seats"),
        (SelfPlayVecEnv(Auction, 2, opponent="random"), SelfPlayCallback(), "was given an opponent"),
        (VecFrameStack(SelfPlayVecEnv(Auction, 2), 2), SelfPlayCallback(), "through the VecFrameStack"),
        (SelfPlayVecEnv(tictactoe, 2), SelfPlayCallback(), "such as MaskablePPO"),
        ("CartPole-v1", SelfPlayCallback(), "needs a SelfPlayVecEnv"),
    ]:
        with pytest.raises(RunError, match=message):
            small(PPO, env, batch_size=8).learn(16, callback)
    with pytest.raises(RunError, match="whole trials"):
        ARS("LinearPolicy", SelfPlayVecEnv(Auction), backend="eager").learn(8, SelfPlayCallback())
    with pytest.raises(RunError, match="window"):
        SelfPlayCallback(window=0)
    with pytest.raises(RunError, match="function that makes a game"):
        SelfPlayVecEnv(Auction())
    with pytest.raises(RunError, match="opponent has the spaces"):
        SelfPlayVecEnv(Auction, opponent=small(PPO, "CartPole-v1", batch_size=8))


def test_other_settings_cannot_resume_a_run(tmp_path):
    small(PPO, SelfPlayVecEnv(Auction, 2)).learn(16, SelfPlayCallback(), checkpoint_dir=tmp_path)
    with pytest.raises(ResumeError, match=r"SelfPlayCallback\.window"):
        small(PPO, SelfPlayVecEnv(Auction, 2)).learn(16, SelfPlayCallback(window=3), checkpoint_dir=tmp_path)


def test_a_model_is_a_fixed_opponent():
    model = small(PPO, SelfPlayVecEnv(Auction, 2))
    model.policy.action_net.bias.data[2] = 50
    env = SelfPlayVecEnv(Auction, 2, opponent=model)
    env.reset()
    assert [env.step([1, 2])[1].tolist() for _ in range(4)] == [[0, 0], [-1, 0]] * 2


def test_a_loaded_opponent_sees_through_the_statistics_that_it_carries(tmp_path, monkeypatch):
    scaled = VecNormalize(SelfPlayVecEnv(Auction, 2))
    scaled.obs_rms.mean[:] = 3
    small(PPO, scaled).save(tmp_path / "past")
    past, seen = PPO.load(tmp_path / "past"), []
    monkeypatch.setattr(past.policy, "predict", lambda obs: (seen.append(obs) or [0], None))
    env = SelfPlayVecEnv(Auction, opponent=past)
    env.reset()
    env.step([0])
    np.testing.assert_allclose(seen, [[[1 - 3, 0 - 3]]], 1e-5)


def test_games_are_recorded_for_cloning(tmp_path):
    env = SelfPlayVecEnv(Auction, opponent="random")
    (shown := record(lambda obs: 1 + obs[1], env, 2)).save(tmp_path / "bids.demo")
    for source in (shown, tmp_path / "bids.demo"):
        steps = as_demonstrations(source, env.observation_space, env.action_space).transitions()
        assert steps.actions.tolist() == [1, 2, 1, 2]
