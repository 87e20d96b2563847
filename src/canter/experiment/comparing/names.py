"""What people call tasks, runs, methods and columns, and which names mean the same."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from canter.experiment.algorithms import ALGORITHMS
from canter.experiment.comparing.atari import RANDOM_AND_HUMAN

_GAMES = {name.lower(): name for name in RANDOM_AND_HUMAN}
_GAMES |= {"montezumasrevenge": "MontezumaRevenge", "upanddown": "UpNDown", "jamesbond007": "Jamesbond"}
_GAME = re.compile(r"(?P<suite>ale[/_-]|atari\d*k?[/_: -])?(?P<game>.+?)(?P<kind>noframeskip|deterministic)?(-v\d+)?")
_MODULE = re.compile(r"[\w.]+:(?=\S+-v\d+$)")
_VERSION = re.compile(r"-v\d+$")
_ENV_ID = re.compile(r"(?<![A-Za-z0-9])[A-Z][A-Za-z0-9]*(-[A-Za-z0-9]+)*?-v\d+")
_ALGORITHMS = {
    *ALGORITHMS,
    "ppo2",
    "c51",
    "impala",
    "sb3",
    "cleanrl",
    "baselines",
    "tianshou",
    "mlagents",
    "rllib",
    "canter",
}
_METHODS = _ALGORITHMS | {"baseline", "ours", "method", "algo", "algorithm", "agent"}
_RUN = re.compile(
    r"(?P<stem>.*?)[\W_]*(?<![a-z])(?:seed|run|trial|rep|repeat|score|return|reward|[srx])[\W_]*\d+", re.I
)
_NUMBERED = re.compile(r"(?P<stem>.*?)(?:^|[\s_#-]+)\d+")
_ROLES = {
    "task": "task tasks game games env envs environment environments domain level problem benchmark rom",
    "run": "run seed trial rep repeat repetition replicate",
    "method": "method algorithm algo alg agent model variant implementation impl library approach",
    "step": "step steps timestep timesteps frame frames epoch iteration",
    "episode": "episode",
}
_ROLE_OF = {word: role for role, listed in _ROLES.items() for word in listed.split()}
_FILLERS = {"id", "name", "no", "nr", "num", "number", "index", "idx", "total", "global", "time", "atari", "training"}
_SCORES = {"score", "scores", "return", "returns", "reward", "rewards", "rew", "value", "result", "performance"}
_CENTRES = {"mean", "average", "avg", "median", "iqm", "total", "sum", "overall", "subtotal"}
_DEVIATIONS = {"std", "stdev", "stddev", "sem", "stderr", "variance", "deviation"}
_SPREADS = _DEVIATIONS | {"sd", "se", "var", "ci", "min", "max", "count"}
_QUALIFIERS = {"grand", "standard", "dev", "error", "human", "normalized", "normalised", "hns", "of", "all", "95"}


def _plain(name: str) -> str:
    visible = (char for char in unicodedata.normalize("NFKC", name) if unicodedata.category(char) != "Cf")
    return re.sub("[\u2010-\u2015]", "-", "".join(visible)).strip()


def words(name: str) -> list[str]:
    """Those of a column's name, less any unit in brackets."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"(?<=.)[(\[].*?[)\]]", " ", _plain(name)))
    return re.findall(r"[^\W_]+", parted.casefold())


def role_of(column: str) -> str | None:
    """What a column of that name says of each row: its "task", "run", "method", "step" or "episode"."""
    match [word for word in words(column) if word not in _FILLERS]:
        case [word] | ["env" | "environment", "step" | "steps" as word] | ["random", "seed" as word]:
            return _ROLE_OF.get(word)
    return None


def is_score(column: str) -> bool:
    found = set(words(column))
    return bool(found & _SCORES) and not found & _SPREADS


def is_centre(name: str) -> bool:
    return is_summary(name) and _SPREADS.isdisjoint(words(name))


def is_summary(name: str) -> bool:
    """Whether a row or a column of that name is worked out from the others."""
    found = set(words(name))
    return bool(found & (_CENTRES | _SPREADS)) and found <= _CENTRES | _SPREADS | _QUALIFIERS | _SCORES


def is_spread(column: str) -> bool:
    """Such as `PPO std`, which gives the spread of another column."""
    return not _DEVIATIONS.isdisjoint(words(column)[-1:])


def run_key(run: str) -> str:
    """The same for `1`, `01` and `1.0`."""
    return match[1] if (match := re.fullmatch(r"0*(\d+)(?:[.,]0+)?", run)) else run


def run_stem(name: str) -> str | None:
    """What precedes the number in a run's name: nothing in `seed 3` or `3`, `PPO` in `PPO_seed3`. Else None."""
    match = _RUN.fullmatch(_plain(name)) or _NUMBERED.fullmatch(_plain(name))
    return None if match is None or role_of(match["stem"]) == "task" else match["stem"]


def method_key(method: str) -> str:
    """The same for spellings that differ only by a slip in typing."""
    return " ".join(_plain(method).casefold().rstrip(".").split())


def looks_like_method(name: str) -> bool:
    return not _METHODS.isdisjoint(re.findall(r"[^\W_]+", name.casefold()))


def algorithms_in(name: str) -> list[str]:
    """The algorithms and libraries that a folder or a file is named after, as in `sb3/PPO_1`."""
    return list(dict.fromkeys(word for word in re.findall(r"[^\W_]+", name.casefold()) if word in _ALGORITHMS))


def kind_of(name: str) -> str:
    """What the names of one method's runs have in common: `lr_high` for `lr_high/seed_3`."""
    pieces = (piece if (stem := run_stem(piece)) is None else stem for piece in name.split("/"))
    return "/".join(filter(None, (re.sub(r"\d+", "", piece).strip("_-. ") for piece in pieces)))


def looks_like_task(name: str) -> bool:
    return task_key(name) in _GAMES or (bool(version_of(name)) and not looks_like_method(name))


def version_of(task: str) -> str:
    return match[0] if (match := _VERSION.search(_plain(task).casefold())) else ""


@functools.lru_cache(4096)
def task_key(task: str) -> str:
    """The same for all spellings. An Atari game is one task in all its versions, and any other is one in each."""
    name = _MODULE.sub("", _plain(task).casefold().rstrip("."), count=1)
    if match := _GAME.fullmatch(name):
        game = re.sub(r"[\W_]", "", match["game"])
        if game in _GAMES or match["kind"] or (match["suite"] or "").startswith("ale"):
            return _GAMES.get(game, game).lower()
    # A gap between digits stays, so that level 1-11 is not level 11-1.
    stem = re.sub(r"[\s_-]+", "-", _VERSION.sub("", name))
    return re.sub(r"(?<!\d)-|-(?!\d)", "", stem) + version_of(name)


def game_of(task: str) -> str | None:
    """The usual name of one of the 57 games."""
    return _GAMES.get(task_key(task))


def meant_by(key: str, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that `key` may stand for: itself or else, if one of the two has no version, the same name."""
    others = sorted(set(keys))
    if key in others:
        return [key]
    return [other for other in others if _VERSION.sub("", other) == key or other == _VERSION.sub("", key)]


def task_in(name: str) -> str | None:
    """An id or a game in a folder's or a file's name, as in `ppo_Hopper-v4_3` or `bank_heist_seed1`."""
    if (match := _ENV_ID.search(name)) and looks_like_task(match[0]):
        return match[0]
    pieces = re.split(r"[\s_.-]+", name)
    joined = ("".join(pieces[at : at + count]) for count in (3, 2, 1) for at in range(len(pieces)))
    return next(filter(None, map(game_of, joined)), None)
