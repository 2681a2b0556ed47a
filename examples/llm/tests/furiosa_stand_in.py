"""Stands in for `furiosa.torch` and a card, with the vendor's CPU evaluation behind it."""

import sys
from types import SimpleNamespace

import numpy as np
import tilewheel_dm as dm
import torch

CARD = "furiosa:0"
NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.int32: "i32"}


class OnCard(torch.Tensor):
    device = SimpleNamespace(type="furiosa", index=0)


class TclModule:
    def __init__(self, text):
        self.text = text.encode()

    def to(self, device):
        return self

    def __call__(self, *tensors):
        assert all(isinstance(each, OnCard) for each in tensors)
        plain = [each.as_subclass(torch.Tensor) for each in tensors]
        bits = [each.view(getattr(torch, f"int{8 * each.itemsize}")).numpy() for each in plain]
        results = dm.shared_session().run("kernel", self.text, bits, [NAMES[each.dtype] for each in plain])
        return [torch.from_numpy(np.array(each)).as_subclass(OnCard) for each in results]


def install(monkeypatch):
    """Returns a list, which gets the number of elements in each copy to the card or from it."""
    copies, to = [], torch.Tensor.to

    def moved(tensor, kind):
        if isinstance(tensor, OnCard) != (kind is OnCard):
            copies.append(tensor.numel())
            return tensor.clone().as_subclass(kind)
        return tensor

    compiler = SimpleNamespace(from_module=lambda module, tensors: module)
    runtime = SimpleNamespace(set_fusion=lambda count: None, TclModule=TclModule, CompileModule=compiler)
    monkeypatch.setitem(sys.modules, "furiosa", SimpleNamespace(torch=runtime))
    monkeypatch.setitem(sys.modules, "furiosa.torch", runtime)
    monkeypatch.delenv("TILEWHEEL_DM_DEVICE", raising=False)
    monkeypatch.setattr(OnCard, "cpu", lambda tensor: moved(tensor, torch.Tensor))
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, *args, **kwargs: moved(x, OnCard) if args == (CARD,) else to(x, *args, **kwargs)
    )
    return copies
