"""examples/llm with `--simulate`, against the CPU. test_card.py runs it on ttnn tensors."""

import runpy
import types
from pathlib import Path

import pytest
import tilewheel_tensix as tensix

LLAMA = runpy.run_path(str(Path(__file__).with_name("llama.py")))
pytestmark = pytest.mark.full


def test_two_layers_on_numpy(llm_source, tmp_path, monkeypatch):
    def run(program, _, operands, scalars):
        tensix.run_on_numpy(tensix.lower_to_spatial(program, tensix.chip()), operands, scalars)

    monkeypatch.setattr(tensix, "shared_session", lambda: types.SimpleNamespace(run=run))
    LLAMA["assert_gives_the_cpus_logits"](llm_source, tmp_path, "bf16", simulate=True)
