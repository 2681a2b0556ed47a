// Math functions. Those on f32 are vector polynomials, fitted for the least maximum relative error.
#ifndef TW_CPU_MATH_H
#define TW_CPU_MATH_H

#include "tw_cpu_numbers.h"

#define LOG2_E 1.44269504f
#define LN2_HIGH 0.693359375f  // few enough bits that a product with an exponent is exact
#define LN2_LOW -2.12194440e-4f
#define ROUNDER 0x1.8p23f  // adding it rounds to a whole number, which the low bits then hold

// c[0] + x * (c[1] + x * ...)
#define POLYNOMIAL(x, ...) horner(x, (const f32[]){__VA_ARGS__}, sizeof(f32[]){__VA_ARGS__} / sizeof(f32))
INLINE vf32 horner(vf32 x, const f32* c, int count) {
  vf32 sum = splat_f32(c[count - 1]);
  UNROLLED(i, count - 1) sum = sum * x + c[count - 2 - i];
  return sum;
}

// NaN stays NaN.
INLINE vf32 clamp(vf32 x, f32 low, f32 high) {
#ifdef __AVX2__
  __asm__("vmaxps %0, %1, %0" : "+v"(x) : "v"(splat_f32(low)));
  __asm__("vminps %0, %1, %0" : "+v"(x) : "v"(splat_f32(high)));
  return x;
#elif defined(__aarch64__)
  return minimum_vf32(maximum_vf32(x, splat_f32(low)), splat_f32(high));
#else
  return where_vf32(x < low, splat_f32(low), where_vf32(x > high, splat_f32(high), x));
#endif
}

INLINE vf32 with_sign_of(vf32 magnitude, vf32 x) { return (vf32)((vu32)magnitude | ((vu32)x & 0x80000000)); }

// x * 2^n, for a whole n of magnitude below 250.
INLINE vf32 times_power_of_two(vf32 x, vf32 n) {
#if TW_AVX512
  vf32 scaled;
  __asm__("vscalefps %2, %1, %0" : "=v"(scaled) : "v"(x), "v"(n));
  return scaled;
#else
  const vu32 both = (vu32)(n + (ROUNDER + 254)), half = both >> 1;
  return x * (vf32)(half << 23) * (vf32)((both - half) << 23);
#endif
}

// Returns r and sets n, such that x = n * ln 2 + r with |r| <= ln 2 / 2.
INLINE vf32 reduce_by_ln2(vf32 x, vf32* n) {
  *n = (x * LOG2_E + ROUNDER) - ROUNDER;
  return x - *n * LN2_HIGH - *n * LN2_LOW;
}

INLINE vf32 exp_vf32(vf32 x) {
#if TW_AVX512
  // vscalefps takes any n, even inf and NaN, so only r needs a bound. vrangeps gives one, in place of a NaN too.
  vf32 n, r = reduce_by_ln2(x, &n);
  __asm__("vrangeps $2, %1, %0, %0" : "+v"(r) : "v"(splat_f32(0.5f)));
#else
  vf32 n, r = reduce_by_ln2(clamp(x, -110, 90), &n);
#endif
  return times_power_of_two(POLYNOMIAL(r, 1, 0.9999997f, 0.49999145f, 0.1666764f, 0.041898392f, 0.008290229f), n);
}

INLINE vf32 exp2_vf32(vf32 x) {
  x = clamp(x, -160, 130);
  const vf32 n = (x + ROUNDER) - ROUNDER;
  return times_power_of_two(POLYNOMIAL(x - n, 1, 0.693147f, 0.24022242f, 0.055507336f, 0.009671513f, 0.0013264727f), n);
}

INLINE vf32 expm1_vf32(vf32 x) {
  vf32 n, r = reduce_by_ln2(clamp(x, -20, 89), &n);
  const vf32 small = r + r * r * POLYNOMIAL(r, 0.49999997f, 0.16666543f, 0.0416672f, 0.00836658f, 0.001388251f);
  // Half of 2^n, since 2^128 would overflow.
  const vf32 half = (vf32)((vu32)(n + (ROUNDER + 126)) << 23);
  return where_vf32(n == 0, small, 2 * (half * small + (half - 0.5f)));
}

INLINE vf32 tanh_vf32(vf32 x) {
  const vf32 grown = expm1_vf32(2 * clamp(abs_vf32(x), 0, 10));
  return with_sign_of(grown / (grown + 2), x);
}

// Returns log(m) and sets e, such that x = m * 2^e with m near 1. The result also carries the special cases.
INLINE vf32 log_of_mantissa(vf32 x, vf32* e) {
  const vi32 is_subnormal = x < 0x1p-126f;
  const vi32 bits = (vi32)where_vf32(is_subnormal, x * 0x1p23f, x), exponent = (bits - 0x3f3504f3) >> 23;
  const vf32 f = (vf32)(bits - (vi32)((vu32)exponent << 23)) - 1;
  const vf32 tail = POLYNOMIAL(f, -0.4999999f, 0.3333395f, -0.25001755f, 0.19962072f, -0.16570508f, 0.14917976f,
                               -0.14307526f, 0.08734841f);
  const vf32 special = where_vf32(x == 0, splat_f32(-INF), where_vf32(x < 0, splat_f32(NOT_A_NUMBER), x));
  *e = CONVERT(exponent - (is_subnormal & 23), f32);
  return where_vf32((x > 0) & (x < INF), f + f * f * tail, special);
}

INLINE vf32 log_vf32(vf32 x) {
  vf32 e, rest = log_of_mantissa(x, &e);
  return e * LN2_HIGH + (e * LN2_LOW + rest);
}

INLINE vf32 log2_vf32(vf32 x) {
  vf32 e, rest = log_of_mantissa(x, &e);
  return e + rest * LOG2_E;
}

INLINE vf32 erf_vf32(vf32 x) {
  const vf32 size = clamp(abs_vf32(x), 0, 4);
  const vf32 near = size * POLYNOMIAL(size * size, 1.12837917f, -0.37612626f, 0.112835854f, -0.02685381f,
                                      0.0051883245f, -0.00080101687f, 7.853785e-05f);
  const vf32 far = 1 - exp2_vf32(POLYNOMIAL(size - 1, -2.6684167f, -3.8072245f, -1.2163616f, -0.059876878f,
                                            0.0142761115f, -0.002639229f, 0.00026888523f));
  return with_sign_of(where_vf32(size < 1, near, far), x);
}

// sin(x + turn * pi). Half-turns are counted in f64, which keeps the rest exact enough for any |x| < 2^24.
INLINE vf32 shifted_sine(vf32 x, f64 turn) {
  const vf64 half_turns = CONVERT(x, f64) * 0.318309886183790672 + turn, shifted = half_turns + 0x1.8p52;
  const vf32 r = clamp(CONVERT((half_turns - (shifted - 0x1.8p52)) * 3.14159265358979324, f32), -1.6f, 1.6f);
  const vf32 sine = r + r * (r * r) * POLYNOMIAL(r * r, -0.1666666f, 0.008333066f, -0.00019809538f, 2.605631e-06f);
  return (vf32)((vu32)clamp(sine, -1, 1) ^ CONVERT((vu64)shifted, u32) << 31);
}

INLINE vf32 sin_vf32(vf32 x) { return shifted_sine(x, -0.0); }
INLINE vf32 cos_vf32(vf32 x) { return where_vf32(x == 0, splat_f32(1), shifted_sine(x, 0.5)); }

#include "tw_cpu_math_f64.h"

#define FROM_LIBM(op, T, suffix)                               \
  INLINE T op##_##T(T x) { return __builtin_##op##suffix(x); } \
  LANEWISE(op, T, T)

#ifdef __AVX2__
#define DEFINE_EXACT(op, instruction, modes)                  \
  INLINE f32 op##_f32(f32 x) { return __builtin_##op##f(x); } \
  INLINE vf32 op##_vf32(vf32 x) {                             \
    __asm__(instruction "ps " modes "%0, %0" : "+v"(x));      \
    return x;                                                 \
  }                                                           \
  INLINE rf64 op##_rf64(rf64 x) {                             \
    __asm__(instruction "pd " modes "%0, %0" : "+v"(x));      \
    return x;                                                 \
  }                                                           \
  IN_F64(op)
#elif defined(__aarch64__)
#define ARM_sqrt "fsqrt"
#define ARM_floor "frintm"
#define ARM_ceil "frintp"
#define DEFINE_EXACT(op, instruction, modes)                  \
  INLINE f32 op##_f32(f32 x) { return __builtin_##op##f(x); } \
  INLINE vf32 op##_vf32(vf32 x) {                             \
    __asm__(ARM_##op " %0.4s, %0.4s" : "+w"(x));              \
    return x;                                                 \
  }                                                           \
  FROM_LIBM(op, f64, )
#else
#define DEFINE_EXACT(op, instruction, modes) FROM_LIBM(op, f32, f) FROM_LIBM(op, f64, )
#endif
#if REGISTER_BYTES == 64
#define ROUND "vrndscale"
#else
#define ROUND "vround"
#endif

DEFINE_EXACT(sqrt, "vsqrt", "")
DEFINE_EXACT(floor, ROUND, "$9,")
DEFINE_EXACT(ceil, ROUND, "$10,")

#define DEFINE_FITTED(op) IN_ONE_LANE(op, f32, f32) IN_F64(op)
DEFINE_FITTED(exp)
DEFINE_FITTED(exp2)
DEFINE_FITTED(expm1)
DEFINE_FITTED(log)
DEFINE_FITTED(log2)
DEFINE_FITTED(tanh)
DEFINE_FITTED(erf)
IN_ONE_LANE(sin, f32, f32)
IN_ONE_LANE(cos, f32, f32)

INLINE f32 pow_f32(f32 x, f32 y) { return __builtin_powf(x, y); }
INLINE f64 pow_f64(f64 x, f64 y) { return __builtin_pow(x, y); }
LANEWISE_2(pow, f64)

// A negative base, and an exponent of 0 or inf, have rules of their own, which libm knows.
static inline __attribute__((unused)) vf32 pow_vf32(vf32 x, vf32 y) {
  const vi32 is_special = ((vi32)x < 0) | ~((abs_vf32(y) > 0) & (abs_vf32(y) < INF));
  if (LIKELY(!lane_bits(is_special))) return CONVERT(exp_vf64(CONVERT(y, f64) * log_vf64(CONVERT(x, f64))), f32);
  for (int i = 0; i < W; ++i) x[i] = pow_f32(x[i], y[i]);
  return x;
}

#endif
