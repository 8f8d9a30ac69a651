"""Ops that keep a state of a fixed size in place of keys and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar

from adamk.graph.codecs import FLOAT32
from adamk.graph.op import Attr, Definition, Op, RecurrentState, Site, Weight, require

if TYPE_CHECKING:
    from torch import Tensor

HEAD_UNIT, LARGEST_HEAD, MOST_TAPS = 32, 128, 4
"""A lane of one warp holds four columns of a head, with their taps."""
LENGTH_EPS = 1e-6
"""Under the root, where a query or a key is brought to length 1."""
_CHUNK_TOKENS = 64


class Recurrent(Definition):
    """It is a stage of its own. Its weights are few, and stay in float32.

    It keeps a matrix for each head, and the last inputs of a convolution. Its inputs are q, k, v and z, and then its
    gates, which have a number for each head.
    """

    codec = FLOAT32
    label: ClassVar[str]
    convolved: ClassVar[str]
    """The order of q, k and v among the convolution's columns."""

    @staticmethod
    def sizes(op: Op) -> tuple[int, int, int, int]:
        """The heads, the key heads, and the size of a key and of a value."""
        heads, key_heads, columns = op.attrs["heads"], op.attrs["key_heads"], op.weights[0].shape[0]
        return heads, key_heads, (columns - op.width) // (2 * key_heads), op.width // heads

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(min(op.attrs["heads"], op.attrs["key_heads"]) > 0, "heads and key_heads must be positive")
        heads, key_heads, key_dim, value_dim = self.sizes(op)
        require(heads % key_heads == 0, f"{heads} heads cannot share {key_heads} key heads evenly")
        gates = [heads] * (len(self.inputs) - 4)
        wanted = [*[key_heads * key_dim] * 2, *[heads * value_dim] * 2, *gates, heads * value_dim]
        require([*widths, op.width] == wanted, f"its inputs and the result must have widths {wanted}")
        columns, taps = sum(wanted[:3]), max(op.weights[0].shape[-1], 2)
        own = {"convolution": (columns, 1, taps), "bias": (columns,), "gain": (value_dim,)}
        shapes = [own.get(name, (heads,)) for name in self.weights]
        require([it.shape for it in op.weights] == shapes, f"its weights must have the shapes {shapes}")
        require(op.attrs.get("eps", 0) >= 0, "eps must not be negative")
        require(op.attrs["chain_rows"] > 0, "chain_rows must be positive")

    def beyond_kernel(self, op: Op) -> str | None:
        sizes, taps = self.sizes(op)[2:], op.weights[0].shape[-1]
        if taps > MOST_TAPS or any(size % HEAD_UNIT or size > LARGEST_HEAD for size in sizes):
            return (
                f"its {self.label} has keys of {sizes[0]}, values of {sizes[1]} and a convolution over {taps} tokens;"
                f" the kernel needs multiples of {HEAD_UNIT} up to {LARGEST_HEAD}, and at most {MOST_TAPS} tokens"
            )
        return None

    def recurrent_state(self, op: Op) -> RecurrentState:
        (heads, key_heads, key_dim, value_dim), (columns, _, taps) = self.sizes(op), op.weights[0].shape
        entry_bytes = 16 * ceil((columns + key_heads * key_dim + op.width + heads) / 4)  # As in ops/gated_delta.cuh.
        return RecurrentState((heads, value_dim, key_dim), (taps - 1, columns), op.attrs["chain_rows"], entry_bytes)

    def advance(self, op: Op, state: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
        """For some tokens of one sequence, from a copy of its state: their results, and the state after the last."""
        raise NotImplementedError

    def spreads(self, op: Op) -> Sequence[tuple[float, float]]:
        """The mean and the deviation of each weight, such that all of the state matters under random ones."""
        raise NotImplementedError

    def forward(self, op: Op, site: Site, *operands: Tensor) -> Tensor:
        inputs, weights = operands[: len(op.inputs)], operands[len(op.inputs) :]
        return site.recur(lambda state, *own: self.advance(op, state, *own, *weights), inputs)

    def reach(self, op: Op) -> int:
        return self.sizes(op)[3]

    def input_parts(self, op: Op, parts: int) -> Sequence[int]:
        """With fewer key heads than cards, neighbouring cards have the same one."""
        heads, key_heads, _, _ = self.sizes(op)
        require(heads % parts == 0, f"its {self.label}'s {heads} heads do not divide among {parts} cards")
        require(
            key_heads % parts == 0 or parts % key_heads == 0,
            f"its {self.label}'s {key_heads} key heads can be neither divided among {parts} cards nor copied evenly",
        )
        return [min(key_heads, parts)] * 2 + [parts] * (len(op.inputs) - 2)

    def attrs_of_part(self, op: Op, input_parts: Sequence[int]) -> Mapping[str, Any]:
        heads, key_heads, _, _ = self.sizes(op)
        return {**op.attrs, "heads": heads // input_parts[2], "key_heads": key_heads // input_parts[0]}

    def weight_runs(self, op: Op, input_parts: Sequence[int]) -> Mapping[Weight, Sequence[tuple[int, int]]]:
        heads, key_heads, key_dim, _ = self.sizes(op)
        keys, values = (key_heads * key_dim, input_parts[0]), (op.width, input_parts[2])
        columns = [values if name == "v" else keys for name in self.convolved]
        runs = {"convolution": columns, "bias": columns}
        named = zip(self.weights, op.weights, strict=True)
        return {weight: runs.get(name, [(heads, input_parts[2])]) for name, weight in named if name != "gain"}


class GatedDelta(Recurrent):
    """Gated DeltaNet, between its projections. Neighbouring heads share one of the `key_heads` of q and k.

    q, k and v, end to end, pass through a causal convolution of each column and through SiLU. Each head of q and k is
    then brought to length 1, and q is divided by the root of its size. For each token, a head's matrix S becomes

        S *= exp(-exp(log_rate) * softplus(a + step_bias))
        S += outer(sigmoid(b) * (v - S k), k)

    and its result is rms_norm(S q) * gain * silu(z).
    """

    kind, label, convolved = "gated_delta", "Gated DeltaNet", "qkv"
    inputs = ("q", "k", "v", "z", "a", "b")
    weights = ("convolution", "log_rate", "step_bias", "gain")
    attrs = (Attr("heads", int), Attr("key_heads", int), Attr("eps", float), Attr("chain_rows", int))

    def spreads(self, op: Op) -> Sequence[tuple[float, float]]:
        """Some heads forget in a token or two, and others remember hundreds."""
        return (0, op.weights[0].shape[-1] ** -0.5), (-3, 1.5), (0, 0.5), (1, 0.1)

    def advance(self, op: Op, state: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
        import torch
        from torch.nn.functional import silu, softplus

        q, k, v, z, a, b, convolution, log_rate, step_bias, gain = operands
        (heads, key_heads, key_dim, _), dtype = self.sizes(op), v.dtype
        matrices, tail = self.recurrent_state(op).parts(state)
        mixed, tail = _convolved(tail, (q, k, v), convolution)
        q, k, v = torch.split(silu(mixed.to(dtype)).float(), [q.shape[1], k.shape[1], v.shape[1]], dim=1)
        q, k = (x.reshape(len(x), key_heads, -1).repeat_interleave(heads // key_heads, dim=1) for x in (q, k))
        q, k = (x * (x.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt() for x in (q, k))
        log_decay = -log_rate.float().exp() * softplus(a.float() + step_bias)
        by_token = q * key_dim**-0.5, k, v.reshape(len(v), heads, -1), log_decay[..., None], b.sigmoid()[..., None]
        results = []
        for chunk in zip(*(torch.split(x.float().transpose(0, 1), _CHUNK_TOKENS, 1) for x in by_token), strict=True):
            result, matrices = _delta_chunk(matrices, *chunk)
            results.append(result)
        read = torch.cat(results, dim=1).transpose(0, 1).to(dtype).float()
        normed = gain.to(dtype) * (read * (read.square().mean(-1, keepdim=True) + op.attrs["eps"]).rsqrt()).to(dtype)
        gated = (normed.flatten(1) * silu(z.float())).to(dtype)
        return gated, torch.cat((matrices.flatten(), tail.flatten()))


class Mamba2(Recurrent):
    """Mamba-2, from its first projection up to its norm. Its paper has C, B and x for q, k and v.

    v, k and q, end to end, pass through a causal convolution of each column with a bias, and through SiLU. For each
    token, with step = softplus(a + step_bias), a head's matrix S becomes

        exp(-exp(log_rate) * step) * S + outer(step * v, k)

    and its result is (S q + skip * v) * silu(z).
    """

    kind, label, convolved = "mamba2", "Mamba-2", "vkq"
    inputs = ("q", "k", "v", "z", "a")
    weights = ("convolution", "log_rate", "step_bias", "skip", "bias")
    attrs = (Attr("heads", int), Attr("key_heads", int), Attr("chain_rows", int))

    def spreads(self, op: Op) -> Sequence[tuple[float, float]]:
        return (0, op.weights[0].shape[-1] ** -0.5), (-2, 1.5), (-2, 0.5), (1, 0.3), (0, 0.3)

    def advance(self, op: Op, state: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
        import torch
        from torch.nn.functional import silu, softplus

        q, k, v, z, a, convolution, log_rate, step_bias, skip, bias = operands
        (heads, key_heads, _, _), dtype = self.sizes(op), v.dtype
        matrices, tail = self.recurrent_state(op).parts(state)
        mixed, tail = _convolved(tail, (v, k, q), convolution)
        v, k, q = torch.split(silu((mixed + bias).to(dtype)).float(), [v.shape[1], k.shape[1], q.shape[1]], dim=1)
        q, k = (x.reshape(len(x), key_heads, -1).repeat_interleave(heads // key_heads, dim=1) for x in (q, k))
        v, step = v.reshape(len(v), heads, -1), softplus(a.float() + step_bias)
        by_token = q, k, step[..., None] * v, (-log_rate.float().exp() * step)[..., None]
        results = []
        for chunk in zip(*(torch.split(x.transpose(0, 1), _CHUNK_TOKENS, 1) for x in by_token), strict=True):
            result, matrices = _written_chunk(matrices, *chunk)
            results.append(result)
        read = torch.cat(results, dim=1).transpose(0, 1) + skip[:, None] * v
        return (read.flatten(1) * silu(z.float())).to(dtype), torch.cat((matrices.flatten(), tail.flatten()))


def _convolved(tail: Tensor, parts: tuple[Tensor, ...], taps: Tensor) -> tuple[Tensor, Tensor]:
    """The parts end to end, after the convolution, and the tail that they leave."""
    import torch

    window = torch.cat((tail, torch.cat(parts, dim=1).float()))
    mixed = sum(window[tap : tap + len(parts[0])] * taps[:, 0, tap] for tap in range(len(tail) + 1))
    assert isinstance(mixed, torch.Tensor)
    return mixed, window[-len(tail) :]


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """From a chunk's start to each token, and from each token to each later one."""
    total = log_decay.cumsum(1)
    return total.exp(), (total - total.mT).tril().exp().tril()


def _written_chunk(matrices: Tensor, q: Tensor, k: Tensor, writes: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """All but the first are `[heads, tokens, n]`. Gives S q for each token, and S after the last."""
    since_start, between = _decays(log_decay)
    results = since_start * (q @ matrices.mT) + (between * (q @ k.mT)) @ writes
    return results, since_start[:, -1:] * matrices + writes.mT @ (between[:, -1:].mT * k)


def _delta_chunk(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """What a token writes is linear in what the earlier ones wrote, so one triangular system gives all the writes."""
    import torch

    since_start, between = _decays(log_decay)
    news = strength * (v - since_start * (k @ matrices.mT))
    writes = torch.linalg.solve_triangular(strength * between * (k @ k.mT), news, upper=False, unitriangular=True)
    return _written_chunk(matrices, q, k, writes, log_decay)
