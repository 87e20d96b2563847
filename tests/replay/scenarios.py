"""Random models, with the edits that a user might make between their updates. A scenario is plain data."""

import copy
import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from hypothesis import strategies as st
from torch import nn

import canter
from canter.common.noise import NormalActionNoise
from canter.common.torch_layers import BaseFeaturesExtractor
from canter.common.vec_env import DummyVecEnv, VecNormalize
from canter.envs.masks import option_counts
from canter.envs.spaces import get_flattened_obs_dim
from canter.ops.optimizers import RMSpropTFLike

ON_POLICY = ["PPO", "RecurrentPPO", "A2C", "MaskablePPO", "TRPO"]
Q_LEARNING = ["DQN", "QRDQN", "Rainbow"]
ACTOR_CRITIC = ["SAC", "TD3", "TQC", "CrossQ", "DDPG"]
ACTIVATIONS = ["Tanh", "ReLU", "ELU", "GELU", "SiLU", "LeakyReLU", "Mish", "Softplus", "Hardswish", "PReLU", "Sigmoid"]
MOMENTS = ["before", "step", "rollout end"]
# With a smaller `eps` these would turn the rounding error of a gradient that should be zero into a whole step.
OPTIMIZERS = {
    "Adam": (torch.optim.Adam, {"eps": 1e-3}),
    "SGD": (torch.optim.SGD, {}),
    "AdamW": (torch.optim.AdamW, {"eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    "Nesterov": (torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.01}),
    "RMSprop": (torch.optim.RMSprop, {"eps": 1e-2, "momentum": 0.5, "centered": True}),
    "RMSpropTFLike": (RMSpropTFLike, {"eps": 1e-3}),
    "Adagrad": (torch.optim.Adagrad, {"eps": 1e-3}),
}


def space_of(description):
    kind, *sizes = description
    if kind == "Box":
        return spaces.Box(-2, 2, tuple(sizes[1:]), sizes[0])
    if kind == "Image":
        return spaces.Box(0, 255, tuple(sizes), np.uint8)
    if kind == "Dict":
        return spaces.Dict({f"part{number}": space_of(part) for number, part in enumerate(sizes)})
    return spaces.MultiDiscrete(sizes) if kind == "MultiDiscrete" else getattr(spaces, kind)(*sizes)


class Wander(gym.Env):
    """What it shows never depends on the action, so rounding cannot send two runs down different paths."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = space_of(observations), space_of(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.left = self.np_random.integers(1, 9)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        luck = self.np_random.normal()
        reward = float(np.sin(luck + spaces.flatten(self.action_space, action)[0]))
        over = bool(self.left == 0)
        return self.observation_space.sample(), reward, over and luck > 0, over and luck <= 0, {}

    def action_masks(self):
        return np.concatenate([np.arange(n) != self.left % (n + 1) for n in option_counts(self.action_space)])


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Linear):
    def forward(self, x):
        value, gate = super().forward(x).chunk(2, 1)
        return value * gate.sigmoid()


class Attention(nn.Linear):
    def forward(self, x):
        tokens = super().forward(x).view(len(x), 3, -1)
        return ((tokens @ tokens.mT / 4).softmax(2) @ tokens).mean(1)


class Mixed(nn.Module):
    def forward(self, x):
        return torch.cat([x[:, 1:].sin(), x.amax(1, keepdim=True)], 1) + x.flip(1).cumsum(1) / x.shape[1]


BLOCKS = {
    "linear": lambda n: nn.Sequential(nn.Linear(n, n, bias=False), nn.Tanh()),
    "residual": lambda n: Residual(nn.Linear(n, n + 3), nn.GELU(), nn.Linear(n + 3, n)),
    "layer norm": nn.LayerNorm,
    "rms norm": lambda n: nn.RMSNorm(n, eps=1e-3),
    "dropout": lambda n: nn.Dropout(0.2),
    "gate": lambda n: Gate(n, 2 * n),
    "attention": lambda n: Attention(n, 3 * n),
    "mixed": lambda n: Mixed(),
    "conv1d": lambda n: nn.Sequential(nn.Unflatten(1, (1, n)), nn.Conv1d(1, 1, 3, padding=1), nn.Flatten()),
}
AFTER_CONVOLUTION = {
    "nothing": lambda n: nn.Identity(),
    "batch norm": nn.BatchNorm2d,
    "max pool": lambda n: nn.MaxPool2d(2, ceil_mode=True),
    "average pool": lambda n: nn.AvgPool2d(2, 1, 1),
    "group norm": lambda n: nn.GroupNorm(1, n),
    "residual": lambda n: Residual(nn.Conv2d(n, n, 3, padding=1), nn.SiLU()),
}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, width, blocks, convolutions):
        super().__init__(space, width)
        layers, size, self.gain = [], get_flattened_obs_dim(space), 1.0
        if convolutions:
            channels = space.shape[0]
            for filters, kernel, stride, after in convolutions:
                convolution = nn.Conv2d(channels, filters, kernel, stride, kernel // 2)
                layers, channels = [*layers, convolution, AFTER_CONVOLUTION[after](filters), nn.ELU()], filters
            size = nn.Sequential(*layers).eval()(torch.zeros(1, *space.shape)).numel()
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(size, width), *(BLOCKS[b](width) for b in blocks))

    def forward(self, observations):
        if isinstance(observations, dict):
            observations = torch.cat([part.flatten(1) for part in observations.values()], 1)
        return self.layers(observations) * self.gain


def one_of(*options):
    return st.sampled_from(options)


widths = one_of(8, 5, 17, 33, 3, 64, 70, 130)
counts = st.integers(2, 5)
flags = st.booleans()
vectors = st.tuples(st.just("Box"), one_of("float32", "float32", "float64"), one_of(3, 1, 8, 11, 27))
choices = st.tuples(st.just("Discrete"), counts)
several = st.tuples(st.just("MultiDiscrete"), counts, counts) | st.tuples(st.just("MultiBinary"), counts)
pushes = st.tuples(st.just("Box"), st.just("float32"), one_of(2, 1, 3, 9))
plain = st.one_of(vectors, choices, several, st.tuples(st.just("Box"), st.just("float32"), counts, counts))
images = st.tuples(st.just("Image"), one_of(3, 1, 4), st.integers(7, 13), st.integers(7, 13))
large_images = st.tuples(st.just("Image"), one_of(1, 3), one_of(36, 45), one_of(36, 41))
convolutions = st.tuples(one_of(4, 2, 9, 17), one_of(3, 1, 2, 4), one_of(1, 2), one_of(*AFTER_CONVOLUTION))


def _some(draw, **options):
    return {name: draw(values) for name, values in options.items() if draw(flags)}


def _on_policy(draw, name, network, is_box, may_mask):
    options = {"n_steps": draw(one_of(8, 5, 13, 32)), "normalize_advantage": draw(flags)}
    network |= _some(draw, share_features_extractor=flags, ortho_init=flags)
    if name != "A2C":
        options["batch_size"] = draw(one_of(8, 16, 7, 33))
    if name == "TRPO":
        return options | {"n_critic_updates": 2, "cg_max_steps": 3}
    options |= _some(draw, ent_coef=st.just(0.05), max_grad_norm=one_of(0.05, 100.0))
    if name != "A2C":
        options |= {"n_epochs": draw(one_of(1, 2))} | _some(draw, clip_range_vf=st.just(0.1), target_kl=st.just(0.01))
    if name == "RecurrentPPO":
        network |= {"lstm_hidden_size": draw(one_of(8, 5, 19)), "n_lstm_layers": draw(one_of(1, 2))}
        network |= _some(draw, enable_critic_lstm=flags)
    if may_mask and not is_box and name in ("PPO", "A2C"):
        options |= _some(draw, use_masking=flags)
    if is_box and draw(flags):
        options |= {"use_sde": True, "sde_sample_freq": draw(one_of(-1, 3))}
        network |= _some(draw, full_std=flags, use_expln=flags) | {"log_std_init": -1.0}
    return options


def _off_policy(draw, name, network, is_box, may_mask):
    options = {"batch_size": draw(one_of(8, 3, 17, 33, 64, 100)), "buffer_size": draw(one_of(200, 24))}
    options |= {"learning_starts": 3, "train_freq": 4, "gradient_steps": draw(one_of(1, 2))}
    options |= _some(draw, n_steps=one_of(1, 3), prioritized_replay=flags)
    if name in Q_LEARNING:
        options |= {"target_update_interval": 6, "tau": 0.5} | _some(draw, double_q=flags)
        network |= _some(draw, dueling=flags, noisy=flags)
        network |= {"n_quantiles": draw(one_of(5, 19))} if name == "QRDQN" else {}
        return options | (_some(draw, use_masking=flags) if may_mask else {})
    network |= _some(draw, n_critics=one_of(1, 2, 3), share_features_extractor=flags)
    network |= {"n_quantiles": draw(one_of(5, 19))} if name == "TQC" else {}
    network |= {"renorm_warmup_steps": 3} if name == "CrossQ" else {}
    options |= {} if name == "CrossQ" else {"tau": 0.2}
    if name in ("SAC", "TQC", "CrossQ"):
        options |= _some(draw, ent_coef=st.just(0.1), use_sde=st.just(is_box))
    return options


@st.composite
def scenarios(draw, algorithms=(*ON_POLICY, *Q_LEARNING, *ACTOR_CRITIC)):
    name = draw(st.sampled_from(algorithms))
    actions = choices if name in Q_LEARNING else pushes if name in ACTOR_CRITIC else choices | several
    actions = draw(actions | pushes if name in ON_POLICY and name != "MaskablePPO" else actions)
    richer = [] if name == "CrossQ" else [st.tuples(st.just("Dict"), plain, plain), images, large_images]
    observations = draw(st.one_of(vectors, plain, *richer))
    # Only Gymnasium's own environments let a run be sealed.
    classic = name != "MaskablePPO" and draw(st.integers(0, 5)) == 5
    env = ("Pendulum-v1" if actions[0] == "Box" else "CartPole-v1") if classic else (observations, actions)
    kind, is_large = "Box" if classic else observations[0], observations[0] == "Image" and observations[2] >= 36

    network = {"net_arch": draw(st.lists(widths, min_size=name in ACTOR_CRITIC, max_size=3))}
    network |= {"activation_fn": draw(one_of(*ACTIVATIONS)), "optimizer_class": draw(one_of(*OPTIMIZERS))}
    network |= _some(draw, layer_norm=flags)
    if kind == "Image" and is_large:
        network["features_extractor_kwargs"] = {"features_dim": draw(widths)}
    elif kind == "Image" or draw(flags):
        network["features_extractor_kwargs"] = {
            "width": draw(widths),
            "blocks": draw(st.lists(one_of(*BLOCKS), max_size=3)),
            "convolutions": draw(st.lists(convolutions, min_size=1, max_size=2)) if kind == "Image" else [],
        }
    memory = draw(one_of("Lstm", "Gru", "LnLstm")) if name == "RecurrentPPO" else ""
    options = (_on_policy if name in ON_POLICY else _off_policy)(draw, name, network, actions[0] == "Box", not classic)
    # Left to itself, Hypothesis takes the first edit far more often than the others.
    rng = random.Random(f"{draw(st.integers(0, 999))} {name} {env} {network}")
    edits = [
        [(edit, rng.choice(MOMENTS), rng.randrange(999)) for edit in rng.sample(list(EDITS), count)]
        for count in draw(st.lists(one_of(2, 1, 3), min_size=1, max_size=3))
    ]
    return {
        "algorithm": name,
        "policy": {"Dict": "MultiInput", "Image": "Cnn"}.get(kind, "Mlp") + memory + "Policy",
        "env": env,
        "n_envs": draw(one_of(2, 1, 3)),
        "normalize": kind == "Box" and draw(st.integers(0, 4)) == 4,
        "network": network,
        "options": options,
        "seed": draw(st.integers(0, 999)),
        "edits": edits,
    }


def make_env(scenario, n_envs):
    env = scenario["env"]
    env = DummyVecEnv([lambda: gym.make(env) if isinstance(env, str) else Wander(*env)] * n_envs)
    return VecNormalize(env) if scenario["normalize"] else env


def make_model(scenario, backend):
    network, options = copy.deepcopy((scenario["network"], scenario["options"]))
    network["activation_fn"] = getattr(nn, network["activation_fn"])
    network["optimizer_class"], network["optimizer_kwargs"] = copy.deepcopy(OPTIMIZERS[network["optimizer_class"]])
    if "blocks" in network.get("features_extractor_kwargs", ()):
        network["features_extractor_class"] = Extractor
    env = make_env(scenario, scenario["n_envs"])
    options |= {"learning_rate": 3e-3, "seed": scenario["seed"], "device": "cpu", "backend": backend}
    if scenario["algorithm"] in ("TD3", "DDPG"):
        options["action_noise"] = NormalActionNoise(
            np.zeros(env.action_space.shape), np.full(env.action_space.shape, 0.2)
        )
    model = getattr(canter, scenario["algorithm"])(scenario["policy"], env, policy_kwargs=network, **options)
    model.scenario, model.handles = scenario, []
    return model


# Edits. Each takes the model, and a generator for its choices.


def optimizer_owners(model):
    return [module for module in model.policy.modules() if vars(module).get("optimizer")]


def _optimizer(model, rng):
    return rng.choice(optimizer_owners(model)).optimizer


def _parameter(model, rng):
    return rng.choice([p for group in _optimizer(model, rng).param_groups for p in group["params"]])


def _layer(model, rng):
    return rng.choice([module for module in model.policy.modules() if type(module) is nn.Linear] or [model.policy])


def _holders(model, wanted):
    return [(m, name) for m in model.policy.modules() for name, child in m.named_children() if wanted(child)]


def _hand_over(model, old, new):
    for owner in optimizer_owners(model):
        for group in owner.optimizer.param_groups:
            group["params"] = [new if p is old else p for p in group["params"]]
        owner.optimizer.state.pop(old, None)


def hyperparameter(model, rng):
    values = {"learning_rate": lambda progress: 1e-3 + 5e-3 * progress, "gamma": 0.7, "gae_lambda": 0.5, "tau": 0.7}
    values |= {"vf_coef": 2.0, "clip_range": 0.02, "clip_range_vf": 0.03, "max_grad_norm": 0.02, "n_epochs": 3}
    values |= {"ent_coef": 0.3, "normalize_advantage": rng.random() < 0.5, "double_q": rng.random() < 0.5}
    values |= {"policy_delay": 1, "target_policy_noise": 0.5, "target_entropy": -0.3}
    for name in rng.sample([name for name in values if name in vars(model)], 2):
        setattr(model, name, values[name])


def batch_size(model, rng):
    if "batch_size" in vars(model):
        model.batch_size = rng.choice([4, 9, 21, 40])


def freeze(model, rng):
    parameter = _parameter(model, rng)
    parameter.requires_grad_(not parameter.requires_grad)


def edit_in_place(model, rng):
    _parameter(model, rng).data.mul_(0.8).add_(0.01)


def replace_data(model, rng):
    parameter = _parameter(model, rng)
    parameter.data = parameter.data * 0.9


def transpose_memory(model, rng):
    if (weight := getattr(_layer(model, rng), "weight", None)) is not None:
        weight.data = weight.data.t().contiguous().t()


def flatten_parameters(model, rng):
    """Afterwards they are all views of one tensor."""
    parameters = list(model.policy.parameters())
    vector = torch.cat([parameter.detach().flatten() for parameter in parameters])
    nn.utils.vector_to_parameters(vector * 0.95, parameters)


def replace_parameter(model, rng):
    layer = _layer(model, rng)
    if (old := getattr(layer, "weight", None)) is not None:
        layer.weight = nn.Parameter(old.detach() * 1.1, old.requires_grad)
        _hand_over(model, old, layer.weight)


def replace_layer(model, rng):
    for holder, name in _sample(rng, _holders(model, lambda child: type(child) is nn.Linear)):
        old = getattr(holder, name)
        setattr(holder, name, new := nn.Linear(old.in_features, old.out_features, old.bias is not None))
        for before, after in zip(old.parameters(), new.parameters()):
            _hand_over(model, before, after.requires_grad_(before.requires_grad))


def replace_activation(model, rng):
    for holder, name in _sample(rng, _holders(model, lambda child: type(child).__name__ in ACTIVATIONS[:9])):
        setattr(holder, name, rng.choice([nn.Softsign, nn.CELU, nn.Identity])())


def _sample(rng, options):
    return rng.sample(options, min(len(options), 1))


def attribute(model, rng):
    for module in model.policy.modules():
        for name, value in {"gain": 0.7, "p": 0.4, "negative_slope": 0.3, "eps": 0.01, "momentum": 0.4}.items():
            if type(vars(module).get(name)) is float:
                setattr(module, name, value * rng.uniform(0.5, 1))


def replace_optimizer(model, rng):
    owner, (kind, options) = rng.choice(optimizer_owners(model)), rng.choice(list(OPTIMIZERS.values()))
    parameters = [p for group in owner.optimizer.param_groups for p in group["params"]]
    groups = [
        {"params": part, "lr": rate} for part, rate in [(parameters[::2], 3e-3), (parameters[1::2], 1e-3)] if part
    ]
    owner.optimizer = kind(groups if rng.random() < 0.5 else parameters, lr=3e-3, **options)


def optimizer_setting(model, rng):
    group = rng.choice(_optimizer(model, rng).param_groups)
    values = {"weight_decay": 0.3, "betas": (0.5, 0.9), "alpha": 0.8, "eps": 0.02, "maximize": True}
    group.update(_sample(rng, [item for item in values.items() if item[0] in group]))


def optimizer_state(model, rng):
    optimizer = _optimizer(model, rng)
    if rng.random() < 0.5 and type(optimizer) is not torch.optim.Adagrad:
        optimizer.state.clear()
    else:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def zero_grad(model, rng):
    _optimizer(model, rng).zero_grad(set_to_none=rng.random() < 0.5)


def load_state_dict(model, rng):
    state = model.policy.state_dict()
    model.policy.load_state_dict({name: x * 0.9 if x.is_floating_point() else x for name, x in state.items()})


def pure_hook(model, rng):
    layer, factor = _layer(model, rng), rng.uniform(0.5, 0.9)
    if type(layer) is nn.Linear:
        hooks = [(layer.register_forward_hook, lambda module, args, out: out * factor)]
        hooks += [(layer.register_forward_pre_hook, lambda module, args: args[0] + factor)]
        hooks += [(layer.weight.register_hook, lambda grad: grad * factor)] * layer.weight.requires_grad
        register, hook = rng.choice(hooks)
        model.handles.append(register(hook))


def counting_hook(model, rng):
    """No program can stand for this one, and a call too many or too few shows in the results."""
    layer, calls = _layer(model, rng), []
    if type(layer) is nn.Linear:
        model.handles.append(layer.register_forward_hook(lambda _, args, out: calls.append(0) or out + len(calls) / 99))


def remove_hooks(model, rng):
    while model.handles:
        model.handles.pop().remove()


def set_env(model, rng):
    env = make_env(model.scenario, rng.choice([1, 2, 4]))
    env.seed(rng.randrange(99))
    model.set_env(env)


def edit_buffer(model, rng):
    is_on_policy = hasattr(model, "rollout_buffer")
    buffer, name = (model.rollout_buffer, "returns") if is_on_policy else (model.replay_buffer, "rewards")
    if rng.random() < 0.5:
        getattr(buffer, name)[...] += 0.5
    else:
        setattr(buffer, name, getattr(buffer, name) * 2)


EDITS = [hyperparameter, batch_size, freeze, edit_in_place, replace_data, transpose_memory, flatten_parameters]
EDITS += [replace_parameter, replace_layer, replace_activation, attribute, replace_optimizer, optimizer_setting]
EDITS += [optimizer_state, zero_grad, load_state_dict, pure_hook, counting_hook, remove_hooks, set_env, edit_buffer]
EDITS = {edit.__name__: edit for edit in EDITS}


def apply(model, edits, moment):
    for name, when, seed in edits:
        if moment == ("before" if name == "set_env" else when):
            EDITS[name](model, random.Random(seed))
