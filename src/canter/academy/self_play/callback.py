"""Self-play for a plain `model.learn`."""

import numpy as np

from canter.academy.self_play.opponents import Opponent
from canter.academy.self_play.pool import Pool
from canter.academy.self_play.ratings import Contender, Fixtures
from canter.academy.self_play.vec_env import SelfPlayVecEnv
from canter.academy.self_play.weights import Weights, put_weights, snapshot
from canter.academy.settings import load_settings
from canter.academy.settings.schema import SelfPlaySettings
from canter.envs.check_nan import VecCheckNan
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.normalize import VecNormalize
from canter.envs.vec_monitor import VecMonitor
from canter.envs.video import VecVideoRecorder
from canter.experiment.errors import RunError
from canter.training.callbacks import BaseCallback

_WRAPPERS = (VecMonitor, VecNormalize, VecCheckNan, VecVideoRecorder)
"""Any other might show the model something else than its past selves are shown."""


class SelfPlayCallback(BaseCallback):
    """Fills the other seats of a `SelfPlayVecEnv` with past copies of the model, and logs `self_play/elo`.

    Args:
        save_steps: The model's steps between two snapshots.
        swap_steps: The opponents' moves between two draws of an opponent.
        window: How many snapshots are kept.
        play_against_latest_model_ratio: The chance that a draw is the model as it then is, and not a snapshot.
        initial_elo: The model's first rating.

    Attributes:
        pool: Its `window` holds the snapshots, each with a `rating` and `weights`.
    """

    _reads_locals = False
    _not_state = (*BaseCallback._not_state, "_games", "_ghost", "_is_fielded")

    def __init__(
        self,
        *,
        save_steps: int = SelfPlaySettings.save_steps,
        swap_steps: int = SelfPlaySettings.swap_steps,
        window: int = SelfPlaySettings.window,
        play_against_latest_model_ratio: float = SelfPlaySettings.play_against_latest_model_ratio,
        initial_elo: float = SelfPlaySettings.initial_elo,
    ) -> None:
        super().__init__()
        self.save_steps, self.swap_steps, self.window = save_steps, swap_steps, window
        self.play_against_latest_model_ratio, self.initial_elo = play_against_latest_model_ratio, initial_elo
        self.pool, self._fixtures = Pool(self._settings()), Fixtures()
        self._steps = 0
        self._random: np.random.Generator | None = None
        self._opponent: Contender | None = None
        self._weights: Weights = {}
        """The opponent's. The latest model's are those that it had when it was drawn."""
        self._is_fielded = False

    @property
    def elo(self) -> float:
        return self.pool.latest.rating

    def _settings(self) -> SelfPlaySettings:
        names = "save_steps", "swap_steps", "window", "play_against_latest_model_ratio", "initial_elo"
        behavior = {"self_play": {name: getattr(self, name) for name in names}}
        settings = load_settings({"behaviors": {"the model": behavior}}).behavior("the model").self_play
        assert settings is not None
        return settings

    def _init_callback(self) -> None:
        if not hasattr(self.model, "collect_rollouts"):
            raise RunError(f"{type(self.model).__name__} plays whole trials, between which no opponent can be swapped.")
        *wrappers, games = vec_layers(self.training_env)
        if not isinstance(games, SelfPlayVecEnv):
            raise RunError(f"SelfPlayCallback needs a SelfPlayVecEnv, and the model has a {type(games).__name__}.")
        if games.opponent is not None:
            raise RunError("This SelfPlayVecEnv was given an opponent, so it has no seats for past copies.")
        for wrapper in wrappers:
            if not any(is_kind(wrapper, kind) for kind in _WRAPPERS):
                raise RunError(
                    f"The opponents would not see the game through the {type(wrapper).__name__}, as the model does. "
                    "Wrap the PettingZoo game itself."
                )
        self._games, self._ghost, self._is_fielded = games, Opponent.of(self.model).twin(), False
        games.lender = self._lend

    def _on_training_start(self) -> None:
        self.pool.settings = self._settings()
        if self._random is None:
            self._random = np.random.default_rng(
                np.random.randint(1 << 30) if self.model.seed is None else self.model.seed
            )
            self.pool.keep_up(self._steps, self._live_weights)
            self._swap(self._random)

    def _on_episodes_lost(self) -> None:
        self._is_fielded = False

    def _live_weights(self) -> Weights:
        return Opponent.of(self.model).weights()

    def _lend(self) -> Opponent:
        """The weights go in when they are first needed, and so after a checkpoint has brought its own."""
        if not self._is_fielded:
            put_weights(self._ghost.weights(), self._weights)
            self._is_fielded = True
        return self._ghost

    def _on_step(self) -> bool:
        games, pool, fixtures = self._games, self.pool, self._fixtures
        if vec_layers(self.training_env)[-1] is not games:  # another callback has replaced it
            self._init_callback()
            return True
        self._steps += games.num_envs
        fixtures.clock += 1
        for moves, final_reward in games.results:
            fixtures.rate(pool.latest, fixtures.clock - moves, final_reward)
        pool.keep_up(self._steps, self._live_weights)
        pool.opposed += games.opposed
        if pool.is_swap_due and self._random is not None:
            self._swap(self._random)
        return True

    def _swap(self, random: np.random.Generator) -> None:
        games, player = self._games.games, self.pool.draw(random)
        for game in games if player is not self._opponent else ():
            game.memories.clear()  # another network's would mean nothing to it
        self._weights = snapshot(self._live_weights()) if player is self.pool.latest else player.weights
        self._opponent, self._is_fielded = player, False
        self._fixtures.change([player], self._fixtures.clock - max(game.moves for game in games))

    def _on_rollout_end(self) -> None:
        self.logger.record("self_play/elo", self.elo)
