"""What happens to a run's folder: signals, other settings, other writers and damage."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from torch import nn

from canter import A2C, DQN, TD3
from canter.common.callbacks import EvalCallback
from canter.common.noise import NormalActionNoise
from canter.common.vec_env import VecNormalize
from canter.store.errors import ArchiveError
from canter.training.resume import FolderInUse, FolderLock, ResumeError, ResumeWarning, folder, newest_checkpoint, run
from tests.resume.runs import At, checkpoints, crashing, fingerprint, off_policy, ppo
from tests.training.twins import PUSH, drifts, small

STEPS = 112
SAMPLE = Path(__file__).with_name("checkpoint_format_1")


def sending(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def step_saved(path):
    return folder.read_head(newest_checkpoint(path)).head["step"]


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_at_the_end_of_the_iteration(number, error, tmp_path):
    expected, handler = fingerprint(ppo().learn(STEPS)), signal.getsignal(number)
    with pytest.raises(error) as raised:
        ppo().learn(STEPS, At(40, sending(number)), checkpoint_dir=tmp_path)
    assert raised.value.args == ((143,) if error is SystemExit else ())
    assert step_saved(tmp_path) == 48
    assert signal.getsignal(number) is handler
    assert fingerprint(ppo().learn(STEPS, checkpoint_dir=tmp_path)) == expected


def test_a_signal_reaches_a_run_without_callbacks(tmp_path):
    def make():
        return DQN("MlpPolicy", "CartPole-v1", buffer_size=500, seed=0)

    model = make()

    def interrupt():
        while model.num_timesteps < 1000:
            threading.Event().wait(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        model.learn(20_000, checkpoint_dir=tmp_path)
    assert 1000 <= step_saved(tmp_path) == model.num_timesteps < 20_000
    assert fingerprint(make().learn(20_000, checkpoint_dir=tmp_path)) == fingerprint(make().learn(20_000))


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    model = ppo()
    with pytest.raises(KeyboardInterrupt):
        model.learn(STEPS, At(40, sending(signal.SIGINT, signal.SIGINT)), checkpoint_dir=tmp_path)
    assert (model.num_timesteps, step_saved(tmp_path)) == (40, 0)


def test_a_slow_iteration_that_began_at_a_checkpoint_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "INTERVAL", 0.0)
    model = ppo()
    with pytest.raises(SystemExit):
        model.learn(STEPS, At(40, sending(signal.SIGTERM)), checkpoint_dir=tmp_path, checkpoint_every=16)
    assert (model.num_timesteps, step_saved(tmp_path)) == (40, 32)


def test_the_users_own_handler_runs_after_the_checkpoint(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(step_saved(tmp_path)))
    try:
        model = ppo().learn(STEPS, At(40, sending(signal.SIGTERM)), checkpoint_dir=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (seen, model.num_timesteps) == ([48], STEPS)


def test_checkpoints_are_taken_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "INTERVAL", 0.05)
    monkeypatch.setattr(run, "SHARE", 1e9)
    crashing(ppo(), STEPS, tmp_path, 60, [At(40, lambda: threading.Event().wait(0.06) or None)], every=None)
    assert step_saved(tmp_path) == 48


def test_checkpoint_every_reaches_a_run_without_callbacks(tmp_path):
    DQN("MlpPolicy", "CartPole-v1", buffer_size=500, seed=0).learn(1100, checkpoint_dir=tmp_path, checkpoint_every=5e2)
    assert [folder.read_head(path).head["step"] for path in checkpoints(tmp_path)] == [1000, 1100]


def test_it_works_in_another_thread(tmp_path):
    thread = threading.Thread(target=ppo().learn, args=(32,), kwargs=dict(checkpoint_dir=tmp_path))
    thread.start()
    thread.join()
    assert step_saved(tmp_path) == 32


def noisy(sigma):
    return off_policy(TD3, PUSH, action_noise=NormalActionNoise(0, sigma), learning_starts=999)


def pole(**options):
    return ppo(env=gym.make("CartPole-v1", **options), n_steps=16, backend="eager")


def clipped(most):
    return ppo(env=gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, most), n_steps=16, backend="eager")


OTHER_SETTINGS = {
    r"gamma was 0.99, and is now 0.9\b": (ppo, lambda: ppo(gamma=0.9)),
    "seed was 0, and is now 1": (ppo, lambda: ppo(seed=1)),
    "n_envs was 2, and is now 1": (ppo, lambda: ppo(env=drifts(n_envs=1))),
    "the algorithm was PPO, and is now A2C. Put": (ppo, lambda: small(A2C)),
    "learning_rate was 0.0003, and is now a schedule through 1, 0.9": (ppo, lambda: ppo(learning_rate=lambda p: p)),
    r"\['activation_fn'\] was not set, and is now ReLU": (ppo, lambda: ppo(policy_kwargs=dict(activation_fn=nn.ReLU))),
    "VecNormalize.clip_obs was 10, and is now 5": (
        lambda: ppo(env=VecNormalize(drifts())),
        lambda: ppo(env=VecNormalize(drifts(), clip_obs=5)),
    ),
    r"action_noise was .*sigma=0.1.*sigma=0.2": (lambda: noisy(0.1), lambda: noisy(0.2)),
    r"ClipReward\['max_reward'\] was 1, and is now 2": (lambda: clipped(1), lambda: clipped(2)),
    "the checksum of the weights that it starts from": (lambda: ppo().learn(16), lambda: ppo().learn(32)),
    "max_episode_steps was 500, and is now 9": (pole, lambda: pole(max_episode_steps=9)),
    "sutton_barto_reward'] was not set, and is now True": (pole, lambda: pole(sutton_barto_reward=True)),
}


@pytest.mark.parametrize("message", OTHER_SETTINGS)
def test_other_settings_are_named_and_change_nothing(message, tmp_path):
    first, second = OTHER_SETTINGS[message]
    crashing(first(), STEPS, tmp_path, 8)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.zip")}
    with pytest.raises(ResumeError, match=message):
        second().learn(STEPS, checkpoint_dir=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.zip")} == before


def test_the_length_and_the_built_in_callbacks_are_settings_too(tmp_path):
    crashing(ppo(), STEPS, tmp_path, 8, [EvalCallback(drifts(), eval_freq=100)])
    with pytest.raises(ResumeError, match="total_timesteps was 112, and is now 200"):
        ppo().learn(200, checkpoint_dir=tmp_path)
    with pytest.raises(ResumeError, match=r"EvalCallback\.eval_freq was 100, and is now 50"):
        ppo().learn(STEPS, EvalCallback(drifts(), eval_freq=50), checkpoint_dir=tmp_path)


def test_what_only_changes_rounding_or_printing_is_no_error(tmp_path, capsys):
    crashing(ppo(), STEPS, tmp_path, 40)
    with pytest.warns(ResumeWarning, match="backend was replay, and is now eager"):
        ppo(backend="eager", verbose=1).learn(112.0, checkpoint_dir=tmp_path)
    assert "Resuming from step 32" in capsys.readouterr().out


def test_bad_arguments_are_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="needs a checkpoint_dir"):
        ppo().learn(16, checkpoint_every=16)
    with pytest.raises(ValueError, match="checkpoint_every"):
        ppo().learn(16, checkpoint_dir=tmp_path, checkpoint_every=0)
    with pytest.raises(NotADirectoryError, match="is a file"):
        ppo().learn(16, checkpoint_dir=tmp_path / "file")


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path):
    program = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "lock"], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(FolderInUse, match="another process"):
            ppo().learn(16, checkpoint_dir=tmp_path)
        assert not checkpoints(tmp_path)
        other.kill()
    ppo().learn(16, checkpoint_dir=tmp_path)


def test_the_folder_is_held_while_the_model_learns(tmp_path):
    refusals = []

    def intrude():
        with pytest.raises(FolderInUse), FolderLock(tmp_path):
            pass
        refusals.append(True)

    thread = threading.Thread(target=intrude)
    ppo().learn(16, At(4, lambda: (thread.start(), thread.join())), checkpoint_dir=tmp_path)
    assert refusals


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": lambda path: flip(checkpoints(path)[-1]),
    "truncated": lambda path: os.truncate(checkpoints(path)[-1], 1000),
    "empty": lambda path: os.truncate(checkpoints(path)[-1], 0),
    "the buffer's newest file": lambda path: flip(max((path / "parts").glob("buffer*"), key=os.path.getmtime)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, tmp_path):
    expected = fingerprint(off_policy().learn(STEPS))
    crashing(off_policy(), STEPS, tmp_path, 70)
    DAMAGE[damage](tmp_path)
    with pytest.warns(ResumeWarning, match=r"falls back to checkpoint-000004\.zip, of step 48"):
        model = off_policy().learn(STEPS, checkpoint_dir=tmp_path)
    assert fingerprint(model) == expected
    assert len(checkpoints(tmp_path)) == 2


def test_a_run_with_no_whole_checkpoint_does_not_start_over(tmp_path):
    crashing(ppo(), STEPS, tmp_path, 70)
    for path in checkpoints(tmp_path):
        flip(path)
    with pytest.raises(ArchiveError, match=r"No checkpoint in .* is whole.*checkpoint-000005\.zip"):
        ppo().learn(STEPS, checkpoint_dir=tmp_path)


def test_a_newer_checkpoint_is_not_taken_for_a_damaged_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        crashing(ppo(), STEPS, tmp_path, 70, [At(50, lambda: patch.setattr(run, "VERSION", 2))])
    with pytest.raises(ArchiveError, match=r"checkpoint-000005\.zip.*newer canter"):
        ppo().learn(STEPS, checkpoint_dir=tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="there is no limit on a file's size")
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    import resource

    expected, usual = fingerprint(ppo().learn(STEPS)), resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = At(40, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1])))
    try:
        with pytest.raises(OSError, match=r"checkpoint-000004\.zip"):
            ppo().learn(STEPS, fill, checkpoint_dir=tmp_path, checkpoint_every=16)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert step_saved(tmp_path) == 32
    assert fingerprint(ppo().learn(STEPS, checkpoint_dir=tmp_path)) == expected


def sample_model():
    return DQN("MlpPolicy", "CartPole-v1", policy_kwargs=dict(net_arch=[4]), buffer_size=64, learning_starts=8, seed=0)


@pytest.mark.filterwarnings("ignore:.*last bits may differ")
def test_a_folder_in_format_1_is_gone_on_from(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    steps = []
    model = sample_model().learn(60, lambda found, _: steps.append(1) or True, checkpoint_dir=tmp_path / "run")
    assert len(steps) == 60 - 32
    assert np.allclose(
        model.policy.parameters_to_vector(), sample_model().learn(60).policy.parameters_to_vector(), atol=1e-5
    )
