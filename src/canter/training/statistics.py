"""The statistics of VecNormalize that a model's weights suit, and the warning for an environment without them."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from canter.envs.normalize import (
    IN_MODEL,
    VecNormalize,
    frozen_normalization,
    normalization_as_data,
    scaling_layers,
    unsaved_scaling,
)
from canter.store.archive import Archive
from canter.store.pickled.models import STATISTICS_APART


class CarriesStatistics:
    """Keeps the statistics that a model last learned under, through changes of environment and in its file."""

    _statistics_apart = False
    """The weights are from a file of Stable-Baselines3's that shows signs of a VecNormalize."""

    @property
    def normalization(self) -> VecNormalize | None:
        """How observations and rewards were scaled in training, or None. `predict` does not apply it.

        It is the environment's own `VecNormalize` while there is one: among several, the outermost that scales
        observations. Otherwise it is the one that the model was saved or last trained under, frozen and with no
        environment.
        """
        attributes = vars(self)
        if (live := self._live_normalization()) is not None:
            return live
        if (last := attributes.get("_normalization")) is not None and last.venv is not None:
            attributes["_normalization"] = frozen_normalization(normalization_as_data(last), last.action_space)
        return attributes.get("_normalization")

    def _live_normalization(self) -> Any:
        outermost = vars(self).get("_vec_normalize_env")
        return next(iter(scaling_layers(outermost)), outermost)

    def _note_statistics(self) -> None:
        """From here on the weights suit the environment's."""
        vars(self)["_normalization"] = self._live_normalization()
        vars(self).pop("_statistics_apart", None)

    def _unapplied_scaling(self) -> str | None:
        """What scaled the observations in training, and is neither in `normalization` nor in the environment."""
        carried, live = vars(self).get("_normalization"), self._live_normalization()
        if carried is None or (live is not None and unsaved_scaling(live)):
            return None
        return unsaved_scaling(carried) if live is not None else vars(self.normalization).get("_left_out")

    def _saved_statistics(self) -> dict[str, Any]:
        if self.normalization is None:
            return {STATISTICS_APART: True} if self._statistics_apart else {}
        values = normalization_as_data(self.normalization)
        return {IN_MODEL: values | {"left_out": values["left_out"] or self._unapplied_scaling()}}

    def _restore_statistics(self: Any, archive: Archive) -> None:
        if IN_MODEL in archive.names:
            vars(self)["_normalization"] = frozen_normalization(archive.read(IN_MODEL), self.action_space)
        elif STATISTICS_APART in archive.names and archive.read(STATISTICS_APART):
            vars(self)["_statistics_apart"] = True
        else:
            return
        self._check_statistics(stacklevel=4)

    def _check_statistics(self, source: str = "path_of_the_model", stacklevel: int = 3) -> None:
        """Warns if the model is going to meet values on another scale than it learned from.

        :param source: what to give `VecNormalize.load`.
        """
        carried, live = vars(self).get("_normalization"), self._live_normalization()
        is_expected = self._statistics_apart if carried is None else carried.norm_obs or carried.norm_reward
        if not is_expected or (live is not None and carried is live):
            return
        if vars(self).get("env") is not None and (problem := _shortcoming(live, carried)):
            warnings.warn(
                f"The model was trained under a VecNormalize, and {problem}, so the model will meet values on another "
                "scale. Wrap the environment with "
                f"VecNormalize.load({'path_of_its_statistics' if carried is None else source}, venv).",
                stacklevel=stacklevel,
            )
        elif left_out := self._unapplied_scaling():
            warnings.warn(
                f"The model was trained under {left_out}, which it does not carry, so `normalization` alone gives "
                "values on another scale. Wrap the environment as it was in training.",
                stacklevel=stacklevel,
            )

    def _warn_if_statistics_apart(self, consequence: str) -> None:
        if self._statistics_apart and self.normalization is None:
            warnings.warn(
                "The model was trained under a VecNormalize, whose statistics Stable-Baselines3 keeps in another file, "
                f"so {consequence}. Add them with `canter convert MODEL --statistics FILE`.",
                stacklevel=3,
            )


@contextlib.contextmanager
def statistics_unchecked() -> Iterator[None]:
    """For a caller that supplies the statistics itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model was trained under ")
        yield


def _shortcoming(live: Any, carried: Any) -> str | None:
    if live is None:
        return "this environment has none"
    if carried is not None and carried.norm_obs and not live.norm_obs:
        return "this environment's does not scale observations"
    # Only steps count towards the returns. Resets count towards the observations, which may also have been copied.
    steps, observations = _counts(live)
    steps_before, observations_before = (1, live.num_envs + 1) if carried is None else _counts(carried)
    is_behind = observations < observations_before if observations_before else steps < steps_before
    return "this environment's is new, without the statistics" if steps < 1 and is_behind else None


def _counts(wrapper: Any) -> tuple[float, float]:
    values = normalization_as_data(wrapper)
    observations = max((part["count"] for part in values["observations"]), default=0.0)
    return values["returns"]["count"] // 1, observations // 1  # each starts from a fraction
