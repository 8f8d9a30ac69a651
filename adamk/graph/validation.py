"""What every graph must satisfy. Each op's own rules are in its definition."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import isfinite

from adamk.errors import InputError
from adamk.graph.blocks import CARRIED, Graph
from adamk.graph.op import LAYER, OPS, Invalid, Op, require
from adamk.graph.ops import ExpertProduct, Given, Product, Route


def validate(graph: Graph) -> None:
    """Raises InputError."""
    with refusing():
        require(graph.dtype in ("fp16", "bf16"), f"its dtype is {graph.dtype}, not fp16 or bf16")
        require(graph.layers > 0, "it needs at least one layer")
        require(
            all((graph.prologue, *graph.blocks, graph.epilogue)), "the prologue, blocks and epilogue each need an op"
        )
        complete = len(graph.layer_blocks) == graph.layers and set(graph.layer_blocks) == set(range(len(graph.blocks)))
        require(complete, "the pattern must give each layer a block, and each block a layer")
        carried = {CARRIED: graph.prologue[-1].width}
        _check_run(graph.prologue, {}, None)
        _check_run(graph.epilogue, carried, None)
        for block in graph.blocks:
            names = [CARRIED, *(op.output for op in (*graph.prologue, *block, *graph.epilogue))]
            for name in names:
                require(names.count(name) == 1, f"two values are called {name}")
            _check_run(block, carried, graph.layers)
            require(block[-1].width == carried[CARRIED], "a block's result must be as wide as its input")
            states = (op.definition.state(op, 0) or op.definition.recurrent_state(op) for op in block)
            require(sum(map(bool, states)) <= 1, "a block may keep only one state")
        sources = (op for op in (*graph.body, *graph.epilogue) if not op.inputs)
        require(all(op.is_a(Given) and graph.layers == 1 for op in sources), "an embedding must be in the prologue")
        types = {bool(state.fp8) for state in graph.states.values()}
        require(len(types) <= 1, "all layers that keep keys and values must keep them in one type")
        require(bool(types or graph.recurrences), "some layer must keep keys and values, or a recurrent state")
        chains = {state.chain_rows for state in graph.recurrences.values()}
        require(len(chains) <= 1, "all recurrent ops must take equally long chains")
        tops = {tuple(op.attrs["top"] for op in block if op.is_a(Route)) for block in graph.blocks} - {()}
        require(sum(map(len, tops)) <= 1, "a block may have one route, and all routes must have the same top")
        _check_tensors(graph)


@contextmanager
def refusing(where: str = "") -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise InputError(f"The op graph is not valid{where}: {error}") from error


def _check_run(ops: Sequence[Op], given: Mapping[str, int], layers: int | None) -> None:
    """`layers` is None outside them."""
    widths, routes = dict(given), {}
    for op in ops:
        require(op.kind in OPS, f"{op.output} is of unknown kind {op.kind}; the kinds are {', '.join(OPS)}")
        with refusing(f' at {op.kind} "{op.output}"'):
            for name in op.inputs:
                require(name in widths, f"it reads {name}, which no earlier op of its run gives")
            _check_operands(op, layers)
            _check_attrs(op, layers)
            wanted = [False, True] if op.is_a(ExpertProduct) else [False] * len(op.inputs)
            require([name in routes for name in op.inputs] == wanted, "experts, and nothing else, must read a route")
            op.definition.check(op, [widths[name] for name in op.inputs])
            if op.is_a(Route):
                require(layers is not None, "a route must be inside a block")
                routes[op.output] = widths[op.inputs[0]]
            if op.is_a(ExpertProduct):
                experts = routes[op.inputs[1]]
                require(op.weights[0].shape[0] == experts, f"the stack must be [{experts}, out, in]")
        widths[op.output] = op.width


def _check_operands(op: Op, layers: int | None) -> None:
    inputs, weights = op.definition.inputs, op.definition.weights
    require(len(op.inputs) == len(inputs), f"it must have {len(inputs)} inputs")
    fewest = sum(not name.endswith("?") for name in weights)
    require(fewest <= len(op.weights) <= len(weights), f"its weights must be {list(weights)}")
    require(op.width > 0, "its width must be positive")
    for name in (op.output, *(weight.name for weight in op.weights)):
        require(name.isascii(), f"the name {name} must be ASCII")  # xDSL reads other strings back as bytes.
    for index, weight in enumerate(op.weights):
        name = weight.name
        require(all(size > 0 for size in weight.shape), f"weight {name} needs a fixed shape")
        require(LAYER not in name or layers is not None, f"weight {name} is outside the loop")
        require(len(weight.formats) in (0, 1, layers), f"weight {name} needs one format, or one for each layer")
        is_matrix = op.is_a(Product) and index == 0
        require(is_matrix or not weight.formats, f"weight {name} has a format, and only a product's matrix may")


def _check_attrs(op: Op, layers: int | None) -> None:
    attrs = op.definition.attrs
    names = [attr.name for attr in attrs]
    complete = {*op.attrs, *(attr.name for attr in attrs if attr.optional)} == set(names)
    require(complete, f"it takes {names}, not {list(op.attrs)}")
    for attr in (attr for attr in attrs if attr.name in op.attrs):
        value = op.attrs[attr.name]
        require(isinstance(value, Sequence) == (attr.count != "one"), f"{attr.name} has the wrong number of values")
        numbers = [value] if attr.count == "one" else value
        finite = all(isinstance(it, int | attr.type) and isfinite(it) for it in numbers)
        require(finite, f"{attr.name} must be finite, and of type {attr.type.__name__}")
        require(attr.count != "per layer" or len(numbers) == layers, f"{attr.name} must have an entry for each layer")


def _check_tensors(graph: Graph) -> None:
    shapes, codecs = graph.tensors(), graph.codecs()
    for op, layer in graph.unrolled():
        for weight in op.weights:
            require(shapes[weight.in_layer(layer)] == weight.shape, f"weight {weight.name} has two shapes")
            require(codecs[weight.in_layer(layer)] == op.codec(weight, layer), f"weight {weight.name} has two formats")
