"""A program written against release 1 keeps working: its public surface may only grow."""

import json
import pkgutil

import pytest
from public_surface import breaks, surface
from support import DATA

from nnops import nnet as N

RELEASED = json.loads((DATA / "release1" / "surface.json").read_text())


def test_every_name_and_signature_of_release_1_is_kept():
    assert breaks(RELEASED, surface()) == []


def test_every_class_and_function_is_found_where_pickles_look_for_it():
    """If this fails after a move, add the old module to nnops/moved.py."""
    for home in json.loads((DATA / "release1" / "homes.json").read_text()):
        assert callable(pkgutil.resolve_name(home)), home


def test_ops_gain_no_public_attribute():
    """Users' ops may already use any other name."""
    public = [name for name in dir(N.NNOps) if not name.startswith("_")]
    assert [name for name in public if f"nnops.nnet.NNOps.{name}" not in RELEASED] == []


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ("a b=1", "a b=1 c=2 * d=3", True),
        ("a * b", "a=0 b", True),
        ("a / b", "a b **more", True),
        ("a b=1", "a", False),
        ("a b=1", "a c=1", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b=1", "a * b=1", False),
        ("a b=1", "a b=1 /", False),
        ("a b=1 c=2", "a c=2 b=1", False),
        ("a", "a * b", False),
        ("a **more", "a", False),
        ("a *rest", "a b=1 *rest", False),
    ],
)
def test_what_counts_as_a_break(before, after, is_kept):
    assert (breaks({"f": before.split()}, {"f": after.split(), "g": []}) == []) == is_kept
    assert breaks({"f": before.split()}, {}) == ["f is gone"]
