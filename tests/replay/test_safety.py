"""A step gives what eager PyTorch would, whatever its Python reads or writes and whatever changes between calls."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import logging
import math
import operator
import os
import random
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from canter import replay

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
SCALE = 2.0
SETTINGS = {"scale": 2.0}


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


@dataclasses.dataclass
class Config:
    scale: float = 2.0

    @property
    def doubled(self):
        return 2 * self.scale


class Slotted:
    __slots__ = ("scale",)


class Net(nn.Module):
    class_scale = 2.0

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear, self.layers = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 4), nn.LeakyReLU(0.1)])
        self.named = nn.ModuleDict({"a": nn.Linear(4, 4)})
        self.register_buffer("mean", torch.ones(4))
        self.plain, self.array = torch.ones(4), np.ones(4, np.float32)
        self.scale, self.scales, self.table, self.mode = 2.0, [2.0, 3.0], {"a": 2.0}, Mode.ADD
        self.config, self.space, self.slotted = Config(), types.SimpleNamespace(scale=2.0), Slotted()
        self.configs, self.user_dict = [Config()], collections.UserDict(a=2.0)
        self.pending, self.window, self.names = [5.0], collections.deque([1.0], maxlen=2), {"a"}
        self.slotted.scale = 2.0
        self.activation, self.prior = torch.tanh, torch.distributions.Normal(torch.zeros(4), torch.ones(4))
        self.partial = functools.partial(torch.mul, other=2.0)

    def forward(self, x):
        return self.function(self, x)

    def scaled(self, x, factors=[2.0]):  # noqa: B006
        return x * factors[0]


def step_of(function, backend="auto"):
    torch.manual_seed(0)
    net = Net(function)
    return net, replay.Runtime(backend).step("forward", net)


def eagerly(net):
    with torch.no_grad():
        return net(torch.tensor(X)).numpy()


def assign(path, value):
    owner, _, name = path.rpartition(".")
    return lambda net, patch: patch.setattr(
        operator.attrgetter(owner)(net) if owner else net, name, value, raising=False
    )


def through_local(self, x):
    config = self.config
    return x * config.scale


def through_loop(self, x):
    for config in self.configs:
        x = x * config.scale
    return x


def through_layers(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


def through_helper(self, x):
    return x * scale_of(self)


def scale_of(net):
    return net.config.scale


def through_inner_function(self, x):
    def inner(y):
        return y * self.scale

    return sum(inner(x) for _ in range(2))


def through_reassigned_argument(self, x):
    self = self.config
    return x * self.scale


def through_import(self, x):
    import math

    return x * math.sqrt(self.scale)


def through_try(self, x):
    try:
        return x * self.later
    except AttributeError:
        return x


def through_try_on_a_local(self, x):
    config = self.config
    try:
        return x * config.later
    except AttributeError:
        return x


def through_local_containers(self, x):
    parts, named = [], {}
    parts.append(x * self.scale)
    named["x"] = x
    return torch.cat([*parts, named["x"]])


def through_fresh_object(self, x):
    config = Config()
    config.scale = self.scale
    return x * config.doubled


def make_closure():
    scale = 2.0

    def function(self, x):
        return x * scale

    return function


def set_cell(net, patch):
    patch.setattr(net.function.__closure__[0], "cell_contents", 5.0)


READS = {
    "attribute": (lambda self, x: x * self.scale, assign("scale", 5.0)),
    "class attribute": (lambda self, x: x * self.class_scale, lambda n, p: p.setattr(Net, "class_scale", 5.0)),
    "shadowed class attribute": (lambda self, x: x * self.class_scale, assign("class_scale", 5.0)),
    "class by name": (lambda self, x: x * Net.class_scale, lambda n, p: p.setattr(Net, "class_scale", 5.0)),
    "type of self": (lambda self, x: x * type(self).class_scale, lambda n, p: p.setattr(Net, "class_scale", 5.0)),
    "global": (lambda self, x: x * SCALE, lambda n, p: p.setitem(globals(), "SCALE", 5.0)),
    "global dict": (lambda self, x: x * SETTINGS["scale"], lambda n, p: p.setitem(SETTINGS, "scale", 5.0)),
    "closure": (make_closure(), set_cell),
    "list item": (lambda self, x: x * self.scales[0], lambda n, p: n.scales.__setitem__(0, 5.0)),
    "list length": (lambda self, x: x * len(self.scales), lambda n, p: n.scales.append(1.0)),
    "moved item": (lambda s, x: x * sum(s.scales) + len(s.pending), lambda n, p: n.scales.append(n.pending.pop())),
    "dict value": (lambda self, x: x * self.table.get("a"), lambda n, p: n.table.update(a=5.0)),
    "dict key": (lambda self, x: x * self.table.get("a", 7), lambda n, p: n.table.update(b=n.table.pop("a"))),
    "user dict": (lambda self, x: x * self.user_dict["a"], lambda n, p: n.user_dict.update(a=5.0)),
    "deque": (lambda self, x: x * sum(self.window), lambda n, p: n.window.append(3.0)),
    "set": (lambda self, x: x * ("b" in self.names), lambda n, p: n.names.add("b")),
    "enum": (lambda self, x: x + 2 if self.mode is Mode.ADD else x * 2, assign("mode", Mode.MULTIPLY)),
    "dataclass": (lambda self, x: x * self.config.scale, assign("config.scale", 5.0)),
    "replaced dataclass": (lambda self, x: x * self.config.scale, assign("config", Config(5.0))),
    "property": (lambda self, x: x * self.config.doubled, assign("config.scale", 5.0)),
    "namespace": (lambda self, x: x * self.space.scale, assign("space.scale", 5.0)),
    "slot": (lambda self, x: x * self.slotted.scale, assign("slotted.scale", 5.0)),
    "local variable": (through_local, assign("config.scale", 5.0)),
    "loop variable": (through_loop, lambda n, p: p.setattr(n.configs[0], "scale", 5.0)),
    "either of two": (lambda s, x: x * (s.config if s.training else s.space).scale, assign("config.scale", 5.0)),
    "helper": (through_helper, assign("config.scale", 5.0)),
    "replaced helper": (through_helper, lambda n, p: p.setitem(globals(), "scale_of", lambda net: 9.0)),
    "reloaded helper": (through_helper, lambda n, p: p.setattr(scale_of, "__code__", (lambda net: 9.0).__code__)),
    "inner function": (through_inner_function, assign("scale", 5.0)),
    "reassigned argument": (through_reassigned_argument, assign("config.scale", 5.0)),
    "local import": (through_import, assign("scale", 5.0)),
    "absent attribute": (through_try, assign("later", 5.0)),
    "absent from a local": (through_try_on_a_local, assign("config.later", 5.0)),
    "absent from a tensor": (lambda s, x: x * getattr(s.linear.weight, "gain", 1), assign("linear.weight.gain", 5.0)),
    "attribute of an enum": (lambda self, x: x * getattr(self.mode, "gain", 1), assign("mode.gain", 5.0)),
    "value of an enum": (lambda s, x: x * s.mode.value * len(s.mode.name), assign("mode", Mode.MULTIPLY)),
    "local containers": (through_local_containers, assign("scale", 5.0)),
    "fresh object": (through_fresh_object, assign("scale", 5.0)),
    "getattr": (lambda self, x: x * getattr(self, "later", 1.0), assign("later", 5.0)),
    "hasattr": (lambda self, x: x * hasattr(self, "later"), assign("later", 5.0)),
    "computed getattr": (
        lambda self, x: x * getattr(self.config, "sc" + self.mode.name[0].lower() + "le"),
        assign("config.scale", 5.0),
    ),
    "instance dict": (lambda self, x: x * self.config.__dict__["scale"], assign("config.scale", 5.0)),
    "default argument": (lambda self, x: self.scaled(x), lambda n, p: p.setattr(Net.scaled, "__defaults__", ([5.0],))),
    "method on the instance": (lambda self, x: self.scaled(x), assign("scaled", torch.sin)),
    "method on the class": (lambda self, x: self.scaled(x), lambda n, p: p.setattr(Net, "scaled", lambda s, x: -x)),
    "function attribute": (lambda self, x: self.activation(x), assign("activation", F.relu)),
    "partial": (lambda self, x: self.partial(x), lambda n, p: n.partial.keywords.update(other=5.0)),
    "array in place": (lambda self, x: x * torch.as_tensor(self.array), lambda n, p: n.array.fill(5)),
    "array arithmetic": (lambda self, x: x * float(np.sqrt(self.array.sum())), lambda n, p: n.array.fill(5)),
    "tensor in place": (lambda self, x: x * self.plain, lambda n, p: n.plain.fill_(5)),
    "replaced tensor": (lambda self, x: x * self.plain, assign("plain", torch.full((4,), 5.0))),
    "replaced buffer": (lambda self, x: x * self.mean, assign("mean", torch.full((4,), 5.0))),
    "replaced data": (lambda self, x: self.linear(x), assign("linear.weight.data", torch.eye(4))),
    "transposed data": (
        lambda self, x: self.linear(x),
        lambda n, p: setattr(n.linear.weight, "data", n.linear.weight.data.T),
    ),
    "shared memory": (lambda self, x: x * self.plain, lambda n, p: n.plain.share_memory_().fill_(5)),
    "replaced parameter": (lambda self, x: self.linear(x), assign("linear.bias", nn.Parameter(torch.ones(4)))),
    "removed bias": (lambda self, x: self.linear(x), assign("linear.bias", None)),
    "appended layer": (through_layers, lambda n, p: n.layers.append(nn.Tanh())),
    "layer option": (through_layers, lambda n, p: setattr(n.layers[1], "negative_slope", 0.9)),
    "module dict": (lambda self, x: self.named["a"](x), lambda n, p: n.named.update({"a": nn.Tanh()})),
    "layer's forward": (lambda self, x: self.linear(x), assign("linear.forward", torch.sin)),
    "layer class's forward": (
        lambda self, x: self.linear(x),
        lambda n, p: p.setattr(nn.Linear, "forward", lambda s, x: x),
    ),
    "layer's class": (through_layers, lambda n, p: setattr(n.layers[1], "__class__", nn.Tanh)),
    "pure hook": (lambda self, x: self.linear(x), lambda n, p: n.linear.register_forward_hook(lambda m, a, out: -out)),
    "parametrization": (
        lambda s, x: s.linear(x),
        lambda n, p: nn.utils.parametrize.register_parametrization(n.linear, "weight", nn.Tanh()),
    ),
    "training flag": (lambda self, x: x * (2 if self.training else 3), lambda n, p: n.eval()),
    "distribution": (lambda self, x: self.prior.log_prob(x), assign("prior.scale", torch.full((4,), 5.0))),
}


@pytest.mark.parametrize("name", READS)
def test_what_a_forward_reads_replays_and_a_change_to_it_takes_effect(name, monkeypatch):
    function, change = READS[name]
    net, step = step_of(function, "replay")
    before = eagerly(net)
    for _ in range(2):
        np.testing.assert_allclose(step(X), before, atol=1e-5)
    assert step.recordings == 1
    change(net, monkeypatch)
    after = eagerly(net)
    assert before.shape != after.shape or not np.allclose(before, after)
    np.testing.assert_allclose(step(X), after, atol=1e-5)


def counts(self, x):
    self.scale += 1
    return x * self.scale


def counts_through_local(self, x):
    config = self.config
    config.scale += 1
    return x * config.scale


def counts_globally(self, x):
    global SCALE
    SCALE += 1
    return x * SCALE


def counts_in_dict(self, x):
    self.table["a"] += 1
    return x * self.table["a"]


def counts_in_array(self, x):
    self.array[0] += 1
    return x * float(self.array[0])


def counts_on_class(self, x):
    Net.class_scale += 1
    return x * self.class_scale


def counts_by_setattr(self, x):
    setattr(self.config, "scale", self.config.scale + 1)  # noqa: B010
    return x * self.config.scale


def appends(self, x):
    self.scales.append(1.0)
    return x * len(self.scales)


def keeps_a_tensor(self, x):
    self.plain = self.plain + x[0]
    return x * self.plain


def swaps_data(self, x):
    self.mean.data = self.mean + 1
    return x * self.mean


def draws_from_an_iterator(self, x):
    return x * next(self.numbers)


def make_counting_closure():
    count = 0

    def function(self, x):
        nonlocal count
        count += 1
        return x * count

    return function


STATEFUL = [counts, counts_through_local, counts_globally, counts_in_dict, counts_in_array, counts_on_class]
STATEFUL += [counts_by_setattr, appends, keeps_a_tensor, swaps_data, draws_from_an_iterator, make_counting_closure]
IMPURE = {
    "item": lambda self, x: x * x.max().item(),
    "float": lambda self, x: x * float(x[0, 0]),
    "branch": lambda self, x: x + 1 if x.sum() > 0 else x,
    "tolist": lambda self, x: x * x.tolist()[0][0],
    "numpy": lambda self, x: torch.as_tensor(x.numpy() * 2),
    "asarray": lambda self, x: torch.as_tensor(np.asarray(x) * 2),
    "tensor of tensors": lambda self, x: torch.tensor([x[0, 0], x[1, 1]]),
    "legacy constructor": lambda self, x: torch.FloatTensor([x[0, 0], x[1, 1]]),
    "math": lambda self, x: x * math.exp(x[0, 0]),
    "text": lambda self, x: x * len(f"{x[0, 0]}"),
    "tensor as a bound": lambda self, x: x[: (x[0, 0] > 0).long() + 1],
    "mask": lambda self, x: x[x > 0],
    "nonzero": lambda self, x: x.nonzero(),
    "unique": lambda self, x: x.round().unique(),
    "equal": lambda self, x: x * torch.equal(x[0].sign(), torch.ones(4)),
    "python random": lambda self, x: x * random.random(),
    "numpy random": lambda self, x: x * np.random.rand(),
    "numpy generator": lambda self, x: x * self.rng.random(),
    "torch generator": lambda self, x: x * torch.rand(4, generator=self.generator),
    "seeding": lambda self, x: x * (torch.manual_seed(3) and torch.rand(4)),
    "environment": lambda self, x: x * len(os.getenv("CANTER_TEST_VALUE", "")),
    "row of a record array": lambda self, x: x * float(self.row["scale"]),
    "vars": lambda self, x: x * vars(self.config)["scale"],
    "attrgetter": lambda self, x: x * operator.attrgetter("scale")(self.config),
    "copy": lambda self, x: x * copy.copy(self.config).scale,
    "format": lambda self, x: x * float("{0.scale}".format(self.config)),  # noqa: UP030, UP032
    "repr": lambda self, x: x * len(repr(self.config)),
    "namespace repr": lambda self, x: x * len(repr(self.space)),
}


@pytest.mark.parametrize("function", [*STATEFUL, *IMPURE.values()], ids=[f.__name__ for f in STATEFUL] + [*IMPURE])
def test_a_forward_that_cannot_be_skipped_gives_eager_results_on_every_call(function, monkeypatch):
    def results(backend):
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        monkeypatch.setattr(Net, "class_scale", 2.0)
        net, step = step_of(function() if function is make_counting_closure else function, backend)
        net.numbers, net.rng, net.generator = iter(range(99)), np.random.default_rng(0), torch.Generator()
        records = np.zeros(1, [("scale", np.float32)])
        net.row = records[0]
        random.seed(0)
        np.random.seed(0)
        for call, sign in enumerate((1, -1, 3, -2, 0.5)):
            records["scale"] = call
            monkeypatch.setenv("CANTER_TEST_VALUE", "x" * call)
            net.space.scale = net.config.scale = net.config.scale * 10
            yield step(X * np.float32(sign) + np.float32(sign))

    for got, expected in zip(list(results("auto")), list(results("eager")), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def prints(self, x):
    print("seen")
    return x


def warns(self, x):
    warnings.warn("seen", stacklevel=1)
    return x


def logs(self, x):
    logging.getLogger("net").error("seen")
    return x


def test_printing_warning_and_logging_happen_once_for_each_call(capsys, caplog, recwarn):
    warnings.simplefilter("always")
    for function in (prints, warns, logs):
        step = step_of(function)[1]
        for _ in range(4):
            step(X)
    assert capsys.readouterr().out.count("seen") == len(recwarn) == len(caplog.records) == 4


def test_the_clock_is_read_on_every_call():
    step = step_of(lambda self, x: torch.tensor(time.perf_counter_ns()))[1]
    assert step(X) < step(X) < step(X)


@pytest.mark.parametrize("function", [counts, counts_in_dict, appends, prints, IMPURE["item"], IMPURE["numpy random"]])
def test_a_refusal_names_the_users_file_and_line_and_replay_raises_with_no_trace(function):
    step = step_of(function)[1]
    step(X)
    code = function.__code__
    lines = range(code.co_firstlineno, code.co_firstlineno + 2)
    assert any(f"test_safety.py:{line} " in step.runtime.pieces()["forward"].detail for line in lines)

    net, step = step_of(function, "replay")
    with pytest.raises(replay.ReplayError, match=r"forward cannot be replayed: .*test_safety.py:\d+"):
        step(X)
    assert (net.scale, net.table, net.scales) == (2.0, {"a": 2.0}, [2.0, 3.0])


def test_a_refused_recording_is_not_repeated_until_the_hook_is_removed():
    net, step = step_of(lambda self, x: self.linear(x))
    seen = []
    with net.linear.register_forward_hook(lambda module, args, out: seen.append(len(out))):
        for _ in range(5):
            step(X)
    assert (seen, step.recordings) == ([3] * 5, 1)
    step(X)
    assert step.runtime.pieces()["forward"].backend == "replay"


def test_a_global_hook_added_later_runs():
    step, seen = step_of(lambda self, x: self.linear(x))[1], []
    step(X)
    with contextlib.ExitStack() as stack:
        stack.callback(nn.modules.module.register_module_forward_hook(lambda *args: seen.append(1)).remove)
        step(X)
    assert len(seen) == 2


def fills_a_cache(self, x):
    if "ramp" not in self.table:
        self.table["ramp"] = torch.arange(4)
    return x * self.table["ramp"]


def updates_a_buffer(self, x):
    self.mean += x[0]
    return x * self.mean


def sets_a_flag(self, x):
    self.scale = 2.0
    return x


def test_a_cache_that_fills_on_the_first_call_replays_from_the_second():
    step = step_of(fills_a_cache)[1]
    for _ in range(3):
        np.testing.assert_allclose(step(X), X * np.arange(4))
    assert step.runtime.pieces()["forward"].backend == "replay"


def test_a_buffer_changed_in_place_is_changed_once_for_each_call():
    net, step = step_of(updates_a_buffer, "replay")
    for _ in range(3):
        step(X)
    np.testing.assert_allclose(net.mean, 1 + 3 * X[0], atol=1e-6)


def test_a_write_that_changed_nothing_when_recorded_still_happens_when_it_would():
    net, step = step_of(sets_a_flag)
    step(X)
    net.scale = 7.0
    step(X)
    assert net.scale == 2.0


def test_state_written_after_a_scan_is_written_once():
    def function(self, x):
        total = replay.scan(lambda carry, row: (carry + row, None), torch.zeros(4), x)[0]
        self.scale += 1
        self.table["a"] += 1
        return total

    net, step = step_of(function)
    np.testing.assert_allclose(step(X), X.sum(0), atol=1e-6)
    assert (net.scale, net.table["a"]) == (3.0, 3.0)


def test_an_attribute_that_the_forward_never_reads_may_change_freely():
    net, step = step_of(lambda self, x: self.linear(x) * self.scale, "replay")
    for call in range(20):
        net.counter, net.config.scale, net.scale = call, call, float("2.0")
        step(X)
    assert step.recordings == 1


def triple_gradient(parameter):
    parameter.grad.mul_(3)


class Doubling(torch.autograd.Function):
    factor = 2.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.shift = 1.0
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * Doubling.factor * ctx.saved_tensors[0] + ctx.shift


@pytest.mark.parametrize(
    "change",
    [
        lambda net, patch: patch.setattr(Doubling, "factor", 5.0),
        lambda net, patch: net.linear.weight.register_hook(lambda grad: -grad),
        lambda net, patch: net.linear.weight.register_hook(lambda grad: grad * grad.tolist()[0][0]),
        lambda net, patch: net.linear.weight.register_post_accumulate_grad_hook(triple_gradient),
        lambda net, patch: net.linear.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,)),
        lambda net, patch: net.linear.weight.requires_grad_(False),
    ],
)
def test_changes_to_the_backward_pass_take_effect(change, monkeypatch):
    def gradients(backend):
        net = step_of(lambda self, x: Doubling.apply(self.linear(x)).sum())[0]
        parameters = list(net.linear.parameters())
        step = replay.Runtime(backend).step("update", lambda x: replay.backward(net(x), parameters), grad=True)
        step(X)
        assert step.runtime.pieces()["update"].backend == ("eager" if backend == "eager" else "replay")
        with monkeypatch.context() as patch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            change(net, patch)
            step(X)
            step(2 * X)
        return [parameter.grad for parameter in parameters]

    torch.testing.assert_close(gradients("auto"), gradients("eager"))


def test_a_class_method_is_guarded_natively():
    class Scale:
        @classmethod
        def of(cls, x):
            return 2 * x

    step = replay.Runtime("replay").step("scale", lambda x: Scale.of(x))
    ones = np.ones(2, np.float32)
    assert step(ones).tolist() == step(ones).tolist() == [2, 2]
    assert not step.outcome.guards._fast.unprobed
    Scale.of = classmethod(lambda cls, x: 3 * x)
    assert step(ones).tolist() == [3, 3]
