"""The model card of a repository on the Hub. Nothing that a user wrote is read as Markdown, HTML or YAML."""

import re
from typing import Any, NamedTuple

from canter.export.hub import STATISTICS, client, env_slug

_TASK = "reinforcement-learning"
_MARKUP = re.compile(r"[^\w ,.'/-]|_|^[^a-zA-Z]|(?<=\w)\.(?=[a-zA-Z])")  # the last would make a link of www.name.org
_OPTIONS = ("learning_rate", "gamma", "n_envs", "n_steps", "batch_size", "buffer_size", "seed", "num_timesteps")


class Results(NamedTuple):
    """The fields of `results.json`."""

    mean_reward: float
    std_reward: float
    is_deterministic: bool
    n_eval_episodes: int
    eval_datetime: str


def model_card(
    model: Any, repo_id: str, filename: str, library: str, env_id: str | None, description: str, results: Results | None
) -> str:
    """The text of `README.md`. `repo_id` and `filename` have been checked, and so are safe in a block of code."""
    hub, algorithm = client(), type(model).__name__
    slugs = [env_slug(env_id)] if env_id else []
    data = hub.ModelCardData(library_name=library, pipeline_tag=_TASK, tags=[*slugs, _TASK, f"deep-{_TASK}"])
    parts = [f"# {_text(algorithm)}" + (f" on {_text(env_id)}" if env_id else "")]
    parts += [_text(paragraph) for paragraph in re.split(r"\n\s*\n", description) if paragraph.strip()]
    if results is not None:
        score, dataset = f"{results.mean_reward:.2f} +/- {results.std_reward:.2f}", next(iter(slugs), "unknown")
        data.model_name = algorithm
        data.eval_results = [
            hub.EvalResult(_TASK, dataset, dataset, "mean_reward", score, task_name=_TASK, metric_name="mean_reward")
        ]
        actions = "deterministic" if results.is_deterministic else "sampled"
        parts.append(f"The return is {score}, over {results.n_eval_episodes} episodes with {actions} actions.")

    known = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("canter.")).__name__
    code = [f"from canter import {known}", "", f'model = {known}.load_from_hub("{repo_id}", "{filename}")']
    if getattr(model.normalization, "norm_obs", False):
        code.append("obs = model.normalization.normalize_obs(obs)")
    code.append("action, state = model.predict(obs, deterministic=True)")
    parts += ["## Usage", "\n".join(["```python", *code, "```"])]
    if library != "canter":
        statistics = "" if model.normalization is None else f" Its `VecNormalize` is `{STATISTICS}`."
        parts.append(f"Stable-Baselines3 loads the file too.{statistics}")
    options = {name: value for name in _OPTIONS if isinstance(value := getattr(model, name, None), int | float)}
    rows = [f"| `{name}` | {value} |" for name, value in options.items()]
    parts += ["## Training", "\n".join(["| option | value |", "|---|---|", *rows])]
    return f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n"


def _text(text: str) -> str:
    """One line, with a character reference for whatever could be markup."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
