"""Small models with each kind of state, and a cache beside the sequences that it stands for."""

import copy
from functools import cache

import numpy as np
from cuda.attention_graphs import LOWEST, growing

import ortkv
from support.graphs import graph
from tools.graphs import oracle

_RNG = np.random.default_rng(0)
_STOCK = {"hidden": -np.inf, "half": 0.5, "unit": 1.0, "split": [0, 0, 2, 4], "flat": [0, 0, 8]}
_STOCK |= {"gates": _RNG.normal(0, 0.3, (1, 24, 8)).astype("f4")}
_CAUSAL = """n = Shape<start={0}, end={1}>(x)  length = Squeeze(n)  j = Range(s0, length, s1)
    i = Unsqueeze(j, i1)  shown = LessOrEqual(j, i)"""
_X, _A = "float[B,T,8] x", "float[B,A,8] a"


def _attend(query, keys, result, masked=True):
    scores = f"Where(shown, {result}s, hidden)" if masked else f"Identity({result}s)"
    return f""" {result}k = MatMul({keys}, w0)  {result}v = MatMul({keys}, w1)
        {result}t = Transpose<perm=[0,2,1]>({result}k)  {result}s = MatMul({query}, {result}t)
        {result}m = {scores}  {result}p = Softmax({result}m)
        {result} = MatMul({result}p, {result}v) """


def _folded(order, back):
    return f"""h = Reshape(x, split)  u = Transpose<perm={order}>(h)
        outer = Shape<end=2>(u)  inner = Shape<start=2>(u)  fold = Concat<axis=0>(m1, inner)
        f = Reshape(u, fold)  g = Tanh(f)  t = Transpose<perm=[0,2,1]>(g)  s = MatMul(f, t)
        m = Where(shown, s, hidden)  p = Softmax(m)  o = MatMul(p, f)
        unfold = Concat<axis=0>(outer, inner)  r = Reshape(o, unfold)
        c = Transpose<perm={back}>(r)  y = Reshape(c, flat)"""


def _recurrence(result, first=""):
    return f""" t = Transpose<perm=[1,0,2]>(x)  g = GRU<hidden_size=8>(t, gates, gates{first})
        u = Squeeze(g, i1)  {result} = Transpose<perm=[1,0,2]>(u) """


_BODIES = {
    "causal": (_X, _attend("x", "x", "y")),
    "cross": (f"{_X}, {_A}", _attend("x", "x", "h") + _attend("h", "a", "y", masked=False)),
    "batch in heads": (_X, _folded([0, 2, 1, 3], [0, 2, 1, 3])),
    "heads in batch": (_X, _folded([2, 0, 1, 3], [1, 2, 0, 3])),
    "time first": (
        _X,
        "f = Transpose<perm=[1,0,2]>(x)  g = MatMul(f, w2)  c = CumSum(g, s0)"
        "  h = Transpose<perm=[1,0,2]>(c)" + _attend("h", "x", "y"),
    ),
    "recurrent": (_X, _recurrence("y")),
    "recurrent from anchors": (
        f"{_X}, {_A}",
        "mean = ReduceMean(a, i1)  first = Transpose<perm=[1,0,2]>(mean)"
        + _recurrence("y", ", , , first"),
    ),
    "hybrid": (_X, _recurrence("h") + _attend("h", "h", "y")),
    "switching": (
        _X,
        "long = Greater(length, s64)  scale = Where(long, half, unit)  h = Mul(x, scale)"
        + _attend("x", "h", "y"),
    ),
    "entries meet": (_X, "mean = ReduceMean(x, i0)  h = Add(x, mean)" + _attend("x", "h", "y")),
    "entries are numbered": (_X, "h = CumSum(x, s0)" + _attend("x", "h", "y")),
}


@cache
def model(name):
    """With its roles. All have the batch and then the rows, and the output `y`."""
    if name in ("padded", "windowed"):
        return growing(name, fill=LOWEST)
    inputs, body = _BODIES[name]
    return graph(f"{_CAUSAL.format(1, 2)}  {body}", inputs, **_STOCK), {"grow": {"x": 1}}


def with_outputs(body, outputs, inputs=_X):
    """The causal model, whose result `h` goes on into `body`."""
    body = f"{_CAUSAL.format(1, 2)} {_attend('x', 'x', 'h')} {body}"
    return graph(body, inputs, outputs, **_STOCK)


@cache
def bundle(name, target="onnxruntime"):
    return ortkv.optimize(model(name)[0], **model(name)[1], target=target, check=False)


@cache
def original(name):
    return oracle.original(model(name)[0])


def feeds(name, rows, batch=2, seed=0):
    """No row is padding."""
    drawn = oracle.random_feeds(model(name)[0], seed, B=batch, T=int(rows), A=5)
    return {name: np.ones_like(x) if name == "mask" else x for name, x in drawn.items()}


class Sequences:
    """Each edit goes to the cache and to the inputs, and each step is held against the original."""

    def __init__(self, name, target="onnxruntime", compress=None, tolerance=None, device=None):
        self.name, self.tolerance, self._seed = name, tolerance, 0
        self.session = ortkv.Session(bundle(name, target), device, threads=1)
        self.anchors, self._inputs = self.session.partition(feeds(name, 0))
        self.cache = self.session.prime(self.anchors, compress)

    def rows(self, start, stop):
        return {name: x[:, start:stop] for name, x in self._inputs.items()}

    def step(self, *sizes):
        for size in sizes:
            self._seed += 1
            new = feeds(self.name, size, len(self._inputs["x"]), self._seed)
            if "mask" in new and self.cache.length:
                new["mask"][::2, 0] = self._seed % 2
            self._inputs = {n: np.hstack([x, new[n]]) for n, x in self._inputs.items()}
            found = self.session.step(self.cache, self.rows(-size, None))["y"]
            (wanted,) = original(self.name).run(None, self.anchors | self._inputs)
            assert self.cache.length == wanted.shape[1]
            if self.tolerance != np.inf:
                oracle.assert_close(found, wanted[:, -size:], self.tolerance)
        return self

    def truncate(self, length):
        self.cache.truncate(length)
        self._inputs = self.rows(0, length)
        return self

    def select(self, indices):
        self._inputs, self.anchors = (
            {name: x[indices] for name, x in part.items()} for part in (self._inputs, self.anchors)
        )
        self.cache.select(indices)
        return self

    def fork(self):
        other = copy.copy(self)
        other.cache = self.cache.fork()
        return other

    def reload(self, folder):
        self.cache.save(folder / "cache")
        self.cache = self.session.load_cache(folder / "cache")
        return self
