import math

import hypothesis
from hypothesis import given
from hypothesis import strategies as st

from jquant.generation.page_table import PageTable

# A row, and what it takes if it is free: whose pages it starts with, how many, and its most tokens.
EVENTS = st.tuples(st.integers(0, 3), st.sampled_from("ab"), st.integers(0, 3), st.integers(1, 200))


@hypothesis.settings(max_examples=100)
@given(st.lists(EVENTS, max_size=40), st.integers(7, 12))
def test_no_page_leaks_or_has_two_writers(events, limit):
    pages, running = PageTable(4, 7, 1, limit), {}
    for row, owner, shared, more in events:
        keys, most = [(owner, i) for i in range(shared)], 64 * shared + more
        if row not in running:
            held = {key for others, _, _ in running.values() for key in others}
            wanted = [*running.values(), (keys, 64 * shared, most)]
            needed = len(held | set(keys)) + sum(math.ceil(n / 64) - len(k) for k, _, n in wanted)
            new = pages.admit(row, keys, most)
            assert (new is None) == (needed > limit)
            if new is not None:
                assert new == [i for i in range(shared) if keys[i] not in held]
                running[row] = wanted[-1]
        elif more > 150:
            pages.release(row)
            del running[row]
        else:
            keys, tokens, most = running[row]
            pages.extend(row, tokens + more)
            running[row] = keys, min(most, tokens + more), most

        contents = {}
        for row, listed in enumerate(pages.table.tolist()):
            keys, tokens, _ = running.get(row, ([], 0, 0))
            count = math.ceil(tokens / 64)
            assert listed[count:] == [-1] * (7 - count)
            for i, page in enumerate(listed[:count]):
                content = keys[i] if i < len(keys) else (row, i)
                assert contents.setdefault(page, content) == content
        assert all(0 <= page < pages.size <= limit for page in contents)
        assert pages.held == len(contents) == len(set(contents.values()))
