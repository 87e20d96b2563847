import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter import experiment as ce
from canter.experiment.builders.seeding import EnvSeeds, run_offsets
from tests.experiment.builders.small import SEEDS, Walks, builder, weights


def received(run):
    SEEDS.clear()
    run()
    return {mode: [seed for kind, seed in SEEDS if kind == mode] for mode in ("train", "test")}


@pytest.mark.parametrize("kind", [ce.PPOExperimentBuilder, ce.DQNExperimentBuilder])
@pytest.mark.parametrize(
    ("factory", "sampling", "train", "test"),
    [
        ({}, {}, [42, 43], [44, 45]),
        ({}, dict(training_seed=5), [5, 6], [7, 8]),
        (dict(train_seed=10), {}, [10, 11], [12, 13]),
        (dict(train_seed=10, test_seed=3), dict(train_seed=10), [10, 11], [3, 4]),
        (dict(test_seed=3), dict(train_seed=10), [10, 11], [3, 4]),
    ],
)
def test_each_environment_is_seeded_once_and_not_by_the_model(kind, factory, sampling, train, test):
    made = builder(kind, Walks(**factory), config=dict(seed=777), update_per_step=1 / 16, **sampling)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert received(made.build().run) == dict(train=train, test=test)


def test_seeds_that_disagree_or_overlap_draw_a_warning():
    with pytest.warns(UserWarning, match="train_seed=5, and the environment factory has train_seed=10"):
        assert received(builder(factory=Walks(train_seed=10), train_seed=5).build().run)["train"] == [10, 11]
    with pytest.warns(UserWarning, match="test seeds start from 2 instead"):
        seeds = received(builder(factory=Walks(train_seed=0, test_seed=0)).build().run)
    assert seeds == dict(train=[0, 1], test=[2, 3])


def test_each_seed_has_its_own_effect():
    def trained(seed=1, **factory):
        return weights(builder(factory=Walks(**factory), config=dict(seed=seed)).build().run().model)

    assert trained() == trained() == trained(test_seed=900)
    assert trained(seed=2) != trained() != trained(train_seed=7)


@pytest.mark.parametrize("factory", [{}, dict(train_seed=0, test_seed=1000), dict(train_seed=2001, test_seed=0)])
def test_no_two_environments_of_a_collection_share_a_seed(factory):
    collection = builder(factory=Walks(**factory)).build_seeded_collection(4)
    seeds = received(lambda: collection.run("sequential", show_progress=False))
    assert len(seeds["train"]) == len(seeds["test"]) == 8 and len({*seeds["train"], *seeds["test"]}) == 16
    assert len({one.config.seed for one in collection}) == len({one.name for one in collection}) == 4
    assert collection.experiments[0].seeds == builder(factory=Walks(**factory)).build().seeds


@given(st.integers(0, 5000), st.integers(-6, 6), st.integers(1, 1500), st.integers(1, 1500), st.integers(1, 12))
@pytest.mark.filterwarnings("ignore:The training environments")
def test_offsets_keep_any_seeds_apart(train, thousands, n_train, n_test, count):
    seeds = EnvSeeds.of(train, abs(train + 1000 * thousands), n_train, n_test)
    used = [
        seed + offset for offset in run_offsets(seeds, 0, count) for seed in (*seeds.train, *seeds.test, seeds.watch)
    ]
    assert len(set(used)) == count * (n_train + n_test + 1)


def test_runs_made_by_hand_that_share_seeds_draw_a_warning():
    runs = [builder(config=dict(seed=seed)).with_name(f"run{seed}").build() for seed in (0, 1)]
    with pytest.warns(UserWarning, match="run0 and run1 have the same settings and share a seed"):
        ce.ExperimentCollection(runs).run("sequential", show_progress=False)


def test_a_factory_seeds_its_own_environments():
    envs = Walks(train_seed=3, test_seed=20).create_envs(2, 1)
    assert received(lambda: (envs.train_envs.reset(), envs.test_envs.reset())) == dict(train=[3, 4], test=[20])
