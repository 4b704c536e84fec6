"""Check the CUDA TwinKV kernel on a GPU, from any folder and with no install. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # The clone, which holds `tools`.
    from tools.checks.cuda import main

    sys.exit(main())
