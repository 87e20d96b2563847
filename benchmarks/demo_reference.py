"""Writes what the real ML-Agents reads from `.demo` files, for `demo_files.py`. It needs that package's own Python.

python benchmarks/demo_reference.py OUT_FOLDER FILE...
"""

import sys
from pathlib import Path

import numpy as np
from mlagents.trainers.buffer import BufferKey
from mlagents.trainers.demo_loader import demo_to_buffer
from mlagents.trainers.trajectory import ObsUtil

COLUMNS = {
    "continuous": BufferKey.CONTINUOUS_ACTION,
    "discrete": BufferKey.DISCRETE_ACTION,
    "rewards": BufferKey.ENVIRONMENT_REWARDS,
    "done": BufferKey.DONE,
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        try:
            spec, buffer = demo_to_buffer(name, 1)
        except Exception as error:
            print(f"ML-Agents cannot read {Path(name).name}: {str(error)[:100]}")
            continue
        arrays = {column: np.array(buffer[key]) for column, key in COLUMNS.items() if key in buffer}
        for index in range(len(spec.observation_specs)):
            arrays[f"obs_{index}"] = np.array(buffer[ObsUtil.get_name_at(index)])
        np.savez(Path(sys.argv[1], f"{Path(name).stem}.npz"), **arrays)
