import ctypes
import mmap
import platform
import zlib

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Out, f32, kernel

OWN_ARCHS = ["neon"] if platform.machine() in ("aarch64", "arm64") else ["avx2", "avx512"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs an eighth of the kernels on the generic build."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        kernels = f"{item.name.partition('[')[0]} {params.get('case')}"
        if params.get("target") == "generic" and zlib.crc32(kernels.encode()) % 8:
            item.add_marker(pytest.mark.full)


@kernel
def one(out: Out[f32[()]]):
    out[()] = 1


def require(target):
    try:
        assert tw.compile(one, target)() == 1
    except (tw.ConfigError, RuntimeError, ValueError) as error:
        if not any(words in str(error) for words in ("has no architecture", "and this processor runs")):
            raise
        pytest.skip(f"needs other hardware: {error}")
    return target


def guarded_copy(array, at_end):
    """A copy with the same strides, which starts or ends at memory that may not be touched."""
    if not isinstance(array, np.ndarray) or array.size == 0:
        return array
    (low, high), page = np.lib.array_utils.byte_bounds(array), mmap.PAGESIZE
    size = -((low - high) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), ctypes.c_size_t(page), 0) == 0
    start = page + (size - (high - low)) * at_end + array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    copy[...] = array
    return copy


@pytest.fixture
def between_guard_pages():
    return guarded_copy


@pytest.fixture(scope="module", params=["generic", *OWN_ARCHS])
def target(request):
    return require(f"cpu:{request.param}")


@pytest.fixture
def agree(target, between_guard_pages):
    def check(function, *arguments):
        expected = tw.interpret(function)(*(np.copy(each) if np.ndim(each) else each for each in arguments))
        got = tw.compile(function, target)(*(between_guard_pages(each, True) for each in arguments))
        np.testing.assert_equal(got, expected)

    return check


@pytest.fixture
def avx512():
    return require("cpu:avx512")
