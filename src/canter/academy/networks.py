"""From a brain's settings to the arguments of its networks."""

from typing import Any

from canter.academy.records import BrainSpec
from canter.academy.settings.schema import NetworkSettings


def network_arguments(settings: NetworkSettings, spec: BrainSpec) -> dict[str, Any]:
    """The keywords of `nets.mlagents.Body` and of the policies beside it. `memory_size` is there only with memory."""
    return {
        "normalize": settings.normalize,
        "hidden_units": settings.hidden_units,
        "num_layers": settings.num_layers,
        "vis_encode_type": settings.vis_encode_type,
        "goal_conditioning_type": settings.goal_conditioning_type,
        "goals": [place for place, sensor in enumerate(spec.observations) if sensor.is_goal],
        "entity_lists": [place for place, sensor in enumerate(spec.observations) if len(sensor.shape) == 2],
    } | ({"memory_size": settings.memory.memory_size} if settings.memory else {})
