"""host.py SOCKET: opens the device once, and runs each job that comes over the socket with the job's own launcher."""

# mypy: disable-error-code="import-not-found, import-untyped"

import functools
import json
import os
import sys
import traceback
import types
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import ttnn
import yaml

# Given any array, ttnn imports PyTorch to ask whether it is a tensor.
sys.modules["torch"] = types.ModuleType("torch")
vars(sys.modules["torch"])["Tensor"] = type("Tensor", (), {})

SEMAPHORE_WORDS = 16 * 4
CONTAINERS = {1: (np.uint8, ttnn.uint8), 2: (np.int16, ttnn.uint16), 4: (np.int32, ttnn.uint32)}


@functools.cache
def worker_places() -> list[list[int]]:
    """The NoC's x of each column of workers, and its y of each row."""
    with open(os.path.join(os.environ["TT_METAL_SIMULATOR"], "soc_descriptor.yaml")) as file:
        workers = [map(int, place.split("-")) for place in yaml.safe_load(file)["functional_workers"]]
    return [sorted(set(axis)) for axis in zip(*workers, strict=True)]


def lend_multicast() -> None:
    """Gives ttnn 0.59 the calls with which a launcher sets up multicast. `with_semaphores` does the rest."""
    xs, ys = worker_places()
    ttnn.MeshDevice.worker_core_from_logical_core = lambda _, core: ttnn.CoreCoord(xs[core.x], ys[core.y])
    describe_program = ttnn.ProgramDescriptor
    ttnn.SemaphoreDescriptor = dict
    ttnn.ProgramDescriptor = lambda kernels, _, buffers: describe_program(kernels, [], buffers)


def with_semaphores(device: Any, files: dict[str, bytes]) -> tuple[dict[str, bytes], Any]:
    """The files, told of a tensor that holds zeroed semaphores at one address on each core; and that tensor."""
    plan = json.loads(files["program.json"])
    if not plan["semaphores"]:
        return files, None
    last = ttnn.CoreCoord(plan["columns"] - 1, plan["rows"] - 1)
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), last)])
    shard = ttnn.ShardSpec(cores, [1, SEMAPHORE_WORDS], ttnn.ShardOrientation.ROW_MAJOR)
    config = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shard)
    tensor = ttnn.Tensor(np.zeros((cores.num_cores(), SEMAPHORE_WORDS), np.int32), ttnn.uint32).to(device, config)
    definition = f"#define TILEWHEEL_SEMAPHORES {tensor.buffer_address()}\n"
    for name, places in zip("XY", worker_places(), strict=True):
        (gap,) = set(range(places[0], places[-1])) - set(places)
        definition += f"#define TILEWHEEL_GAP_{name} {gap}\n"
    return files | {"reader.cpp": definition.encode() + files["reader.cpp"]}, tensor


def upload(device: Any, data: bytes, shape: tuple[int, ...], size: int, has_tiles: bool) -> Any:
    element, dtype = CONTAINERS[size]
    tensor = ttnn.Tensor(np.frombuffer(data, element).reshape(shape).copy(), dtype)
    return (tensor.to(ttnn.TILE_LAYOUT) if has_tiles else tensor).to(device)


def run(device: Any, launcher: str, files: dict[str, bytes], operands: Any, written: list[str], scalars: Any) -> Any:
    module: dict[str, Any] = {}
    exec(compile(launcher, "launcher.py", "exec"), module)
    tensors = {name: upload(device, *operand) for name, operand in operands.items()}
    files, _semaphores = with_semaphores(device, files)
    module["load"](files)(tensors, {}, scalars)
    return {name: tensors[name].cpu().to(ttnn.ROW_MAJOR_LAYOUT).to_numpy().tobytes() for name in written}


def main() -> None:
    owner = Connection(int(sys.argv[1]))
    lend_multicast()
    device = ttnn.open_device(device_id=0)
    while True:
        owner.send("ready")
        job = owner.recv()
        try:
            owner.send(run(device, **job))
        except Exception:
            owner.send(traceback.format_exc().partition("backtrace:")[0])


main()
