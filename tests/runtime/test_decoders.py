"""The GPU's decode loop, over a stand-in for the megakernel that keeps its contract with the interpreter."""

from dataclasses import replace

import pytest
import torch

from adamk.errors import CheckError
from adamk.runtime.decoders import NOT_FINITE, InterpretedDecoder, KernelDecoder, greedy
from adamk.runtime.eager.batch import Row
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.generation import Request, generate_tokens
from adamk.runtime.kv_cache import PagedCache
from tests.artifact.samples import sample_bundle
from tests.checkpoint.samples import GRAPH, VOCABULARY, tensors

CONTEXT = 40


class StandInKernel:
    def __init__(self, info, interpreter, launches):
        self.info, self.interpreter, self.launches = info, interpreter, launches
        self.logits = torch.zeros(info.batch, VOCABULARY)
        self.next_tokens = torch.zeros(info.batch, dtype=torch.int32)
        self.fault = False

    def step(self, tokens, lengths, tables, advance=False):
        assert tokens.dtype == lengths.dtype == tables.dtype == torch.int32
        assert tables.shape == (len(tokens), 3) and len(tokens) <= self.info.batch and lengths.max() <= CONTEXT
        self.launches.append((self.info.batch, lengths.tolist()))
        for i, length in enumerate(lengths.tolist()):
            if length:
                self.logits[i] = self.interpreter.forward([Row([int(tokens[i])], length - 1, tables[i].tolist())])[0]
                self.next_tokens[i] = chosen = NOT_FINITE if self.fault else greedy(self.logits[i : i + 1])[0]
                if advance:
                    tokens[i], lengths[i] = (0, 0) if chosen == NOT_FINITE else (chosen, length + 1)

    def check(self):
        if self.fault:
            raise CheckError("a wait timed out")

    def reset(self):
        self.fault = False


class Setup:
    def __init__(self):
        weights = {name: tensor.float() for name, tensor in tensors().items()}
        self.interpreter = Interpreter(GRAPH, weights, PagedCache(GRAPH, 9, 16, "cpu", torch.float32))
        self.launches, self.kernels = [], []
        (info,) = sample_bundle().record.kernels
        variants = [replace(info, batch=size, max_context=CONTEXT, page_tokens=16) for size in (4, 1, 2)]
        self.decoder = KernelDecoder(variants, self._bind, torch.device("cpu"))

    def _bind(self, info):
        self.kernels.append(StandInKernel(info, self.interpreter, self.launches))
        return self.kernels[-1]

    def tokens(self, requests):
        return generate_tokens(requests, self.interpreter, self.decoder)


def request(length, max_tokens, row=0, end_tokens=()):
    return Request(Row(range(length), 0, [row + 6, row, row + 3]), max_tokens, end_tokens)


def test_rows_that_finish_leave_the_rest_to_the_smallest_variant():
    setup = Setup()
    ending = list(setup.tokens([request(9, 3)]))[-1].id
    requests = [request(15, 7), request(9, 20, 1, {ending}), request(35, 5, 2)]
    setup.launches.clear()
    tokens = list(setup.tokens(requests))
    assert tokens == list(generate_tokens(requests, setup.interpreter, InterpretedDecoder(setup.interpreter)))
    assert setup.launches == [
        (4, [16, 10, 36]), (4, [17, 11, 37]),
        (4, [18, 12, 38]),  # Queued before the end token was seen.
        (2, [18, 38]), (2, [19, 39]), (1, [20]), (1, [21]),
    ]  # fmt: skip


def test_one_step_is_always_queued_ahead_but_none_beyond_the_last():
    setup = Setup()
    assert [len(setup.launches) for _ in setup.tokens([request(5, 5)])] == [0, 2, 3, 4, 4]


def test_a_single_step_gives_logits_that_the_next_does_not_overwrite():
    setup = Setup()
    rows = [Row([4], 0, [0]), Row([5], 0, [1])]
    logits = setup.decoder.step(rows)
    setup.decoder.step([Row([6], 0, [0]), Row([7], 0, [1])])
    torch.testing.assert_close(logits, setup.interpreter.forward(rows), rtol=1e-4, atol=1e-4)


def test_a_fault_is_reported_as_itself_and_fails_one_request():
    setup = Setup()
    setup.kernels[0].fault = True
    with pytest.raises(CheckError, match="a wait timed out"):
        list(setup.tokens([request(5, 5)]))
    assert len(list(setup.tokens([request(5, 5)]))) == 5


def test_greedy_takes_the_first_of_equal_logits_and_never_one_beside_a_nan():
    logits = torch.tensor([[-3, -1, -1], [0, torch.nan, 9], [0, torch.inf, 9], [-torch.inf, 0, 9]])
    assert greedy(logits) == [1, NOT_FINITE, NOT_FINITE, NOT_FINITE]
