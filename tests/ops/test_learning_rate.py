import pytest
import torch

from canter.ops.learning_rate import update_learning_rate


def optimizer_with(*rates, default=0.1):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates], lr=default)


def rates_at(optimizer, rate, nominal=0.1):
    update_learning_rate(optimizer, rate, nominal=nominal)
    return pytest.approx([float(group["lr"]) for group in optimizer.param_groups])


def test_a_single_group_takes_the_rate_whatever_it_had():
    optimizer = optimizer_with(0.7)
    assert rates_at(optimizer, 0.05) == [0.05]
    optimizer.param_groups[0]["lr"] = 3
    assert rates_at(optimizer, 0.1) == [0.1]
    assert optimizer.state_dict() == optimizer_with(0.1).state_dict()


def test_a_rate_that_is_a_tensor_stays_that_tensor():
    rate = torch.tensor(0.1)
    update_learning_rate(optimizer_with(rate, default=rate), 0.5)
    assert rate == 0.5


def test_ratios_last_through_a_rate_of_zero():
    optimizer = optimizer_with(0.01, 0.1, 0)
    assert rates_at(optimizer, 0.05) == [0.005, 0.05, 0]
    assert rates_at(optimizer, 0) == [0, 0, 0]
    assert rates_at(optimizer, 0.2) == [0.02, 0.2, 0]


def test_the_first_group_leads_when_none_has_the_schedules_rate():
    assert rates_at(optimizer_with(0.4, 0.8), 0.05) == [0.05, 0.1]


def test_an_edited_group_keeps_its_new_ratio():
    optimizer = optimizer_with(0.1, 0.1, 0)
    update_learning_rate(optimizer, 0.05, nominal=0.1)
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.param_groups[2]["lr"] = 0.005
    assert rates_at(optimizer, 0.02) == [0.01, 0.02, 0.002]


def test_a_group_edited_when_the_schedule_has_reached_zero_is_measured_against_its_start():
    optimizer = optimizer_with(0.1, 0)
    update_learning_rate(optimizer, 0, nominal=0.1)
    optimizer.param_groups[1]["lr"] = 0.01
    assert rates_at(optimizer, 0.1) == [0.1, 0.01]


@pytest.mark.parametrize("reached", [0.1, 0.05, 1e-9, 0])
@pytest.mark.parametrize("groups", [1, 2])
def test_an_added_group_is_measured_against_the_start_of_the_schedule(reached, groups):
    optimizer = optimizer_with(*[0.1] * groups)
    update_learning_rate(optimizer, reached, nominal=0.1)
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.01})
    optimizer.add_param_group({"params": [torch.zeros(1)]})
    assert rates_at(optimizer, 0.08) == [0.08] * groups + [0.008, 0.08]
