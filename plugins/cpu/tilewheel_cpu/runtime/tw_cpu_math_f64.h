// Part of tw_cpu_math.h: functions in f64, on one register at a time.

#define LN2_HIGH_64 0x1.62e42feep-1
#define LN2_LOW_64 0x1.a39ef35793c76p-33
#define LOG2_E_64 0x1.71547652b82fep0
#define ROUNDER_64 0x1.8p52

INLINE rf64 splat_rf64(f64 x) { return x - (rf64){0}; }
#define PICK(condition, x, y) ((rf64)(((ri64)(x) & (condition)) | ((ri64)(y) & ~(condition))))

// NaN stays NaN.
INLINE rf64 clamp_rf64(rf64 x, f64 low, f64 high) {
  return PICK(x < low, splat_rf64(low), PICK(x > high, splat_rf64(high), x));
}

// e^r - 1 for |r| <= ln 2 / 2.
INLINE rf64 small_expm1(rf64 r) {
  f64 term = 1.0 / 6227020800;
  rf64 sum = splat_rf64(term);
  UNROLLED(i, 11) sum = sum * r + (term *= 13 - i);
  return r + r * r * sum;
}

// Returns e^r - 1 and sets n, such that x = n * ln 2 + r.
INLINE rf64 reduced_expm1(rf64 x, rf64* n) {
  *n = (x * LOG2_E_64 + ROUNDER_64) - ROUNDER_64;
  return small_expm1(x - *n * LN2_HIGH_64 - *n * LN2_LOW_64);
}

INLINE rf64 times_power_of_two_rf64(rf64 x, rf64 n) {
  const ru64 both = (ru64)(n + (ROUNDER_64 + 2046)), half = both >> 1;
  return x * (rf64)(half << 52) * (rf64)((both - half) << 52);
}

INLINE rf64 exp_rf64(rf64 x) {
  rf64 n, small = reduced_expm1(clamp_rf64(x, -750, 711), &n);
  return times_power_of_two_rf64(1 + small, n);
}

INLINE rf64 exp2_rf64(rf64 x) {
  x = clamp_rf64(x, -1080, 1025);
  const rf64 n = (x + ROUNDER_64) - ROUNDER_64;
  return times_power_of_two_rf64(1 + small_expm1((x - n) * (LN2_HIGH_64 + LN2_LOW_64)), n);
}

INLINE rf64 expm1_rf64(rf64 x) {
  rf64 n, small = reduced_expm1(clamp_rf64(x, -40, 710), &n);
  const rf64 half = (rf64)((ru64)(n + (ROUNDER_64 + 1022)) << 52);
  return PICK(x == 0, x, PICK(n == 0, small, 2 * (half * small + (half - 0.5))));
}

INLINE rf64 tanh_rf64(rf64 x) {
  const rf64 size = (rf64)((ru64)x << 1 >> 1), grown = expm1_rf64(2 * clamp_rf64(size, 0, 20));
  return (rf64)((ru64)(grown / (grown + 2)) | ((ru64)x ^ (ru64)size));
}

// Returns log(m) and sets e, such that x = m * 2^e with m near 1. The result also carries the special cases.
INLINE rf64 log_of_mantissa_rf64(rf64 x, rf64* e) {
  const ri64 is_subnormal = x < 0x1p-1022;
  const ru64 bits = (ru64)PICK(is_subnormal, x * 0x1p52, x), root_of_half = (ru64)splat_rf64(0x1.6a09e667f3bcdp-1);
  const ru64 biased = (bits - root_of_half + (UINT64_C(1022) << 52)) >> 52;
  const rf64 f = (rf64)(bits - ((biased - 1022) << 52)) - 1, s = f / (2 + f), square = s * s;
  // log(1 + f) is 2 atanh(s), and 2 s is f - s f.
  rf64 tail = splat_rf64(2.0 / 21);
  UNROLLED(i, 9) tail = tail * square + 2.0 / (19 - 2 * i);
  const rf64 special = PICK(x == 0, splat_rf64(-INF), PICK(x < 0, splat_rf64(NOT_A_NUMBER), x));
  const ri64 is_ordinary = (x > 0) & (x < INF);
  const rf64 exponent = (rf64)(biased + (ru64)splat_rf64(ROUNDER_64) - (ru64)(is_subnormal & 52)) - (ROUNDER_64 + 1022);
  *e = PICK(is_ordinary, exponent, splat_rf64(0));
  return PICK(is_ordinary, f - s * (f - tail * square), special);
}

INLINE rf64 log_rf64(rf64 x) {
  rf64 e, rest = log_of_mantissa_rf64(x, &e);
  return e * LN2_HIGH_64 + (e * LN2_LOW_64 + rest);
}

INLINE rf64 log2_rf64(rf64 x) {
  rf64 e, rest = log_of_mantissa_rf64(x, &e);
  return e + rest * LOG2_E_64;
}

#define POLYNOMIAL_64(x, ...) horner_rf64(x, (const f64[]){__VA_ARGS__}, sizeof(f64[]){__VA_ARGS__} / sizeof(f64))
INLINE rf64 horner_rf64(rf64 x, const f64* c, int count) {
  rf64 sum = splat_rf64(c[count - 1]);
  UNROLLED(i, count - 1) sum = sum * x + c[count - 2 - i];
  return sum;
}

// Chebyshev fits: of erf(x) / x in x^2 below 1, and of erfc(x) e^(x^2) in (x - 3) / (x + 3) up to 6.
INLINE rf64 erf_rf64(rf64 x) {
  const rf64 unsigned_x = (rf64)((ru64)x << 1 >> 1), size = clamp_rf64(unsigned_x, 0, 6), square = size * size;
  const rf64 near = size * POLYNOMIAL_64(square, 1.1283791670955126, -0.3761263890318375, 0.11283791670954879,
                                         -0.026866170645076792, 0.0052239776248180145, -0.000854832698083379,
                                         0.0001205533111164271, -1.4925595266831182e-05, 1.6461000484121368e-06,
                                         -1.6350312701054695e-07, 1.4659775274047436e-08, -1.1372848856791674e-09,
                                         5.957176147748911e-11);
  const rf64 scaled = POLYNOMIAL_64((size - 3) / (size + 3), 0.17900115118138996, -0.32623356004303716,
                                    0.24560380171233195, -0.15011593650078744, 0.07166583719774874,
                                    -0.024392499318273194, 0.004269136347508256, 0.0007077464443901538,
                                    -0.0005970623517093284, 4.525472635483354e-05, 6.406182073530546e-05,
                                    -1.284889451252353e-05, -8.008021319412685e-06, 2.023603179641757e-06,
                                    1.2801900862962662e-06);
  return (rf64)((ru64)PICK(size < 1, near, 1 - scaled * exp_rf64(-square)) | ((ru64)x ^ (ru64)unsigned_x));
}

// sin(x + quarters * pi / 2). The first two parts of pi / 2 have 33 bits, so their products with n < 2^20 are exact.
// A sine and a cosine of one x share all but the last two lines.
INLINE rf64 turned_sine(rf64 x, int quarters) {
  const rf64 shifted = x * 0x1.45f306dc9c883p-1 + ROUNDER_64, n = shifted - ROUNDER_64;
  const rf64 r = x - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2e037073p-69, z = r * r;
  const rf64 sine = r + r * z * POLYNOMIAL_64(z, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880, -1.0 / 39916800,
                                              1.0 / 6227020800, -1.0 / 1307674368000, 1.0 / 355687428096000);
  const rf64 cosine = POLYNOMIAL_64(z, 1, -0.5, 1.0 / 24, -1.0 / 720, 1.0 / 40320, -1.0 / 3628800, 1.0 / 479001600,
                                    -1.0 / 87178291200, 1.0 / 20922789888000);
  const ru64 turns = (ru64)shifted + quarters;
  return (rf64)((ru64)PICK((ri64)(turns & 1) == 0, sine, cosine) ^ turns >> 1 << 63);
}
INLINE rf64 near_sin_rf64(rf64 x) { return PICK(x == 0, x, turned_sine(x, 0)); }
INLINE rf64 near_cos_rf64(rf64 x) { return turned_sine(x, 1); }

// Angles of a million and more are left to libm.
#define DEFINE_WAVE(op)                                                                    \
  BY_PIECES(near_##op)                                                                     \
  INLINE f64 op##_f64(f64 x) { return __builtin_##op(x); }                                 \
  static __attribute__((cold, noinline, unused)) void far_##op(f64* y, const f64* x) {     \
    for (int i = 0; i < W; ++i) y[i] = abs_f64(x[i]) >= 0x1p20 ? op##_f64(x[i]) : y[i];    \
  }                                                                                        \
  INLINE vf64 op##_vf64(vf64 x) {                                                          \
    const vf64 y = near_##op##_vf64(x);                                                    \
    if (LIKELY(!lane_bits(COMPARE_64(f64, abs_vf64(x), >=, splat_f64(0x1p20))))) return y; \
    vf64 both[] = {y, x};                                                                  \
    return far_##op((f64*)both, (const f64*)(both + 1)), both[0];                          \
  }
DEFINE_WAVE(sin)
DEFINE_WAVE(cos)

#define IN_F64(op) \
  INLINE f64 op##_f64(f64 x) { return __builtin_##op(x); } BY_PIECES(op)

#undef PICK
