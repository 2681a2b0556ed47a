// Scalar and vector types, and the ways to move them. A vector of any dtype has W lanes.
#ifndef TW_CPU_VECTOR_H
#define TW_CPU_VECTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The few instructions that generic vector code does not reach are inline assembly: <immintrin.h> would take
// longer to compile than most kernels do.
#if defined(__AVX512BW__)
#define TW_AVX512 1
#define W 16
#define EACH_LANE EACH_OF_16
#define EACH_LANE_PAIR EACH_OF_8
#elif defined(__AVX2__)
#define W 8
#define EACH_LANE EACH_OF_8
#define EACH_LANE_PAIR EACH_OF_4
#else
#define W 4
#define EACH_LANE EACH_OF_4
#define EACH_LANE_PAIR EACH_OF_2
#endif

#define EACH_OF_2(f, x) f(0, x), f(1, x)
#define EACH_OF_4(f, x) EACH_OF_2(f, x), f(2, x), f(3, x)
#define EACH_OF_8(f, x) EACH_OF_4(f, x), f(4, x), f(5, x), f(6, x), f(7, x)
#define EACH_OF_16(f, x) EACH_OF_8(f, x), f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)

#define INLINE static inline __attribute__((always_inline, unused))
#define LIKELY(x) __builtin_expect(!!(x), 1)
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); ++i)
#define JOIN_NOW(a, b) a##_##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

// Lanes of `a` and then `b`, picked by constants.
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) \
  __builtin_shuffle(a, b, (__typeof__(((a) == (a))[0]) __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif

#define LANE_NUMBER(lane, _) lane
#define LANE_VALUE(_, x) x

// Only the first `lanes` elements at `at` are touched.
#if TW_AVX512
#define MASKED(bits, vector, at, lanes, move)  \
  do {                                         \
    const uint16_t mask = (1u << (lanes)) - 1; \
    move(bits, vector, at, mask);              \
  } while (0)
#define MASKED_LOAD(bits, x, at, mask) \
  __asm__("vmovdqu" #bits " %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const __typeof__(x)*)(at)), "Yk"(mask))
#define MASKED_STORE(bits, x, at, mask) \
  __asm__("vmovdqu" #bits " %1, %0%{%2%}" : "+m"(*(__typeof__(x)*)(at)) : "v"(x), "Yk"(mask))
#define LOAD_PART_8(x, at, lanes) MASKED(8, x, at, lanes, MASKED_LOAD)
#define LOAD_PART_16(x, at, lanes) MASKED(16, x, at, lanes, MASKED_LOAD)
#define LOAD_PART_32(x, at, lanes) MASKED(32, x, at, lanes, MASKED_LOAD)
#define STORE_PART_8(x, at, lanes) MASKED(8, x, at, lanes, MASKED_STORE)
#define STORE_PART_16(x, at, lanes) MASKED(16, x, at, lanes, MASKED_STORE)
#define STORE_PART_32(x, at, lanes) MASKED(32, x, at, lanes, MASKED_STORE)
#else
#define LOAD_PART_8 LOAD_PART_64
#define LOAD_PART_16 LOAD_PART_64
#define LOAD_PART_32 LOAD_PART_64
#define STORE_PART_8 STORE_PART_64
#define STORE_PART_16 STORE_PART_64
#define STORE_PART_32 STORE_PART_64
#endif
#define LOAD_PART_64(x, at, lanes) __builtin_memcpy(&x, at, (lanes) * sizeof *(at))
#define STORE_PART_64(x, at, lanes) __builtin_memcpy(at, &x, (lanes) * sizeof *(at))

#define DEFINE_TYPE(T, c_type, bits)                                                 \
  typedef c_type T;                                                                  \
  typedef c_type v##T __attribute__((vector_size(W * bits / 8), aligned(bits / 8))); \
  INLINE v##T splat_##T(T x) { return (v##T){EACH_LANE(LANE_VALUE, x)}; }            \
  INLINE v##T load_##T(const T* at, int64_t lanes) {                                 \
    if (lanes >= W) return *(const v##T*)at;                                         \
    v##T x = {0};                                                                    \
    LOAD_PART_##bits(x, at, lanes);                                                  \
    return x;                                                                        \
  }                                                                                  \
  INLINE void store_##T(T* at, v##T x, int64_t lanes) {                              \
    if (lanes >= W) *(v##T*)at = x;                                                  \
    else STORE_PART_##bits(x, at, lanes);                                            \
  }

DEFINE_TYPE(f64, double, 64)
DEFINE_TYPE(f32, float, 32)
DEFINE_TYPE(i8, int8_t, 8)
DEFINE_TYPE(i16, int16_t, 16)
DEFINE_TYPE(i32, int32_t, 32)
DEFINE_TYPE(i64, int64_t, 64)
DEFINE_TYPE(u8, uint8_t, 8)
DEFINE_TYPE(u16, uint16_t, 16)
DEFINE_TYPE(u32, uint32_t, 32)
DEFINE_TYPE(u64, uint64_t, 64)

// Narrow floats are held as their bits, in u16 or u8. A boolean is an i32 whose bits are all set or all clear.

#define LANES ((vi32){EACH_LANE(LANE_NUMBER, )})
// A vector of 64-bit lanes takes two registers. GCC compares such a vector one lane at a time, unless it is split.
#define DEFINE_HALF(T)                                \
  typedef T h##T __attribute__((vector_size(W * 4))); \
  typedef union {                                     \
    v##T whole;                                       \
    h##T half[2];                                     \
  } halves_##T;
DEFINE_HALF(f64)
DEFINE_HALF(i64)
DEFINE_HALF(u64)

#define LANE_DOUBLED(lane, _) 2 * lane
#define COMPARE_HALVES(T, x, comparison, y)                                                   \
  __extension__({                                                                             \
    const halves_##T sides[2] = {{x}, {y}};                                                   \
    SHUFFLE((vi32)(sides[0].half[0] comparison sides[1].half[0]),                             \
            (vi32)(sides[0].half[1] comparison sides[1].half[1]), EACH_LANE(LANE_DOUBLED, )); \
  })

// A register of addresses.
enum { POINTERS = W / 2 };
typedef uintptr_t pointers __attribute__((vector_size(POINTERS * sizeof(void*)), aligned(sizeof(void*))));
#define POINTER_LANES ((pointers){EACH_LANE_PAIR(LANE_NUMBER, )})

#define CONVERT(x, T) __builtin_convertvector(x, v##T)
#define BITCAST(x, From, To) (((union { From from; To to; }){.from = (x)}).to)

#ifdef __AVX2__
#define DEFINE_WIDEN(T, instruction)                         \
  INLINE vi32 widen_v##T(v##T x) {                           \
    vi32 wide;                                               \
    __asm__(instruction " %1, %0" : "=v"(wide) : SOURCE(x)); \
    return wide;                                             \
  }
// Clang spills a register to satisfy "vm", and gives no register to a vector of 8 bytes.
#if defined(__clang__) && TW_AVX512
#define SOURCE(x) "v"(x)
#elif defined(__clang__)
#define SOURCE(x) "m"(x)
#else
#define SOURCE(x) "vm"(x)
#endif
#else
#define DEFINE_WIDEN(T, instruction) \
  INLINE vi32 widen_v##T(v##T x) { return CONVERT(x, i32); }
#endif

DEFINE_WIDEN(i8, "vpmovsxbd")
DEFINE_WIDEN(u8, "vpmovzxbd")
DEFINE_WIDEN(i16, "vpmovsxwd")
DEFINE_WIDEN(u16, "vpmovzxwd")

#define DEFINE_WHERE(T, Mask)                                               \
  INLINE T where_##T(i32 condition, T x, T y) { return condition ? x : y; } \
  INLINE v##T where_v##T(vi32 condition, v##T x, v##T y) {                  \
    const v##Mask mask = CONVERT(condition, Mask);                          \
    return (v##T)(((v##Mask)x & mask) | ((v##Mask)y & ~mask));              \
  }

DEFINE_WHERE(f64, i64)
DEFINE_WHERE(f32, i32)
DEFINE_WHERE(i8, i8)
DEFINE_WHERE(i16, i16)
DEFINE_WHERE(i32, i32)
DEFINE_WHERE(i64, i64)
DEFINE_WHERE(u8, i8)
DEFINE_WHERE(u16, i16)
DEFINE_WHERE(u32, i32)
DEFINE_WHERE(u64, i64)

#define LANE_XOR(lane, step) ((lane ^ step) % W)
#define LANE_BELOW(lane, step) (lane >= step ? lane - step : W)
#define EACH_STEP(apply, ...)       \
  if (W > 8) apply(8, __VA_ARGS__); \
  if (W > 4) apply(4, __VA_ARGS__); \
  apply(2, __VA_ARGS__);            \
  apply(1, __VA_ARGS__)

// Leaves the combination of all of x's lanes in each of them.
#define FOLD(x, combine) EACH_STEP(FOLD_STEP, x, combine)
#define FOLD_STEP(step, x, combine) x = combine(x, SHUFFLE(x, x, EACH_LANE(LANE_XOR, step)))

// Leaves in each lane of x the sum of the lanes up to it.
#define PREFIX_SUM(x) EACH_STEP(PREFIX_STEP, x)
#define PREFIX_STEP(step, x) x += SHUFFLE(x, (__typeof__(x)){0}, EACH_LANE(LANE_BELOW, step))

#endif
