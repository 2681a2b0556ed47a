"""For chips that fix shapes: the buckets that lengths are rounded up to, and the shapes that a model then needs."""

from __future__ import annotations

import json

from tilewheel_llm.checkpoint import Config

ROWS = (1, 32, 128)
"""The tokens in a pass."""
_SHORTEST_CONTEXT, _CONTEXT_GROWTH = 64, 4

Shape = dict[str, int | str | bool]


def row_bucket(count: int, room: int) -> int:
    """For the next pass over `count` tokens, when the cache has `room` for so many."""
    fitting = [rows for rows in ROWS if rows <= room] or [1]
    return next((rows for rows in fitting if rows >= count), fitting[-1])


def contexts(config: Config) -> list[int]:
    found = [_SHORTEST_CONTEXT]
    while found[-1] < config.context:
        found.append(min(found[-1] * _CONTEXT_GROWTH, config.context))
    return found


def context_bucket(config: Config, length: int) -> int:
    return next((context for context in contexts(config) if context >= length), length)


def kernel_shapes(config: Config) -> dict[str, list[Shape]]:
    """Of every call that the model can make in bf16, by kernel."""
    width, vocabulary = config.width, config.vocabulary
    heads: Shape = {"H": config.kv_heads, "D": config.head_size, "C": "bf16"}

    def cached(columns: int) -> list[Shape]:
        pairs = [(rows, size) for size in contexts(config) for rows in ROWS if rows <= size]
        return [{"M": rows, "N": columns, "R": rows * config.group, "Context": size, **heads} for rows, size in pairs]

    def products(depth: int, columns: int, rows: tuple[int, ...] = ROWS) -> list[Shape]:
        return [{"M": each, "K": depth, "N": columns, "W": "bf16", "narrow": True} for each in rows]

    lookups: list[Shape] = [{"M": rows, "V": vocabulary, "N": width, "W": "bf16"} for rows in ROWS]
    last_rows: list[Shape] = [{"M": 1, "V": rows, "N": width, "W": "f32"} for rows in ROWS[1:]]
    return {
        "embed": lookups + last_rows,
        "rms_norm": [{"M": rows, "N": width, "W": "bf16"} for rows in ROWS],
        "linear": products(width, config.qkv_width) + products(width, vocabulary, (1,)),
        "add_linear": products(config.query_width, width) + products(config.hidden, width),
        "swiglu": products(width, config.hidden),
        "rope": cached(config.qkv_width),
        "attention": cached(config.query_width),
        "argmax": [{"V": vocabulary}],
    }


def shapes_table(config: Config) -> str:
    """Those shapes as pyproject.toml has them."""
    lines = ["[tool.tilewheel.shapes]"]
    for kernel, entries in kernel_shapes(config).items():
        texts = (", ".join(f"{name} = {json.dumps(value)}" for name, value in entry.items()) for entry in entries)
        lines += [f"{kernel} = [", *(f"    {{ {text} }}," for text in texts), "]"]
    return "\n".join(lines) + "\n"
