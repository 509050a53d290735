"""A mask becomes the tightest pattern of the attention op that covers it."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpubench.importers.masks import Mask, covering


def shown(queries, keys, start, end, causal, window):
    back = (np.arange(queries) + end - queries)[:, None] - np.arange(keys)
    within = (start <= np.arange(keys)) & (np.arange(keys) < end)
    return within & (back >= 0 if causal else True) & (np.abs(back) < (window or 99))


def patterns(queries, keys):
    for start, end in itertools.combinations(range(keys + 1), 2):
        windows = [None, *range(1, keys)]
        kinds = itertools.product([False, True], windows) if end - start >= queries else [(False, None)]
        yield from ((Mask(*kind, end - start), shown(queries, keys, start, end, *kind)) for kind in kinds)


@settings(max_examples=60)
@given(st.integers(1, 5), st.integers(1, 7), st.data())
def test_every_pattern_is_read_as_itself_and_a_part_of_one_is_covered(queries, keys, data):
    every = list(patterns(queries, keys))
    _, seen = data.draw(st.sampled_from(every))
    part = seen & (np.random.default_rng(data.draw(st.integers(0, 99))).random((2, queries, keys)) < 0.7)
    for planes in (seen[None], part):
        mask = covering([(0, planes[:, :1]), (1, planes[:, 1:])], queries, keys)
        same = [one for kind, one in every if kind[:3] == (mask.causal, mask.window, mask.keys or keys)]
        cover = next(one for one in same if (one >= planes).all())
        assert mask.is_exact == (cover == planes).all()
        assert cover.sum() <= seen.sum() or not planes.any()
