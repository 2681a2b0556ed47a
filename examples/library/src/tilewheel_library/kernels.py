"""Operators with their full signatures, each one kernel with no wrapper."""

# pyright: reportInvalidTypeForm=false
import cmath
import math
from typing import Any, Literal, NamedTuple

from tilewheel import (
    Batch, Dim, Exclusive, Out, axis, bf16, dims, exp, f32, full, grid, i32, i64, inf, isnan, kernel, log, maximum,
    one_of, padded, rsqrt, scan, scratch, tiles, u8, u64, uniform, where, zeros,
)  # fmt: skip

T = one_of(bf16, f32)
Rows = Batch("Rows")
B, C, G, H, K, L, N, S, X, Y = dims("B C G H K L N S X Y")
D = Dim("D", one_of=(64, 128))


@kernel
def rms_norm(x: T[Rows, N], weight: T[N] | None = None, eps: f32 = 1e-6, *, out: Out[T[Rows, N]]):
    """Divides the last extent of an array of any rank by its root mean square."""
    for m in grid(tiles(Rows)):
        row = x[m, :]
        normed = row * rsqrt((row * row).mean(N) + eps)
        out[m, :] = normed if weight is None else normed * weight[:]


@kernel
def attention(
    q: T[B, H, S, D],
    k: T[B, G, L, D],
    v: T[B, G, L, D],
    bias: T[B, H, S, L] | None = None,
    *,
    causal: bool = False,
    dropout: f32 | None = None,
    seed: u64 = 0,
    out: Out[T[B, H, S, D]],
):
    """Scaled dot-product attention, in which H query heads share G heads of keys and values."""
    assert H % G == 0, "heads must divide into groups"
    for b, h, m in grid(range(B), range(H), tiles(S)):
        group, query = h // (H // G), q[b, h, m, :]
        peak, total, acc = full(f32.min, m), zeros(m), zeros(m, D)
        for n in tiles(min(m.stop, L) if causal else L):
            scores = query @ k[b, group, n, :] * D**-0.5
            if bias is not None:
                scores += bias[b, h, m, n]
            if causal:
                scores = where(n <= m, scores, -inf)
            new_peak = maximum(peak, scores.max(n))
            weights, fade = exp(scores - new_peak), exp(peak - new_peak)
            peak, total = new_peak, total * fade + weights.sum(n)
            if dropout is not None:
                weights = where(uniform(seed, b, h, m, n) >= dropout, weights / (1 - dropout), 0)
            acc = acc * fade + weights.to(T) @ v[b, group, n, :]
        out[b, h, m, :] = where(total > 0, acc / total, 0)


@kernel
def cross_entropy(
    logits: T[Rows, N], labels: i64[Rows], ignored: i64 = -100, smoothing: f32 = 0, *, loss: Out[f32[()]]
):
    """The mean over the rows whose label is not `ignored`."""
    total, count = scratch(Exclusive[f32[()]]), scratch(Exclusive[i32[()]])
    for m in grid(tiles(Rows)):
        row, counts = logits[m, :], labels[m] != ignored
        peak = row.max(N)
        expected = (1 - smoothing) * logits[m, where(counts, labels[m], 0)]
        # With no smoothing, a logit of -inf must not count.
        expected += where(smoothing > 0, smoothing * row.mean(N), 0)
        total[()] += where(counts, peak + log(exp(row - peak).sum(N)) - expected, 0).sum()
        count[()] += counts.sum()
    loss[()] = total[()] / count[()]


def draw(falling, ranks, top_p, chance):
    """The rank that `chance` picks, among the fewest of the `falling` logits whose probability reaches `top_p`."""
    weights = exp(falling - falling.max(ranks))
    reach = weights.cumsum(ranks)
    is_kept = reach - weights < top_p * weights.sum(ranks)
    return (reach < chance * where(is_kept, reach, 0).max(ranks)).sum(ranks)


@kernel
def sample_top_k(
    logits: T[Rows, N],
    seed: u64,
    temperature: f32 = 1,
    top_p: f32 = 1,
    *,
    tokens: Out[i32[Rows]],
    candidates: Out[i32[Rows, K]],
):
    """Draws a token for each row from its K likeliest, as in `sample_top_k(logits, seed, K=50)`."""
    for m in grid(tiles(Rows)):
        best, places = logits[m, :].topk(N, K)
        candidates[m, :] = places
        tokens[m] = places.at(K, draw(best / temperature, K, top_p, uniform(seed, m)))


@kernel
def sample_top_p(logits: T[Rows, N], seed: u64, temperature: f32 = 1, top_p: f32 = 1, *, tokens: Out[i32[Rows]]):
    """Draws a token for each row from the likeliest, however many it takes to reach `top_p`."""
    for m in grid(tiles(Rows)):
        places = logits[m, :].argsort(N, descending=True)
        tokens[m] = places.at(N, draw(logits[m, places] / temperature, N, top_p, uniform(seed, m)))


State = Dim("State", one_of=(16,))


def then(earlier, later):
    """Two steps of `state = gain * state + term` as one."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@kernel
def selective_scan(
    u: T[B, L, C],
    delta: T[B, L, C],
    a: f32[C, State],
    b: T[B, L, State],
    c: T[B, L, State],
    skip: f32[C] | None = None,
    *,
    out: Out[T[B, L, C]],
):
    """Mamba's recurrence: `state = exp(delta * a) * state + delta * b * u`, read out through `c`."""
    for i, k in grid(range(B), tiles(C)):
        state = zeros(k, State)
        for t in tiles(L):
            step, x = delta[i, t, k], u[i, t, k]
            gain, term = scan(then, (exp(step * a[k, :]), step * x * b[i, t, :]), over=t)
            states = gain * state + term
            y = (states * c[i, t, :]).sum(State)
            out[i, t, k] = y if skip is None else y + skip[k] * x
            state = states.at(t, t.stop - 1)


# Quantiles of the normal distribution, scaled to [-1, 1], as QLoRA (Dettmers and others, 2023) defines them.
NF4 = (
    -1.0, -0.6961928, -0.5250730, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0,
)  # fmt: skip


@kernel
def dequantise_nf4(packed: u8[Rows, N], scales: f32[Rows, N // 32], *, out: Out[T[Rows, 2 * N]]):
    """A byte has two codes, the high one first, and 64 share a scale. Give the dtype, as in `T=np.float32`."""
    assert N % 32 == 0, "rows must be whole blocks"
    for m, n in grid(tiles(Rows), tiles(N)):
        byte, scale = packed[m, n], scales[m, n // 32]
        out[m, 2 * n], out[m, 2 * n + 1] = NF4[byte >> 4] * scale, NF4[byte & 15] * scale


@kernel
def max_pool(
    x: T[Rows, Y, X],
    *,
    out: Out[T[Rows, (Y + 1) // 2, (X + 1) // 2]],
    places: Out[i32[Rows, (Y + 1) // 2, (X + 1) // 2]],
):
    """Windows of 3×3 with a stride of 2 and a padding of 1, and where in its plane each maximum lies."""
    image = padded(x, -inf)
    for m, p, q in grid(range(Rows), tiles((Y + 1) // 2), tiles((X + 1) // 2)):
        best, place = full(-inf, p, q), maximum(2 * p - 1, 0) * X + maximum(2 * q - 1, 0)
        for down, right in [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)]:
            value = image[m, 2 * p + down, 2 * q + right]
            wins = (value > best) | isnan(value)
            best, place = where(wins, value, best), where(wins, (2 * p + down) * X + 2 * q + right, place)
        out[m, p, q], places[m, p, q] = best, place


Order = Dim("Order", at_most=64)


@kernel
def solve_triangular(
    a: f32[Rows, Order, Order],
    b: f32[Rows, Order],
    side: Literal["lower", "upper"] = "lower",
    *,
    out: Out[f32[Rows, Order]],
):
    """Solves `a @ out = b` for each matrix, of which it uses one triangle."""
    for m in grid(tiles(Rows)):
        i = axis(Order)
        x = b[m, i]
        for j in range(Order) if side == "lower" else reversed(range(Order)):
            solved, is_later = x.at(i, j) / a[m, j, j], i > j if side == "lower" else i < j
            x = where(i == j, solved, where(is_later, x - a[m, i, j] * solved, x))
        out[m, i] = x


class Complex(NamedTuple):
    re: Any
    im: Any

    def __add__(self, other):
        return Complex(self.re + other.re, self.im + other.im)

    def __mul__(self, other):
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def at(self, along, index):
        return Complex(self.re.at(along, index), self.im.at(along, index))


Size = Dim("Size", one_of=(16, 256))
TURNS = {
    size: tuple(Complex(z.real, z.imag) for z in (cmath.exp(-2j * math.pi * k / size) for k in range(size)))
    for size in (16, 256)
}


@kernel
def fft(x: f32[Rows, Size, 2], *, out: Out[f32[Rows, Size, 2]]):
    """The radix-2 transform of complex rows, whose last extent is the real and the imaginary part."""
    bits = int(math.log2(Size))
    for m in grid(tiles(Rows)):
        i = axis(Size)
        mirrored = sum((i >> bit & 1) << bits - 1 - bit for bit in range(bits))
        z = Complex(x[m, mirrored, 0], x[m, mirrored, 1])
        for half in [1 << bit for bit in range(bits)]:
            z = z.at(i, i & ~half) + TURNS[Size][i % (2 * half) * (Size // (2 * half))] * z.at(i, i | half)
        out[m, i, 0], out[m, i, 1] = z
