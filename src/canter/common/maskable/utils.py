"""The names of sb3-contrib's `common.maskable.utils`."""

from canter.envs.masks import EXPECTED_METHOD_NAME, get_action_masks, is_masking_supported

__all__ = ["EXPECTED_METHOD_NAME", "get_action_masks", "is_masking_supported"]
