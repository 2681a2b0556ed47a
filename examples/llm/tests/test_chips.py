"""The one kernel file on each chip's simulator, against the CPU."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
import torch
from tilewheel.backend.discovery import find_target
from tilewheel.checking.case import TOLERANCES
from tilewheel.compiler.lowering import Lowering
from tilewheel.frontend import trace

PROJECT = Path(__file__).parents[1]
PROMPT, STEPS = [7, 290, 41, 3, 155, 41, 208, 12, 99, 5, 263], [17, 230, 64, 1]


def all_logits(model):
    """After a prefill, and after each decoding step. The steps are given, so that a near tie changes nothing."""
    from tilewheel_llm import Decoder

    decoder, found = Decoder(model, len(PROMPT) + len(STEPS)), []
    for tokens in (PROMPT, *([each] for each in STEPS)):
        decoder.feed(tokens)
        found.append(decoder.logits())
        assert decoder.token() == found[-1].argmax()
    return np.stack(found)


def assert_gives_the_cpus_logits(llm, folder, model):
    expected, tolerance = all_logits(llm.Model(folder, dtype=model.dtype)), TOLERANCES[model.dtype]
    np.testing.assert_allclose(all_logits(model), expected, tolerance, tolerance * np.abs(expected).mean())


@pytest.fixture(scope="module")
def tiny(save_tiny_model, tmp_path_factory):
    """Three query heads share one, as in SmolLM2."""
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), torch.bfloat16, initializer_range=0.1, **heads)


@pytest.fixture(scope="module")
def one_real_layer(smol, tmp_path_factory):
    folder = shutil.copytree(smol.resolve(), tmp_path_factory.mktemp("smol") / "model", copy_function=_link)
    config = json.loads((smol / "config.json").read_text())
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    return folder


def _link(source, destination):
    Path(destination).symlink_to(source)


@pytest.mark.parametrize("device", ["msl", "dm"])
@pytest.mark.sample(2)
def test_two_layers_give_the_cpus_logits(llm, tiny, device):
    assert_gives_the_cpus_logits(llm, tiny, llm.Model(tiny, device, simulate=True))


@pytest.mark.parametrize(
    ("device", "runtime"), [pytest.param("msl", "Metal", id="mac"), pytest.param("dm", "furiosa.torch", id="card")]
)
def test_two_layers_give_them_on_the_chip_itself(request, device, runtime):
    pytest.importorskip(runtime)
    llm, tiny = map(request.getfixturevalue, ("llm", "tiny"))
    assert_gives_the_cpus_logits(llm, tiny, llm.Model(tiny, device))


@pytest.mark.full
def test_tensors_stay_on_furiosa_between_kernels(llm, tiny, monkeypatch):
    copies = runpy.run_path(str(Path(__file__).with_name("furiosa_stand_in.py")))["install"](monkeypatch)
    model = llm.Model(tiny, "dm")
    assert_gives_the_cpus_logits(llm, tiny, model)
    decoder = llm.Decoder(model, len(PROMPT) + 2)
    decoder.feed(PROMPT)
    decoder.step()
    copies.clear()
    decoder.step()
    # Scalars go up, and indices come down to be checked.
    assert max(copies) < 16


@pytest.mark.full
@pytest.mark.parametrize("device", ["msl", "dm"])
def test_a_layer_of_smollm2_gives_the_cpus_logits(llm, one_real_layer, device):
    assert_gives_the_cpus_logits(llm, one_real_layer, llm.Model(one_real_layer, device, simulate=True))


def test_the_project_lists_the_shapes_of_its_default_model(llm, smol):
    table = llm.shapes.shapes_table(llm.checkpoint.read_config(smol))
    assert table in (PROJECT / "pyproject.toml").read_text()


@pytest.mark.full
@pytest.mark.parametrize("name", ["embed", "rms_norm", "linear", "add_linear", "swiglu", "rope", "attention", "argmax"])
def test_every_kernel_compiles_to_a_furiosa_binary(llm, tiny, name):
    """At the shapes of the prefill and the decoding above."""
    kernel = runpy.run_path(str(PROJECT / "src/tilewheel_llm/kernels.py"))[name]
    listed = llm.shapes.kernel_shapes(llm.checkpoint.read_config(tiny))[name]
    used = [shape for shape in listed if 128 not in (shape.get("M"), shape.get("V")) and shape.get("Context", 64) == 64]
    assert used
    for shape in used:
        fixed = {key: getattr(tw, value) if isinstance(value, str) else value for key, value in shape.items()}
        for artifact in Lowering(trace(kernel, fixed), *find_target("dm"), {"edf": True}).artifacts():
            assert len(artifact.files["kernel.edf"]) > 10_000
