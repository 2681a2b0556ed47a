"""For a card's owner: kernels on ttnn tensors, against the interpreter and the CPU. Without ttnn it is skipped.

test_current_ttnn.py runs some of it with the simulator as the card, and so with ttnn 0.59.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel.backend.discovery import find_target
from tilewheel.testing import CASES, GRADIENT_CASES, check, check_gradients
from tilewheel.testing.features import read_refusals
from tilewheel_tensix.printing.host import MATRIX_TOLERANCE

ttnn = pytest.importorskip("ttnn")

HERE = Path(__file__).parent
LLAMA, UNUSUAL = (runpy.run_path(str(HERE / name)) for name in ("llama.py", "unusual.py"))
REFUSALS = read_refusals(HERE.parents[2] / "docs/features.md")
DTYPES = {"FLOAT32": tw.f32, "BFLOAT16": tw.bf16, "FP8_E4M3": tw.f8e4m3, "INT32": tw.i32, "INT8": tw.i8}
DTYPES |= {"UINT32": tw.u32, "UINT16": tw.u16, "UINT8": tw.u8}
THEIRS = {ours.numpy: getattr(ttnn.DataType, name) for name, ours in DTYPES.items() if hasattr(ttnn.DataType, name)}
LAYOUTS = {"tiles": ttnn.TILE_LAYOUT, "rows": ttnn.ROW_MAJOR_LAYOUT}
IS_RELEASE_0_59 = not hasattr(ttnn.Tensor, "to_list")
COMPILE = tw.compile


class Card:
    def __init__(self):
        self.device = ttnn.open_device(device_id=0)
        self.target = f"tensix:{self.device.arch().name.lower().removesuffix('_b0')}"
        grid, limits = self.device.compute_with_storage_grid_size(), find_target(self.target)[1].limits
        self.options = {"cores": [min(grid.x, limits["columns"]), min(grid.y, limits["rows"])]}
        self.options |= {"multicast": False} if IS_RELEASE_0_59 else {}

    def compile(self, kernel):
        return COMPILE(kernel, self.target, self.options)

    def upload(self, array, layout=ttnn.TILE_LAYOUT, dtype=None):
        dtype = dtype or THEIRS[array.dtype]
        values = np.array(array, array.dtype if array.dtype.kind in "iu" else np.float32, order="C")
        if IS_RELEASE_0_59 and dtype == ttnn.bfloat16:
            return ttnn.to_dtype(ttnn.Tensor(values, ttnn.float32, layout=layout), dtype).to(self.device)
        layout = ttnn.ROW_MAJOR_LAYOUT if dtype.name == "FP8_E4M3" else layout
        return ttnn.Tensor(values, dtype, layout=layout).to(self.device)

    def download(self, tensor):
        dtype, host = DTYPES.get(tensor.dtype.name, tw.f32), tensor.cpu()
        if tensor.dtype.name.startswith(("BFLOAT", "FP8")):
            host = ttnn.to_dtype(host, ttnn.float32)
        host = host.to(ttnn.ROW_MAJOR_LAYOUT)
        values = host.to_numpy() if IS_RELEASE_0_59 else np.array(host.to_list())
        return values.astype(dtype.numpy).reshape(tuple(tensor.shape))

    def on_numpy(self, kernel, layout=ttnn.TILE_LAYOUT):
        compiled, names = self.compile(kernel), [each.name for each in kernel.signature.parameters]

        def call(*positional, **named):
            given = dict(zip(names, positional, strict=False)) | named
            results = compiled(
                **{k: self.upload(x, layout) if isinstance(x, np.ndarray) else x for k, x in given.items()}
            )
            return tuple(map(self.download, results)) if isinstance(results, tuple) else self.download(results)

        return call


@pytest.fixture(scope="module")
def card():
    return Card()


def skip_unless_ttnn_holds(case):
    inputs = [each for each in case.arguments() if isinstance(each, np.ndarray)]
    arrays = (*inputs, *case.call(tw.interpret(case.kernel, strict=False)))
    if not inputs or not all(each.size and each.dtype in THEIRS for each in arrays):
        pytest.skip("needs an input, and arrays that are not empty and of ttnn's dtypes")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", [*CASES, *UNUSUAL["ON_SIMULATOR_IN_FULL"]], ids=str)
def test_a_case_matches_the_interpreter(case, layout, card):
    skip_unless_ttnn_holds(case)
    has_narrow_floats = any(getattr(each, "dtype", None) == tw.bf16.numpy for each in case.arguments())
    tolerance = MATRIX_TOLERANCE if has_narrow_floats or "dot" in case.feature else None
    try:
        check(case, card.on_numpy(case.kernel, LAYOUTS[layout]), tolerance=tolerance)
    except tw.LowerError as error:
        assert any(each.covers(card.target, error.message) for each in REFUSALS), error
        pytest.xfail(error.message)


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=str)
def test_derived_gradients(case, card):
    check_gradients(case, card.on_numpy)


@tw.kernel
def doubled(x: tw.bf16[3, 40], out: tw.Out[tw.bf16[3, 40]]):
    out[:, :] = 2 * x[:, :]


@pytest.mark.parametrize("dtype", [ttnn.bfloat8_b, ttnn.bfloat4_b], ids=lambda dtype: dtype.name)
def test_block_floats_are_read_and_written(dtype, card):
    values = np.resize(np.float32([1, -2, 3, 0, 7]), (3, 40))
    x, out = card.upload(values, dtype=dtype), card.upload(0 * values, dtype=dtype)
    card.compile(doubled)(x, out)
    np.testing.assert_array_equal(card.download(out), 2 * values)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_llama_whose_tensors_stay_on_the_card(dtype, card, llm_source, tmp_path, monkeypatch):
    def compile(kernel, target, simulate):
        return card.compile(kernel) if target == "tensix" else COMPILE(kernel, target)

    def download(device, tensor):
        sizes.append(int(np.prod(tuple(tensor.shape))))
        return card.download(tensor) if IS_RELEASE_0_59 else own_download(device, tensor)

    device, sizes = llm_source.devices.Tenstorrent, []
    own_download = device.download
    monkeypatch.setattr(tw, "compile", compile)
    monkeypatch.setattr(ttnn, "open_device", lambda device_id: card.device)
    monkeypatch.setattr(device, "download", download)
    if IS_RELEASE_0_59:
        monkeypatch.setattr(device, "upload", card.upload)
    if dtype == "f32":
        # An exact product takes time for every row, so the prefill is padded to 4.
        monkeypatch.setattr(llm_source.shapes, "ROWS", (1, 4))
        LLAMA["assert_gives_the_cpus_logits"](llm_source, tmp_path, dtype, simulate=False)
    else:
        LLAMA["assert_is_as_accurate_as_the_cpu_in_bf16"](llm_source, tmp_path, simulate=False)
    assert sizes == [LLAMA["WIDTH"], 1] * 5, "only the logits and the token come back"
