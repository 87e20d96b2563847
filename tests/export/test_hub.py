"""The real huggingface_hub, against a mock of the Hub."""

import html
import json
import os
import pickle
import re
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from markdown_it import MarkdownIt

from canter import PPO
from canter.cli import main
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.common.vec_env import VecNormalize
from canter.store.errors import ArchiveError
from tests.export.mock_hub import MockHub

SAMPLE = Path(__file__).parents[1] / "experiment" / "run_format_1"
OBS = np.random.default_rng(0).normal(0, 0.1, (100, 4)).astype(np.float32)


def forget_the_client():
    for name in [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The client reads its address and folders on import, so it is imported afresh."""
    with MockHub() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            patch.delenv(name)
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path_factory.mktemp("hf")), "no_proxy": "127.0.0.1"}
        settings |= {f"HF_HUB_DISABLE_{what}": "1" for what in ("XET", "TELEMETRY", "PROGRESS_BARS")}
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setenv("CANTER_BACKEND", "eager")
        forget_the_client()
        server.client = pytest.importorskip("huggingface_hub")
        assert server.client.HfApi().endpoint == server.url
        yield server
        server.shutdown()
        forget_the_client()


@pytest.fixture
def model(hub):
    return PPO.load(SAMPLE / "model.zip", VecNormalize.load(SAMPLE / "vecnormalize.zip", make_vec_env("CartPole-v1")))


@pytest.fixture(scope="module")
def zoo(hub, tmp_path_factory):
    """The files that the RL Zoo pushes, as Stable-Baselines3 writes them, and what they do with `OBS`."""
    folder = tmp_path_factory.mktemp("zoo")
    env = sb3.common.vec_env.VecNormalize(sb3.common.env_util.make_vec_env("CartPole-v1"))
    env.obs_rms.mean += 0.05
    peer = sb3.PPO("MlpPolicy", env, seed=0)
    peer.save(folder / "ppo-CartPole-v1")
    env.save(folder / "vec_normalize.pkl")
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    files |= {"train_eval_metrics.zip": b"PK", "ppo-CartPole-v1/data": b"{}", "config.yml": b"{}"}
    return files, peer.predict(env.normalize_obs(OBS), deterministic=True)[0].tolist()


def actions(model, statistics=None):
    return model.predict((statistics or model.normalization).normalize_obs(OBS), deterministic=True)[0].tolist()


def test_a_pushed_model_comes_back_with_its_statistics_results_and_a_card_that_runs(hub, model):
    address = model.push_to_hub(
        "me/round", env_id="CartPole-v1", eval_env=make_vec_env("CartPole-v1", seed=4), n_eval_episodes=2
    )
    sha, files = hub.at("me/round")
    assert address.endswith(sha)
    assert sorted(files) == ["README.md", "ppo-CartPole-v1.zip", "results.json"]
    scaled = VecNormalize.load(SAMPLE / "vecnormalize.zip", make_vec_env("CartPole-v1", seed=4))
    mean, deviation = evaluate_policy(model, scaled, 2)
    assert json.loads(files["results.json"])["mean_reward"] == mean
    card = hub.client.ModelCard(files["README.md"].decode())
    assert card.data.eval_results[0].metric_value == f"{mean:.2f} +/- {deviation:.2f}"
    exec(re.search("```python(.*?)```", card.text, re.DOTALL)[1], variables := {"obs": OBS})
    assert variables["action"].tolist() == actions(model)


def test_a_push_in_the_peers_format_loads_in_the_peer_and_leaves_nothing_stale(hub, model, tmp_path):
    model.push_to_hub("me/peer", to="sb3", eval_env=make_vec_env("CartPole-v1"), n_eval_episodes=1)
    first = hub.at("me/peer")[0]
    model_file, statistics = (hub.client.hf_hub_download("me/peer", name) for name in ("ppo.zip", "vec_normalize.pkl"))
    env = sb3.common.vec_env.VecNormalize.load(statistics, sb3.common.env_util.make_vec_env("CartPole-v1"))
    assert actions(sb3.PPO.load(model_file), env) == actions(model)

    (tmp_path / "README.md").write_text("mine")
    PPO("MlpPolicy", "CartPole-v1").push_to_hub("me/peer", to="sb3", files=[tmp_path / "README.md"])
    files = hub.at("me/peer")[1]
    assert (sorted(files), files["README.md"]) == (["README.md", "ppo.zip"], b"mine")
    assert PPO.load_from_hub("me/peer").normalization is None
    assert actions(PPO.load_from_hub("me/peer", revision=first)) == actions(model)


def test_a_zoo_repository_loads_with_its_statistics_and_then_offline(hub, zoo, monkeypatch):
    hub.commit("sb3/zoo", zoo[0])
    with pytest.warns(UserWarning, match="VecNormalize.load"):
        assert actions(PPO.load_from_hub("sb3/zoo", env="CartPole-v1")) == zoo[1]
    hub.commit("sb3/plain", {"ppo.zip": zoo[0]["ppo-CartPole-v1.zip"]})
    PPO.load_from_hub("sb3/plain")
    hub.commit("sb3/half", zoo[0])
    hub.client.hf_hub_download("sb3/half", "ppo-CartPole-v1.zip")

    monkeypatch.setattr(hub.client.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "commits", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert actions(PPO.load_from_hub("sb3/zoo")) == zoo[1]
        assert PPO.load_from_hub("sb3/plain").normalization is None
    with pytest.warns(UserWarning, match="does not tell"):
        PPO.load_from_hub("sb3/half")


def test_nothing_in_a_download_is_run(hub, zoo, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    hub.commit("some/one", zoo[0] | {"vec_normalize.pkl": pickle.dumps(MakesAFolder())})
    with pytest.raises(ArchiveError):
        PPO.load_from_hub("some/one")
    assert not (tmp_path / "made").exists()


def test_the_model_must_be_named_if_there_is_not_just_one(hub, zoo):
    contents = zoo[0]["ppo-CartPole-v1.zip"]
    hub.commit(
        "me/many",
        {"a.zip": b"", "b[1].zip": b"", "best/c.zip": contents, "best/vec_normalize.pkl": zoo[0]["vec_normalize.pkl"]},
    )
    with pytest.raises(ValueError, match=r"a\.zip, b\[1\]\.zip"):
        PPO.load_from_hub("me/many")
    with pytest.raises(FileNotFoundError, match=r"no d\.zip"):
        PPO.load_from_hub("me/many", "d.zip")
    assert actions(PPO.load_from_hub("me/many", "best/c")) == zoo[1]


def test_users_text_stays_text_in_the_card(hub, model):
    env_id = "<b>x</b>\n---\nlibrary_name: *other*"
    paragraphs = ["# [a](b) ![c](d) `e` _f_ ~~g~~ &amp; \\ $$h$$ <script>", "1. one | two", "- é", "```"]
    model.push_to_hub("me/text", env_id=env_id, description="\n\n".join(paragraphs))
    card = hub.client.ModelCard(hub.at("me/text")[1]["README.md"].decode())
    assert card.data.library_name == "canter"
    page = MarkdownIt().enable(["table", "strikethrough"]).render(card.text).partition("<h2>")[0]
    assert re.findall(r"<(\w+)", page) == ["h1", "p", "p", "p", "p"]
    assert html.unescape(re.sub("<.*?>", "", page)).splitlines() == [f"PPO on {' '.join(env_id.split())}", *paragraphs]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"repo_id": 'me/a"b'}, ValueError),
        ({"filename": "../up.zip"}, ValueError),
        ({"to": "onnx"}, ValueError),
        ({"files": ["nowhere.mp4"]}, FileNotFoundError),
        ({"files": [SAMPLE / "model.zip"], "filename": "model"}, ValueError),
        ({"repo_id": "me/public", "private": True}, ValueError),
    ],
)
def test_a_bad_push_changes_nothing(hub, model, options, error):
    hub.commit("me/public", {})
    before = {repo: len(commits) for repo, commits in hub.commits.items()}
    with pytest.raises(error):
        model.push_to_hub(**{"repo_id": "me/bad"} | options)
    assert {repo: len(commits) for repo, commits in hub.commits.items()} == before


def test_the_command_line_pushes_a_run_and_plays_it_from_the_hub(hub, capsys):
    assert main(["push", str(SAMPLE), "me/run", "--private", "--episodes", "2"]) == 0
    assert "me/run" in hub.private
    mean = json.loads(hub.at("me/run")[1]["results.json"])["mean_reward"]
    for agent in (str(SAMPLE), "hf://me/run", "hf://me/run@main/ppo-CartPole-v1.zip"):
        assert main(["eval", agent, "--env", "CartPole-v1", "--episodes", "2"]) == 0
        assert f"return  {mean:.1f}" in capsys.readouterr().out
    assert main(["eval", "hf://me/absent", "--env", "CartPole-v1"]) == 1
    assert capsys.readouterr().err.startswith("error: Cannot download hf://me/absent")
