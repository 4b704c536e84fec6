"""Compare the bundles of many random graphs with their originals. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # An installed ortkv comes first.
    from tools.checks.fuzz.campaign import main

    sys.exit(main())
