import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jquant.generation import prefill_plan, prefixes, steps


@given(st.lists(st.integers(0, 3000), max_size=200), st.integers(1, 20))
def test_batches_hold_each_row_once_with_little_padding(lengths, most):
    batches = list(prefill_plan.batches(lengths, most))
    assert sorted(i for batch in batches for i in batch.members) == list(range(len(lengths)))
    for members, rows, size in batches:
        assert 0.75 * rows <= len(members) <= rows <= most
        assert {steps.bucket(lengths[i], 32) for i in members} == {size}


@given(st.lists(st.integers(0, 400), max_size=200))
def test_chunks_hold_each_sequence_once_and_have_no_room_for_a_later_one(lengths):
    chunks = list(prefill_plan.chunks(lengths, (64, 256)))
    assert sorted(i for chunk in chunks for i in chunk.members) == list(range(len(lengths)))
    for at, (members, _, size) in enumerate(chunks):
        room = size - sum(lengths[i] for i in members)
        later = [lengths[i] for chunk in chunks[at + 1 :] for i in chunk.members]
        assert room >= 0
        assert len(members) == 1 if size > 256 else all(length > room for length in later)


@given(st.sets(st.lists(st.integers(0, 1), max_size=6).map(tuple), min_size=4))
def test_a_family_shares_its_prefix(patterns):
    prompts = [tuple(np.repeat(pattern, 40).tolist()) for pattern in patterns]
    families = list(prefixes.families(prompts))
    assert sorted(i for _, members in families for i in members) == list(range(len(prompts)))
    for shared, members in families:
        assert shared == 0 or (shared >= 64 and len(members) > 1)
        assert [len(prefix) for prefix in {prompts[i][:shared] for i in members}] == [shared]


def test_each_document_after_a_system_prompt_is_a_family():
    prompts = [(0,) * 70 + (document,) * 500 + (i,) for document in (1, 2) for i in range(3)]
    found = list(prefixes.families([(0,) * 71, *prompts, (9,)]))
    assert found == [(570, [1, 2, 3]), (570, [4, 5, 6]), (0, [0, 7])]
