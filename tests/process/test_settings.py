import contextlib
import functools

import pytest
import torch

from benchmarks.endurance import KINDS, ROUND, make_model, settings, weights
from tests.envs.troubles import POSIX

pytestmark = POSIX


@contextlib.contextmanager
def changed(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


CHOICES = {
    "threads": lambda: changed(torch.set_num_threads, 3, torch.get_num_threads()),
    "denormals": lambda: changed(torch.set_flush_denormal, True, False),
    "float64": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "none": contextlib.nullcontext,
}


@pytest.mark.parametrize(
    "kind, choice, backend",
    [
        *((kind, choice, "eager") for kind in KINDS for choice in ("float64", "no_grad", "inference_mode")),
        *((kind, choice, "auto") for kind in ("PPO", "DQN") for choice in CHOICES),
    ],
)
def test_a_model_trains_alike_under_the_users_settings_and_leaves_them(kind, choice, backend, tmp_path):
    usual, model = settings(), make_model(kind, backend=backend)
    with CHOICES[choice]():
        chosen = settings()
        assert (chosen == usual) == (choice == "none")
        found = weights(model.learn(ROUND))
        model.predict(model.env.reset())
        model.save(tmp_path / "model.zip")
        assert settings() == chosen
        with pytest.raises(ZeroDivisionError):
            model.learn(ROUND, lambda variables, _: 1 / (variables["self"].num_timesteps - 4))
        assert settings() == chosen
    torch.testing.assert_close(found, usual_weights(kind, backend))
    model.learn(36)


@functools.cache
def usual_weights(kind, backend):
    return weights(make_model(kind, backend=backend).learn(ROUND))


@pytest.mark.parametrize("kind", KINDS)
def test_making_a_model_under_another_default_dtype_says_what_to_do(kind):
    with CHOICES["float64"](), pytest.raises(RuntimeError, match=r"before calling torch\.set_default_dtype"):
        make_model(kind)


def test_a_model_that_is_made_in_inference_mode_predicts_and_says_why_it_cannot_train():
    with torch.inference_mode():
        model = make_model("PPO")
        assert model.predict(model.env.reset())[0].shape == (2,)
    with pytest.raises(RuntimeError, match="make or load it outside"):
        model.learn(ROUND)
