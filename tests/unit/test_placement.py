import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.placement.topology import best_connected
from tests.support.hardware import gpus_and_links


def inner(chosen, links):
    return sum(links[a][b] for a, b in itertools.combinations(chosen, 2))


@pytest.mark.parametrize(
    "simulate", ["8xa100-40gb", "8xv100-32gb", "8xt4", "12xrtx3090", "16xv100-32gb"]
)
def test_the_choice_is_as_good_as_a_full_search(simulate, tmp_path):
    gpus, links = gpus_and_links(tmp_path, simulate)
    dice = random.Random(1)
    for _ in range(300):
        free = dice.sample(gpus, dice.randint(2, len(gpus)))
        size = dice.randint(1, len(free))
        required = free[: dice.randint(0, min(2, size))]
        sets = (s for s in itertools.combinations(free, size) if set(required) <= set(s))
        best = max(inner(chosen, links) for chosen in sets)
        assert inner(best_connected(free, required, size, links), links) == best


def test_small_pods_leave_the_best_sets_whole(tmp_path):
    gpus, links = gpus_and_links(tmp_path, "8xa100-40gb")
    free, given_out = list(gpus), []
    for size in (1, 2, 1, 4):
        chosen = best_connected(free, [], size, links)
        given_out.append(sorted(gpus.index(gpu) for gpu in chosen))
        free = [gpu for gpu in free if gpu not in chosen]
    assert given_out == [[0], [2, 3], [1], [4, 5, 6, 7]]


def test_a_size_that_no_full_search_could_finish_is_chosen_well():
    names = [str(number) for number in range(64)]
    links = {
        a: {b: 100 if int(a) % 2 == int(b) % 2 else 10 for b in names if b != a} for a in names
    }
    assert best_connected(names, ["1"], 32, links) == names[1::2]


ids = st.lists(st.sampled_from("abcdefgh"), max_size=10)


@given(ids, ids, st.integers(-1, 10))
def test_any_request_gets_a_valid_answer(available, required, size):
    chosen = best_connected(available, required, size, {"a": {"b": 5}, "b": {"a": 5}})
    offered = {*available, *required}
    assert set(required) <= set(chosen) <= offered
    assert len(chosen) == len(set(chosen)) == min(len(offered), max(size, len(set(required))))
