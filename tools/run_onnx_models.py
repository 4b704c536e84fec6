"""Compile the onnx package's backend test models, with each input in turn as the query.

    python tools/run_onnx_models.py
    python tools/run_onnx_models.py 'attention' 'light_*'

A pattern chooses among ONNX's case modules, which are named after operators, and its networks.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import onnxruntime

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "fuzz"))
from onnx_models import models, outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    onnxruntime.set_default_logger_severity(4)
    tally: Counter[str] = Counter()
    seen = set()
    for pattern in parser.parse_args().patterns:
        for name, model, feeds in models(pattern):
            if name not in seen:
                seen.add(name)
                tally += outcomes(name, model, feeds)
    print(f"{len(seen):>8,} models, with these inputs:")
    for outcome, count in sorted(tally.items()):
        print(f"{count:>8,} {outcome}")
    return int("FAILED" in tally)


if __name__ == "__main__":
    sys.exit(main())
