"""The searches of `ortkv.torch`, against loops that state what each one means."""

import numpy as np
import onnxruntime
import pytest

import ortkv
from ortkv_models import ExportError, export_source

torch = pytest.importorskip("torch")
searches = pytest.importorskip("ortkv.torch")

CASES = {
    "nearest": {},
    "nearest in a radius": {"radius": 2},
    "first": {"radius": 2},
    "first, strictly": {"radius": 2, "inclusive": False},
    "first, by cells": {"radius": 2, "cell": 2},
}
K = 6


def by_hand(case, points, query, k=K):
    options, distances = CASES[case], ((points - query) ** 2).sum(-1).tolist()
    limit = options.get("radius", np.inf) ** 2
    inclusive = options.get("inclusive", True)
    rows = [i for i, d in enumerate(distances) if d < limit or (inclusive and d == limit)]
    if case.startswith("nearest"):
        rows.sort(key=distances.__getitem__)
    if "cell" in options:
        rows.sort(key=lambda i: (points[i] // options["cell"]).tolist()[::-1])
    return rows[:k]


class Every(torch.nn.Module):
    def forward(self, points, queries):
        return [
            (searches.nearest if case.startswith("nearest") else searches.first_within)(
                points, queries, K, **options
            )
            for case, options in CASES.items()
        ]


def lattice(*shape):
    """Full of ties, and of points at exactly the radius."""
    return torch.randint(-3, 3, (*shape, 3)).float()


def every():
    axes = {"points": {0: "batch", 1: "n"}, "queries": {0: "batch", 1: "q"}}
    return Every(), (lattice(2, 40), lattice(2, 9)), axes


@pytest.mark.parametrize(
    "exporter", [None, pytest.param("dynamo", marks=pytest.mark.slow), "torchscript"]
)
def test_each_search_keeps_its_points_in_its_order(exporter, target, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("ortkv_models.neighbours._PAIRS_AT_ONCE", 2000)
    if exporter:
        assert export_source(f"{__file__}:every", target, exporter=exporter).notes == []
        session = onnxruntime.InferenceSession(target, providers=["CPUExecutionProvider"])
    for count in (1, K - 1, K, 300):
        points, queries = lattice(2, count), lattice(2, 11)
        results = Every()(points, queries)
        if exporter:
            flat = session.run(None, {"points": points.numpy(), "queries": queries.numpy()})
            results = zip(flat[::2], flat[1::2], strict=True)
        for case, (indices, found) in zip(CASES, results, strict=True):
            for b, q in np.ndindex(2, 11):
                rows = by_hand(case, points[b], queries[b, q])
                assert indices[b, q].tolist() == rows + [0] * (K - len(rows)), case
                assert found[b, q].tolist() == [i < len(rows) for i in range(K)], case


@pytest.mark.parametrize("case", ["nearest", "first"])
def test_pytorch_never_holds_the_whole_matrix(case):
    sizes = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    search = searches.nearest if case == "nearest" else searches.first_within
    with Sizes():
        search(torch.rand(8192, 3), torch.rand(1024, 3), K, 0.1)
    assert max(sizes) < 8192 * 1024 / 2


def test_no_points_or_no_queries():
    assert not searches.nearest(lattice(0), lattice(4), K)[1].any()
    assert searches.radius(lattice(4), lattice(0), 1.0).shape == (2, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: searches.nearest(x, x[:, :1], 2), r"not \[4, 3\] and \[4, 1\]"),
        (lambda x: searches.nearest(x, x, 0), "at least 1"),
        (lambda x: searches.first_within(x, x, 2, -1.0), "0 or more"),
        (lambda x: searches.knn(x, x, 2, batch_x=x[:, 0]), "both batch_x and batch_y"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(lattice(4))


def edges_by_hand(case, x, y, batch_x, batch_y, skip_self=False):
    edges = []
    for row, query in enumerate(y):
        own = [i for i in range(len(x)) if batch_x[i] == batch_y[row]]
        own = [i for i in own if not (skip_self and i == row)]
        edges += [[row, own[i]] for i in by_hand(case, x[own], query)]
    return edges


def test_edges_stay_within_their_sample():
    torch.manual_seed(0)
    x, y = lattice(203), lattice(12)
    batches = torch.tensor([0] * 3 + [2] * 200), torch.arange(12) // 4
    within = searches.radius(x, y, 2, *batches, max_num_neighbors=K)
    assert within.T.tolist() == edges_by_hand("first, strictly", x, y, *batches)
    assert searches.knn(x, y, K, *batches).T.tolist() == edges_by_hand("nearest", x, y, *batches)


@pytest.fixture
def extension():
    """Operators with pyg-lib's names and arguments. As on its CPU, the neighbours are others."""
    shared = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
    with torch.library._scoped_library("pyg", "FRAGMENT") as library:
        library.define(f"radius({shared}, float r, int most, int workers, bool skip) -> Tensor")
        library.define(f"knn({shared}, int k, bool cosine, int workers) -> Tensor")
        library.define("radius_search(Tensor x) -> Tensor")
        for name in ("radius", "knn", "radius_search"):
            library.impl(name, lambda *_: torch.zeros(2, 1, dtype=torch.int64), "CPU")
        yield


@pytest.mark.slow
def test_an_extensions_search_exports_as_it_runs_on_a_gpu(extension, source, target):
    forward = f"""
starts = torch.tensor([0, 4, 200])
return (
    torch.ops.pyg.radius(x, x, starts, starts, 2.0, {K}, 1, True),
    torch.ops.pyg.knn(x, x, starts, starts, {K}, False, 1),
)"""
    (note,) = export_source(source(forward, "torch.randn(9, 3), {'x': {0: 'n'}}"), target).notes
    assert note.startswith("pyg::knn and pyg::radius became")
    x, batch = lattice(200), torch.arange(200) >= 4
    session = onnxruntime.InferenceSession(target, providers=["CPUExecutionProvider"])
    within, closest = session.run(None, {"x": x.numpy()})
    assert within.T.tolist() == edges_by_hand("first, strictly", x, x, batch, batch, True)
    assert closest.T.tolist() == edges_by_hand("nearest", x, x, batch, batch)


@pytest.mark.parametrize(
    "forward",
    [
        "return torch.ops.pyg.radius_search(x) + 1",
        "def knn_by_hand(): return [x[x[:, 0] > a] for a in x.unique()]\n"
        "return torch.polar(x, x).real, *knn_by_hand()",
    ],
)
def test_an_unknown_search_is_pointed_to_ours(extension, source, target, forward):
    with pytest.raises(ExportError, match=r"(?s)net.py:8.*one of ortkv.torch"):
        export_source(source(forward), target)


class Pooled(torch.nn.Module):
    """Supernodes take the mean of their neighbours' messages, and queries attend to them."""

    def __init__(self):
        super().__init__()
        self.message, self.query = torch.nn.Linear(6, 8), torch.nn.Linear(3, 8)

    def forward(self, geometry, supernodes, queries):
        centres = geometry[supernodes]
        targets, sources = searches.radius(geometry, centres, 0.3, max_num_neighbors=K)
        messages = self.message(torch.cat([geometry[sources], centres[targets]], 1) * 9).sin()
        pooled = messages.new_zeros(centres.shape[0], 8)
        index = targets[:, None].expand_as(messages)
        pooled.scatter_reduce_(0, index, messages, "mean", include_self=False)
        return {"field": (self.query(queries * 9) @ pooled.T).softmax(-1) @ pooled}


def pooled():
    torch.manual_seed(0)
    inputs = {"geometry": torch.rand(90, 3), "supernodes": torch.randperm(90)[:12]}
    inputs["queries"] = torch.rand(7, 3)
    return Pooled(), inputs, {name: {0: f"{name}_rows"} for name in inputs}


def test_supernode_pooling_is_cached_and_matches_pytorch():
    session = ortkv.Session(ortkv.optimize(f"{__file__}:pooled", query=["queries"]))
    model, geometry, queries = pooled()[0], torch.rand(3000, 3), torch.rand(50, 3)
    supernodes = torch.randperm(3000)[:100]
    cache = session.prime({"geometry": geometry.numpy(), "supernodes": supernodes.numpy()})
    actual = session.query(cache, {"queries": queries.numpy()}, chunk=16)["field"]
    expected = model(geometry, supernodes, queries)["field"].detach()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert cache.nbytes < geometry.numpy().nbytes / 4
