"""Model repositories on the Hugging Face Hub, laid out as huggingface_sb3 and the RL Zoo lay them out.

A repository has `ALGORITHM-ENV.zip`, a card in `README.md`, an evaluation in `results.json` and, beside a file in
Stable-Baselines3's format, its statistics in `vec_normalize.pkl`.
"""

import glob
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from canter.log.optional import require
from canter.version import __version__

CARD, RESULTS, STATISTICS = "README.md", "results.json", "vec_normalize.pkl"
_NOT_A_MODEL = "train_eval_metrics.zip"
_FILENAME = re.compile(r"\w[\w.-]*", re.ASCII)


def client(submodule: str = "") -> Any:
    return require(f"huggingface_hub.{submodule}".rstrip("."), "hub", purpose="using the Hugging Face Hub")


class Repository(NamedTuple):
    repo_id: str
    revision: str | None = None
    token: str | None = None

    def fetch_model(self, filename: str | None) -> tuple["Repository", Path]:
        """The file called `filename`, or else the only model, in the local cache; and the commit that it is from."""
        names = ["*.zip"] if filename is None else [glob.escape(filename), glob.escape(f"{filename}.zip")]
        ignored = ["*/*", _NOT_A_MODEL] if filename is None else None
        folder = Path(client().snapshot_download(**self._request(), allow_patterns=names, ignore_patterns=ignored))
        found = [file for name in names for file in sorted(folder.glob(name)) if file.is_file()]
        found = found[:1] if filename else [file for file in found if file.name != _NOT_A_MODEL]
        if not found:
            raise FileNotFoundError(f"{self.repo_id} has no {filename or 'model (a .zip outside any folder)'}")
        if len(found) > 1:
            raise ValueError(f"{self.repo_id} has several models. Name one: {', '.join(file.name for file in found)}")
        return self._replace(revision=folder.name), found[0].relative_to(folder)

    def fetch(self, name: Path) -> Path:
        return Path(client().hf_hub_download(filename=name.as_posix(), **self._request()))

    def fetch_statistics(self, model: Path) -> Path | None:
        """The `vec_normalize.pkl` beside a model, if there is one."""
        errors, name = client("errors"), model.with_name(STATISTICS)
        try:
            return self.fetch(name)
        except errors.LocalEntryNotFoundError:
            if client().try_to_load_from_cache(self.repo_id, name.as_posix(), revision=self.revision) is None:
                warnings.warn(
                    f"The Hub is out of reach, and the cache does not tell whether {self.repo_id} has a {STATISTICS}. "
                    "If it has, the model will act badly without it.",
                    stacklevel=3,
                )
        except errors.EntryNotFoundError:
            pass
        return None

    def upload(self, folder: Path, message: str, private: bool | None) -> str:
        """One commit, whose address is returned. It removes results and statistics that an earlier model left."""
        api = client().HfApi(token=self.token, library_name="canter", library_version=__version__)
        repo_id = api.create_repo(self.repo_id, private=private, exist_ok=True).repo_id
        if private and not api.repo_info(repo_id).private:
            raise ValueError(f"{repo_id} exists and is public, so nothing was pushed. Make it private on the Hub.")
        commit = api.upload_folder(
            repo_id=repo_id, folder_path=folder, commit_message=message, delete_patterns=[RESULTS, STATISTICS]
        )
        return commit.commit_url

    def _request(self) -> dict[str, Any]:
        return self._asdict() | {"library_name": "canter", "library_version": __version__}


def model_filename(algorithm: str, env_id: str | None, given: str | None) -> str:
    if given is None:
        return "-".join([algorithm.lower(), *([env_slug(env_id)] if env_id else [])]) + ".zip"
    if not _FILENAME.fullmatch(given):
        raise ValueError(f"The model's file name may hold only letters, digits and _.-, unlike {given!r}.")
    return given.removesuffix(".zip") + ".zip"


def env_slug(env_id: str) -> str:
    """`ALE/Pong-v5` as `ALE-Pong-v5`, and without any module."""
    return re.sub(r"[^\w.-]+", "-", env_id.rpartition(":")[2], flags=re.ASCII)
