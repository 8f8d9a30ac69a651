"""A rank's weights, cut from the whole model's in memory. The runtime reads only its own part of a checkpoint."""

from adamk.runtime.ranks.parts import parts_of


def cut_weights(sharding, weights, rank):
    dtype = weights[sharding.whole.prologue[0].weights[0].name].dtype
    return {name: part.take(weights, rank, dtype) for name, part in parts_of(sharding).items()}
