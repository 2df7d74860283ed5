"""Runs one side whenever it is asked to: `python -m benchmarks.sides MODULE FUNCTION`.

Each line of standard input is the JSON arguments of a run. Its figures go to descriptor 1, and
whatever the side itself prints goes to standard error.
"""

import importlib
import json
import os
import sys

results = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
function = getattr(importlib.import_module(f"benchmarks.sides.{sys.argv[1]}"), sys.argv[2])
for line in sys.stdin:
    print(json.dumps(function(*json.loads(line))), file=results, flush=True)
