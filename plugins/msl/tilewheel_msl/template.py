"""What `tilewheel init --target msl` adds to a new package."""

from tilewheel.backend import Template

_JOB = """
  # The build compiles the printed source with Apple's compiler, and the tests run it on the runner's virtual GPU.
  metal:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: xcrun -sdk macosx metal --version
      - run: python -m pip install '.[test]'
      - run: python -m pytest
"""

_TEST = """

def test_softmax_on_metal():
    import pytest

    from $package.kernels import on

    pytest.importorskip("Metal", reason="needs a Mac")
    x = np.random.default_rng(0).normal(1, 1, size=(37, 203)).astype(np.float32)
    np.testing.assert_allclose(on("msl").softmax(x), np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-4)
"""

TEMPLATE = Template(dependencies=("pyobjc-framework-Metal>=11; sys_platform == 'darwin'",), jobs=_JOB, tests=_TEST)
