"""A small Llama with random weights, for the kernels of examples/llm as they are."""

import json

import numpy as np
import tilewheel as tw
from safetensors.numpy import save_file
from tilewheel.checking.case import TOLERANCES

PROMPT, STEPS = [7, 29, 41], [17, 23, 60, 1]
WIDTH, HEADS = 64, 2
"""The simulator's time grows with the tiles, so the vocabulary, a head and the hidden layer are as wide as the rest."""


def save_llama(folder):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "head_dim"), WIDTH)
    counts = {"num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **counts}))
    square = (WIDTH, WIDTH)
    layer = dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"), square)
    layer |= {"self_attn.q_proj": (HEADS * WIDTH, WIDTH), "self_attn.o_proj": (WIDTH, HEADS * WIDTH)}
    layer |= {"mlp.down_proj": square, "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": square, "lm_head": square, "model.norm": (WIDTH,)}
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": random.normal(len(shape) == 1, 0.1, shape) for name, shape in shapes.items()}
    save_file({name: each.astype(tw.bf16.numpy) for name, each in weights.items()}, folder / "model.safetensors")


def all_logits(llm, model):
    """After a prefill, and after each of four decoding steps."""
    decoder, found = llm.Decoder(model, len(PROMPT) + len(STEPS)), []
    for tokens in (PROMPT, *([each] for each in STEPS)):
        decoder.feed(tokens)
        found.append(decoder.logits())
        assert decoder.token() == found[-1].argmax()
    return np.stack(found)


def distance(found, expected):
    """As `TOLERANCES` has it."""
    return (abs(found - expected) / (abs(expected) + abs(expected).mean())).max()


def assert_gives_the_cpus_logits(llm, folder, dtype, simulate):
    save_llama(folder)
    found = all_logits(llm, llm.Model(folder, "tensix", simulate=simulate, dtype=dtype))
    off = distance(found, all_logits(llm, llm.Model(folder, dtype=dtype)))
    print(f"in {dtype} the logits are {off:.1e} from the CPU's")
    assert off <= TOLERANCES[dtype]


def assert_is_as_accurate_as_the_cpu_in_bf16(llm, folder, simulate):
    """The matrix engine's errors make activations round the other way, so two runs part by their own error."""
    save_llama(folder)
    found = all_logits(llm, llm.Model(folder, "tensix", simulate=simulate))
    exact, narrow = (all_logits(llm, llm.Model(folder, dtype=dtype)) for dtype in ("f32", "bf16"))
    print(f"in bf16 the logits are {distance(found, narrow):.1e} from the CPU's")
    print(f"from those in f32 they are {distance(found, exact):.1e}, and the CPU's {distance(narrow, exact):.1e}")
    assert distance(found, exact) <= 2 * distance(narrow, exact)
