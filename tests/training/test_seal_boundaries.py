"""A checkpoint or a signal may end a seal between any two iterations. No bit of a run may depend on where."""

import json

import numpy as np
import pytest

from canter import A2C, DQN
from canter.common.env_util import make_vec_env
from canter.common.logger import configure
from canter.training import engine
from canter.training.sealed_run import SealedRun
from canter.training.updates import Updater
from tests.off_policy import small as off_policy
from tests.training import twins


@pytest.mark.parametrize("algorithm", [DQN, A2C])
def test_weights_and_logs_are_the_same_wherever_seals_end(algorithm, monkeypatch, tmp_path):
    def trained(steps_per_seal, callback=None):
        monkeypatch.setattr(engine, "STEPS_PER_SEAL", steps_per_seal)
        env, folder = make_vec_env("CartPole-v1", 1), tmp_path / str(steps_per_seal)
        model = (
            off_policy.small(DQN, env, train_freq=2, target_update_interval=7)
            if algorithm is DQN
            else twins.small(A2C, env)
        )
        model.set_logger(configure(str(folder), ["json"]))
        model.learn(400, callback, log_interval=2)
        rows = [json.loads(line) for line in (folder / "progress.json").read_text().splitlines()]
        in_order = [[item for item in row.items() if item[0] not in ("time/fps", "time/time_elapsed")] for row in rows]
        return twins.weights(model), in_order, list(model.logger.name_to_value.items())

    whole = trained(2048)
    assert len(whole[1]) > 4
    for steps_per_seal in (1, 13):
        np.testing.assert_equal(trained(steps_per_seal), whole)
    np.testing.assert_equal(trained(99, lambda *_: True), whole)


def test_a_sealed_run_returns_as_soon_as_its_seal_has_expired(monkeypatch):
    model, ends, step, iterate = off_policy.small(DQN, "CartPole-v1", train_freq=2), [], Updater.step, SealedRun.iterate

    def expiring(*arguments):
        if model.num_timesteps == 40:
            model._runtime.seal_expires = 0
        return step(*arguments)

    monkeypatch.setattr(Updater, "step", expiring)
    monkeypatch.setattr(
        SealedRun, "iterate", lambda *arguments: iterate(*arguments) or ends.append(model.num_timesteps)
    )
    model.learn(80)
    assert ends == [40, 80]
