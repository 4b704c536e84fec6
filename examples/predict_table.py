"""Predict again and again from one training table, with an in-context classifier.

    python examples/predict_table.py

The model is the built-in `tabular`, whose weights are random: this shows the calls and the saving,
and its predictions mean nothing. A model that takes training and test rows together works alike.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import ortkv
from ortkv_models import export_source

with tempfile.TemporaryDirectory() as folder:
    model = export_source("tabular", Path(folder) / "model.onnx").path
    original = onnxruntime.InferenceSession(model)
    session = ortkv.Session(ortkv.optimize(model, split={"rows": 1}))

rng = np.random.default_rng(0)
table, labels = rng.standard_normal((1, 2000, 8), np.float32), rng.integers(4, size=(1, 2000))
cache = session.prime({"rows": table, "labels": labels})
print(f"The cache of {labels.size} training rows takes {cache.nbytes / 1e6:.1f} MB.")

for _ in range(5):
    new = rng.standard_normal((1, 50, 8), np.float32)
    start = time.perf_counter()
    logits = session.query(cache, {"rows": new})["logits"]
    middle = time.perf_counter()
    [expected] = original.run(None, {"rows": np.hstack([table, new]), "labels": labels})
    end = time.perf_counter()
    print(
        f"50 rows in {1000 * (middle - start):.1f} ms, against {1000 * (end - middle):.0f} ms "
        f"with no cache. They differ by {np.abs(logits - expected[:, -50:]).max():.0e}."
    )
