"""The names, shapes and constants that Unity looks for in a model file."""

from typing import NamedTuple

import numpy as np

VERSION = 3
MASKS, MEMORY_IN, MEMORY_OUT = "action_masks", "recurrent_in", "recurrent_out"
CHANNELS_LAST = "channels_last"
"""A key of the file's metadata, and ours alone: the shape of a cubic image does not tell."""

Shape = tuple[int, ...]


class Interface(NamedTuple):
    """What a model sees and does. Images are `[channel, height, width]`."""

    sensors: tuple[Shape, ...]
    continuous: int
    branches: tuple[int, ...]
    memory_size: int

    def inputs(self, channels_last: bool) -> dict[str, Shape]:
        """The shape of each, less its batch axis, in the file's order. All are float32."""
        shapes = {
            f"obs_{place}": (*shape[1:], shape[0]) if channels_last and len(shape) == 3 else shape
            for place, shape in enumerate(self.sensors)
        }
        if self.branches:
            shapes[MASKS] = (sum(self.branches),)
        return shapes | ({MEMORY_IN: (1, self.memory_size)} if self.memory_size else {})

    def outputs(self) -> dict[str, Shape | np.ndarray]:
        """In the file's order: a constant's value, or else the shape less the batch axis."""
        outputs: dict[str, Shape | np.ndarray] = {
            "version_number": np.array([VERSION], np.float32),
            "memory_size": np.array([self.memory_size], np.float32),
        }
        kinds = ("continuous", self.continuous, [self.continuous]), ("discrete", len(self.branches), [self.branches])
        for kind, width, sizes in kinds:
            if width:
                outputs[actions_name(kind, False)] = (width,)
                outputs[f"{kind}_action_output_shape"] = np.array(sizes, np.float32)
                outputs[actions_name(kind, True)] = (width,)
        return outputs | ({MEMORY_OUT: (1, self.memory_size)} if self.memory_size else {})


def actions_name(kind: str, deterministic: bool) -> str:
    """Of the output with "continuous" or "discrete" actions."""
    return f"{'deterministic_' * deterministic}{kind}_actions"
