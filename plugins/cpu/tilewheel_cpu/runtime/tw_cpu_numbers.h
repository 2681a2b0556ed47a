// Conversions and arithmetic that C does not do as the language asks. `op_T` is on scalars and `op_vT` on vectors.
#ifndef TW_CPU_NUMBERS_H
#define TW_CPU_NUMBERS_H

#include "tw_cpu_vector.h"

// The vector form of a scalar function, and the scalar form of a vector function.
#define LANEWISE(op, T, Result)                                       \
  static inline __attribute__((unused)) v##Result op##_v##T(v##T x) { \
    v##Result result;                                                 \
    for (int i = 0; i < W; ++i) result[i] = op##_##T(x[i]);           \
    return result;                                                    \
  }
#define LANEWISE_2(op, T)                                                \
  static inline __attribute__((unused)) v##T op##_v##T(v##T x, v##T y) { \
    for (int i = 0; i < W; ++i) x[i] = op##_##T(x[i], y[i]);             \
    return x;                                                            \
  }
#define IN_ONE_LANE(op, T, Result) \
  INLINE Result op##_##T(T x) { return op##_v##T(splat_##T(x))[0]; }

INLINE vf32 from_bf16_vu16(vu16 x) { return (vf32)((vu32)widen_vu16(x) << 16); }
INLINE f32 from_bf16_u16(u16 x) { return BITCAST((u32)x << 16, u32, f32); }

INLINE vu16 to_bf16_vf32(vf32 x) {
  const vu32 bits = (vu32)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return narrow_u16((vi32)(where_vu32(x != x, bits | 0x400000, rounded) >> 16));
}

// A float with these fields. If `has_inf` is false, as in f8e4m3, only the largest code is special, and is NaN.
INLINE vf32 from_minifloat(vi32 code, int exponent_bits, int mantissa_bits, bool has_inf) {
  const int bias = (1 << (exponent_bits - 1)) - 1, sign_bit = exponent_bits + mantissa_bits;
  const int first_special = (1 << sign_bit) - (has_inf ? 1 << mantissa_bits : 1);
  const vi32 magnitude = code & ((1 << sign_bit) - 1);
  const vi32 normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
  const vf32 subnormal = CONVERT(magnitude, f32) * (1.0f / (1 << (bias + mantissa_bits - 1)));
  const vi32 bits = where_vi32(magnitude < (1 << mantissa_bits), (vi32)subnormal, normal);
  return (vf32)(bits | ((magnitude >= first_special) & 0x7f800000) | (vi32)((vu32)(code >> sign_bit) << 31));
}

INLINE vi32 to_minifloat(vf32 x, int exponent_bits, int mantissa_bits, bool has_inf) {
  const int bias = (1 << (exponent_bits - 1)) - 1, sign_bit = exponent_bits + mantissa_bits, cut = 23 - mantissa_bits;
  const int first_special = (1 << sign_bit) - (has_inf ? 1 << mantissa_bits : 1);
  const vi32 bits = (vi32)x & 0x7fffffff;
  const vi32 normal = (bits - ((127 - bias) << 23) + ((1 << (cut - 1)) - 1) + (bits >> cut & 1)) >> cut;
  // Adding a number whose last place is the smallest subnormal makes the hardware round.
  const vi32 anchor = splat_i32((128 + cut - bias) << 23);
  const vi32 subnormal = (vi32)((vf32)bits + (vf32)anchor) - anchor;
  vi32 code = where_vi32(bits < ((128 - bias) << 23), subnormal, normal);
  code = where_vi32(code > first_special, splat_i32(first_special), code);
  return where_vi32(x != x, splat_i32((1 << sign_bit) - 1), code) | (vi32)((vu32)x >> 31) << sign_bit;
}

#if defined(__F16C__) && W > 4
INLINE vf32 from_f16_vu16(vu16 x) {
  vf32 wide;
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : SOURCE(x));
  return wide;
}
INLINE vu16 to_f16_vf32(vf32 x) {
  vu16 narrow;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
  return narrow;
}
#elif defined(__aarch64__)
INLINE vf32 from_f16_vu16(vu16 x) {
  vf32 wide;
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
  return wide;
}
INLINE vu16 to_f16_vf32(vf32 x) {
  vu16 narrow;
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
  return narrow;
}
#else
INLINE vf32 from_f16_vu16(vu16 x) { return from_minifloat(widen_vu16(x), 5, 10, true); }
INLINE vu16 to_f16_vf32(vf32 x) { return narrow_u16(to_minifloat(x, 5, 10, true)); }
#endif
INLINE vf32 from_f8e4m3_vu8(vu8 x) { return from_minifloat(widen_vu8(x), 4, 3, false); }
INLINE vf32 from_f8e5m2_vu8(vu8 x) { return from_minifloat(widen_vu8(x), 5, 2, true); }
INLINE vu8 to_f8e4m3_vf32(vf32 x) { return narrow_u8(to_minifloat(x, 4, 3, false)); }
INLINE vu8 to_f8e5m2_vf32(vf32 x) { return narrow_u8(to_minifloat(x, 5, 2, true)); }

IN_ONE_LANE(from_f16, u16, f32)
IN_ONE_LANE(from_f8e4m3, u8, f32)
IN_ONE_LANE(from_f8e5m2, u8, f32)
IN_ONE_LANE(to_bf16, f32, u16)
IN_ONE_LANE(to_f16, f32, u16)
IN_ONE_LANE(to_f8e4m3, f32, u8)
IN_ONE_LANE(to_f8e5m2, f32, u8)

// Float to integer truncates and saturates, and NaN gives 0. `limit` is the first value above the range.
#define DEFINE_SATURATE(F, T, lowest, highest, limit)                                                              \
  INLINE T to_##T##_##F(F x) { return x != x ? 0 : x <= (F)(lowest) ? lowest : x >= (F)(limit) ? highest : (T)x; } \
  INLINE v##T to_##T##_v##F(v##F x) {                                                                              \
    const vi32 is_low = CONVERT(x <= (F)(lowest), i32), is_high = CONVERT(x >= (F)(limit), i32);                   \
    const v##T inside = CONVERT(where_v##F(is_low | is_high | CONVERT(x != x, i32), splat_##F(0), x), T);          \
    return where_v##T(is_low, splat_##T(lowest), where_v##T(is_high, splat_##T(highest), inside));                 \
  }

#define DEFINE_FLOAT(F, Bits, suffix)                                                              \
  DEFINE_SATURATE(F, i32, INT32_MIN, INT32_MAX, 0x1p31)                                            \
  DEFINE_SATURATE(F, u32, 0, UINT32_MAX, 0x1p32)                                                   \
  DEFINE_SATURATE(F, i64, INT64_MIN, INT64_MAX, 0x1p63)                                            \
  DEFINE_SATURATE(F, u64, 0, UINT64_MAX, 0x1p64)                                                   \
  INLINE F abs_##F(F x) { return __builtin_fabs##suffix(x); }                                      \
  INLINE v##F abs_v##F(v##F x) { return (v##F)((v##Bits)x & (Bits)-1 >> 1); }                      \
  INLINE F maximum_##F(F x, F y) { return x > y || x != x ? x : y; }                               \
  INLINE F minimum_##F(F x, F y) { return x < y || x != x ? x : y; }                               \
  INLINE F mod_##F(F x, F y) {                                                                     \
    const F rest = __builtin_fmod##suffix(x, y);                                                   \
    return rest == 0 ? __builtin_copysign##suffix(0, y) : (rest < 0) != (y < 0) ? rest + y : rest; \
  }                                                                                                \
  INLINE F floordiv_##F(F x, F y) {                                                                \
    const F rest = __builtin_fmod##suffix(x, y);                                                   \
    const F quotient = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));                      \
    const F whole = __builtin_floor##suffix(quotient);                                             \
    return y == 0 ? x / y : whole + (quotient - whole > (F)0.5);                                   \
  }                                                                                                \
  LANEWISE_2(mod, F)                                                                               \
  LANEWISE_2(floordiv, F)

DEFINE_FLOAT(f32, u32, f)
DEFINE_FLOAT(f64, u64, )

// x86's max and min give their second operand if either is NaN, which leaves only a NaN in the first to pass on.
#ifdef __AVX2__
#define FLOAT_EXTREME(V, Bits, x, y, instruction, beats) \
  __extension__({ V found; __asm__(instruction " %2, %1, %0" : "=v"(found) : "v"(x), "v"(y)); (V)((Bits)found | (x != x)); })
#else
#define FLOAT_EXTREME(V, Bits, x, y, instruction, beats) (V)(((Bits)x & (x beats y)) | ((Bits)y & ~(x beats y)) | (x != x))
#endif
#if TW_AVX512
#define DEFINE_EXTREME_VF32(op, instruction, beats)                               \
  INLINE vf32 op##_vf32(vf32 x, vf32 y) {                                         \
    uint16_t is_number;                                                           \
    __asm__("vcmpordps %1, %1, %0" : "=Yk"(is_number) : "v"(x));                  \
    __asm__(instruction " %1, %0, %0%{%2%}" : "+v"(x) : "v"(y), "Yk"(is_number)); \
    return x;                                                                     \
  }
#elif defined(__aarch64__)
// Arm's pass on a NaN from either side.
#define ARM_maximum "fmax"
#define ARM_minimum "fmin"
#define DEFINE_EXTREME_VF32(op, instruction, beats)                           \
  INLINE vf32 op##_vf32(vf32 x, vf32 y) {                                     \
    __asm__(ARM_##op " %0.4s, %1.4s, %2.4s" : "=w"(x) : "w"(x), "w"(y));      \
    return x;                                                                 \
  }
#else
#define DEFINE_EXTREME_VF32(op, instruction, beats) \
  INLINE vf32 op##_vf32(vf32 x, vf32 y) { return FLOAT_EXTREME(vf32, vi32, x, y, instruction, beats); }
#endif
DEFINE_EXTREME_VF32(maximum, "vmaxps", >)
DEFINE_EXTREME_VF32(minimum, "vminps", <)

#define DEFINE_EXTREME_VF64(op, instruction, beats)                                                         \
  INLINE vf64 op##_vf64(vf64 x, vf64 y) {                                                                   \
    pieces_f64 a = {x}, b = {y};                                                                            \
    UNROLLED(i, PIECES) a.piece[i] = FLOAT_EXTREME(rf64, ri64, a.piece[i], b.piece[i], instruction, beats); \
    return a.whole;                                                                                         \
  }
DEFINE_EXTREME_VF64(maximum, "vmaxpd", >)
DEFINE_EXTREME_VF64(minimum, "vminpd", <)

// GCC 12 does not find these instructions from a comparison and a blend.
#ifdef __AVX2__
#define EXTREME_32(T, x, y, instruction, beats) __extension__({ __asm__(instruction " %1, %0, %0" : "+v"(x) : "v"(y)); x; })
#else
#define EXTREME_32(T, x, y, instruction, beats) where_v##T(x beats y, x, y)
#endif
#define EXTREME_64(T, x, y, instruction, beats) where_v##T(COMPARE_64(T, x, beats, y), x, y)
#define SIGN_OF_i32 "s"
#define SIGN_OF_u32 "u"

// To a narrow integer, in an i32.
#define DEFINE_CLAMPED(F)                                                                                          \
  INLINE i32 clamped_##F(F x, i32 low, i32 high) { return x != x ? 0 : x < low ? low : x > high ? high : (i32)x; } \
  INLINE vi32 clamped_v##F(v##F x, i32 low, i32 high) {                                                            \
    x = where_v##F(CONVERT(x == x, i32), x, splat_##F(0));                                                         \
    return CONVERT(minimum_v##F(splat_##F(high), maximum_v##F(splat_##F(low), x)), i32);                           \
  }
DEFINE_CLAMPED(f32)
DEFINE_CLAMPED(f64)

#define DEFINE_INTEGER(T, U, bits, is_signed, suffix)                                                      \
  INLINE T abs_##T(T x) { return is_signed && x < 0 ? -x : x; }                                            \
  INLINE T maximum_##T(T x, T y) { return x > y ? x : y; }                                                 \
  INLINE T minimum_##T(T x, T y) { return x < y ? x : y; }                                                 \
  INLINE T floordiv_##T(T x, T y) {                                                                        \
    if (y == 0 || (is_signed && y == (T)-1)) return x * y;                                                 \
    if (__builtin_constant_p(y) && y > 0 && !(y & (y - 1))) return x >> __builtin_ctzll(y);                \
    return x / y - (is_signed && x % y != 0 && (x ^ y) < 0);                                               \
  }                                                                                                        \
  INLINE T mod_##T(T x, T y) { return y == 0 ? 0 : x - floordiv_##T(x, y) * y; }                           \
  INLINE T shl_##T(T x, T count) { return (U)count < bits ? (T)((U)x << count) : 0; }                      \
  INLINE T shr_##T(T x, T count) { return (U)count < bits ? x >> count : x >> (bits - 1) >> 1; }           \
  INLINE T popcount_##T(T x) { return __builtin_popcount##suffix((U)x); }                                  \
  INLINE T clz_##T(T x) { return x ? __builtin_clz##suffix((U)x) : bits; }                                 \
  INLINE T ffs_##T(T x) { return __builtin_ffs##suffix(x); }                                               \
  INLINE T reverse_bits_##T(T x) {                                                                         \
    U y = __builtin_bswap##bits(x);                                                                        \
    for (int step = 4; step; step /= 2) {                                                                  \
      const U low = (U)-1 / ((1 << step) + 1);                                                             \
      y = (y >> step & low) | (y & low) << step;                                                           \
    }                                                                                                      \
    return y;                                                                                              \
  }                                                                                                        \
  INLINE v##T abs_v##T(v##T x) { return is_signed ? where_v##T(CONVERT(x < 0, i32), -x, x) : x; }          \
  INLINE v##T maximum_v##T(v##T x, v##T y) { return EXTREME_##bits(T, x, y, "vpmax" SIGN_OF_##T "d", >); } \
  INLINE v##T minimum_v##T(v##T x, v##T y) { return EXTREME_##bits(T, x, y, "vpmin" SIGN_OF_##T "d", <); } \
  INLINE v##T shl_v##T(v##T x, v##T count) {                                                               \
    return (v##T)((v##U)x << (v##U)(count & (bits - 1))) & (v##T)((v##U)count < bits);                     \
  }                                                                                                        \
  INLINE v##T shr_v##T(v##T x, v##T count) {                                                               \
    return where_v##T(CONVERT((v##U)count < bits, i32), x >> (count & (bits - 1)), x >> (bits - 1) >> 1);  \
  }                                                                                                        \
  /* For a positive constant, which the compiler turns into shifts or a multiplication. */                 \
  INLINE v##T floordiv_by_v##T(v##T x, T y) {                                                              \
    if (!(y & (y - 1))) return x >> __builtin_ctzll(y);                                                    \
    const v##T flip = x >> (bits - 1) >> 1;                                                                \
    return (v##T)((v##U)(x ^ flip) / (U)y) ^ flip;                                                         \
  }                                                                                                        \
  INLINE v##T mod_by_v##T(v##T x, T y) { return x - floordiv_by_v##T(x, y) * y; }                          \
  LANEWISE(popcount, T, T)                                                                                 \
  LANEWISE(clz, T, T)                                                                                      \
  LANEWISE(ffs, T, T)                                                                                      \
  LANEWISE(reverse_bits, T, T)

DEFINE_INTEGER(i32, u32, 32, true, )
DEFINE_INTEGER(u32, u32, 32, false, )
DEFINE_INTEGER(i64, u64, 64, true, ll)
DEFINE_INTEGER(u64, u64, 64, false, ll)

LANEWISE_2(floordiv, u32)
LANEWISE_2(floordiv, i64)
LANEWISE_2(floordiv, u64)

// A quotient of 32-bit numbers in f64 is never rounded up to the next whole number.
INLINE vi32 floordiv_vi32(vi32 x, vi32 y) {
  const vi32 is_product = (y == 0) | (y == -1), by = where_vi32(is_product, splat_i32(1), y);
  const vi32 truncated = CONVERT(CONVERT(x, f64) / CONVERT(by, f64), i32), rest = x - truncated * by;
  return where_vi32(is_product, x * y, truncated + ((rest != 0) & ((rest ^ by) < 0)));
}

// Away from the edges, an index that wraps around is in range already.
#define DEFINE_MOD(T, is_in_range)                         \
  INLINE v##T mod_v##T(v##T x, v##T y) {                   \
    if (lane_bits(is_in_range) == ALL_LANES) return x;     \
    return (x - floordiv_v##T(x, y) * y) & (v##T)(y != 0); \
  }
DEFINE_MOD(i32, (x >= 0) & (x < y))
DEFINE_MOD(u32, x < y)
DEFINE_MOD(i64, COMPARE_64(i64, x, >=, splat_i64(0)) & COMPARE_64(i64, x, <, y))
DEFINE_MOD(u64, COMPARE_64(u64, x, <, y))

// Names for the operators, where a macro wants a function.
#define ADD(x, y) ((x) + (y))
#define AND(x, y) ((x) & (y))
#define OR(x, y) ((x) | (y))

#endif
