"""Simulation, statistics and finance."""

import torch
from tilewheel import (
    Accumulate, Out, cos, dims, erf, exp, f32, f64, full, grid, i32, inf, kernel, log, maximum, minimum, padded, rsqrt,
    scratch, sin, sqrt, tiles, where, zeros,
)  # fmt: skip
from torch.nn import functional

from benchmarks.drawn.draw import ANY, COMPUTE_BOUND, MEMORY_BOUND, Draw, Job

B, F, H, K, M, N, W, X, Y, Z = dims("B F H K M N W X Y Z")


def heat_3d(d: Draw):
    T, shape = d.dtype(f32, f64), d.extents(MEMORY_BOUND, *[(3, 4096)] * 3)
    over, edit = d.spelling(range, tiles), d.edit()

    @kernel
    def heat_3d(u: T[Z, Y, X], out: Out[T[Z - 2, Y - 2, X - 2]]):
        for z, y, x in grid(over(1, Z - 1), tiles(1, Y - 1), tiles(1, X - 1)):
            around = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
            out[z - 1, y - 1, x - 1] = edit(0.25 * u[z, y, x] + 0.125 * around)

    def formula(u):
        c, low, high = slice(1, -1), slice(-2), slice(2, None)
        around = u[low, c, c] + u[high, c, c] + u[c, low, c] + u[c, high, c] + u[c, c, low] + u[c, c, high]
        return 0.25 * u[c, c, c] + 0.125 * around

    return Job(heat_3d, (d.floats(T, *shape),), formula)


def wave_steps(d: Draw):
    T, steps, shape = (
        d.dtype(f32, f64),
        d.choose("steps", 2, 8),
        d.extents(MEMORY_BOUND // 8, (3, 1 << 16), (3, 1 << 16)),
    )
    style = d.spelling("padded", "interior")

    def step(u, out):
        if style == "padded":
            for y, x in grid(tiles(H), tiles(W)):
                around = (
                    padded(u, 0)[y - 1, x] + padded(u, 0)[y + 1, x] + padded(u, 0)[y, x - 1] + padded(u, 0)[y, x + 1]
                )
                out[y, x] = where((y > 0) & (y < H - 1) & (x > 0) & (x < W - 1), 0.25 * around, 0)
        else:
            for y, x in grid(tiles(1, H - 1), tiles(1, W - 1)):
                out[y, x] = 0.25 * (u[y - 1, x] + u[y + 1, x] + u[y, x - 1] + u[y, x + 1])

    @kernel
    def wave_steps(u: T[H, W], steps: i32, out: Out[T[H, W]]):
        first, second = scratch(T[H, W], fill=0), scratch(T[H, W], fill=0)
        step(u, first)
        for _ in range(steps // 2 - 1):
            step(first, second)
            step(second, first)
        step(first, out)

    def formula(u, steps):
        for _ in range(steps):
            u = functional.pad(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]), (1, 1, 1, 1))
        return u

    return Job(wave_steps, (d.floats(T, *shape), steps), formula)


def n_body(d: Draw):
    T, (count,) = d.dtype(f32, f64), d.extents(MEMORY_BOUND // 2, (2, 1 << 15), powers=(2,))
    style = d.spelling("axis of 3", "components")

    @kernel
    def n_body(position: T[N, 3], mass: T[N], out: Out[T[N, 3]]):
        for i in grid(tiles(N)):
            if style == "axis of 3":
                total = zeros(i, 3, dtype=T)
                for j in tiles(N):
                    gap = position[j, :] - position[i, :]
                    total += (gap * (mass[j] * rsqrt((gap * gap).sum(3) + 0.01) ** 3)).sum(j)
                out[i, :] = total
            else:
                ax, ay, az = zeros(i, dtype=T), zeros(i, dtype=T), zeros(i, dtype=T)
                for j in tiles(N):
                    dx, dy, dz = (position[j, c] - position[i, c] for c in range(3))
                    pull = mass[j] * rsqrt(dx * dx + dy * dy + dz * dz + 0.01) ** 3
                    ax, ay, az = ax + (dx * pull).sum(j), ay + (dy * pull).sum(j), az + (dz * pull).sum(j)
                out[i, 0], out[i, 1], out[i, 2] = ax, ay, az

    def formula(position, mass):
        gap = position[None] - position[:, None]
        return (gap * (mass * (gap.square().sum(2) + 0.01).rsqrt() ** 3)[..., None]).sum(1)

    return Job(n_body, (d.floats(T, count, 3), d.floats(T, count, low=0.1)), formula)


def lomb_scargle(d: Draw):
    T, (frequencies, samples) = d.dtype(f32, f64), d.extents(MEMORY_BOUND // 4, ANY, (16, 1 << 18))
    over = d.spelling(tiles, range)

    def power(yc, ys, cc, cs, count):
        return 0.5 * ((count - cc) * yc * yc - 2 * cs * yc * ys + cc * ys * ys) / (cc * (count - cc) - cs * cs)

    @kernel
    def lomb_scargle(t: T[N], y: T[N], omega: T[F], out: Out[T[F]]):
        for f in grid(over(F)):
            c, s = cos(omega[f] * t[:]), sin(omega[f] * t[:])
            out[f] = power((y[:] * c).sum(N), (y[:] * s).sum(N), (c * c).sum(N), (c * s).sum(N), N)

    def formula(t, y, omega):
        c, s = torch.outer(omega, t).cos(), torch.outer(omega, t).sin()
        return power(c @ y, s @ y, (c * c).sum(1), (c * s).sum(1), samples)

    arguments = d.floats(T, samples, low=0, scale=10), d.floats(T, samples), d.floats(T, frequencies, low=0.5, scale=3)
    return Job(lomb_scargle, arguments, formula)


def kmeans_assign(d: Draw):
    T, (points, centres, features) = d.dtype(f32, f64), d.extents(MEMORY_BOUND * 4, ANY, (2, 1024), (2, 256))
    style = d.spelling("whole", "carry")

    @kernel
    def kmeans_assign(points: T[N, F], centres: T[K, F], label: Out[i32[N]]):
        for n in grid(tiles(N)):
            if style == "whole":
                gap = points[n, :] - centres[:, :]
                label[n] = (gap * gap).sum(F).argmin(K)
            else:
                best, nearest = full(inf, n, dtype=T), zeros(n, dtype=i32)
                for k in range(K):
                    gap = points[n, :] - centres[k, :]
                    square = (gap * gap).sum(F)
                    best, nearest = minimum(best, square), where(square < best, k, nearest)
                label[n] = nearest

    arguments = d.floats(T, points, features), d.floats(T, centres, features)
    return Job(kmeans_assign, arguments, lambda points, centres: torch.cdist(points, centres).argmin(1))


def black_scholes(d: Draw):
    T, (count,), edit = d.dtype(f32, f64), d.extents(MEMORY_BOUND // 4, ANY), d.edit()

    def price(spot, strike, years, log, sqrt, exp, erf):
        spread = 0.3 * sqrt(years)
        z = (log(spot / strike) + 0.065 * years) / spread
        return 0.5 * (spot * (1 + erf(z / 2**0.5)) - strike * exp(-0.02 * years) * (1 + erf((z - spread) / 2**0.5)))

    @kernel
    def black_scholes(spot: T[N], strike: T[N], years: T[N], out: Out[T[N]]):
        for n in grid(tiles(N)):
            out[n] = edit(price(spot[n], strike[n], years[n], log, sqrt, exp, erf))

    arguments = *(d.floats(T, count, low=10, scale=40) for _ in range(2)), d.floats(T, count, low=0.25, scale=5)
    return Job(black_scholes, arguments, lambda *terms: price(*terms, torch.log, torch.sqrt, torch.exp, torch.erf))


def tridiagonal(d: Draw):
    T, (systems, length) = d.dtype(f32, f64), d.extents(MEMORY_BOUND // 4, (16, 1 << 22), (4, 512))
    over = d.spelling(tiles, range)

    @kernel
    def tridiagonal(a: T[B, N], b: T[B, N], c: T[B, N], rhs: T[B, N], x: Out[T[B, N]]):
        ratios, sweeps = scratch(T[B, N]), scratch(T[B, N])
        for s in grid(over(B)):
            r, v = T(0), T(0)
            for i in range(N):
                scale = 1 / (b[s, i] - a[s, i] * r)
                r, v = c[s, i] * scale, (rhs[s, i] - a[s, i] * v) * scale
                ratios[s, i], sweeps[s, i] = r, v
            v = T(0)
            for i in range(N - 1, -1, -1):
                v = sweeps[s, i] - ratios[s, i] * v
                x[s, i] = v

    def formula(*rows):
        r, v, steps, solution = 0, 0, [], [0]
        for a, b, c, rhs in zip(*(each.T.contiguous() for each in rows), strict=True):
            scale = 1 / (b - a * r)
            r, v = c * scale, (rhs - a * v) * scale
            steps.append((r, v))
        for r, v in reversed(steps):
            solution.append(v - r * solution[-1])
        return torch.stack(solution[:0:-1], 1)

    arguments = tuple(d.floats(T, systems, length, low=low) for low in (0, 2, 0, 0))
    return Job(tridiagonal, arguments, formula, compiles=False)


def interpolate(d: Draw):
    T, knots, (count,) = d.dtype(f32, f64), d.choose("knots", 17, 4096), d.extents(MEMORY_BOUND // 8, ANY)
    over = d.spelling(tiles, range)

    @kernel
    def interpolate(x: T[N], xp: T[K], fp: T[K], out: Out[T[N]]):
        for n in grid(over(N)):
            low, size = 0, K - 1
            while size > 1:
                middle = low + size // 2
                low, size = where(xp[middle] <= x[n], middle, low), size - size // 2
            out[n] = fp[low] + (x[n] - xp[low]) / (xp[low + 1] - xp[low]) * (fp[low + 1] - fp[low])

    def formula(x, xp, fp):
        low = (torch.searchsorted(xp, x, right=True) - 1).clamp(0, knots - 2)
        return torch.lerp(fp[low], fp[low + 1], (x - xp[low]) / (xp[low + 1] - xp[low]))

    xp = d.floats(T, knots, low=0.5).cumsum(0)
    return Job(interpolate, (d.floats(T, count, low=2, scale=knots / 2 - 2), xp, d.floats(T, knots)), formula)


def mandelbrot(d: Draw):
    limit, (height, width) = d.choose("limit", 16, 48), d.extents(MEMORY_BOUND // 32, (2, 1 << 14), (2, 1 << 14))
    style = d.spelling("scalars", "tiles")

    @kernel
    def mandelbrot(re: f64[W], im: f64[H], limit: i32, out: Out[i32[H, W]]):
        if style == "scalars":
            for y, x in grid(range(H), range(W)):
                a, b, n = f64(0), f64(0), 0
                while n < limit and a * a + b * b <= 4:
                    a, b, n = a * a - b * b + re[x], 2 * a * b + im[y], n + 1
                out[y, x] = n
        else:
            for y, x in grid(tiles(H), tiles(W)):
                a, b, n = zeros(y, x, dtype=f64), zeros(y, x, dtype=f64), zeros(y, x, dtype=i32)
                for _ in range(limit):
                    n += a * a + b * b <= 4
                    a, b = a * a - b * b + re[x], 2 * a * b + im[y]
                out[y, x] = n

    def four_steps(n, a, b, re, im):
        for _ in range(4):
            n, a, b = n + (a * a + b * b <= 4), a * a - b * b + re, 2 * a * b + im[:, None]
        return n, a, b

    def formula(re, im, limit):
        a, b = re.new_zeros(2, height, width)
        n = a.int()
        for _ in range(limit // 4):
            n, a, b = four_steps(n, a, b, re, im)
            # Compiling 16 steps as one graph takes minutes.
            torch._dynamo.graph_break()
        return n

    re, im = (d.floats(f64, size, low=low, scale=2.4).sort().values for size, low in ((width, -1.9), (height, -1.2)))
    return Job(mandelbrot, (re, im, limit), formula)


def gram_matrix(d: Draw):
    T, (samples, features) = d.dtype(f32, f64), d.extents(COMPUTE_BOUND // 4, (4, 1 << 21), (2, 2048), powers=(1, 2))
    style = d.spelling("carry", "+=")
    Sum = Out if style == "carry" else Accumulate

    @kernel
    def gram_matrix(x: T[M, N], out: Sum[T[N, N]]):
        if style == "carry":
            for i, j in grid(tiles(N), tiles(N)):
                acc = zeros(i, j, dtype=T)
                for m in tiles(M):
                    acc += x[m, i] @ x[m, j]
                out[i, j] = acc
        else:
            for i, j, m in grid(tiles(N), tiles(N), tiles(M)):
                out[i, j] += x[m, i] @ x[m, j]

    return Job(gram_matrix, (d.floats(T, samples, features),), lambda x: x.T @ x)


def matvec(d: Draw):
    T, (rows, columns) = d.dtype(f32, f64), d.extents(MEMORY_BOUND, ANY, (2, 1 << 24))
    style, edit = d.spelling("dot", "sum"), d.edit()

    @kernel
    def matvec(a: T[M, N], x: T[N], out: Out[T[M]]):
        for m in grid(tiles(M)):
            total = zeros(m, dtype=T)
            for n in tiles(N):
                total += a[m, n] @ x[n] if style == "dot" else (a[m, n] * x[n]).sum(n)
            out[m] = edit(total)

    return Job(matvec, (d.floats(T, rows, columns), d.floats(T, columns)), torch.mv)


def kernel_density(d: Draw):
    T, (places, samples) = d.dtype(f32, f64), d.extents(MEMORY_BOUND, ANY, ANY)
    style = d.spelling("whole", "carry")

    @kernel
    def kernel_density(at: T[M], x: T[N], out: Out[T[M]]):
        for m in grid(tiles(M)):
            if style == "whole":
                total = exp(-2 * (at[m] - x[:]) ** 2).sum(N)
            else:
                total = zeros(m, dtype=T)
                for n in tiles(N):
                    total += exp(-2 * (at[m] - x[n]) ** 2).sum(n)
            out[m] = maximum(total / N, 1e-12)

    def formula(at, x):
        return (-2 * (at[:, None] - x) ** 2).exp().mean(1).clamp(min=1e-12)

    return Job(kernel_density, (d.floats(T, places), d.floats(T, samples)), formula)
