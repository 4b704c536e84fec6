import sys

from ortkv._cli import main

sys.exit(main())
