"""Hands out the KV pool's pages, and finds those that already hold the start of a prompt."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

_KEYS_A_PAGE = 16
"""Each turn of a conversation keeps the keys of all its pages, so there are more keys than pages."""


def page_keys(tokens: Sequence[int], page_tokens: int, scope: object = "") -> list[bytes]:
    """A key for each whole page. It stands for the scope and all tokens up to the page's end."""
    data, size = array("i", tokens).tobytes(), 4 * page_tokens
    keys = [blake2b(ascii(scope).encode(), digest_size=32).digest()]
    for end in range(size, len(data) + 1, size):
        keys.append(blake2b(keys[-1] + data[end - size : end], digest_size=32).digest())
    return keys[1:]


class Conversations:
    """Finds the pages of an earlier prompt and its reply, but only for a prompt that starts with all of both.

    The pages keep the keys of the request that filled them, which nobody else can work out. So a guess at another
    client's prompt finds nothing, whatever the guesser has sent before.
    """

    def __init__(self, page_tokens: int, pages: int) -> None:
        self._page_tokens = page_tokens
        self._room = _KEYS_A_PAGE * pages
        # By the key of a conversation's last whole page, oldest first, and then by its tokens after that page.
        self._known: OrderedDict[bytes, dict[tuple[int, ...], Sequence[bytes]]] = OrderedDict()

    def add(self, scope: object, tokens: Sequence[int], keys: Sequence[bytes]) -> None:
        if not keys:
            return
        own = page_keys(tokens, self._page_tokens, scope)
        tails, tail = self._known.setdefault(own[-1], {}), tuple(tokens[len(own) * self._page_tokens :])
        self._known.move_to_end(own[-1])
        self._room += len(tails.pop(tail, ())) - len(keys)
        tails[tail] = keys
        while self._room < 0:
            self._room += sum(map(len, self._known.popitem(last=False)[1].values()))

    def find(self, scope: object, prompt: Sequence[int]) -> Sequence[bytes]:
        """The keys of the longest conversation that the prompt continues."""
        for pages, key in reversed(list(enumerate(page_keys(prompt, self._page_tokens, scope), 1))):
            if tails := self._known.get(key):
                rest = tuple(prompt[pages * self._page_tokens : (pages + 1) * self._page_tokens])
                for length in range(len(rest), -1, -1):
                    if keys := tails.get(rest[:length]):
                        return keys
        return ()


class PagePool:
    """A page is blank, in use by one or more requests, or cached: unused, but still to be found by its key."""

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.used = 0
        self.drafted: set[int] = set()
        """The pages whose tokens a draft model has cached too."""
        self._users = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def free(self) -> int:
        return self.pages - self.used

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages that hold what the first of the keys name."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def take(self, count: int, keys: Iterable[bytes] = (), spare: int = 0) -> tuple[list[int], int] | None:
        """`count` pages, and how many of them, at the start, hold what `keys` name. None unless `spare` stay free."""
        pages = self.find(keys)
        found = len(pages)
        if count - sum(self._users[page] > 0 for page in pages) > self.free - spare:
            return None
        for page in pages:
            self._cached.pop(page, None)
        pages += [self._blank.pop() if self._blank else self._evict() for _ in range(count - found)]
        self.drafted.difference_update(pages[found:])
        for page in pages:
            self.used += not self._users[page]
            self._users[page] += 1
        return pages, found

    def publish(self, pages: Iterable[int], keys: Iterable[bytes]) -> None:
        """Call once the work that fills the pages is queued: whoever finds them is queued behind it."""
        for page, key in zip(pages, keys, strict=False):
            if key not in self._by_key and page not in self._keys:
                self._by_key[key], self._keys[page] = page, key

    def withdraw(self, pages: Iterable[int]) -> None:
        """Nobody finds these pages again."""
        for page in pages:
            if page in self._keys:
                del self._by_key[self._keys.pop(page)]

    def release(self, pages: Sequence[int], first_to_go: bool = False) -> None:
        for page in reversed(pages):  # A prefix's end is evicted before its start, without which it is useless.
            self._users[page] -= 1
            if self._users[page]:
                continue
            self.used -= 1
            if page in self._keys:
                self._cached[page] = None
                self._cached.move_to_end(page, last=not first_to_go)
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        self.withdraw([page])
        return page
