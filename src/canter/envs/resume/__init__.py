"""Taking the state of a vector environment as plain data, and bringing a fresh one to that state (docs/resume.md)."""

from canter.envs.resume.stack import capture_env, restore_env, track

__all__ = ["capture_env", "restore_env", "track"]
