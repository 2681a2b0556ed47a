"""Trains a `transformers` Llama on forward kernels alone, whose gradients tilewheel derives."""

from tilewheel_training.llama import patch
from tilewheel_training.optimizer import AdamW

__all__ = ["AdamW", "patch"]
