import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replay.oracle import DTYPES, agree, agree_on_views, normal, operands, seeds, shapes


@settings(max_examples=2 * settings.default.max_examples)
@given(st.data(), shapes(1, 3, (5, 17, 1, 2, 8, 50)), st.booleans(), seeds)
def test_sorting_matches_with_ties_and_nan(data, shape, descending, seed):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))

    def both_forms(x):
        return *x.sort(dim=dim, descending=descending, stable=True), x.sort(dim, descending).values

    agree_on_views(both_forms, [data.draw(operands(shape, DTYPES))], seed, special=True, tolerance=0)


def test_long_and_empty_rows_are_left_to_aten():
    for shape in [(2, 500), (3, 0), ()]:
        agree(lambda x: tuple(torch.sort(x)), normal(shape), native=False)
