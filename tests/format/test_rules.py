from math import prod

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncckpt.format.rules import Rule, box_of
from tests.format.strategies import elements, regions, rules, shapes


@given(st.data())
def test_the_shares_cover_the_tensor_once_and_lie_in_what_is_held(data):
    shape = data.draw(shapes)
    rule, members = data.draw(rules(shape))
    assert rule.fits(shape, members)
    written = []
    for position in range(members):
        share = elements(shape, rule.share(shape, position, members)).tolist()
        assert set(share) <= set(elements(shape, rule.held(shape, position, members)))
        written += share
    assert sorted(written) == list(range(prod(shape)))


@given(st.data())
def test_the_writers_of_a_region_include_all_who_wrote_some_of_it(data):
    shape = data.draw(shapes)
    rule, members = data.draw(rules(shape))
    region = data.draw(regions(shape))
    wanted = set(elements(shape, region))
    needed = {
        position
        for position in range(members)
        if wanted & set(elements(shape, rule.share(shape, position, members)))
    }
    assert needed <= set(rule.writers(shape, members, region)) <= set(range(members))


@pytest.mark.parametrize("rule", [Rule(cuts=((0, 1024),)), Rule(chunk=4 * 96)])
def test_a_rank_that_wants_its_own_share_asks_no_other(rule):
    shape = 4096, 96
    assert rule.writers(shape, 1024, rule.share(shape, 700, 1024)) == (700,)


@given(st.integers(1, 20), st.integers(1, 8))
def test_cuts_are_those_of_torch_chunk(length, parts):
    chunks = [chunk.tolist() for chunk in torch.arange(length).chunk(parts)]
    boxes = [box_of((length,), ((0, parts),), index) for index in range(parts)]
    assert [list(range(at, at + n)) for (at,), (n,) in boxes if n] == chunks


@pytest.mark.parametrize(
    "rule",
    [
        Rule(),  # leaves members over
        Rule(replicas=3),
        Rule(chunk=2),  # leaves elements over
        Rule(offset=1, chunk=3),
        Rule(offset=-1, chunk=9),
        Rule(cuts=((2, 4),)),
        Rule(cuts=((0, 0),)),
        Rule(replicas=4, order=(0, 0)),
    ],
    ids=repr,
)
def test_a_rule_that_would_leave_a_gap_does_not_fit(rule):
    assert not rule.fits((3, 4), 4)
