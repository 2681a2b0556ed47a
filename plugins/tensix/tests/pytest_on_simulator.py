"""pytest_on_simulator.py SITE ARGUMENTS...: pytest in the simulator's Python, whose own ttnn hides the one in SITE."""

import importlib
import os
import site
import sys
import types

# Given any array, ttnn 0.59 imports PyTorch to ask whether it is a tensor.
importlib.import_module("ttnn")
sys.modules["torch"] = types.ModuleType("torch")
vars(sys.modules["torch"])["Tensor"] = type("Tensor", (), {})

site.addsitedir(sys.argv[1])
status = importlib.import_module("pytest").main(sys.argv[2:])
sys.stdout.flush()
os._exit(status)
