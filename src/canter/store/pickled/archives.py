"""Stable-Baselines3's files, each presented with the keys and values that canter's file of that kind has."""

import base64
import contextlib
import functools
import io
import re
import sys
import warnings
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from canter.ops.schedules import ConstantSchedule
from canter.store.archive import Archive, read_json
from canter.store.decode import checked
from canter.store.errors import ArchiveError, UntrustedError, reporting
from canter.store.limits import Allowance
from canter.store.pickled import models
from canter.store.pickled.arrays import parse_torch_file
from canter.store.pickled.functions import Version, read_function
from canter.store.pickled.models import PICKLED, STATISTICS_APART
from canter.store.pickled.names import look_up, name_of_class, own_name
from canter.store.pickled.parse import Call, fields, parse
from canter.store.pickled.values import Builder
from canter.store.zips import Members

_VARIABLES = ("pytorch_variables.pth", "tensors.pth")
_BESIDE_ATTRIBUTES = (":algorithm", ":system", ":parameters", ":variables", ":requires_grad", STATISTICS_APART)
_LONGEST_NOTE = 1 << 16


def parse_entry(entry: Any, allowance: Allowance) -> Any:
    """The tree of a value that `data_to_json` pickled, or None if it is plain JSON."""
    if isinstance(entry, dict) and PICKLED in entry:
        return parse(io.BytesIO(base64.b64decode(entry[PICKLED])), allowance)
    return None


def read_entry(key: str, entry: Any, allowance: Allowance, **options: Any) -> Any:
    """One value of `data_to_json`'s. The options are `Builder`'s."""
    if (node := parse_entry(entry, allowance)) is None:
        return entry
    builder = Builder(allowance, **options)
    is_schedule = key in models.SCHEDULES or key.endswith("_schedule")
    if not is_schedule and (function := read_function(node)):
        is_schedule = "progress_remaining" in function.code[-9 if len(function.code) == 18 else -7][:1]
    return (builder.schedule if is_schedule else builder.build)(node, (key,))


class PeerModel(Archive):
    """A zip of JSON with pickles in it, and of one torch file for each state dict.

    :ivar release: of Stable-Baselines3.
    """

    is_foreign = True
    kind = "model"

    def __init__(self, members: Members, size: int, name: str, trust: bool) -> None:
        self.name, self.size, self.trust, self._members, self._allowance = name, size, trust, members, Allowance(size)
        self._data: dict[str, Any] = {}
        if "data" in members.sizes:
            with members.open("data") as stream:
                data = read_json(stream, members.sizes["data"])
            self._data = {models.RENAMED.get(key, key): entry for key, entry in data.items() if key[:1] != ":"}
        version = self._note("_stable_baselines3_version")
        self.release = tuple(map(int, re.findall(r"\d{1,4}", version)[:2])) or (1, 0)
        lines = (line.lstrip("- ").partition(": ") for line in self._note("system_info.txt").splitlines())
        self._system = {name: value for name, _, value in lines if value} or {"Stable-Baselines3": version}
        python = re.match(r"3\.(\d{1,3})", self._system.get("Python", ""))
        self._python: Version | None = (3, int(python[1])) if python else None
        if models.is_maskable(self._data):
            self._data.setdefault("use_masking", True)
        kept = [key for key in self._data if not models.is_dropped(key, self._data, self._lineage)]
        self.names = dict.fromkeys([*kept, *_BESIDE_ATTRIBUTES])

    def verify(self) -> None:
        with reporting(self.name):
            for name in self._members.sizes:
                self._members.verify(name)

    def _note(self, member: str) -> str:
        if member not in self._members.sizes:
            return ""
        with self._members.open(member) as stream:
            return stream.read(_LONGEST_NOTE).decode(errors="replace")

    def _torch_file(self, member: str) -> dict[str, Any]:
        root, storages = parse_torch_file(io.BytesIO(self._members.read(member)), self._allowance)
        return checked(Builder(self._allowance, storages, trust=self.trust).build(root, (member,)), dict)

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        members = [name for name in self._members.sizes if name.endswith(".pth") and name not in _VARIABLES]
        members.sort(key=lambda name: (name != "policy.pth", name))
        return {name.removesuffix(".pth"): self._torch_file(name) for name in members}

    def _lineage(self) -> list[str]:
        return models.lineage(self._data, self._parameters.get("policy", ()))

    def _shows_statistics(self) -> bool:
        """Whether there are signs of a VecNormalize, which the file does not mention."""
        if self._data.get("_last_original_obs") is None:
            return False
        if "train_freq" not in self._data:  # only off-policy models set it without one
            return True
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # the caller may replace these
            names = "observation_space", "_last_original_obs", "_last_obs"
            return models.seems_scaled(*(read_entry(name, self._data[name], self._allowance) for name in names))
        return False

    def _decode(self, key: str, custom_objects: Mapping[str, Any], expected: Mapping[str, type]) -> Any:
        match key:
            case ":algorithm":
                return self._lineage()
            case models.STATISTICS_APART:
                return self._shows_statistics()
            case ":system":
                return self._system
            case ":parameters":
                return self._parameters
            case ":variables":
                files = [self._torch_file(name) for name in _VARIABLES if name in self._members.sizes]
                variables = {name: value for file in files for name, value in file.items() if value is not None}
                repeated = "weights" if "n_delta" in self._data else "ent_coef_tensor"  # ARS's policy, or `ent_coef`
                return {name: value for name, value in variables.items() if name != repeated}
            case ":requires_grad":
                return {}
            case "replay_buffer" if _is_buffer(root := parse_entry(self._data[key], self._allowance)):
                return PeerBuffer(root, self._allowance, None, self.name, self.trust)  # for `read_buffer`
        options = {"custom_objects": custom_objects, "expected": expected, "top_keys": self._data}
        value = read_entry(key, self._data[key], self._allowance, trust=self.trust, python=self._python, **options)
        return self._brought_up_to_date(key, value, custom_objects)

    def _brought_up_to_date(self, key: str, value: Any, custom_objects: Mapping[str, Any]) -> Any:
        if key in ("policy_kwargs", "replay_buffer_kwargs"):
            value = dict(value or {})
            for name in value:  # a dict of plain data is JSON, which the builder never sees
                value[name] = custom_objects.get(f"{key}.{name}", value[name])
                value[name] = value[name] if name in self._data else custom_objects.get(name, value[name])
        if key == "policy_kwargs":
            is_stock = own_name(parse_entry(self._data.get("policy_class"), self._allowance)) is not None
            return models.current_policy_kwargs(value, self._parameters.get("policy", {}), self.release, is_stock)
        if key == "replay_buffer_kwargs":
            return {name: v for name, v in value.items() if name not in ("online_sampling", "max_episode_length")}
        if key == "target_update_interval" and models.stored_per_env(self._lineage(), self.release):
            return checked(value, int) * checked(self._data["n_envs"], int)
        if key in ("observation_space", "action_space") and (difference := models.difference_in(key, value)):
            warnings.warn(
                f"The {key.removesuffix('_space')}s of {self.name} are in {value}. {difference}, so it acts otherwise.",
                stacklevel=2,
            )
        return value


class _Tree(Archive):
    """A file that is one pickle."""

    is_foreign = True
    _nodes: dict[str, Any]

    def __init__(self, root: Any, allowance: Allowance, storages: Any, name: str, trust: bool) -> None:
        self.name, self.trust, self._root, self._allowance, self._storages = name, trust, root, allowance, storages
        self._nodes = self._top_nodes()
        self.names, self.size = self._nodes.keys(), allowance.size

    def verify(self) -> None:
        """It has been parsed to its end, and a pickle has no checksum."""

    def _top_nodes(self) -> dict[str, Any]:
        return {"value": self._root}

    def _decode(self, key: str, custom_objects: Mapping[str, Any], expected: Mapping[str, type]) -> Any:
        options: dict[str, Any] = {"custom_objects": custom_objects, "expected": expected, "top_keys": self._nodes}
        python = sys.version_info[:2] if self.trust else None  # the file does not say, so the caller vouches for it
        return self._value(key, Builder(self._allowance, self._storages, trust=self.trust, python=python, **options))

    def _value(self, key: str, builder: Builder) -> Any:
        return builder.build(self._nodes[key], (key,))


class PeerObject(_Tree):
    kind = "object"


class PeerBuffer(_Tree):
    kind = "replay buffer"

    def _top_nodes(self) -> dict[str, Any]:
        """A hindsight buffer that relabelled as it stored, before release 1.8, kept its transitions in another."""
        inner = fields(self._root).get("replay_buffer")
        root = inner if isinstance(inner, Call) else self._root
        nodes = {name: node for name, node in fields(root).items() if name not in ("device", "env") and name[:1] != ":"}
        return {":class": root.function, **nodes}


class PeerStatistics(_Tree):
    kind = "VecNormalize"
    _SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
    _UNUSED = ("venv", "class_attributes", "num_envs", "obs_spaces", "old_obs", "old_reward", "ret", "reset_infos")
    _UNUSED += ("_seeds", "_options", "render_mode", "metadata", "obs_rms", "ret_rms")  # type: ignore[assignment]

    def _top_nodes(self) -> dict[str, Any]:
        state = fields(self._root)
        nodes = {name: state[name] for name in (*self._SETTINGS, "observation_space", "action_space")}
        nodes |= {"norm_obs_keys": state.get("norm_obs_keys"), "returns": state["ret_rms"]}
        nodes |= {"observations": state.get("obs_rms")}
        if own_name(self._root.function) != "VecNormalize":
            added = {name: node for name, node in state.items() if name not in nodes and name not in self._UNUSED}
            nodes |= {"subclass": self._root.function, "added": added, "left_out": None}
        return nodes

    def _value(self, key: str, builder: Builder) -> Any:
        if key == "left_out":
            return f"the subclass {name_of_class(self._root.function) or 'of VecNormalize'}"
        if key == "subclass":  # of which the caller has to check the base
            return look_up(self._nodes[key], ())
        if key == "added":
            with contextlib.suppress(UntrustedError):
                return {name: builder.build(node, (name,)) for name, node in self._nodes[key].items()}
            return None
        value = super()._value(key, builder)
        if key == "returns":
            return _moments(value)
        if key == "observations" and isinstance(value, dict):
            return [{"path": [name], **_moments(stats)} for name, stats in value.items()]
        if key == "observations":
            return [] if value is None else [{"path": [], **_moments(value)}]
        return value


def _moments(stats: Any) -> dict[str, Any]:
    mean, var = (np.asarray(checked(part, (np.ndarray, np.floating)), np.float64) for part in (stats.mean, stats.var))
    return {"mean": mean, "var": var, "count": float(stats.count)}


class PeerPolicy(_Tree):
    """What a policy's own `save` wrote: its constructor's arguments and its state dict."""

    kind = "policy"

    def _top_nodes(self) -> dict[str, Any]:
        saved = fields(self._root)
        if saved.keys() != {"data", "state_dict"}:
            raise ArchiveError("it is a pickle from torch.save, and not what a policy's own `save` writes")
        nodes = {"arguments": saved["data"], "state_dict": saved["state_dict"]}
        if "ortho_init" in fields(saved["data"]):
            nodes["is_peers_actor_critic"] = True
        extractor = fields(saved["data"]).get("features_extractor")
        if own_name(getattr(extractor, "function", None)) in ("FlattenExtractor", "NatureCNN"):
            nodes["extractor"] = extractor
        return nodes

    def _value(self, key: str, builder: Builder) -> Any:
        node = self._nodes[key]
        if key == "is_peers_actor_critic":
            return node
        if key == "extractor":
            width = {"features_dim": checked(fields(node)["_features_dim"], int)} if "CNN" in node.function.name else {}
            return {"class": look_up(node.function, ()), "kwargs": width}
        weights = builder.build(self._nodes["state_dict"], ("state_dict",))
        if key == "state_dict":
            return weights
        known: dict[str, Any] = {"lr_schedule": ConstantSchedule(0.0)}  # they store a dummy
        known |= {"features_extractor": None} if "extractor" in self._nodes else {}
        arguments = {n: known[n] if n in known else builder.child(v, (key,), n) for n, v in fields(node).items()}
        return models.current_policy_kwargs(arguments, weights, (), is_stock=False)


def _is_buffer(root: Any) -> bool:
    return isinstance(root, Call) and root.is_new and {"pos", "buffer_size"} <= fields(root).keys()


def open_pickle(file: IO[bytes], size: int, name: str, trust: bool) -> Archive:
    """What is in a pickle is told by its attributes, since its class may be a user's."""
    allowance = Allowance(size)
    root = parse(file, allowance)
    state = fields(root) if isinstance(root, Call) and root.is_new else {}
    state = {} if state.keys() & {"_runtime", "_paths"} else state  # canter's own, after pickle.dump
    kind = PeerStatistics if "ret_rms" in state else PeerBuffer if state and _is_buffer(root) else PeerObject
    return kind(root, allowance, None, name, trust)


def open_torch_file(file: IO[bytes], size: int, name: str, trust: bool) -> Archive:
    allowance = Allowance(size)
    file.seek(0)
    root, storages = parse_torch_file(file, allowance)
    return PeerPolicy(root, allowance, storages, name, trust)
