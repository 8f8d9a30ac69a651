"""What a kernel promises besides right logits. The same checks run on the emulator and on a GPU."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from adamk.errors import CheckError
from adamk.graph.codecs.packing import unpack
from adamk.runtime.weights.converting import quantise_packed
from tests.graphs import decoder, packed
from tests.kernels.rig import TOLERANCES, Rig, distance

OPTIONS = {"batch": 2, "max_context": 64, "attention_splits": 2, "counted": 0, "digits": 1}
RIGS = {
    "16-bit": (decoder(dtype="fp16"), OPTIONS),
    "digits": (packed(decoder(dtype="fp16", layers=1), "int4/g128/sym/fp16"), OPTIONS),
    "direct": (decoder(dtype="fp16", layers=1), OPTIONS | {"direct": 1, "counted": 1, "consumer_warps": 4}),
    "halves": (decoder(layers=1), OPTIONS | {"direct": 1, "consumer_warps": 4}),
}


@contextmanager
def changed(*tensors):
    saved = [tensor.clone() for tensor in tensors]
    yield tensors
    for tensor, old in zip(tensors, saved, strict=True):
        tensor.copy_(old)


def repeats_are_bit_identical_whatever_the_neighbour_does(rig):
    rig.fill([40, 40])
    first = rig.step([7, 9], [40, 33])[0]
    for tokens, lengths in (([7, 9], [40, 33]), ([7, 100], [40, 2]), ([7], [40])):
        assert torch.equal(rig.step(tokens, lengths)[0], first)


def advancing_feeds_each_token_into_the_next_step(rig):
    rig.fill([31, 0])
    tokens, lengths, tables = rig.inputs([7, 3], [31, 0])
    for length in (31, 32, 33):
        expected = rig.reference(tokens.tolist(), [length, 0])[0]
        rig.kernel.step(tokens, lengths, tables, advance=True)
        assert distance(rig.kernel.logits[0], expected) < TOLERANCES[rig.graph.dtype]
        assert (tokens.tolist(), lengths.tolist()) == ([int(rig.kernel.logits[0].argmax()), 3], [length + 1, 0])


def the_first_of_tied_negative_logits_wins(rig):
    """No padding row, whose logit would be 0, takes part."""
    rig.fill([5])
    with changed(rig.weights["lm_head.weight"]) as (head,):
        head[:] = head[int(rig.step([1], [5])[0].argmin())].clone()
        head[[150, 202]] *= 0.5
        logits = rig.step([1], [5])[0]
    assert logits.max() < 0
    assert logits[150] == logits[202]
    assert rig.kernel.next_tokens[0] == 150


def a_row_that_is_not_finite_fails_alone(rig):
    rig.fill([9, 9])
    clean = rig.step([4, 5], [9, 9])[1]
    with changed(rig.weights["model.embed_tokens.weight"]) as (table,):
        table[4, 77] = torch.inf
        tokens, lengths, tables = rig.inputs([4, 5], [9, 9])
        rig.kernel.step(tokens, lengths, tables, advance=True)
        rig.kernel.check()
    assert rig.kernel.next_tokens.tolist() == [-1, int(clean.argmax())]
    assert torch.equal(rig.kernel.logits[1], clean)
    assert lengths.tolist() == [0, 10]


def a_value_that_is_not_finite_survives_every_hand_over(rig):
    for name in ("input_layernorm", "post_attention_layernorm"):
        with changed(rig.weights[f"model.layers.0.{name}.weight"]) as (gain,):
            gain[9] = torch.nan
            rig.fill([9])
            assert rig.step([4], [9]).isnan().all()
            assert rig.kernel.next_tokens[0] == -1


def zeros_stay_zeros(rig):
    """Norms would blow the least remainder up, layer by layer."""
    with changed(rig.weights["model.embed_tokens.weight"]) as (table,):
        table[4] = 0
        for _ in range(2):
            assert not rig.step([4], [1]).any()


def large_activations_survive_the_norm_in_fp16(rig):
    gain = rig.weights["model.layers.0.input_layernorm.weight"]
    with changed(rig.weights["model.embed_tokens.weight"], gain) as (table, _):
        table[:, 3], gain[3] = 60000, 1.5  # their product is past fp16's range; the normed value is 17
        rig.fill([20])
        assert distance(rig.step([4], [20]), rig.reference([4], [20])) < TOLERANCES[rig.graph.dtype]


def small_activations_survive_beside_an_outlier(rig):
    """The outlier's weights round to 0, so the result rests on values a thousandth its size."""
    gain = rig.weights["model.layers.0.post_attention_layernorm.weight"]
    readers = {name: rig.weights[name] for name in rig.weights if "layers.0.mlp" in name and "down" not in name}
    with changed(gain, *readers.values()):
        gain[5] = 1000
        for name, tensor in readers.items():
            form = rig.graph.formats().get(name)
            matrix = unpack(tensor, form, rig.graph.tensors()[name], torch.float32) if form else tensor.clone()
            matrix[:, 5] = 0
            tensor.copy_(quantise_packed(matrix, form) if form else matrix)
        rig.fill([20])
        assert distance(rig.step([4], [20]), rig.reference([4], [20])) < TOLERANCES[rig.graph.dtype]


def bad_inputs_are_refused_until_a_reset(rig):
    rig.fill([8])
    good = rig.step([1], [8])
    for token, length, cause in ((203, 8, "token id"), (-1, 8, "token id"), (1, 65, "length"), (1, -2, "length")):
        for inputs in (([token], [length]), ([1], [8])):
            with pytest.raises(CheckError, match=cause):
                rig.step(*inputs)
            assert rig.kernel.next_tokens.tolist() == [-1, -1]
        rig.kernel.reset()
    assert torch.equal(rig.step([1], [8]), good)


CHECKS = (
    repeats_are_bit_identical_whatever_the_neighbour_does,
    advancing_feeds_each_token_into_the_next_step,
    the_first_of_tied_negative_logits_wins,
    a_row_that_is_not_finite_fails_alone,
    a_value_that_is_not_finite_survives_every_hand_over,
    zeros_stay_zeros,
    large_activations_survive_the_norm_in_fp16,
    small_activations_survive_beside_an_outlier,
    bad_inputs_are_refused_until_a_reset,
)


def _skip_an_output(schedule):
    first, *others = schedule.phases
    return replace(schedule, phases=(replace(first, bounds=(*first.bounds[:-1], first.bounds[-1] - 1)), *others))


STALLS = {
    "a word is never written": (_skip_an_output, r"in layer 0, SM \d+ was waiting for `.+` from other SMs"),
    "a frame never comes": (
        lambda schedule: replace(schedule, loads=schedule.loads[:-1]),
        r"in layer 2, SM \d+ was waiting for a frame of weights for logits",
    ),
}


def assert_stall_is_named(flaw, device, code_path, timeout_us):
    """The schedule is broken after its check."""
    alter, message = STALLS[flaw]
    rig = Rig(decoder(), device, code_path=code_path, alter=alter, pages=2, counted=0)
    rig.kernel.timeout_us = timeout_us
    rig.fill([20])
    with pytest.raises(CheckError, match=message):
        rig.step([1], [20])
    assert rig.kernel.next_tokens.tolist() == [-1]
