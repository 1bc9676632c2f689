"""Labels as rows of words."""

import enum
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mdpkit.compiler.codec import decoded, encoded, label_shape


class Sky(enum.Enum):
    CLEAR = "clear"
    WET = "wet"


class Site(NamedTuple):
    town: str
    sky: Sky


SITES = st.builds(Site, st.text(max_size=3), st.sampled_from(Sky))
LABELS = st.tuples(SITES, st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.booleans())


@given(st.lists(LABELS, min_size=1, max_size=8))
def test_labels_come_back_from_their_words(labels):
    shape = label_shape(labels, 0)
    assert decoded(shape, encoded(shape, labels)) == labels


@pytest.mark.parametrize(("odd", "named"), [(("a", 2**63), 2**63), (("a", 0.5), 0.5), ((1, 1), 1), (("a",), ("a",))])
def test_a_label_of_another_shape_is_named(odd, named):
    with pytest.raises(ValueError, match=r".") as caught:
        encoded(label_shape([("a", 1)], 0), [("a", 1), odd])
    assert caught.value.args == (named,)
