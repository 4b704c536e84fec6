"""Bundles written from docs/bundle.md, for corners of the format that small graphs do not reach."""

from support.bundles import write_bundle


def anchor(name, shape, dtype="float32"):
    return {"name": name, "dtype": dtype, "shape": shape, "role": "anchor", "prime_shape": shape}


def query(name, shape, dtype="float32", group=0, axis=0):
    entry = {"name": name, "dtype": dtype, "shape": shape, "query_shape": shape}
    return {**entry, "role": "query", "group": group, "axis": axis}


def tensor(name, shape, dtype="float32", **more):
    return {"name": name, "dtype": dtype, "shape": shape, **more}


def output(name, graph="query", dtype="float32", group=None, axis=None):
    part = {"graph": graph, "name": name, "group": group, "axis": axis}
    return {"name": name, "dtype": dtype, "shape": None, "parts": [part]}


def passing_through(folder):
    """Inputs that are cache tensors and outputs under their own names, in bfloat16 too."""
    return write_bundle(
        folder,
        {
            "prime": """g (float[2] a, bfloat16[2] h) => (float[2] a, bfloat16[2] kept) {
                kept = Identity(h)
            }""",
            "query": """g (float[2] a, bfloat16[2] kept, float[Q, 2] x)
                => (float[Q, 2] x, bfloat16[Q, 2] y) {
                wide = Cast<to=1>(kept)
                total = Sum(a, wide, x)
                y = Cast<to=16>(total)
            }""",
        },
        inputs=[anchor("a", [2]), anchor("h", [2], "bfloat16"), query("x", ["Q", 2])],
        cache=[tensor("a", [2]), tensor("kept", [2], "bfloat16")],
        outputs=[
            output("a", "prime"),
            output("x", group=0, axis=0),
            output("y", dtype="bfloat16", group=0, axis=0),
        ],
    )


def non_tensors(folder):
    """A sequence and strings in the cache, and strings as queries."""
    return write_bundle(
        folder,
        {
            "prime": """g (seq(float[2]) items, string[1] suffix)
                => (seq(float[2]) kept, string[1] ending) {
                kept = Identity(items)
                ending = Identity(suffix)
            }""",
            "query": """g (seq(float[2]) kept, string[1] ending, string[Q] words)
                => (float[N] flat, string[Q] joined, bool fine) <bool yes = {1}> {
                flat = ConcatFromSequence<axis=0>(kept)
                joined = StringConcat(words, ending)
                fine = Identity(yes)
            }""",
        },
        inputs=[
            anchor("items", None, None),
            anchor("suffix", [1], "object"),
            query("words", ["Q"], "object"),
        ],
        cache=[tensor("kept", None, None), tensor("ending", [1], "object")],
        outputs=[output("flat"), output("joined", dtype="object", group=0, axis=0)],
        guards=[{"name": "fine", "node": "n", "assumes": "nothing"}],
    )


_RUNNING_SUM = """g (float[B, 1, C, 2] keys, float[B, 1, C, 2] values, {inputs}
    float[B, 1, N, 2] x, int64 length) => (float[B, 1, N, 2] y, float[B, 1, N, 2] x,
    float[B, 1, N, 2] doubled, bool fine {outputs})
    <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64 rows = {{2}}, float limit = {{100}}> {{
    end = Unsqueeze({count}, zero)
    old_keys = Slice(keys, zero, end, two)
    old_values = Slice(values, zero, end, two)
    difference = Sub(old_values, old_keys)
    before = ReduceSum(difference, two)
    running = CumSum(x, rows)
    y = Add(before, running)
    doubled = Add(x, x)
    largest = ReduceMax<keepdims=0>(x)
    fine = Less(largest, limit)
    {nodes}
}}"""


def running_sum(folder):
    """y is the sum of the rows so far. It has no `tail`, and its keys grow by an input itself."""
    rows = ["B", 1, None, 2]
    return write_bundle(
        folder,
        {
            "prime": """g () => (float[1, 1, 0, 2] keys, float[1, 1, 0, 2] values)
                <int64[4] shape = {1, 1, 0, 2}> {
                keys = ConstantOfShape(shape)
                values = ConstantOfShape(shape)
            }""",
            "query": _RUNNING_SUM.format(inputs="", outputs="", count="length", nodes=""),
            "compressed": _RUNNING_SUM.format(
                inputs="int64[B, 1, C] positions, int64 held,",
                outputs=", int64[B, 1, H] seen",
                count="held",
                nodes="seen = Slice(positions, zero, end, two)",
            ),
        },
        mode="grow",
        chunking={"exact": False, "reason": "rows are summed"},
        inputs=[
            {
                **query("x", ["B", 1, "N", 2], axis=2),
                "role": "grow",
                "prime_shape": ["B", 1, "T", 2],
            }
        ],
        cache=[
            tensor("keys", rows, grows={"axis": 2, "rows": "x"}),
            tensor("values", rows, grows={"axis": 2, "rows": "doubled"}),
        ],
        outputs=[output("y", group=0, axis=2)],
        guards=[{"name": "fine", "node": "largest", "assumes": "x is below 100"}],
        controls={"length": "length", "held": "held"},
        attention=[
            {
                "keys": "keys",
                "values": "values",
                "scale": 1,
                "ordered": True,
                "positions": "positions",
            }
        ],
    )


def two_groups(folder):
    """Outputs of two groups: one joined after anchor rows, one with two entries a row."""
    joined = [{"graph": "prime", "name": "head"}, output("tail", group=0, axis=0)["parts"][0]]
    return write_bundle(
        folder,
        {
            "prime": """g (float[A, 2] a) => (float[1, 2] total, float[A, 2] head, float largest)
                <int64[1] zero = {0}> {
                total = ReduceSum(a, zero)
                head = Neg(a)
                largest = ReduceMax<keepdims=0>(a)
            }""",
            "query": """g (float[1, 2] total, float[Q, 2] x, float[R, 2] z)
                => (float[Q, 2] tail, float[M] flat) <int64[1] all = {-1}> {
                tail = Add(x, total)
                scaled = Mul(z, total)
                flat = Reshape(scaled, all)
            }""",
        },
        inputs=[anchor("a", ["A", 2]), query("x", ["Q", 2]), query("z", ["R", 2], group=1)],
        cache=[tensor("total", [1, 2])],
        outputs=[
            {**output("y"), "axis": 0, "parts": joined},
            output("flat", group=1, axis=0),
            output("largest", "prime"),
        ],
    )


_WRITTEN_SUM = """g (float[B, 1, C, 2] keys, float[B, 1, N, 2] x, int64 length, float[L, 0] tail)
    => (float[B, 1, L, 2] y, float[B, 1, C, 2] written, bool small, bool large, bool flat)
    <int64[1] two = {2}, int64 zero = {0}, int64 one = {1}, int64 rows = {2}, float limit = {100},
     float floor = {-100}> {
    batch = Shape<end=1>(x)
    starts = Expand(length, batch)
    written = TensorScatter<axis=2>(keys, x, starts)
    capacity = Shape<start=2, end=3>(keys)
    end = Squeeze(capacity)
    places = Range(zero, end, one)
    old = Less(places, length)
    weights = Cast<to=1>(old)
    total = MatMul(weights, written)
    before = Unsqueeze(total, two)
    running = CumSum(x, rows)
    every = Add(before, running)
    new = Shape<start=2, end=3>(x)
    last = Shape<end=1>(tail)
    first = Sub(new, last)
    y = Slice(every, first, new, two)
    largest = ReduceMax<keepdims=0>(x)
    smallest = ReduceMin<keepdims=0>(x)
    spread = Sub(largest, smallest)
    small = Less(largest, limit)
    large = Greater(smallest, floor)
    flat = Less(spread, limit)
}"""


def written_sum(folder):
    """`running_sum` with its keys written in place. A spare row that is not finite spoils it."""
    grows = {"role": "grow", "prime_shape": ["B", 1, "T", 2]}
    stored = {"encoding": {"dtype": "float32"}, "grows": {"axis": 2, "rows": "written"}}
    return write_bundle(
        folder,
        {
            "prime": """g () => (float[1, 1, 0, 2] keys) <int64[4] shape = {1, 1, 0, 2}> {
                keys = ConstantOfShape(shape)
            }""",
            "query": _WRITTEN_SUM,
        },
        opset=24,
        format=2,
        mode="grow",
        chunking={"exact": False, "reason": "rows are summed"},
        inputs=[query("x", ["B", 1, "N", 2], axis=2) | grows],
        cache=[tensor("keys", ["B", 1, "T", 2], update="write", **stored)],
        outputs=[output("y", group=0, axis=2) | {"layout": {"axis": 2, "periods": 1}}],
        guards=[{"name": n, "node": n, "assumes": "x is tame"} for n in ("small", "large", "flat")],
        controls={"length": "length"},
        shape_controls={"tail": "tail"},
        replayable=True,
    )
