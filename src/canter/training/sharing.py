"""Taking a trained model elsewhere."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gymnasium import spaces

from canter.envs.normalize import (
    frozen_normalization,
    normalization_as_data,
    read_normalization,
    warn_of_unsaved_scaling,
)
from canter.export import hub
from canter.export.card import Results, model_card
from canter.store.archive import open_archive
from canter.store.errors import building
from canter.training.evaluation import as_evaluation_env, evaluate_policy, find_normalizers
from canter.training.statistics import statistics_unchecked

if TYPE_CHECKING:
    from canter.export.exporting import Export

SelfShareable = TypeVar("SelfShareable", bound="Shareable")

_LIBRARIES = {"canter": "canter", "sb3": "stable-baselines3"}


class Shareable:
    """`export`, `push_to_hub` and `load_from_hub`, for a model that can `predict`, `save` and `load`."""

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        observation_space: spaces.Space | None = None,
        normalize: bool = True,
        unity: bool = False,
    ) -> Export:
        """Write one file that turns any number of raw observations into the actions of a deterministic `predict`.

        It is run and compared with `predict` first; if they differ, `ExportError` is raised and nothing is written.

        :param path: ends in ".onnx", or in ".pt2" for `torch.export.load`. A file that is there is replaced atomically.
        :param observation_space: the space of the raw observations. By default it is that of the model's environment;
            with no environment, images are taken to be uint8 with their channels last.
        :param normalize: apply the statistics of `self.normalization`, if there are any, inside the file.
        :param unity: write the ONNX file that a Unity ML-Agents behavior runs, which also samples actions.
        :return: the path, and the name, type and shape of each input and output.
        """
        from canter.export.exporting import export_model  # PyTorch's exporter takes a second to import
        from canter.export.unity import export_unity

        if unity:
            return export_unity(self, path, observation_space=observation_space, normalize=normalize)
        return export_model(self, path, observation_space, normalize)

    def push_to_hub(
        self: Any,
        repo_id: str,
        *,
        env_id: str | None = None,
        eval_env: Any = None,
        n_eval_episodes: int = 10,
        deterministic: bool = True,
        description: str = "",
        filename: str | None = None,
        files: Iterable[str | os.PathLike[str]] = (),
        to: str = "canter",
        private: bool | None = None,
        commit_message: str = "Upload a trained model",
        token: str | None = None,
    ) -> str:
        """Publish the model and a card for it on the Hugging Face Hub, in one commit, and return the commit's address.

        :param repo_id: "owner/name". The repository is made if it does not exist.
        :param env_id: the environment's name, for the card and the file's name.
        :param eval_env: where to measure the return for the card, over `n_eval_episodes`. The model's statistics are
            applied unless it has a `VecNormalize` of its own.
        :param description: plain text for the card.
        :param filename: by default such as "ppo-CartPole-v1.zip".
        :param files: more files to upload, such as "replay.mp4". A "README.md" takes the place of the card.
        :param to: the model's format: "canter", or "sb3" for one that Stable-Baselines3 loads too.
        :param private: make the repository private, and refuse one that is public.
        :param token: by default the one from `hf auth login` or `HF_TOKEN`.
        """
        hub.client("utils").validate_repo_id(repo_id)
        if to not in _LIBRARIES:
            raise ValueError(f"The format must be {' or '.join(_LIBRARIES)}, not {to!r}.")
        filename = hub.model_filename(type(self).__name__, env_id, filename)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if to == "sb3":
                from canter import foreign

                foreign.write_model(self, folder / filename)
                if self.normalization is not None:
                    foreign.write_statistics(self.normalization, folder / hub.STATISTICS)
            else:
                self.save(folder / filename)
            for file in map(Path, [files] if isinstance(files, str | os.PathLike) else files):
                if (folder / file.name).exists():
                    raise ValueError(f"Two files would both be {file.name} in the repository.")
                shutil.copyfile(file, folder / file.name)
            results = None if eval_env is None else _measure(self, eval_env, n_eval_episodes, deterministic)
            if results is not None:
                (folder / hub.RESULTS).write_text(json.dumps(results._asdict()), encoding="utf-8")
            if not (folder / hub.CARD).exists():
                card = model_card(self, repo_id, filename, _LIBRARIES[to], env_id, description, results)
                (folder / hub.CARD).write_text(card, encoding="utf-8")
            return hub.Repository(repo_id, token=token).upload(folder, commit_message, private)

    @classmethod
    def load_from_hub(
        cls: type[SelfShareable],
        repo_id: str,
        filename: str | None = None,
        *,
        revision: str | None = None,
        token: str | None = None,
        **kwargs: Any,
    ) -> SelfShareable:
        """`load` a model from the Hugging Face Hub, by way of its cache. No code in the download is run.

        The `vec_normalize.pkl` beside a file of Stable-Baselines3's becomes the model's `normalization`.

        :param filename: the model's file; needed only if the repository has several.
        :param revision: a branch, tag or commit.
        :param token: for a private repository; by default the one from `hf auth login` or `HF_TOKEN`.
        :param kwargs: for `load`, such as `env` and `device`.
        """
        model_file, statistics = download(repo_id, filename, revision, token)
        with contextlib.nullcontext() if statistics is None else statistics_unchecked():
            model = cls.load(model_file, **kwargs)  # type: ignore[attr-defined]
        if statistics is not None:
            adopt_statistics(model, statistics)
        return model


def download(
    repo_id: str, filename: str | None = None, revision: str | None = None, token: str | None = None
) -> tuple[Path, Path | None]:
    """A model's file in the Hub's cache and, if its format cannot carry them, the file of its statistics."""
    commit, name = hub.Repository(repo_id, revision, token).fetch_model(filename)
    with open_archive(model_file := commit.fetch(name), "model") as archive:
        return model_file, commit.fetch_statistics(name) if archive.is_foreign else None


def adopt_statistics(model: Any, path: Path) -> None:
    """Makes the statistics in a file those that a loaded model carries."""
    with building(path, "a VecNormalize"):
        vars(model)["_normalization"] = frozen_normalization(read_normalization(path), model.action_space)
    model._check_statistics(repr(str(path)), stacklevel=4)


def with_statistics(model: Any, env: Any) -> Any:
    """A VecEnv that scales the observations of `env` as the model's were scaled, unless it scales them already."""
    env = as_evaluation_env(env)
    if not getattr(model.normalization, "norm_obs", False) or find_normalizers(env):
        return env
    wrapper = frozen_normalization(values := normalization_as_data(model.normalization))
    if values["left_out"]:
        warn_of_unsaved_scaling(values["left_out"])
    wrapper.norm_reward = False
    wrapper.set_venv(env)
    return wrapper


def _measure(model: Any, env: Any, episodes: int, deterministic: bool) -> Results:
    mean, deviation = evaluate_policy(model, with_statistics(model, env), episodes, deterministic)
    return Results(float(mean), float(deviation), deterministic, episodes, datetime.now(timezone.utc).isoformat())
