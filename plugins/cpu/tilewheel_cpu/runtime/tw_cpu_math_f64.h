// Part of tw_cpu_math.h: exponentials and logarithms in f64, by their series, on one register at a time.

#define LN2_HIGH_64 0x1.62e42feep-1
#define LN2_LOW_64 0x1.a39ef35793c76p-33
#define LOG2_E_64 0x1.71547652b82fep0
#define ROUNDER_64 0x1.8p52

INLINE hf64 splat_hf64(f64 x) { return (hf64){EACH_LANE_PAIR(LANE_VALUE, x)}; }
#define PICK(condition, x, y) ((hf64)(((hi64)(x) & (condition)) | ((hi64)(y) & ~(condition))))

// NaN stays NaN.
INLINE hf64 clamp_hf64(hf64 x, f64 low, f64 high) {
  return PICK(x < low, splat_hf64(low), PICK(x > high, splat_hf64(high), x));
}

// e^r - 1 for |r| <= ln 2 / 2.
INLINE hf64 small_expm1(hf64 r) {
  f64 term = 1.0 / 6227020800;
  hf64 sum = splat_hf64(term);
  UNROLLED(i, 11) sum = sum * r + (term *= 13 - i);
  return r + r * r * sum;
}

// Returns e^r - 1 and sets n, such that x = n * ln 2 + r.
INLINE hf64 reduced_expm1(hf64 x, hf64* n) {
  *n = (x * LOG2_E_64 + ROUNDER_64) - ROUNDER_64;
  return small_expm1(x - *n * LN2_HIGH_64 - *n * LN2_LOW_64);
}

INLINE hf64 times_power_of_two_hf64(hf64 x, hf64 n) {
  const hu64 both = (hu64)(n + (ROUNDER_64 + 2046)), half = both >> 1;
  return x * (hf64)(half << 52) * (hf64)((both - half) << 52);
}

INLINE hf64 exp_hf64(hf64 x) {
  hf64 n, small = reduced_expm1(clamp_hf64(x, -750, 711), &n);
  return times_power_of_two_hf64(1 + small, n);
}

INLINE hf64 exp2_hf64(hf64 x) {
  x = clamp_hf64(x, -1080, 1025);
  const hf64 n = (x + ROUNDER_64) - ROUNDER_64;
  return times_power_of_two_hf64(1 + small_expm1((x - n) * (LN2_HIGH_64 + LN2_LOW_64)), n);
}

INLINE hf64 expm1_hf64(hf64 x) {
  hf64 n, small = reduced_expm1(clamp_hf64(x, -40, 710), &n);
  const hf64 half = (hf64)((hu64)(n + (ROUNDER_64 + 1022)) << 52);
  return PICK(x == 0, x, PICK(n == 0, small, 2 * (half * small + (half - 0.5))));
}

INLINE hf64 tanh_hf64(hf64 x) {
  const hf64 size = (hf64)((hu64)x << 1 >> 1), grown = expm1_hf64(2 * clamp_hf64(size, 0, 20));
  return (hf64)((hu64)(grown / (grown + 2)) | ((hu64)x ^ (hu64)size));
}

// Returns log(m) and sets e, such that x = m * 2^e with m near 1. The result also carries the special cases.
INLINE hf64 log_of_mantissa_hf64(hf64 x, hf64* e) {
  const hi64 is_subnormal = x < 0x1p-1022;
  const hu64 bits = (hu64)PICK(is_subnormal, x * 0x1p52, x), root_of_half = (hu64)splat_hf64(0x1.6a09e667f3bcdp-1);
  const hu64 biased = (bits - root_of_half + (UINT64_C(1022) << 52)) >> 52;
  const hf64 f = (hf64)(bits - ((biased - 1022) << 52)) - 1, s = f / (2 + f), square = s * s;
  // log(1 + f) is 2 atanh(s), and 2 s is f - s f.
  hf64 tail = splat_hf64(2.0 / 21);
  UNROLLED(i, 9) tail = tail * square + 2.0 / (19 - 2 * i);
  const hf64 special = PICK(x == 0, splat_hf64(-INF), PICK(x < 0, splat_hf64(NOT_A_NUMBER), x));
  const hi64 is_ordinary = (x > 0) & (x < INF);
  const hf64 exponent = (hf64)(biased + (hu64)splat_hf64(ROUNDER_64) - (hu64)(is_subnormal & 52)) - (ROUNDER_64 + 1022);
  *e = PICK(is_ordinary, exponent, splat_hf64(0));
  return PICK(is_ordinary, f - s * (f - tail * square), special);
}

INLINE hf64 log_hf64(hf64 x) {
  hf64 e, rest = log_of_mantissa_hf64(x, &e);
  return e * LN2_HIGH_64 + (e * LN2_LOW_64 + rest);
}

INLINE hf64 log2_hf64(hf64 x) {
  hf64 e, rest = log_of_mantissa_hf64(x, &e);
  return e + rest * LOG2_E_64;
}

INLINE hf64 log1p_hf64(hf64 x) {
  const hf64 sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return PICK(x == 0, x, log_hf64(sum) + PICK(lost == lost, lost, splat_hf64(0)));
}

#define BY_HALVES(op)                                      \
  INLINE f64 op##_f64(f64 x) { return __builtin_##op(x); } \
  INLINE vf64 op##_vf64(vf64 x) {                          \
    halves_f64 both = {x};                                 \
    UNROLLED(i, 2) both.half[i] = op##_hf64(both.half[i]); \
    return both.whole;                                     \
  }

#undef PICK
