"""What a VecEnv does to one environment besides stepping it, so that the journal for resuming hears of it."""

from typing import Any

JOURNAL = "_canter_journal"
"""The attribute of the outermost Gymnasium wrapper that holds its journal, if it has one."""


def call_env(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method on the outermost wrapper that has it."""
    journal = vars(env).get(JOURNAL)
    return env.get_wrapper_attr(name)(*args, **kwargs) if journal is None else journal(name, args, kwargs)


def set_env_attr(env: Any, name: str, value: Any) -> None:
    """Set an attribute on the outermost wrapper."""
    call_env(env, "__setattr__", (name, value), {})
