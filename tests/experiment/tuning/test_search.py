"""The driver, with trials that are scripted."""

import csv
import multiprocessing
import os
import shutil
import signal
import statistics
import sys
import threading
from pathlib import Path

import optuna
import pytest
import yaml

from canter.experiment.errors import RunError
from canter.experiment.tuning.methods import make_pruner
from canter.experiment.tuning.storage import without_password

SAMPLE = Path(__file__).parent / "search_format_1"


def gammas(result):
    return [trial.options.get("gamma") for trial in result.trials]


def gamma_in(config_file):
    return yaml.safe_load(config_file.read_text())["CartPole-v1"].get("gamma")


def stop_at(number, step, how):
    def fault(job, at):
        if (job.number, at) == (number, step):
            how()

    return fault


def interrupt():
    raise KeyboardInterrupt


def test_the_base_settings_come_first_and_the_config_follows_the_best(search):
    written = []
    config = search.folder / "best.yml"
    search.fault = lambda job, step: written.append(gamma_in(config)) if step == 500 and job.number else None
    result = search(trials=6, seeds=3)
    assert result.base is result.trials[0] and result.base.options == {}
    assert result.base.score == pytest.approx(-0.29) and result.study.trials[0].params == {"gamma": 0.99}
    leaders = [min(gammas(result)[:end], key=lambda gamma: abs((gamma or 0.99) - 0.7)) for end in range(1, 7)]
    assert [*written, gamma_in(config)] == leaders and len(set(leaders)) > 1
    assert result.best.options == {"gamma": leaders[-1]} == result.study.best_params
    assert {tuple(job.seeds) for job in search.jobs} == {(3, 1003, 2003)} and result.fresh_seed == 3003


def test_no_two_environments_of_a_trial_share_a_seed(search):
    search(trials=2, seeds=2, space={"n_envs": [995]}, eval_episodes=6)
    assert [job.seeds for job in search.jobs] == [[3, 1003], [3, 2003]]


def test_a_search_that_is_stopped_ends_as_an_unbroken_one(search, tmp_path):
    whole = search(trials=13, pruner="median", out=tmp_path / "whole")
    assert {trial.state for trial in whole.trials} == {"complete", "pruned"} and len(set(gammas(whole))) == 13
    search.jobs.clear()
    search(trials=2, pruner="median")
    for number, step in [(3, 1000), (11, 500)]:
        search.fault = stop_at(number, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            search(trials=13, pruner="median", seed=None)
        assert (search.folder / "trials.csv").read_text().splitlines()[-1].startswith(f'{number},"unfinished"')
    search.fault = stop_at(None, None, None)
    assert search(trials=13, pruner="median").trials == whole.trials == search(trials=13).trials
    assert search.numbers == sorted([*range(13), 3, 11])


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_killed_search_goes_on_even_from_half_a_line(search, tmp_path):
    whole = search(trials=4, out=tmp_path / "whole")
    search.fault = stop_at(2, 1000, lambda: os.kill(os.getpid(), signal.SIGKILL))
    (child := multiprocessing.get_context("fork").Process(target=search, kwargs={"trials": 4})).start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    with (search.folder / "study.jsonl").open("ab") as journal:
        journal.write(b'{"op_code":7,"worker')
    search.fault, search.jobs = stop_at(None, None, None), []
    assert search(trials=4).trials == whole.trials == search(trials=4).trials
    assert search.numbers == [2, 3]


def test_a_seeded_sampler_of_ones_own_does_not_repeat_itself(search):
    search(trials=2, sampler=optuna.samplers.RandomSampler(0))
    assert len(set(gammas(search(trials=3, sampler=optuna.samplers.RandomSampler(0))))) == 3


def test_settings_that_were_tried_are_not_trained_again(search):
    result = search(trials=6, space={"gamma": [0.1, 0.6]})
    assert len(search.jobs) == 3
    assert {(trial.options["gamma"], round(trial.score, 6)) for trial in result.trials[1:]} == {
        (0.1, -0.6),
        (0.6, -0.1),
    }


def test_confirming_sees_through_a_lucky_seed_and_resumes(search):
    search.luck = lambda job: 5 if (job.number, job.seeds) == (2, [3]) else 0
    lucky = search(trials=8)
    assert lucky.best.number == 2
    search.jobs, search.fault = [], stop_at(2, 500, interrupt)
    with pytest.raises(KeyboardInterrupt):
        search(trials=8, confirm=2)
    assert gamma_in(lucky.config_file) == lucky.best.options["gamma"]
    search.fault = stop_at(None, None, None)
    result = search(trials=8, confirm=2)
    truly = min(gammas(result)[1:], key=lambda gamma: abs(gamma - 0.7))
    assert gamma_in(result.config_file) == result.best.options["gamma"] == truly != lucky.best.options["gamma"]
    assert len(search.jobs) == 6 * 2 + 1 and {job.seeds[0] for job in search.jobs} == {1003, 2003}
    assert result.base.further_scores == [pytest.approx(-0.29)] * 2 and result.fresh_seed == 3003
    assert search(trials=8).best == result.best and search(trials=9).best == lucky.best


@pytest.mark.parametrize(("trials", "further"), [(9, 0), (21, 2)])
def test_by_default_a_longer_search_is_confirmed_on_more_seeds(search, trials, further):
    assert len(search(trials=trials, confirm=None).best.further_scores) == further


def test_a_leader_that_fails_on_a_further_seed_is_not_chosen(search):
    leader = search(trials=3).best
    search.fault = lambda job, step: 1 / ((job.number, job.seeds) != (leader.number, [2003]))
    assert search(trials=3, confirm=2).best.number != leader.number


def test_a_timeout_starts_no_more_trials(search):
    assert [trial.state for trial in search(trials=5, timeout=1e-6).trials] == ["complete"]


def test_the_median_pruner_holds_a_score_against_those_of_the_same_step():
    study = optuna.create_study(direction="maximize", pruner=make_pruner("median", 100, 20))
    for score in range(5):
        study.add_trial(
            optuna.trial.create_trial(value=score, intermediate_values=dict.fromkeys([20, 100, 200], score))
        )
    trial, verdicts = study.ask(), []
    for step, score in [(20, -5), (100, 9), (200, 1)]:
        trial.report(score, step)
        verdicts.append(trial.should_prune())
    assert verdicts == [False, False, True]


def test_halving_prunes_but_never_the_base_settings(search):
    class Always(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return True

    assert [trial.state for trial in search(trials=2, pruner=Always()).trials] == ["complete", "pruned"]
    assert {trial.state for trial in search(trials=8, pruner="halving").trials[2:]} == {"complete", "pruned"}


def test_failed_trials_are_recorded_and_their_like_is_avoided(search):
    def diverge(job, step):
        if job.settings.options["gamma"] < 0.6:
            raise ValueError('=HYPERLINK("x"),\n[red]')

    search.fault = diverge
    result = search(trials=30)
    failed = [trial for trial in result.trials if trial.state == "failed"]
    assert len(result.trials) == 30 and all(trial.options["gamma"] < 0.6 for trial in failed)
    assert statistics.fmean(trial.state == "failed" for trial in result.trials[10:]) < 0.4  # 0.6 by chance
    assert {result.study.trials[trial.number].state for trial in failed} == {optuna.trial.TrialState.PRUNED}
    assert failed[0].score is None and "HYPERLINK" in failed[0].error
    assert "in diverge" in (search.folder / "errors" / f"trial-{failed[0].number}.txt").read_text()


def test_settings_that_make_no_model_are_a_failed_trial(search):
    result = search(trials=2, space={"use_sde": [True]})
    assert result.trials[1].state == "failed" and "gSDE" in result.trials[1].error and search.numbers == [0]


@pytest.mark.parametrize(("works", "failures", "words"), [(0, 5, "Every trial has"), (2, 10, "The last 10 trials")])
def test_a_search_in_which_all_fails_stops_and_loses_no_trial_to_that(search, works, failures, words):
    def break_down(job, step):
        if job.number >= works:
            raise OSError("no licence")

    search.fault = break_down
    with pytest.raises(RunError, match=f"{words}.*no licence"):
        search(trials=50)
    assert len(search.jobs) == works + failures
    search.fault = stop_at(None, None, None)
    result = search(trials=3)
    assert sum(trial.state == "complete" for trial in result.trials) == 3 and result.base.state == "complete"


def test_text_in_the_table_is_no_formula(search):
    result = search(trials=2, space=lambda trial: {"tensorboard_log": '=1+1,"x"\n', "policy_kwargs.net_arch": [4, 4]})
    with result.table_file.open(newline="") as file:
        base, other = csv.DictReader(file)
    assert (other["tensorboard_log"], other["policy_kwargs.net_arch"]) == ('\'=1+1,"x"\n', "[4,4]")
    assert (base["note"], float(base["score"]), float(base["seed 3"])) == (
        "The base settings",
        *[result.base.score] * 2,
    )


def test_other_settings_in_the_same_study_are_named(search):
    search(trials=1)
    before = (search.folder / "study.jsonl").read_bytes()
    with pytest.raises(RunError) as refusal:
        search(seed=4, seeds=2, eval_episodes=3, options={"vf_coef": 0.1}, space={"gamma": "uniform(0, 0.5)"})
    for change in ["--seed was 3, and is now 4", "--seeds was 1", "--eval-episodes was 10", "vf_coef was 0.5"]:
        assert change in str(refusal.value)
    assert "gamma was uniform(0.0, 1.0), and is now uniform(0.0, 0.5)" in str(refusal.value)
    assert (search.folder / "study.jsonl").read_bytes() == before
    with pytest.raises(RunError, match="results of another study"):
        search(study_name="other")


def test_a_configs_seed_does_not_give_way_to_the_studys(search, tmp_path):
    (config := tmp_path / "a2c.yml").write_text("seed: 3")
    assert search(trials=1, seed=None, config=config).seeds == [3]
    config.write_text("seed: 4")
    with pytest.raises(RunError, match="seed was 3, and is now 4"):
        search(trials=2, seed=None, config=config)


def test_two_drivers_cannot_write_one_folder(search, monkeypatch):
    monkeypatch.setattr("canter.training.resume.lock._PATIENCE", 0.01)
    refusals = []

    def second():
        with pytest.raises(RunError, match="is in use") as refusal:
            search(trials=1)
        refusals.append(refusal)

    search(trials=1, on_start=lambda _: ((thread := threading.Thread(target=second)).start(), thread.join()))
    assert len(refusals) == 1


def test_a_database_holds_several_studies_and_each_has_one_driver(search, tmp_path):
    url = f"sqlite:///{tmp_path / 'all.db'}"
    first = search(trials=2, storage=url, study_name="a/b", out=None)
    assert first.folder == Path("runs/tune_a-b") and not (first.folder / "study.jsonl").exists()
    assert optuna.load_study(study_name="a/b", storage=url).best_value == first.best.score
    shared = {"storage": tmp_path / "all.db", "study_name": "a/b"}
    with pytest.raises(RunError, match="taken over"):
        search(**shared, on_start=lambda _: search(**shared, trials=3, out=tmp_path / "second"))
    assert search.numbers == [0, 1, 2]
    optuna.create_study(storage=url, study_name="foreign")
    with pytest.raises(RunError, match="not made by canter"):
        search(storage=url, study_name="foreign", out=None)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("study.jsonl", b"my notes", "not an Optuna journal"),
        ("study.jsonl", b'{"op_code":0}\n', "damaged"),
        ("best.yml", b"mine", "no search wrote"),
        ("search.json", b"[", "damaged"),
        ("search.json", b'{"format": 2}', "newer canter"),
    ],
)
def test_files_that_are_not_the_searchs_are_refused_and_kept(search, name, contents, cause):
    search.folder.mkdir()
    (search.folder / name).write_bytes(contents)
    with pytest.raises(RunError, match=cause):
        search(trials=1)
    assert (search.folder / name).read_bytes() == contents


def test_a_storages_password_is_not_shown():
    assert without_password("open mysql://me:p@ss@host/db?pwd=x&a=1.") == "open mysql://me:***@host/db?pwd=***&a=1."


def test_a_study_of_format_1_goes_on(search):
    """It was stopped in its fourth trial."""
    shutil.copytree(SAMPLE, search.folder)
    result = search(trials=5, seed=None)
    assert [trial.state for trial in result.trials] == ["complete", "complete", "failed", "complete", "complete"]
    assert search.numbers == [3, 4] and result.seeds == [3] and result.base.score == pytest.approx(-0.29)
    assert gamma_in(result.config_file) == result.best.options["gamma"]
