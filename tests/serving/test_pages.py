from collections import Counter
from random import Random

import pytest

from adamk.scheduling.memory.pages import PagePool, page_keys


def test_a_key_stands_for_everything_up_to_its_pages_end():
    keys = page_keys([1, 2, 3, 4, 5, 6, 7], 2)
    assert len(keys) == 3
    assert page_keys([1, 2, 3, 4], 2) == keys[:2]
    assert set(page_keys([9, 2, 3, 4, 5, 6], 2)).isdisjoint(keys)
    assert len(set(page_keys([0] * 6, 2))) == 3


def test_the_longest_unused_prefix_is_evicted_first_and_from_its_end():
    pool, old, new = PagePool(4), page_keys([1, 2], 1), page_keys([3, 4], 1)
    for keys in (old, new):
        pages, _ = pool.take(2, keys)
        pool.publish(pages, keys)
        pool.release(pages)
    assert (pool.used, pool.cached) == (0, 4)
    pool.take(1, [])
    assert (pool.take(1, old[:1])[1], pool.take(2, new)[1]) == (1, 2)


def test_pages_in_use_are_shared_even_when_the_pool_is_full():
    pool, keys = PagePool(3), page_keys([1, 2], 1)
    pages, _ = pool.take(3, keys)
    pool.publish(pages, keys)
    assert pool.take(3, keys) is None
    assert pool.take(2, keys) == (pages[:2], 2)


@pytest.mark.parametrize("seed", range(20))
def test_a_found_page_holds_the_prefix_and_a_fresh_one_has_no_other_user(seed):
    random, pool, content, held = Random(seed), PagePool(12), {}, []
    for _ in range(300):
        if held and random.random() < 0.45:
            pages = held.pop(random.randrange(len(held)))
            if random.random() < 0.1:
                pool.withdraw(pages)
            pool.release(pages)
        else:
            tokens = random.choices((0, 1), k=random.randint(1, 5))
            keys, users = page_keys(tokens, 1), Counter(page for pages in held for page in pages)
            if (taken := pool.take(len(tokens), keys)) is None:
                assert len(tokens) > 12 - len(users)
                continue
            pages, found = taken
            assert len(set(pages)) == len(tokens) and not any(users[page] for page in pages[found:])
            assert [content[page] for page in pages[:found]] == [tokens[: n + 1] for n in range(found)]
            content |= {page: tokens[: n + 1] for n, page in enumerate(pages)}
            pool.publish(pages, keys)
            held.append(pages)
        assert pool.used == len({page for pages in held for page in pages})
    for pages in held:
        pool.release(pages)
    assert sorted(pool.take(12, [])[0]) == list(range(12))
