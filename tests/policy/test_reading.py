"""Users' own policy objects, whatever attributes they happen to have."""

import pytest

import mdpkit as mk

MODEL = mk.gallery.queue(size=10, discount=0.8)
NAMES = ["horizon", "rule", "chosen", "stages", "criterion", "columns", "mdp", "work", "actions_at", "iloc", "table"]


class WithMethod:
    def action(self, jobs):
        return jobs % 4


class WithCall:
    action = 3

    def __call__(self, jobs):
        return jobs % 4


class Subclass(WithMethod, mk.Policy):
    pass


@pytest.mark.parametrize("kind", [WithMethod, WithCall, Subclass])
@pytest.mark.parametrize("model", [MODEL, mk.tabulate(MODEL)])
def test_attributes_of_its_own_are_left_alone(kind, model):
    policy = kind()
    vars(policy).update(dict.fromkeys(NAMES, "average"))
    plain = WithMethod().action
    assert mk.simulate(model, policy, runs=5, seed=0).mean == mk.simulate(model, plain, runs=5, seed=0).mean
    assert mk.evaluate(model, policy).start_value == mk.evaluate(model, plain).start_value


def test_a_frame_of_probabilities_is_not_read_as_its_last_rows():
    limited = mk.solve_constrained(MODEL, {"effort": (lambda jobs, rate: rate, 0.01)})
    mixed = mk.solve(MODEL, temperature=0.1)
    for result in (limited, mixed):
        assert mk.evaluate(MODEL, result.to_frame()).start_value == pytest.approx(
            mk.evaluate(MODEL, result).start_value
        )
    with pytest.raises(mk.ModelError, match="two actions for state 0"):
        mk.evaluate(MODEL, mixed.to_frame().drop("probability"))
