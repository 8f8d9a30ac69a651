from random import Random

import pytest

from adamk.catalogue.tree import PrefixTree
from adamk.errors import InputError


def paths_of(tree, node=0):
    if tree.is_leaf(node):
        return [()]
    _, first, count = tree.nodes[node]
    tokens = tree.nodes[first : first + count, 0].tolist()
    return [(token, *rest) for token in tokens for rest in paths_of(tree, tree.child(node, token))]


@pytest.mark.parametrize("seed", range(30))
def test_the_paths_are_the_choices_with_end_tokens_where_another_goes_on(seed):
    random = Random(seed)
    choices = [tuple(random.choices(range(1, 5), k=random.randint(1, 4))) for _ in range(random.randint(1, 40))]
    begun = {choice[:length] for choice in choices for length in range(len(choice))}
    expected = {choice + end for choice in choices for end in ([(0,), (9,)] if choice in begun else [()])}
    assert paths_of(PrefixTree.of(choices, {0, 9})) == sorted(expected)


@pytest.mark.parametrize(
    ("choices", "end_tokens", "cause"),
    [
        ([], {0}, "at least one choice"),
        ([[1], []], {0}, "none may be empty"),
        (["text"], {0}, "list of token ids"),
        ([[1, -1]], {0}, "outside the model's vocabulary"),
        ([[2**31]], {0}, "outside the model's vocabulary"),
        ([[1], [1, 2]], (), "no end token to part them"),
        ([[1, 0, 2]], {0}, "holds the end token 0"),
    ],
)
def test_choices_that_cannot_work_are_refused(choices, end_tokens, cause):
    with pytest.raises(InputError, match=cause):
        PrefixTree.of(choices, end_tokens)
