"""One of two Gloo processes that run a tensor-parallel MLP. Its arguments are its rank and a file to meet at."""

import contextlib
import itertools
import sys

import layers_package.kernels
import tilewheel_torch
import torch
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

ops = tilewheel_torch.register(layers_package.kernels)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
x, gain, up, down = torch.randn(9, 24) + 1, torch.randn(24), torch.randn(24, 38), torch.randn(38, 24)


def mlp(x, gain, up, down):
    return ops.matmul(ops.linear_relu(ops.rms_norm(x, gain), up), down)


placements = Replicate(), Replicate(), Shard(1), Shard(0)
parts = [
    distribute_tensor(tensor, mesh, [place]) for tensor, place in zip((x, gain, up, down), placements, strict=True)
]
with CommDebugMode() as communication:
    result = mlp(*parts)
assert (result.placements, communication.get_total_counts()) == ((Partial(),), 0), result.placements
torch.testing.assert_close(result.full_tensor(), mlp(x, gain, up, down), rtol=1e-5, atol=1e-4)

# A row's norm needs the whole row, so DTensor must move these columns first.
by_columns = ops.rms_norm(distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(gain, mesh, [Shard(0)]))
torch.testing.assert_close(by_columns.full_tensor(), ops.rms_norm(x, gain))

# A write in place lands in the caller's tensor, wherever the operands lie.
compiled = torch.compile(lambda x, residual: ops.add_norm(x, residual), fullgraph=True, backend="aot_eager")
places = Replicate(), Shard(0), Shard(1)
calls = [(ops.add_norm, *pair) for pair in itertools.product(places, places)]
calls += [(compiled, Shard(0), Shard(1)), (torch.inference_mode()(ops.add_norm), Shard(0), Shard(1))]
for function, first, second in calls:
    parts = distribute_tensor(x, mesh, [first]), distribute_tensor(x + 1, mesh, [second])
    with CommDebugMode() if function is ops.add_norm else contextlib.nullcontext() as communication:
        result = function(*parts)
    assert parts[1].placements == (second,)
    assert not first == second == Shard(0) or communication.get_total_counts() == 0
    torch.testing.assert_close(parts[1].full_tensor(), 2 * x + 1)
    torch.testing.assert_close(result.full_tensor(), ops.add_norm(x, x + 1))
ops.scale_(columns := distribute_tensor(gain.clone(), mesh, [Shard(0)]), 2.0)
torch.testing.assert_close(columns.full_tensor(), 2 * gain)

# Every cell counts towards a global norm, so no part can be done alone.
torch.testing.assert_close(ops.unit_norm(distribute_tensor(x, mesh, [Shard(0)])).full_tensor(), x / x.norm())

# Derived gradients follow the forward's rules, so rows stay where they are and a weight's gradient is partial.
kernels = layers_package.kernels
for function, wholes, places in (
    (kernels.gain_norm, (x.view(3, 3, 24), gain), (Shard(1), Replicate())),
    (kernels.project, (x, up), (Replicate(), Shard(1))),
):
    leaves = [each.clone().requires_grad_() for each in wholes]
    parts = [distribute_tensor(each, mesh, [place]) for each, place in zip(leaves, places, strict=True)]
    with CommDebugMode() as communication:
        result = function(*parts)
        gradients = torch.autograd.grad(result, parts, result.detach())
    assert communication.get_total_counts() == 0
    assert [each.placements for each in gradients] == [(p if p.is_shard() else Partial(),) for p in places]
    expected = torch.autograd.grad(result := function(*leaves), leaves, result.detach())
    torch.testing.assert_close(tuple(each.full_tensor() for each in gradients), expected, rtol=1e-4, atol=1e-4)
torch.distributed.destroy_process_group()
