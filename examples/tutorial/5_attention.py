from tilewheel import Dim, Out, dims, exp, f32, full, grid, inf, kernel, maximum, tiles, where, zeros

H, S = dims("H S")
D = Dim("D", one_of=(64,))


@kernel
def attention(q: f32[H, S, D], k: f32[H, S, D], v: f32[H, S, D], out: Out[f32[H, S, D]]):
    """Causal attention, which never holds more than one tile of scores."""
    for h, m in grid(range(H), tiles(S)):
        peak, total, acc = full(f32.min, m), zeros(m), zeros(m, D)
        for n in tiles(m.stop):
            scores = where(n <= m, q[h, m, :] @ k[h, n, :] * D**-0.5, -inf)
            new_peak = maximum(peak, scores.max(n))
            weights, fade = exp(scores - new_peak), exp(peak - new_peak)
            peak, total, acc = new_peak, total * fade + weights.sum(n), acc * fade + weights @ v[h, n, :]
        out[h, m, :] = acc / total


if __name__ == "__main__":
    import matplotlib.pyplot as plt
    import numpy as np

    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 300, 64), np.float32)
    e = np.tril(np.exp(q @ k.swapaxes(-1, -2) / 8))
    print("matches NumPy:", np.allclose(attention(q, k, v), e / e.sum(-1, keepdims=True) @ v, atol=1e-5))

    # With the identity for v, the output is the weights themselves.
    seen = attention(q[:1, :64], k[:1, :64], np.eye(64, dtype=np.float32)[None])[0]
    plt.figure(figsize=(4.5, 3.5), layout="constrained")
    plt.colorbar(plt.imshow(seen, norm="log"), label="weight")
    plt.gca().set(xlabel="key", ylabel="query")
    plt.savefig("attention.png")
