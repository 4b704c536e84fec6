"""TwinKV repair of one head in float64, straight from the definition, and cases to try it on.

It shares no code with the package and needs only NumPy, so the GPU check uses it too.
"""

from dataclasses import dataclass

import numpy as np

TOLERANCE = 1e-5


@dataclass
class Case:
    keys: np.ndarray  # [batch, heads, n, d]
    retained: np.ndarray  # [batch or 1, heads or 1, K], and likewise `positions` and `valid`
    threshold: float = 0.85
    window: int = 32
    sink: int = 4
    recent: int = 64
    max_swaps: int = 2**62
    keep_twins: bool = False
    positions: np.ndarray | None = None
    valid: np.ndarray | None = None


class Reference:
    def __init__(self, case, head):
        def own(lists):
            return np.broadcast_to(lists, case.keys.shape[:2] + lists.shape[2:])[head]

        keys = case.keys[head].astype(np.float64)
        rows = np.arange(len(keys))
        positions = rows if case.positions is None else own(case.positions)
        valid = rows >= 0 if case.valid is None else own(case.valid)
        self.case, self.threshold = case, float(np.float32(case.threshold))
        self.retained = set(own(case.retained).tolist())
        kept = np.array([row for row in rows[valid] if row in self.retained], np.int64)

        keys[~valid] = 1
        unit = keys / np.linalg.norm(keys, axis=1, keepdims=True)
        distant = np.abs(positions[:, None] - positions[kept]) > case.window
        scores = np.where(distant, unit @ unit[kept].T, -np.inf)
        self.best = np.clip(scores.max(axis=1, initial=-1), -1, 1)
        self.twin, self.near_twins = {}, {}
        for row in kept:
            top = scores[row].max()
            self.twin[row] = kept[scores[row].argmax()] if distant[row].any() else None
            self.near_twins[row] = set(kept[distant[row] & (scores[row] >= top - 2 * TOLERANCE)])

        real = rows[valid].tolist()
        unprotected = real[case.sink : max(len(real) - case.recent, 0)]
        self.evicted = [row for row in real if row not in self.retained]
        self.may_leave = [row for row in unprotected if row in self.retained]

    def orphans(self, margin=0.0):
        rows = [row for row in self.evicted if self.best[row] < self.threshold - margin]
        return sorted(rows, key=lambda row: (self.best[row], row))

    def donors(self, margin=0.0):
        rows = [row for row in self.may_leave if self.best[row] >= self.threshold + margin]
        return sorted(rows, key=lambda row: (-self.best[row], row))

    def swaps(self):
        leaving, pinned = {}, set()
        for donor in self.donors():
            if self.case.keep_twins and (donor in pinned or self.twin[donor] in leaving):
                continue
            leaving[donor] = True
            pinned.add(self.twin[donor])
        return list(zip(self.orphans(), leaving, strict=False))[: self.case.max_swaps]

    def assert_valid(self, swaps, orphan_count, donor_count):
        """The swaps follow from scores within TOLERANCE of ours. With no ties, only ours do."""
        assert len(self.orphans(TOLERANCE)) <= orphan_count <= len(self.orphans(-TOLERANCE))
        assert len(self.donors(TOLERANCE)) <= donor_count <= len(self.donors(-TOLERANCE))
        back, gone = [orphan for orphan, _ in swaps], [donor for _, donor in swaps]
        assert len({*back, *gone}) == 2 * len(swaps)
        assert set(back) <= set(self.orphans(-TOLERANCE))
        assert set(gone) <= set(self.donors(-TOLERANCE))
        _assert_first_in_order(self.best, back, set(self.orphans(TOLERANCE)) - set(back))

        passed_over = set(self.donors(TOLERANCE)) - set(gone)
        most = min(orphan_count, donor_count, self.case.max_swaps)
        if self.case.keep_twins:
            left = set(gone)
            assert not any(self.near_twins[row] and self.near_twins[row] <= left for row in gone)
            passed_over = {row for row in passed_over if not self._is_spared(row, gone)}
            assert len(swaps) == most or (len(swaps) < most and not passed_over)
        else:
            assert len(swaps) == most
        _assert_first_in_order(-self.best, gone, passed_over)

    def _is_spared(self, row, gone):
        return any(
            (row in self.near_twins[other] or other in self.near_twins[row])
            and self.best[other] >= self.best[row] - 2 * TOLERANCE
            for other in gone
        )


def _assert_first_in_order(scores, chosen, others):
    so_far = np.maximum.accumulate(scores[chosen])
    assert np.all(scores[chosen] >= so_far - 2 * TOLERANCE)
    assert not chosen or all(scores[row] >= so_far[-1] - 2 * TOLERANCE for row in others)


def assert_agrees(case, outputs, *, exact=False):
    """Check the operator's six outputs for every head, and return the number of swaps."""
    repaired, receipts, receipt_best, orphan_count, donor_count, status = outputs
    batch, heads, n, _ = case.keys.shape
    budget = case.retained.shape[2]
    assert repaired.shape == (batch, heads, budget)
    assert receipts.shape == receipt_best.shape == (batch, heads, min(budget, n - budget), 2)
    assert status.shape == (batch, heads) and not status.any()
    for head in np.ndindex(batch, heads):
        reference = Reference(case, head)
        count = int((receipts[head][:, 0] >= 0).sum())
        used = receipts[head][:count]
        assert np.all(receipts[head][count:] == -1) and np.all(receipt_best[head][count:] == -1)
        assert np.all(np.abs(receipt_best[head][:count] - reference.best[used]) <= TOLERANCE)
        swaps = [tuple(pair) for pair in used.tolist()]
        expected = reference.retained - set(used[:, 1].tolist()) | set(used[:, 0].tolist())
        assert repaired[head].tolist() == sorted(expected)
        reference.assert_valid(swaps, orphan_count[head], donor_count[head])
        if exact:
            assert swaps == reference.swaps()
            assert orphan_count[head] == len(reference.orphans())
            assert donor_count[head] == len(reference.donors())
    return int((receipts[..., 0] >= 0).sum())


def clustered_keys(rng, shape):
    """Loose and tight groups of keys of many lengths, so that orphans and donors both occur."""
    *heads, n, d = shape
    centres = rng.normal(size=(max(n // 3, 1), d))
    noise = rng.normal(size=shape) * rng.uniform(0.05, 0.5, (*heads, n, 1))
    keys = centres[rng.integers(len(centres), size=(*heads, n))] + noise
    keys += np.copysign(0.01, keys)  # No key is short enough to be refused.
    return keys * rng.uniform(0.5, 4, (*heads, n, 1))


def lattice_keys(rng, shape):
    """Signs times a power of 2. With d a power of 4, every score is exact and most are tied."""
    flips = np.where(rng.random(shape) < 0.08, -1, 1)
    return np.sign(clustered_keys(rng, shape)) * flips * 2.0 ** rng.integers(-3, 4, (*shape[:3], 1))


def random_case(seed, *, lattice=False, largest=200):
    rng = np.random.default_rng(seed)
    batch, heads = rng.integers(1, 3, 2)
    n = int(rng.choice([rng.integers(1, 5), *rng.integers(5, largest, 6)]))
    d = int(rng.choice([4, 16, 64] if lattice else [1, 3, 7, 16, 24, 33, 64, 80]))
    keys = (lattice_keys if lattice else clustered_keys)(rng, (batch, heads, n, d))
    case = Case(
        keys.astype(rng.choice([np.float32, np.float16])),
        retained=None,
        threshold=float(rng.choice([-1, 0.5, 0.625, 0.75, 0.75, 0.875, 0.875, 0.95, 1])),
        window=int(rng.choice([0, 0, 1, 3, 8, n // 2, 2**40])),
        sink=int(rng.choice([0, 0, 1, 4, n // 3])),
        recent=int(rng.choice([0, 0, 1, 7, n // 3])),
        max_swaps=int(rng.choice([0, 1, 3, *[2**62] * 7])),
        keep_twins=bool(rng.integers(2)),
    )

    def lists_shape():
        return (rng.choice([1, batch]), rng.choice([1, heads]), n)

    if rng.random() < 0.4:
        case.positions = rng.integers(1, 4, lists_shape()).cumsum(axis=2) + rng.choice([0, 2**30])
        if rng.random() < 0.3:
            case.positions = rng.permuted(case.positions, axis=2)
    preference = rng.random(lists_shape())
    if rng.random() < 0.4:
        case.valid = rng.random(lists_shape()) < 0.8
        preference = preference + ~case.valid
        padding = np.broadcast_to(~case.valid, keys.shape[:3])
        case.keys[padding] = rng.choice([0, np.nan, 1])
    budget = int(np.clip(n * rng.uniform(0.1, 1.05), 1, n))
    case.retained = rng.permuted(preference.argsort(axis=2)[..., :budget], axis=2)
    return case
