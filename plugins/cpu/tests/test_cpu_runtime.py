"""The pool of threads, the environment's settings, accuracy and limits."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Exclusive, Out, dims, f32, grid, i32, kernel, tiles, u8, zeros
from tilewheel.testing.kernels.numbers import FUNCTIONS, math_functions
from tilewheel_cpu.targets import find_target

M, N = dims("M N")


@kernel
def doubled(x: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = 2 * x[n]


@kernel
def sums(x: f32[M, N], columns: Exclusive[f32[N]], counts: Accumulate[i32[N]]):
    for m, n in grid(tiles(M), tiles(N)):
        columns[n] += x[m, n].sum(m)
        counts[n] += (x[m, n] > 0).sum(m)


@kernel
def positives(x: f32[M, N], counts: Accumulate[i32[N]]):
    for m in grid(tiles(M, size=3)):
        counts[:] += (x[m, :] > 0).sum(m)


def in_a_process(script, **environment):
    prelude = f"import os, runpy, numpy as np\nglobals().update(runpy.run_path({__file__!r}))\n"
    prelude += "x = np.random.default_rng(0).normal(1, 9, (999, 777)).astype('f')\n"
    prelude += "threads = lambda: len(os.listdir('/proc/self/task'))\n"
    command = [sys.executable, "-c", prelude + script]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_exclusive_bits_repeat_at_any_thread_count():
    script = "columns, counts = sums(x)\nassert (counts == (x > 0).sum(0)).all()\nprint(columns.tobytes().hex())"
    outputs = [in_a_process(script, TILEWHEEL_NUM_THREADS=count) for count in ("1", "5")]
    assert [done.stderr for done in outputs] == ["", ""]
    assert outputs[0].stdout == outputs[1].stdout


def test_the_callers_float_mode_changes_no_result_and_is_kept():
    script = """
import torch
tiny = np.full(1 << 22, 1.5 * 2.0**-127, "f")
doubled(x[0, :8])
assert torch.set_flush_denormal(True)
first, is_kept = doubled(tiny), tiny[0] * np.float32(2) == 0
torch.set_flush_denormal(False)
print(is_kept, (first == 2 * tiny).all(), (doubled(tiny) == 2 * tiny).all())
"""
    assert in_a_process(script, TILEWHEEL_NUM_THREADS="3").stdout.split() == ["True"] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize(("setting", "before", "workers"), [("4", "", 3), ("", "os.sched_setaffinity(0, [0])", 0)])
def test_libraries_share_one_pool_that_survives_fork(setting, before, workers):
    script = f"""
{before}
doubled(x[0, :8]), positives(x[:1, :8])
alone = threads()
for _ in range(20):
    assert (doubled(x.ravel()) == 2 * x.ravel()).all() and (positives(x) == (x > 0).sum(0)).all()
print(threads() - alone, flush=True)
if os.fork() == 0:
    os._exit(int((doubled(x.ravel()) != 2 * x.ravel()).any() or threads() != 1 + {workers}))
print(os.wait()[1])
"""
    assert in_a_process(script, TILEWHEEL_NUM_THREADS=setting).stdout.split() == [str(workers), "0"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize(("own", "openmp", "workers"), [("", "1", 0), ("", "1,4", 0), ("3", "1", 2)])
def test_the_pool_follows_openmps_setting_unless_it_has_its_own(own, openmp, workers):
    script = "doubled(x[0, :8])\nalone = threads()\ndoubled(x.ravel())\nprint(threads() - alone)"
    assert in_a_process(script, TILEWHEEL_NUM_THREADS=own, OMP_NUM_THREADS=openmp).stdout.split() == [str(workers)]


V1 = "cpu,cpuacct/cpu.cfs_"
CGROUPS = [
    ("0::/\n", {"cpu.max": "max 100000"}, 64),
    ("0::/\n", {"cpu.max": "250000 100000"}, 3),
    ("0::/pod/box\n", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "900000 100000"}, 4),
    ("5:memory:/a\n4:cpu,cpuacct:/docker/box\n", {f"{V1}quota_us": "50000", f"{V1}period_us": "100000"}, 1),
    ("4:cpu,cpuacct:/\n", {f"{V1}quota_us": "-1", f"{V1}period_us": "100000"}, 64),
]


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_the_pool_follows_the_cgroups_quota(tmp_path):
    """With the file that reads them built for 64 processors and a made-up root."""
    runtime, include = resources.files("tilewheel_cpu") / "runtime", resources.files("tilewheel.backend") / "include"
    (tmp_path / "main.c").write_text(
        f'#include "{runtime}/tw_cpu_quota.c"\n'
        "int sched_getaffinity(pid_t pid, size_t size, cpu_set_t* set) {\n"
        "  memset(set, 0, size), memset(set, 255, 8);\n"
        "  return 0;\n"
        "}\n"
        "int main(void) { return tw_cpu_allowed_threads(); }\n"
    )
    subprocess.run(["cc", '-DTW_CPU_ROOT="."', f"-I{include}", "main.c", "-o", "count"], cwd=tmp_path, check=True)
    for number, (groups, limits, expected) in enumerate(CGROUPS):
        files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        for name, text in files.items():
            (path := tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        assert subprocess.run([tmp_path / "count"], cwd=tmp_path / str(number), env={}).returncode == expected


@kernel
def last_instance_spins(steps: tw.i64[M], x: f32[N], out: Out[f32[M, N]]):
    for m in grid(range(M)):
        held, left = tw.exp(x[:]), steps[m]
        while left > 0:
            held, left = tw.maximum(held, x[:]), left - 1
        out[m, :] = held


@kernel
def many_steps(x: tw.InOut[f32[N]], steps: tw.i64):
    for _ in range(steps):
        for n in grid(tiles(N)):
            x[n] += 1


def test_signals_reach_a_long_call():
    script = """
import signal, time
spins, stepping = (tw.compile(each, "cpu:generic") for each in (last_instance_spins, many_steps))
small = np.full(99, -5, "f")
spins(np.int64([1]), small), stepping(small.copy(), 1)

signal.signal(signal.SIGALRM, signal.default_int_handler)
for call in (
    lambda: spins(np.int64([2**60]), small),
    lambda: spins(np.int64([10**4] * 99 + [2**60]), small),
    lambda: stepping(small.copy(), 2**40),
):
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    start = time.process_time()
    try:
        call()
    except KeyboardInterrupt:
        print(time.process_time() - start < 2)

handled, count = [], 10**6
signal.signal(signal.SIGALRM, lambda *_: handled.append((spins(np.int64([3]), small + 9), np.float32(1e-38) / 64)))
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
while len(handled) < 3:
    handled, count = [], 2 * count
    assert np.allclose(spins(np.int64([count, count]), small), np.exp(-5))
signal.setitimer(signal.ITIMER_REAL, 0)
print(all(np.allclose(inner, np.exp(4)) and tiny > 0 for inner, tiny in handled))
"""
    done = in_a_process(script, TILEWHEEL_NUM_THREADS="2")
    assert (done.stdout.split(), done.stderr) == (["True"] * 4, "")


def test_calls_from_many_threads():
    arrays = [np.full(300_000 + seed, seed, np.float32) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert all((y == 2 * x).all() for x, y in zip(arrays, pool.map(doubled, arrays), strict=True))


@pytest.mark.parametrize("variable", ["TILEWHEEL_CPU_ISA", "TILEWHEEL_NUM_THREADS"])
def test_a_bad_setting_is_named(variable):
    assert f"ValueError: doubled: {variable} is 'many'" in in_a_process("doubled(x[0])", **{variable: "many"}).stderr


@pytest.mark.parametrize("options", [{"tyle": 3}, {"tile": 0}, {"tiles": 3}, {"tiles": {"n": "big"}}])
def test_a_bad_option_is_named(options):
    with pytest.raises(tw.ConfigError, match=next(iter(options))):
        tw.printed_kernels(doubled, "cpu", options)


def test_the_callers_floating_point_mode_is_kept():
    doubled(np.ones(3, np.float32))
    assert np.float32(1e-38) / np.float32(64) > 0


@kernel
def huge_tile(x: u8[M, N], out: Out[f32[()]]):
    everything = tw.exp(zeros(M, N) + x[:, :])
    out[()] = (everything / everything.sum(M, N)).max(M, N)


def test_a_tile_past_all_memory_is_a_memory_error():
    with pytest.raises(MemoryError, match="loop over tiles"):
        huge_tile(np.broadcast_to(np.uint8(1), (2**31 - 1, 2**31 - 1)))


@kernel
def corners(x: u8[M, N], out: Out[u8[M]]):
    for m in grid(tiles(M)):
        out[m] = x[m, N - 1]


def test_addresses_have_64_bits():
    x = np.zeros((5, 2**30), np.uint8)
    x[:, -1] = [1, 2, 3, 4, 5]
    np.testing.assert_array_equal(corners(x), [1, 2, 3, 4, 5])


@pytest.mark.parametrize("target", ["cpu", "cpu:generic"])
def test_math_functions_are_within_4_ulp_over_the_whole_range(target):
    with np.errstate(all="ignore"):
        every_binade = np.arange(0, 2**32, 20011, dtype=np.uint32).view(np.float32)
        x = np.concatenate([every_binade, np.linspace(-5, 5, 100_001, dtype=np.float32)])
        for function, got in zip(FUNCTIONS.values(), tw.compile(math_functions, target)(x), strict=True):
            exact = function(x.astype(np.float64)).astype(np.float64)
            rounded = exact.astype(np.float32)
            is_flushed = (got == 0) & (np.abs(exact) < math.ldexp(1 + 2**-21, -126))
            is_close = is_flushed | (np.abs(got - exact) <= 4 * np.spacing(np.abs(rounded)))
            is_right = is_close | (got == rounded) | (np.isnan(got) & np.isnan(exact))
            assert is_right.all(), (function, x[~is_right][:5])


@pytest.mark.parametrize(
    ("python", "archflags", "default"),
    [
        ("linux-aarch64", "", "neon"),
        ("linux-riscv64", "", "generic"),
        ("macosx-11.0-arm64", "-arch x86_64", "x86_64"),
        ("macosx-11.0-universal2", "-arch arm64", "neon"),
        ("macosx-11.0-universal2", "-arch arm64 -arch x86_64", "generic"),
    ],
)
def test_plain_cpu_follows_the_platform_that_is_built_for(python, archflags, default, monkeypatch):
    monkeypatch.setenv("_PYTHON_HOST_PLATFORM", python)
    monkeypatch.setenv("ARCHFLAGS", archflags)
    assert find_target(None).arch == default
