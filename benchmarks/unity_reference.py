"""Runs the real ML-Agents 1.1.0 on loopback, for `unity.py`. It needs that package's own Python 3.10.

python benchmarks/unity_reference.py learn ARGUMENTS...      as mlagents-learn
python benchmarks/unity_reference.py tour BUILD PORT FOLDER  steps the stand-in's tour, and writes what it saw
"""

import functools
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import grpc._server
import numpy as np

TOUR_STEPS, TOUR_SEED, RESET_AT = 40, 11, 25
ECHO = uuid.UUID("0f0e0d0c-0b0a-4908-8706-050403020100")
ENGINE = {"width": 90, "height": 60, "quality_level": 2, "time_scale": 7.5}
ENGINE |= {"target_frame_rate": -1, "capture_frame_rate": 30}


def tour_actions(step: int, ids: Any, allowed: Any, continuous: int, branches: tuple[int, ...]) -> tuple[Any, Any]:
    keys = step + 37 * np.asarray(ids, np.int64)[:, None]
    options = keys % np.array(branches)
    is_allowed = np.take_along_axis(allowed, options + np.cumsum([0, *branches[:-1]]), axis=1)
    return np.sin(keys + np.arange(continuous)).astype(np.float32), options * is_allowed


def keep_to_loopback() -> None:
    """ML-Agents has no setting for this, and listens on every interface."""
    listen = grpc._server._Server.add_insecure_port

    def on_loopback(server: Any, address: str) -> int:
        return listen(server, "127.0.0.1:" + address.rpartition(":")[2])

    grpc._server._Server.add_insecure_port = on_loopback


def learn(arguments: list[str]) -> None:
    import inspect

    import torch
    from mlagents.trainers.learn import main

    if "dynamo" in inspect.signature(torch.onnx.export).parameters:  # the newer exporter cannot write opset 9
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    sys.argv[1:] = arguments
    main()


def _rows(steps: Any, team: int, extra: dict[str, Any]) -> dict[str, Any]:
    columns = {"reward": steps.reward, "group": steps.group_id, "group_reward": steps.group_reward, **extra}
    columns |= {f"sensor {index}": values for index, values in enumerate(steps.obs)}
    return {
        str(agent): {"team": team, **{name: np.asarray(column[row]).tolist() for name, column in columns.items()}}
        for row, agent in enumerate(steps.agent_id)
    }


def tour(build: str, port: int, folder: Path) -> None:
    from mlagents_envs.base_env import ActionTuple
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
    from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
    from mlagents_envs.side_channel.float_properties_channel import FloatPropertiesChannel
    from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
    from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

    engine, parameters, stats = EngineConfigurationChannel(), EnvironmentParametersChannel(), StatsSideChannel()
    properties, echo = FloatPropertiesChannel(), RawBytesChannel(ECHO)
    engine.set_configuration_parameters(**ENGINE)
    parameters.set_float_parameter("g", -9.81)
    parameters.set_uniform_sampler_parameters("u", 0.5, 2, 5)
    parameters.set_gaussian_sampler_parameters("n", 3, 0.25, 6)
    parameters.set_multirangeuniform_sampler_parameters("m", [(0, 1), (4, 6)], 7)
    properties.set_property("wind", 1.5)
    echo.send_raw_data(bytearray(b"canter"))
    channels = [engine, parameters, stats, properties, echo]
    env = UnityEnvironment(
        build, 0, port, TOUR_SEED, True, additional_args=["a b"], side_channels=channels, log_folder=str(folder)
    )
    seen: dict[str, Any] = {}
    try:
        for step in range(TOUR_STEPS):
            env.reset() if step in (0, RESET_AT) else env.step()
            for name, spec in env.behavior_specs.items():
                brain, _, team = name.partition("?team=")
                asking, ended = env.get_steps(name)
                sensors = [[each.name, each.shape, each.observation_type.value] for each in spec.observation_specs]
                seen[f"spec {brain}"] = [sensors, *spec.action_spec]
                allowed = ~np.concatenate(asking.action_mask or [np.zeros((0, 1), bool)], axis=1)
                masks = {"allowed": allowed}
                for kind, steps, extra in (("asks", asking, masks), ("ends", ended, {"cut": ended.interrupted})):
                    seen |= {f"{step} {brain} {kind} {key}": row for key, row in _rows(steps, int(team), extra).items()}
                env.set_actions(name, ActionTuple(*tour_actions(step, asking.agent_id, allowed, *spec.action_spec)))
    finally:
        env.close()
    seen["stats"] = [
        [key, value, how.value] for key, each in stats.get_and_reset_stats().items() for value, how in each
    ]
    seen["properties"] = properties.get_property_dict_copy()
    seen["echo"] = [bytes(each).decode() for each in echo.get_and_clear_received_messages()]
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ in ("__main__", "__mp_main__"):  # the trainer's servers are in workers, which may be spawned
    keep_to_loopback()
if __name__ == "__main__":
    if sys.argv[1] == "learn":
        learn(sys.argv[2:])
    else:
        tour(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
