"""For a card's owner: binaries on the card, against the interpreter. Without furiosa-torch it is skipped."""

import os
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel.testing import CASES, GRADIENT_CASES, check, check_gradients, example_cases
from tilewheel.testing.features import read_refusals

furiosa = pytest.importorskip("furiosa.torch")
torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[3]
REFUSALS = read_refusals(ROOT / "docs/features.md")
EXAMPLES = {case.name: case for case in example_cases(ROOT / "examples/kernels/src/tilewheel_examples/kernels.py")}
# Each binary takes up to minutes to compile, so one case stands for its feature.
SAMPLES = {case.feature: case for case in (*CASES, *GRADIENT_CASES)[::-1]}
CARD = os.environ.get("TILEWHEEL_DM_DEVICE", "furiosa:0")


@pytest.mark.parametrize("edf", [True, False])
@pytest.mark.parametrize("name", ["softmax-bf16", "matmul-odd_bf16", "causal_attention-bf16"])
def test_an_example_compiled_by_the_build_or_at_its_first_call(name, edf):
    check(EXAMPLES[name], tw.compile(EXAMPLES[name].kernel, "dm", {"edf": edf}))


def test_tensors_stay_on_the_card():
    furiosa.set_fusion(8)
    softmax, x = tw.compile(EXAMPLES["softmax-bf16"].kernel, "dm"), torch.randn(37, 203)
    y = softmax(softmax(x.to(CARD)))
    assert y.device.type == "furiosa"
    np.testing.assert_allclose(y.cpu(), x.softmax(1).softmax(1), 1e-5)


@pytest.mark.parametrize("case", SAMPLES.values(), ids=str)
def test_a_feature_matches_the_interpreter(case):
    def compiled(kernel):
        return tw.compile(kernel, "dm", {"max_steps": 64})

    try:
        check(case, compiled(case.kernel))
        if case.kernel.grad:
            check_gradients(case, compiled)
    except tw.LowerError as error:
        if not any(refusal.covers("dm", error.message) for refusal in REFUSALS):
            raise
        pytest.xfail(error.message)
