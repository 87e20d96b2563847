import dataclasses

import pytest

from canter.experiment.ablating.plan import Common, make_plan, why_idle
from canter.experiment.settings import differences
from canter.experiment.training import make_model

SMALL = {"seed": 0, "n_steps": 64, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}, "backend": "eager"}


def common(steps=200, **held):
    return Common("ppo", steps, SMALL | held, {"max_episode_steps": 20}, (), False, 1)


@pytest.mark.parametrize(("start", "end"), [("sb3", "cleanrl"), ("cleanrl", "tianshou")])
def test_each_arm_changes_one_setting_and_together_they_reach_the_other_variant(start, end):
    plan = make_plan(common(), "Pendulum-v1", start, end, ())
    for arm in plan.arms:
        count = 2 if arm.change[::2] == ("norm_reward", "none") else 1  # two arguments of VecNormalize
        assert arm.remark.startswith("no effect") or len(differences(plan.start, arm.settings)) == count, arm.change
    reached = common().settings("Pendulum-v1", start, {arm.change.option: arm.change.new for arm in plan.arms})
    assert differences(reached, plan.end) == [f"variant was '{start}', and is now '{end}'"]


def test_what_is_held_is_not_changed():
    plan = make_plan(common(Value_Clip="max", normalize=False), "CartPole-v1", "sb3", "cleanrl", ())
    options = {arm.change.option for arm in plan.arms}
    assert "truncation" in options and not options & {"value_clip", "norm_reward", "norm_scope"}
    assert plan.start.options["value_clip"] == "max" and not plan.end.normalize


def test_an_option_held_under_the_name_of_its_wrappers_argument_stops_no_other():
    plan = make_plan(common(normalize={"norm_reward": False}), "CartPole-v1", "sb3", "cleanrl", ())
    trained = {arm.change.option for arm in plan.arms if arm.settings}
    assert {"truncation", "norm_obs_counts_final"} <= trained
    assert all(arm.change.option != "norm_reward" for arm in plan.arms)


def test_an_option_that_is_called_idle_changes_no_bit():
    def weights(settings):
        return make_model(settings).learn(settings.steps).policy.parameters_to_vector().tobytes()

    shared = common(128, batch_size=32)
    idle = {"kl_stop": "epoch", "kl_stop_factor": 1, "kl_estimator": "k2", "schedule_timing": "before_rollout"}
    idle |= {"clamp_progress": True, "update_count": "floor", "minibatch_remainder": "merge", "norm_scope": "per_env"}
    start = shared.settings("Pendulum-v1", "sb3", {})
    assert all(why_idle(option, start) for option in idle)
    assert weights(start) == weights(shared.settings("Pendulum-v1", "sb3", idle))
    assert weights(start) != weights(shared.settings("Pendulum-v1", "sb3", {"truncation": "terminal"}))

    options = start.options | {"target_kl": 0.01, "ent_coef": "lin_0.1", "batch_size": 48}
    assert not any(
        why_idle(option, dataclasses.replace(start, n_envs=2, steps=200, options=options)) for option in idle
    )


def test_what_has_no_meaning_alone_changes_with_the_networks_or_with_normalisation():
    shared = dataclasses.replace(common(), held={"seed": 0, "n_steps": 64, "backend": "eager"})
    only = ("networks", "policy_head_gain", "ratio", "normalize")
    arms = {arm.change.option: arm for arm in make_plan(shared, "Pendulum-v1", "sb3", "mlagents", only).arms}
    options = arms["networks"].settings.options
    assert (options["networks"], options["policy_head_gain"], options["action_bounds"]) == ("mlagents", None, "clip")
    assert "goes with networks" in arms["policy_head_gain"].remark and "one entry" in arms["ratio"].remark
    assert arms["normalize"].settings.normalize is False
    (arm,) = make_plan(shared, "Pendulum-v1", "mlagents", "cleanrl", ["normalize"]).arms
    assert arm.settings.normalize["norm_scope"] == "per_env"
