"""llama_on_mock_device.py FOLDER: a prefill of examples/llm with the current ttnn, whose mock device runs nothing."""

import importlib
import os
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[2] / "examples/llm/src"))
llm, llama = importlib.import_module("tilewheel_llm"), runpy.run_path(str(HERE / "llama.py"))
llama["save_llama"](folder := Path(sys.argv[1]))
decoder = llm.Decoder(llm.Model(folder, "tensix"), 9)
decoder.feed(llama["PROMPT"])
assert decoder.logits().shape == (llama["WIDTH"],)
os._exit(0)
