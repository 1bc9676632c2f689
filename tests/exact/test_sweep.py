"""A sweep gives what separate solves give."""

import numpy as np
import pytest

import mdpkit as mk
from tests.centre import centre


def test_values_and_changes_are_those_of_separate_solves():
    model = mk.gallery.forest(ages=8)
    frame = mk.sweep(model, discount=[0.5, 0.9], fire=np.linspace(0.05, 0.9, 4))
    solutions = [mk.solve(model.replace(discount=d, fire=f)) for d, f in frame.select("discount", "fire").rows()]
    assert frame["value"].to_list() == pytest.approx([own.start_value for own in solutions], abs=2e-6)
    before = [0, 0, 1, 2, 0, 4, 5, 6]
    differing = [int((own.policy != solutions[i].policy).sum()) for own, i in zip(solutions, before, strict=True)]
    assert frame["changed"].to_list() == differing
    assert [frame["policy"][i] != frame["policy"][j] for i, j in enumerate(before)] == [n > 0 for n in differing]
    assert any(differing)


def test_starts_are_warm_even_where_the_states_change():
    frame = mk.sweep(centre(), room=[60, 60, 59, 12])
    assert frame["value"][3] == pytest.approx(mk.solve(centre(room=12)).gain)
    assert frame["iterations"][1] < frame["iterations"][0]
    assert frame["changed"][1] == 0


def test_averages_and_values_are_not_mixed():
    with pytest.raises(ValueError, match="Sweep them apart"):
        mk.sweep(centre(), interest=[0, 0.1])


def test_a_tie_is_no_change():
    def model(bonus):
        return mk.from_pairs([0, 0], [0, 1], [[1], [1]], rewards=[1, 1 + bonus], discount=0.5)

    assert mk.sweep(model, bonus=[1, 0])["changed"].to_list() == [0, 0]
    assert mk.sweep(model, bonus=[1, -1])["changed"].to_list() == [0, 1]


@pytest.mark.parametrize("repeat", [False, True])
def test_lists_of_models(repeat):
    models = [mk.gallery.forest(ages=4), mk.gallery.forest(ages=4, discount=0.5)]
    frame = mk.sweep(models, fire=[0.1, 0.1, 0.95], repeat=repeat)
    assert frame["value"][2] == pytest.approx(
        mk.solve([m.replace(fire=0.95) for m in models], repeat=repeat).start_value
    )
    assert frame["changed"][1] == 0
    assert mk.sweep(models[0], fire=[0.1, 0.95], horizon=6)["changed"][1] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "one or two"),
        ({"fire": 0.1}, "list of its values"),
        ({"fier": [0.1]}, "no setting 'fier'"),
        ({"fire": [0.1, 2.0]}, "With fire = 2.0: State"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        mk.sweep(mk.gallery.forest(ages=3), **settings)


def test_whole_numbers_among_real_ones_make_one_numeric_column():
    assert mk.sweep(mk.gallery.forest(ages=3), fire=[0, 0.5])["fire"].dtype.is_float()


def test_a_list_of_horizons_is_a_setting():
    model = mk.gallery.forest(ages=3)
    frame = mk.sweep(model, fire=[0.1, 0.2], horizon=range(2, 5))
    expected = [mk.solve(model.replace(fire=f), horizon=h).start_value for f in (0.1, 0.2) for h in (2, 3, 4)]
    assert frame["value"].to_list() == pytest.approx(expected)
    assert frame["horizon"].to_list() == [2, 3, 4] * 2


def test_a_change_from_waiting_for_ever_is_marked():
    def offer(prize):
        rows = {"state": [0, 0], "action": ["wait", "go"], "next_state": [0, 1], "probability": [1, 1]}
        return mk.from_table(rows | {"reward": [0, prize]}, discount=1, terminal=[1], start=0)

    assert mk.sweep(offer, prize=[-1, 1])["changed"].to_list() == [0, 1]
