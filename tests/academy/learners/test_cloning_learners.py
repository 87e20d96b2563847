"""`behavioral_cloning`, `offline_bc` and `online_bc`, through `learn`."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from canter import PPO
from canter.academy import Academy, Agent, HeuristicBrain, LearningBrain, learn
from canter.academy.learners import cloning_online
from canter.academy.learners.cloning_online import Notebook
from canter.academy.settings import load_settings
from canter.academy.training import keeper
from canter.academy.unity import UnityWorld
from canter.demonstrations import Demonstrations, Episode
from canter.experiment.errors import RunError
from canter.store.archive import open_archive
from canter.training.cloning.cloner import Cloner

SIZES = {"vector_size": 2, "continuous": 1, "branches": [3]}
SPEC = LearningBrain("Student", **SIZES).spec
NETWORK = {"hidden_units": 16, "num_layers": 1, "normalize": True}
TINY = {"hidden_units": 2, "num_layers": 1}

pytestmark = pytest.mark.filterwarnings("ignore::canter.academy.settings.SettingsWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CANTER_BACKEND", os.environ.get("CANTER_BACKEND") or "eager")
    if "onnx" not in request.node.name:
        monkeypatch.setattr(keeper.Keeper, "_export", lambda *_: None)
    coins = np.random.default_rng(0).integers(2, size=(10, 5))
    episodes = [Episode(np.eye(2)[each], (each[:-1, None] - 0.5, 2 * each[:-1, None]), np.zeros(4)) for each in coins]
    Demonstrations(SPEC.observation_space, SPEC.action_space, episodes).save("expert.demo")


class Watcher(Agent):
    """Sees a coin, and is never paid."""

    max_step = 3

    def collect_observations(self):
        self.add_vector_obs(int(self.rng.integers(2)), 2)
        if self.brain.name == "Teacher":
            self.set_text_obs(self.academy.text_at(self.academy.turn))

    def agent_action(self, vector_action):
        pass


class School(Academy):
    """The teacher is wrong until the turn `wrong_until`."""

    def __init__(self, text_at=lambda turn: "", wrong_until=0, teacher=None, role="watch"):
        def rule(vector_obs):
            coin = int(vector_obs[1]) ^ (self.turn < wrong_until)
            return [coin - 0.5], [2 * coin]

        self.text_at, self.turn = text_at, 0
        brains = LearningBrain("Student", **SIZES), teacher or HeuristicBrain("Teacher", decide=rule, **SIZES)
        super().__init__(Watcher(brain) for brain in brains * 2)
        getattr(self.broadcast_hub, role)(brains[1])

    def academy_step(self):
        self.turn += 1


def train(behavior, world=None, max_steps=60, **flags):
    usual = {"network_settings": NETWORK, "max_steps": max_steps, "summary_freq": 20, "time_horizon": 4}
    return learn({"behaviors": {"Student": usual | behavior}}, world or School(), verbose=0, seed=1, **flags)


def imitating(trainer, **more):
    source = {"brain_to_imitate": "Teacher"} if trainer == "online_bc" else {"demo_path": "expert.demo"}
    own = {"batch_size": 8, "batches_per_epoch": 3, "learning_rate": 0.02}
    return {"trainer_type": trainer, "hyperparameters": own | source | more}


def rehearsing(trainer, **cloning):
    hyper = {"batch_size": 8, "buffer_size": 16, "learning_rate": 1e-4}
    hyper |= {"steps_per_update": 16} if trainer == "sac" else {}
    cloning = {"demo_path": "expert.demo", "strength": 200} | cloning
    return {"trainer_type": trainer, "hyperparameters": hyper, "behavioral_cloning": cloning}


def assert_imitates(model):
    numbers, choices = model.predict(np.eye(2, dtype=np.float32), deterministic=True)[0]
    assert choices.ravel().tolist() == [0, 2]
    assert numbers.ravel() == pytest.approx([-0.5, 0.5], abs=0.15)


def logged(result, tag):
    with (result.folder / "Student" / "progress.csv").open() as file:
        return [float(row[tag]) for row in csv.DictReader(file) if row[tag]]


def saved_state(result):
    newest = max(result.folder.glob("run_logs/resume/*/Student/cloning.zip"), key=lambda path: int(path.parts[-3]))
    with open_archive(newest, "cloning") as archive:
        state = {name: archive.read(name) for name in archive.names}
    return state | {"steps": int(next(iter(state["adam"].values()))["step"])}


@pytest.mark.parametrize("trainer", ["ppo", "sac", "poca"])
def test_behavioral_cloning_teaches_each_trainer_and_resumes(trainer):
    first = train(rehearsing(trainer), max_steps=100)
    assert_imitates(first.models["Student"])
    losses, before = logged(first, "Losses/Pretraining Loss"), saved_state(first)["steps"]
    assert losses[-1] < losses[0] / 2
    assert before % 15 == 0  # three epochs of five minibatches
    assert saved_state(train(rehearsing(trainer), max_steps=124, resume=True))["steps"] > before
    os.remove("expert.demo")
    train(rehearsing(trainer), max_steps=8, inference=True)


def test_the_settings_of_behavioral_cloning_have_their_meaning(monkeypatch):
    calls = []
    monkeypatch.setattr(
        Cloner,
        "fit",
        lambda self, _, order, rate: calls.append((self.model.num_timesteps, self.size, order, rate)) or 1,
    )
    result = train(
        rehearsing("ppo", strength=0.5, steps=60, samples_per_update=14, batch_size=4, num_epoch=2), None, 100
    )
    assert [call[0] for call in calls] == [18, 36, 54]  # and none at 72 or 90
    for step, size, order, rate in calls:
        assert (size, len(order), len(set(order[:12]))) == (4, 24, 12)
        assert rate == pytest.approx(0.5e-4 * (1 - step / 60))
    assert logged(result, "Losses/Pretraining Loss")[-1] == 0


def test_offline_bc_exports_to_onnx_resumes_and_starts_a_ppo_run():
    result = train(imitating("offline_bc"), run_id="first")
    assert_imitates(result.models["Student"])
    assert logged(result, "Losses/Cloning Loss")[-1] < 0.2
    given = {"obs_0": np.eye(2, dtype=np.float32), "action_masks": np.ones((2, 3), np.float32)}
    session = onnxruntime.InferenceSession(result.brains["Student"].onnx_file)
    assert session.run(["deterministic_discrete_actions"], given)[0].ravel().tolist() == [0, 2]

    before, resumed = (
        saved_state(result)["steps"],
        train(imitating("offline_bc"), None, 70, run_id="first", resume=True),
    )
    assert saved_state(resumed)["steps"] > before
    assert resumed.models["Student"].policy.pi_features_extractor.sensors[0][1].count == 41
    tuned = train(
        {"trainer_type": "ppo", "hyperparameters": {"batch_size": 8, "buffer_size": 16}}, initialize_from="first"
    )
    assert_imitates(PPO.load(tuned.brains["Student"].model_file))


def test_online_bc_learns_live_and_keeps_its_notes_through_a_resume():
    result = train(imitating("online_bc"), max_steps=80)
    assert_imitates(result.models["Student"])
    before = saved_state(result)
    after = saved_state(train(imitating("online_bc"), School(lambda turn: "false,false"), 90, resume=True))
    assert after["notebook"]["begun"] == before["notebook"]["begun"] > 70
    assert after["steps"] > before["steps"]


def test_the_stored_state_of_version_1_loads_and_a_damaged_one_is_refused(tmp_path):
    settings = load_settings({"behaviors": {"Student": imitating("online_bc") | {"network_settings": TINY}}})
    student = cloning_online.OnlineStudent(SPEC, settings.behavior("Student"), print, seed=0)
    student.save(tmp_path / "model.zip")
    shutil.copy(Path(__file__).with_name("cloning_format_1.zip"), tmp_path / "cloning.zip")
    student.load(tmp_path / "model.zip", resume=True)
    student.watch({}, 0.0)
    assert student._notebook.begun == 14
    assert {int(moments["step"]) for moments in student._cloner.state().values()} == {5}  # four, and one more
    (tmp_path / "cloning.zip").write_bytes(b"PK")
    with pytest.raises(RunError, match=r"cloning\.zip"):
        student.load(tmp_path / "model.zip", resume=True)


@pytest.mark.parametrize(
    "text_at",
    [lambda turn: f"{turn >= 30},False", lambda turn: f"true, {turn == 30}"],
    ids=["record", "reset"],
)
def test_the_teachers_switches_keep_mistakes_out(text_at):
    result = train(imitating("online_bc"), School(text_at, wrong_until=30), 110)
    assert 40 < saved_state(result)["notebook"]["begun"] < 70
    assert_imitates(result.models["Student"])


def test_a_teacher_that_shows_nothing_or_sends_other_text_is_noticed():
    with pytest.warns(UserWarning, match="Nothing has been learned from Teacher"):
        train(imitating("online_bc"), School(lambda turn: "false,false"), 8)
    with pytest.warns(UserWarning, match="flase"):
        train(imitating("online_bc"), School(lambda turn: "flase,false"), 16, force=True)


def test_the_old_format_trains_a_student_with_memory():
    section = {"trainer": "imitation", "brain_to_imitate": "Teacher", "max_steps": 30, "batch_size": 8}
    section |= {"use_recurrent": True, "sequence_length": 4, "memory_size": 8, "hidden_units": 8, "summary_freq": 10}
    section |= {"batches_per_epoch": 2, "learning_rate": 0.02}
    result = learn({"default": {}, "Student": section}, School(), verbose=0, seed=1, train=True)
    assert (losses := logged(result, "Losses/Cloning Loss"))[-1] < losses[0] / 2
    assert max(saved_state(result)["notebook"]["filled"]) == 3  # an episode


def test_the_notebook_keeps_each_agents_latest_windows(monkeypatch):
    monkeypatch.setattr(cloning_online, "MOST_DECISIONS", 8)
    notebook = Notebook(2)
    for turn in range(6):
        notebook.add([7, -3], [np.array([turn, 100 + turn])])
        if turn == 2:
            notebook.close([7])
    copy = Notebook(2)
    copy.restore(notebook.state(), [np.zeros(1, int)])
    for each in (notebook, copy):
        kept = sorted(each.columns[0][rows[rows >= 0]].tolist() for rows in each.windows)
        assert kept == [[3, 4], [5], [102, 103], [104, 105]]


@pytest.mark.parametrize(
    ("behavior", "school", "words"),
    [
        (imitating("online_bc", brain_to_imitate="Taecher"), {}, "no such brain.*Teacher"),
        (imitating("online_bc", brain_to_imitate="Student"), {}, "itself"),
        (imitating("online_bc"), {"role": "hide"}, "is hidden"),
        (imitating("online_bc"), {"teacher": LearningBrain("Teacher", **SIZES), "role": "control"}, "is controlled"),
        (imitating("online_bc"), {"teacher": HeuristicBrain("Teacher", 2, branches=3, decide=lambda: 0)}, "0 contin"),
        (imitating("offline_bc", demo_path="absent.demo"), {}, "absent.demo"),
        (rehearsing("ppo", demo_path="absent.demo"), {}, "absent.demo"),
        (imitating("offline_bc") | {"reward_signals": {"extrinsic": {}, "rnd": {}}}, {}, "only imitates"),
    ],
)
def test_what_cannot_be_imitated_is_refused(behavior, school, words):
    with pytest.raises(RunError, match=words):
        train(behavior, School(**school))


def test_unity_has_no_teachers():
    from tests.stand_in import make_build

    settings = {"default_settings": imitating("online_bc")}
    with (
        UnityWorld(make_build(".", "balance", agents=1), base_port=0) as world,
        pytest.raises(RunError, match="no broadcasting"),
    ):
        learn(settings, world, verbose=0)
