"""Times many schedules of each kernel beside the cost model's estimates: `python -m benchmarks.cuda_model [PATTERN]`.

It needs PyTorch, CuPy and a Hopper GPU. For each row it prints how much slower the model's choice is than the fastest
schedule that was tried, and how far the estimates are from the times.
"""

import argparse
import functools
import itertools
import json
import math
import multiprocessing
import random
import re
import runpy
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tilewheel as tw
from tilewheel import ir
from tilewheel.frontend import trace
from tilewheel_cuda.chips import CHIPS, Settings, find_target, machine
from tilewheel_cuda.nvrtc import compile_source
from tilewheel_simt import Kernel, host_expressions, planning
from tilewheel_simt.schedule.cost import cycles
from tilewheel_simt.schedule.search import Point, Search
from tilewheel_simt.schedule.selection import searches

ARCH, CYCLES_A_MILLISECOND, TRIED = "sm_90a", 1.755e6, 40
GPU = machine(find_target(ARCH), CHIPS[ARCH], Settings())
FILES = ("../examples/kernels/src/tilewheel_examples/kernels.py", "kernels.py", "plain_kernels.py")
KERNELS = {name: each for file in FILES for name, each in runpy.run_path(str(Path(__file__).parent / file)).items()}
ROWS = """
add N=134217728; softmax M=32768 N=4096; softmax M=262144 N=512; softmax M=131072 N=1001; softmax M=16384 N=5120
softmax M=4096 N=32000; softmax M=2048 N=50257; softmax M=2097152 N=40; rms_norm M=32768 N=4096
rms_norm M=1048576 N=64; layer_norm M=32768 N=4096; layer_norm_backward M=32768 N=4096; cross_entropy M=4096 N=128256
rope S=32768 H=32; transpose M=8192 N=8192; column_sum M=32768 N=4096; cumsum M=16384 N=4096; histogram N=268435456
matrix_vector N=14336 K=4096; advance M=16777216; gravity M=32768 N=8192; running_sum M=8192 N=4096
complex_product N=16777216; collatz N=8388608; scalar_axpy M=8192 N=4096; segment_max M=1048576 K=33554432
positive_totals M=4096 N=8192; moving_average N=2048 C=16384; laplacian H=8192 W=8192; laplacian H=8191 W=8191
max_pool B=256 H=512 W=512; middle_sum B=32 M=4096 N=1023; scaled_columns M=16777216 N=3
scaled_columns M=1048576 N=48; unit_rows M=8388608 N=7; distances M=8192 N=8192; long_formula N=8388608
scatter_rows M=131072 N=512 R=16384; squared_error N=67108864
"""


@dataclass(frozen=True)
class Row:
    """A kernel's name and its arguments' numbers, as in `ROWS`. Its operands are dense."""

    text: str

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", self.text)}

    @functools.cached_property
    def program(self) -> ir.Program:
        kernel = KERNELS[self.text.split()[0]]
        variants = kernel.signature.variants({})
        return trace(kernel, next((each for each in variants if tw.bf16 in each.values()), variants[0])).programs[0]

    def shape(self, operand: ir.Memory) -> list[int]:
        return [ir.evaluate_extent(x, {**self.program.variant, **self.numbers}) or 0 for x in operand.shape]  # type: ignore[dict-item]

    def evaluate(self, expression: str) -> int:
        def aligned(place: int, _: int, size: int) -> bool:
            *others, last = self.shape(operand := self.program.operands[place])
            return not others or last * operand.dtype.bytes % size == 0

        scope = {"dims": [self.numbers[dim.name] for dim in self.program.dims], "aligned": aligned, "wrap32": int}
        scope |= {"steps": lambda *bounds: len(range(*bounds)), "minimum": min, "maximum": max}
        scope |= {"packed": lambda place, _: len(self.program.operands[place].shape) == 2}
        scope |= {"narrow": lambda *_: True}
        scope |= {"scalar": lambda place: self.numbers[self.program.scalars[place].name]}
        return int(eval(expression, scope | {"mod": int.__mod__, "floordiv": int.__floordiv__}))

    def kernel(self, search: Search, point: Point) -> Kernel:
        return planning.print_searched(search.finished(point), "k" + "_".join(map(str, point)))

    @functools.cached_property
    def chosen(self) -> tuple[Search, Point]:
        found = searches(planning.prepare(self.program, GPU), GPU)
        return next(each for each in found if all(map(self.evaluate, self.kernel(*each).conditions)))

    @functools.cached_property
    def lengths(self) -> Any:
        """The true ones, where the host knows them."""
        workload, host = self.chosen[0].workload, host_expressions(self.chosen[0].workload.program)
        typical = self.chosen[0].guesser.lengths(self.chosen[0].sizer.case.lengths).of
        known: dict[Any, float] = {
            axis: self.evaluate(host[axis.extent]) for axis in self.chosen[0].sizer.used if axis.extent
        }
        for level in (level for node in ir.walk(workload.program) for level in ir.levels(node)):
            if isinstance(level, ir.Tiles | ir.Range):
                is_known = level.start in host and level.stop in host
                own = self.evaluate(f"{host[level.stop]} - {host[level.start]}") if is_known else None
                known[ir.level_variable(level)] = abs(own or typical[ir.level_variable(level)])
        return self.chosen[0].guesser.measured(known)

    def points(self) -> list[Point]:
        """The model's choice, its neighbours, and a draw from those that it does not rule out."""
        search, best = self.chosen
        every = list(itertools.product(*(range(low, high + 1) for low, high in search.ranges)))
        random.Random(0).shuffle(every)
        likely = (point for point in every[:3000] if search.cycles(point) < 2.5 * search.cycles(best))
        near = [point for point in search.neighbours(best) if search.cycles(point) < 4 * search.cycles(best)]
        return list(dict.fromkeys([best, *near[: TRIED // 2], *itertools.islice(likely, TRIED)]))[:TRIED]


row_of = functools.cache(Row)


def list_points(text: str) -> list[Point]:
    return row_of(text).points()


def build(text: str, points: Sequence[Point]) -> tuple[dict[Point, Kernel], bytes]:
    row = row_of(text)
    kernels = {point: row.kernel(row.chosen[0], point) for point in points}
    source = GPU.dialect.file(list({kernel.entry.name: kernel.source for kernel in kernels.values()}.values()))
    return kernels, compile_source(source, "schedules.cu", ARCH).cubin


def operand_for(row: Row, operand: ir.GlobalOperand) -> Any:
    """Integers are indices into `R` rows, or else ascend to `K` as the starts of segments do."""
    import torch

    shape, dtype = row.shape(operand), getattr(torch, operand.dtype.numpy.name)
    if operand.mode is ir.Mode.EXCLUSIVE:
        shape.insert(0, 4 * 132)
    if operand.dtype.is_float:
        return (torch.rand(shape, device="cuda") + 0.1).to(dtype)
    if operand.name == "starts":
        return torch.randint(row.numbers["K"], shape, device="cuda").sort().values.to(dtype)
    return torch.randint(row.numbers.get("R", 256), shape, device="cuda").to(dtype)


def milliseconds(row: Row, kernel: Kernel, function: Any, operands: Sequence[Any]) -> float:
    import cupy  # type: ignore[import-not-found]

    entry, blocks = kernel.entry, -(-row.evaluate(kernel.blocks) // kernel.growth)
    cupy.cuda.driver.funcSetAttribute(function.ptr, 8, entry.shared_bytes)  # the most dynamic shared memory
    resident = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
        function.ptr, entry.threads, entry.shared_bytes
    )
    parts = max(1, min(row.evaluate(kernel.ordered), min(resident, 4) * 132 // blocks))
    values: Mapping[str, Any] = {
        "operand": lambda p: np.uint64(operands[p.index].data_ptr()),
        "stride": lambda p: np.int64(math.prod(row.shape(row.program.operands[p.index])[p.dimension + 1 :])),
        "part_stride": lambda p: np.int64(operands[p.index].stride(0)),
        "parts": lambda _: np.int32(parts),
    }
    arguments = [
        values.get(
            p.kind,
            lambda p: p.dtype.numpy.type(
                row.numbers.get(
                    [*row.program.scalars, *row.program.dims][
                        p.index + (p.kind == "dim") * len(row.program.scalars)
                    ].name,
                    1,
                )
            ),
        )(p)
        for p in entry.parameters
    ]
    events = [cupy.cuda.Event() for _ in range(5)]
    for event in events:
        function((blocks * parts,), (entry.threads,), tuple(arguments), shared_mem=entry.shared_bytes)
        event.record()
    events[-1].synchronize()
    return float(min(itertools.starmap(cupy.cuda.get_elapsed_time, itertools.pairwise(events))))


def measure(texts: Sequence[str]) -> dict[str, dict[Point, float]]:
    times: dict[str, dict[Point, float]] = defaultdict(dict)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        points = dict(zip(texts, pool.map(list_points, texts), strict=True))
        builds = {text: [pool.submit(build, text, own[i::2]) for i in (0, 1)] for text, own in points.items()}
        import cupy

        for text, futures in builds.items():
            operands = [operand_for(row_of(text), operand) for operand in row_of(text).program.operands]
            for kernels, cubin in (future.result() for future in futures):
                (module := cupy.cuda.function.Module()).load(cubin)
                for point, kernel in kernels.items():
                    if all(map(row_of(text).evaluate, kernel.conditions)):
                        function = module.get_function(kernel.entry.name)
                        times[text][point] = milliseconds(row_of(text), kernel, function, operands)
    return times


def judge(text: str, times: Mapping[Point, float]) -> tuple[float, float]:
    """The time of the model's choice over the least, and the median factor between an estimate and a time."""
    row = row_of(text)
    search, chosen = row.chosen
    estimates = {point: cycles(search.counter(point, row.lengths).counts()) / CYCLES_A_MILLISECOND for point in times}
    error = statistics.median(max(times[x] / estimates[x], estimates[x] / times[x]) for x in times)
    return times[chosen] / min(times.values()), error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows to run")
    parser.add_argument("--save", type=Path, help="a file for every time, to fit the model's rates to")
    arguments = parser.parse_args()
    times = measure([text.strip() for text in re.split("[;\n]", ROWS.strip()) if re.search(arguments.pattern, text)])
    if arguments.save:
        arguments.save.write_text(json.dumps({text: list(own.items()) for text, own in times.items()}))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        verdicts = dict(zip(times, pool.map(judge, times, times.values()), strict=True))
    for text, (loss, error) in verdicts.items():
        print(
            f"{text}: best {min(times[text].values()):.3f} ms; chosen {loss:.2f} × that; estimates off by {error:.2f} ×"
        )
    losses, errors = zip(*verdicts.values(), strict=True)
    print(f"Chosen over best: mean {statistics.geometric_mean(losses):.3f}, worst {max(losses):.2f}")
    print(f"Estimates off by: median {statistics.median(errors):.2f} ×, worst {max(errors):.2f} ×")


if __name__ == "__main__":
    main()
