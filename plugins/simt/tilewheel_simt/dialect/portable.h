// Polyfills in the C that every dialect accepts. A paragraph defines one name: see `Library`.

#define tw_unrolled(i, count) _Pragma("unroll") for (i32 i = 0; i < count; ++i)

#define TW_INF tw_f32_from_bits(0x7f800000u)

#define TW_NAN tw_f32_from_bits(0x7fc00000u)

// The length of Python's range(start, stop, step).
TW_INLINE U tw_steps_T(T start, T stop, T step) {
  if (step > 0) return start < stop ? ((U)stop - (U)start - 1) / (U)step + 1 : 0;
  return step < 0 && stop < start ? ((U)start - (U)stop - 1) / (0 - (U)step) + 1 : 0;
}

TW_INLINE i32 tw_tile_length(i32 start, i32 stop, u32 size) {
  const u32 left = (u32)stop - (u32)start;
  return (i32)(left < size ? left : size);
}

TW_INLINE T tw_floordiv_T(T a, T b) {
  if (b == 0) return 0;
  if (T_MIN != 0 && b == (T)-1) return (T)(0 - (U)a);
  return a / b - (a % b != 0 && (a ^ b) >> (T_BITS - 1) != 0 && T_MIN != 0 ? 1 : 0);
}

TW_INLINE T tw_mod_T(T a, T b) { return b == 0 ? 0 : (T)((U)a - (U)tw_floordiv_T(a, b) * (U)b); }

TW_INLINE T tw_float_mod_T(T a, T b) {
  const T rest = fmod(a, b);
  if (rest == 0) return copysign((T)0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

TW_INLINE T tw_float_floordiv_T(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  if (quotient == 0) return copysign((T)0, a / b);
  return floor(quotient) + (2 * (quotient - floor(quotient)) > 1 ? 1 : 0);
}

TW_INLINE T tw_rounded_mul_T(T a, T b) { return a * b; }

TW_INLINE T tw_abs_T(T x) { return x < 0 ? (T)(0 - (U)x) : x; }

TW_INLINE T tw_shl_T(T x, T count) { return (U)count < T_BITS ? (T)((U)x << count) : 0; }

TW_INLINE T tw_shr_T(T x, T count) { return (U)count < T_BITS ? x >> count : x >> (T_BITS - 1) >> 1; }

TW_INLINE bool tw_isnan_T(T x) { return x != x; }

TW_INLINE T tw_maximum_T(T a, T b) { return a > b || tw_isnan_T(a) ? a : b; }

TW_INLINE T tw_minimum_T(T a, T b) { return a < b || tw_isnan_T(a) ? a : b; }

TW_INLINE T tw_ffs_T(T x) { return (T)(T_BITS - tw_clz_T((T)((U)x & (0 - (U)x)))); }

TW_INLINE i32 tw_lane_below(i32 lane, i32 distance) { return (u32)lane - (u32)distance < 32 ? lane - distance : lane; }

TW_INLINE i32 tw_lane_above(i32 lane, i32 distance) { return (u32)lane + (u32)distance < 32 ? lane + distance : lane; }

TW_INLINE T tw_f32_to_T(f32 x) { return x != x ? 0 : x <= (f32)T_MIN ? T_MIN : x >= (f32)T_MAX ? T_MAX : (T)x; }

TW_INLINE T tw_f64_to_T(f64 x) { return x != x ? 0 : x <= (f64)T_MIN ? T_MIN : x >= (f64)T_MAX ? T_MAX : (T)x; }

typedef u8 f8e4m3;

typedef u8 f8e5m2;

#define tw_f8e4m3_bits(x) (x)

#define tw_f8e5m2_bits(x) (x)

#define tw_f8e4m3_from_bits(x) (x)

#define tw_f8e5m2_from_bits(x) (x)

TW_INLINE f32 tw_f8e4m3_to_f32(f8e4m3 x) {
  const u32 size = x & 0x7fu;
  const u32 bits = size == 0x7f ? 0x7fc00000u : size < 8 ? tw_f32_bits((f32)size / 512) : (size << 20) + (120u << 23);
  return tw_f32_from_bits(bits | (x & 0x80u) << 24);
}

TW_INLINE f32 tw_f8e5m2_to_f32(f8e5m2 x) {
  const u32 size = x & 0x7fu;
  const u32 bits = size < 4 ? tw_f32_bits((f32)size / 65536) : (size << 21) + ((size < 0x7c ? 112u : 224u) << 23);
  return tw_f32_from_bits(bits | (x & 0x80u) << 24);
}

// Adding 2^14 leaves a subnormal's steps, rounded to even, in the lowest bits.
TW_INLINE f8e4m3 tw_round_to_f8e4m3(f32 x) {
  const u32 size = tw_f32_bits(x) & 0x7fffffffu;
  const u32 normal = ((size + 0x7ffffu + (size >> 20 & 1)) >> 20) - (120u << 3);
  const u32 subnormal = tw_f32_bits(tw_f32_from_bits(size) + 16384.0f) & 15;
  return (f8e4m3)((size > 0x43e80000u   ? 0x7fu
                   : size < 0x3c800000u ? subnormal
                                        : normal) |
                  (tw_f32_bits(x) >> 24 & 0x80));
}

#define tw_f32_to_f8e4m3 tw_round_to_f8e4m3

TW_INLINE f8e5m2 tw_f32_to_f8e5m2(f32 x) {
  const u32 size = tw_f32_bits(x) & 0x7fffffffu;
  const u32 normal = ((size + 0xfffffu + (size >> 21 & 1)) >> 21) - (112u << 2);
  const u32 finite = size < 0x38800000u ? tw_f32_bits(tw_f32_from_bits(size) + 128.0f) & 7 : normal;
  return (f8e5m2)((size > 0x7f800000u ? 0x7eu : size >= 0x47700000u ? 0x7cu : finite) | (tw_f32_bits(x) >> 24 & 0x80));
}
