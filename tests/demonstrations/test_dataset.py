import numpy as np
import pytest
from gymnasium import spaces

from canter.common.buffers import ReplayBuffer
from canter.demonstrations import DemonstrationError, Demonstrations, Episode, as_demonstrations, to_replay_buffer
from canter.envs.brain_spec import BrainSpec, ObservationSpec
from canter.envs.structure import unstack
from canter.envs.translation import Translator
from tests.demonstrations.examples import DONE, SEEN, drawn, tiny

LINE, TORQUE = spaces.Box(-9, 9, (1,)), spaces.Box(0, 4, (1,))


def test_transitions_never_cross_an_ending():
    steps = tiny().transitions()
    assert (steps.observations.ravel().tolist(), steps.next_observations.ravel().tolist()) == ([0, 1, 7], [1, 2, 8])
    flags = [steps.terminations, steps.truncations, steps.episode_starts]
    assert np.array(flags, int).tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 1]]
    assert steps.next_action_masks.astype(int).tolist() == [[0, 1, 1], [1, 1, 1], [1, 1, 1]]
    assert tiny().returns.tolist() == [1.5, -1]
    assert tiny().select([1]).digest() != tiny().digest()


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(observations=[[0], [1]]), r"observations has shape \(2, 1\), and should have \(3, 1\)"),
        (dict(observations=[[0], [np.nan], [2]]), "observations has nan at step 1"),
        (dict(actions=[1, 3]), r"actions has 3 at step 1, which is outside Discrete\(3\)"),
        (dict(actions=[0.5, 1]), "actions has 0.5 at step 0"),
        (dict(rewards=[0, 1e300]), "rewards has 1e\\+300 at step 1"),
        (dict(action_masks=[[1, 1], [1, 1]]), "action_masks has shape"),
    ],
)
def test_a_bad_episode_is_named(change, message):
    good = tiny()
    with pytest.raises(DemonstrationError, match=f"episode 1 of mine, {message}"):
        episodes = [good.episodes[0], good.episodes[0]._replace(**change)]
        Demonstrations(good.observation_space, good.action_space, episodes, name="mine")


@pytest.mark.parametrize(
    "seen, done, message",
    [
        (spaces.Box(-9, 9, (2,)), TORQUE, r"its observations are Box\(-9.0, 9.0, \(1,\).*should be .*\(2,\)"),
        (spaces.Box(0, 255, (1,), np.uint8), TORQUE, "its observations are"),
        (spaces.Dict(x=LINE), TORQUE, r"it has observations, and observations\['x'\] should be there"),
        (LINE, spaces.Box(-1, 1, (1,)), r"its actions are Box\(0.0, 4.0"),
        (LINE, spaces.Discrete(5), "its actions are"),
    ],
)
def test_spaces_that_differ_are_refused(seen, done, message):
    with pytest.raises(DemonstrationError, match=message):
        as_demonstrations(drawn(LINE, TORQUE), seen, done)


def test_images_are_turned_for_a_model():
    demos = drawn(SEEN["camera"], spaces.Discrete(2))
    turned = demos.fitted(spaces.Box(0, 255, (4, 32, 36), np.uint8), spaces.Discrete(2))
    np.testing.assert_array_equal(turned.episodes[0].observations[:, 3], demos.episodes[0].observations[..., 3])
    with pytest.raises(DemonstrationError, match=r"Discrete\(2\), and should be Discrete\(3\)"):
        demos.fitted(SEEN["camera"], spaces.Discrete(3))


def test_a_brain_gets_what_a_live_adapter_would_give_it_and_back():
    demos, translator = drawn(), Translator(SEEN, DONE)
    brains = demos.fitted_to_brain(translator.spec)
    ours, theirs = brains.episodes[0], demos.episodes[0]
    for step, observation in enumerate(unstack(SEEN, theirs.observations, 4)):
        for found, live in zip(ours.observations, translator.sensors(observation, "it"), strict=True):
            np.testing.assert_array_equal(found[step], live)
    np.testing.assert_allclose(ours.actions[0], theirs.actions["push"] / 2 - 1, atol=1e-6)
    np.testing.assert_array_equal(ours.actions[1][:, 0], theirs.actions["gear"] + 1)
    back = brains.fitted(SEEN, DONE).episodes[0]
    np.testing.assert_equal(back.observations, theirs.observations)
    np.testing.assert_allclose(back.actions["push"], theirs.actions["push"], atol=1e-6)
    np.testing.assert_array_equal(back.actions["gear"], theirs.actions["gear"])


def test_what_cannot_cross_between_layouts_is_refused():
    free = Demonstrations(LINE, spaces.Box(-np.inf, np.inf, (1,)), [Episode([[0], [0]], [[3]], [0])])
    with pytest.raises(DemonstrationError, match="no bounds"):
        free.fitted_to_brain()
    with pytest.raises(DemonstrationError, match=r"\(1,\), float32\), and should be .*\(2,\)"):
        tiny().fitted_to_brain(BrainSpec((ObservationSpec((2,)),), 0, (3,)))
    with pytest.raises(DemonstrationError, match="not one-hot"):
        tiny().fitted_to_brain().fitted(spaces.Discrete(1), spaces.Discrete(3))
    board = drawn(spaces.Box(0, 255, (8, 8, 3), np.uint8), TORQUE).fitted_to_brain()
    with pytest.raises(DemonstrationError, match="order of its pixels"):
        board.fitted(spaces.Box(0, 255, (3, 8, 8), np.uint8), TORQUE)


def test_a_replay_buffer_gets_scaled_actions_and_timeouts():
    episodes = [Episode([[0], [1], [2]], [[0], [3]], [1, 2], True), Episode([[5], [6]], [[4]], [3])]
    demos = Demonstrations(LINE, TORQUE, episodes)
    buffer = to_replay_buffer(demos)
    columns = buffer.actions, buffer.next_observations, buffer.rewards, buffer.dones, buffer.timeouts
    assert [each.ravel().tolist() for each in columns] == [[-1, 0.5, 1], [1, 2, 6], [1, 2, 3], [0, 1, 1], [0, 0, 1]]
    with pytest.raises(DemonstrationError, match="room for 2"):
        to_replay_buffer(demos, ReplayBuffer(2, LINE, TORQUE))
    assert to_replay_buffer(tiny(), masked=True).action_masks[2, 0].tolist() == [True, False, True]
    assert to_replay_buffer(drawn()).size() == 6
