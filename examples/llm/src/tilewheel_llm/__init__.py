"""Llama-family language models on tilewheel kernels alone."""

from tilewheel_llm.chat import Chat
from tilewheel_llm.checkpoint import ModelError, find_model
from tilewheel_llm.model import Decoder, Model

__all__ = ["Chat", "Decoder", "Model", "ModelError", "find_model"]
