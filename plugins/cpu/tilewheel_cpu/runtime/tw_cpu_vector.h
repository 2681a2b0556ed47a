// Scalar and vector types, and the ways to move them. A vector of any dtype has W lanes.
#ifndef TW_CPU_VECTOR_H
#define TW_CPU_VECTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The few instructions that generic vector code does not reach are inline assembly: <immintrin.h> would take
// longer to compile than most kernels do.
#if defined(__AVX512BW__)
#define REGISTER_BYTES 64
#elif defined(__AVX2__)
#define REGISTER_BYTES 32
#else
#define REGISTER_BYTES 16
#endif

// A vector of 64-bit lanes takes two registers, and GCC keeps such a vector in memory from one step to the next.
// So a kernel that mostly works in 64 bits defines TW_WIDE_LANES, and has half as many.
#if defined(TW_WIDE_LANES) && REGISTER_BYTES > 16
#define PIECES 1
#else
#define PIECES 2
#endif

#if REGISTER_BYTES * PIECES == 128
#define TW_AVX512 1
#define W 16
#define EACH_LANE EACH_OF_16
#define EACH_LANE_PAIR EACH_OF_8
#elif REGISTER_BYTES * PIECES == 64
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
#if REGISTER_BYTES == 64
#define MASKED(bits, vector, at, lanes, move)  \
  do {                                         \
    const uint16_t mask = (1u << (lanes)) - 1; \
    move(bits, vector, at, mask);              \
  } while (0)
#define MASKED_LOAD(bits, x, at, mask) \
  __asm__("vmovdqu" #bits " %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const __typeof__(x)*)(at)), "Yk"(mask))
#define MASKED_STORE(bits, x, at, mask) \
  __asm__("vmovdqu" #bits " %1, %0%{%2%}" : "+m"(*(__typeof__(x)*)(at)) : "v"(x), "Yk"(mask))
#elif REGISTER_BYTES == 32
#define MASKED(bits, vector, at, lanes, move)                                           \
  do {                                                                                  \
    typedef int##bits##_t numbers __attribute__((vector_size(sizeof(vector))));         \
    move(bits, vector, at, (numbers){EACH_LANE(LANE_NUMBER, )} < (int##bits##_t)lanes); \
  } while (0)
#define MASKED_LOAD(bits, x, at, mask) __asm__("vmaskmovps %1, %2, %0" : "=x"(x) : "m"(*(const __typeof__(x)*)(at)), "x"(mask))
#endif
#define MASKED_PART(bits, x, at, lanes, move) MASKED_PART_##move(bits, x, at, lanes)
#define MASKED_PART_LOAD(bits, x, at, lanes) MASKED(bits, x, at, lanes, MASKED_LOAD)
// AVX2's masked store takes AMD's cores longer than a few plain ones.
#if REGISTER_BYTES == 64
#define MASKED_PART_STORE(bits, x, at, lanes) MASKED(bits, x, at, lanes, MASKED_STORE)
#else
#define MASKED_PART_STORE(bits, x, at, lanes) COPIED_PART(bits, x, at, lanes, STORE)
#endif
#define COPIED_PART(bits, x, at, lanes, move) COPIED_##move(x, at, (lanes) * sizeof *(at))
#define COPIED_LOAD(x, at, bytes)                                          \
  do {                                                                     \
    if (sizeof x > 16) __builtin_memcpy(&x, at, bytes);                    \
    else x = BITCAST(read_words(at, bytes), two_words, __typeof__(x));     \
  } while (0)
#define COPIED_STORE(x, at, bytes)                                                              \
  do {                                                                                          \
    const union { __typeof__(x) whole; two_words halves[2]; } all = {x};                        \
    if (sizeof x > 32) __builtin_memcpy(at, &x, bytes);                                         \
    else write_words(at, all.halves[0], all.halves[sizeof x > 16], (bytes) & (sizeof x - 1));   \
  } while (0)
#define BITCAST(x, From, To) (((union { From from; To to; }){.from = (x)}).to)

// Up to 15 bytes, and then zeros. A copy through memory would stall the vector load that follows it.
typedef uint64_t two_words __attribute__((vector_size(16)));
#define READ_AT(T, at) __extension__({ T word; __builtin_memcpy(&word, at, sizeof word); (uint64_t)word; })
INLINE two_words read_words(const void* from, int64_t bytes) {
  const char* const at = from;
  if (bytes > 8) return (two_words){READ_AT(uint64_t, at), READ_AT(uint64_t, at + bytes - 8) >> 8 * (16 - bytes)};
  if (bytes >= 4) return (two_words){READ_AT(uint32_t, at) | READ_AT(uint32_t, at + bytes - 4) << 8 * (bytes - 4)};
  if (bytes >= 2) return (two_words){READ_AT(uint16_t, at) | READ_AT(uint8_t, at + bytes - 1) << 8 * (bytes - 1)};
  return (two_words){bytes > 0 ? READ_AT(uint8_t, at) : 0};
}

// Up to 31 bytes.
INLINE void write_words(void* to, two_words low, two_words high, unsigned bytes) {
  char* at = to;
  if (bytes & 16) __builtin_memcpy(at, &low, 16), at += 16, low = high;
  uint64_t word = low[0];
  if (bytes & 8) __builtin_memcpy(at, &word, 8), at += 8, word = low[1];
  UNROLLED(i, 3) if (bytes & 4 >> i) __builtin_memcpy(at, &word, 4 >> i), at += 4 >> i, word >>= 32 >> i;
}

#if TW_AVX512
#define PART_8 MASKED_PART
#define PART_16 MASKED_PART
#else
#define PART_8 COPIED_PART
#define PART_16 COPIED_PART
#endif
#if REGISTER_BYTES > 16
#define PART_32 MASKED_PART
#else
#define PART_32 COPIED_PART
#endif
#if PIECES == 1
#define PART_64 MASKED_PART
#else
#define PART_64 COPIED_PART
#endif

#define DEFINE_TYPE(T, c_type, bits)                                                 \
  typedef c_type T;                                                                  \
  typedef c_type v##T __attribute__((vector_size(W * bits / 8), aligned(bits / 8))); \
  INLINE v##T splat_##T(T x) { return (v##T){EACH_LANE(LANE_VALUE, x)}; }            \
  INLINE v##T load_##T(const T* at, int64_t lanes) {                                 \
    if (lanes >= W) return *(const v##T*)at;                                         \
    v##T x = {0};                                                                    \
    PART_##bits(bits, x, at, lanes, LOAD);                                           \
    return x;                                                                        \
  }                                                                                  \
  INLINE void store_##T(T* at, v##T x, int64_t lanes) {                              \
    if (lanes >= W) *(v##T*)at = x;                                                  \
    else PART_##bits(bits, x, at, lanes, STORE);                                     \
  }

#define EACH_TYPE(define)                                                                            \
  define(f64, double, 64) define(f32, float, 32)                                                     \
  define(i8, int8_t, 8) define(i16, int16_t, 16) define(i32, int32_t, 32) define(i64, int64_t, 64)   \
  define(u8, uint8_t, 8) define(u16, uint16_t, 16) define(u32, uint32_t, 32) define(u64, uint64_t, 64)
EACH_TYPE(DEFINE_TYPE)

// Narrow floats are held as their bits, in u16 or u8. A boolean is an i32 whose bits are all set or all clear.

#define LANES ((vi32){EACH_LANE(LANE_NUMBER, )})
// One register of a vector of 64-bit lanes. GCC compares a longer vector one lane at a time.
#define DEFINE_PIECE(T)                                        \
  typedef T r##T __attribute__((vector_size(REGISTER_BYTES))); \
  typedef union {                                              \
    v##T whole;                                                \
    r##T piece[PIECES];                                        \
  } pieces_##T;
DEFINE_PIECE(f64)
DEFINE_PIECE(i64)
DEFINE_PIECE(u64)

#if PIECES == 1
#define COMPARE_64(T, x, comparison, y) CONVERT((x)comparison(y), i32)
#else
#define LANE_DOUBLED(lane, _) 2 * lane
#define COMPARE_64(T, x, comparison, y)                                                         \
  __extension__({                                                                               \
    const pieces_##T sides[2] = {{x}, {y}};                                                     \
    SHUFFLE((vi32)(sides[0].piece[0] comparison sides[1].piece[0]),                             \
            (vi32)(sides[0].piece[1] comparison sides[1].piece[1]), EACH_LANE(LANE_DOUBLED, )); \
  })
#endif

// A bit for each lane of a boolean vector.
enum { ALL_LANES = (1 << W) - 1 };
INLINE unsigned lane_bits(vi32 x) {
#if W == 16
  uint16_t bits;
  __asm__("vpmovd2m %1, %0" : "=Yk"(bits) : "v"(x));
  return bits;
#elif W == 8
  return __builtin_ia32_movmskps256((vf32)x);
#elif defined(__x86_64__)
  return __builtin_ia32_movmskps((vf32)x);
#else
  return (x[0] & 1) | (x[1] & 2) | (x[2] & 4) | (x[3] & 8);
#endif
}

// Keeps a product from being fused into a sum, which would skip its rounding there.
#if defined(__x86_64__)
#define IN_REGISTER "+v"
#elif defined(__aarch64__)
#define IN_REGISTER "+w"
#else
#define IN_REGISTER "+m"
#endif
#define DEFINE_ROUNDED(T) \
  INLINE T rounded_##T(T x) { return __extension__({ __asm__("" : IN_REGISTER(x)); x; }); }
DEFINE_ROUNDED(f32)
DEFINE_ROUNDED(f64)
DEFINE_ROUNDED(vf32)
DEFINE_ROUNDED(rf64)

// A function of vectors of f64 from one of their pieces.
#define BY_PIECES(op)                                           \
  INLINE vf64 op##_vf64(vf64 x) {                               \
    pieces_f64 all = {x};                                       \
    UNROLLED(i, PIECES) all.piece[i] = op##_rf64(all.piece[i]); \
    return all.whole;                                           \
  }
BY_PIECES(rounded)

// A register of addresses.
enum { POINTERS = W / 2 };
typedef uintptr_t pointers __attribute__((vector_size(POINTERS * sizeof(void*)), aligned(sizeof(void*))));
#define POINTER_LANES ((pointers){EACH_LANE_PAIR(LANE_NUMBER, )})

#define CONVERT(x, T) __builtin_convertvector(x, v##T)

#if W > 4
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

// The low bits of each lane. GCC 12 would take them one by one without AVX-512.
#if REGISTER_BYTES == 32
#define LOW_BYTES(lane, bytes) (bytes == 1 ? 0x0c080400 : lane % 2 ? 0x0d0c0908 : 0x05040100)
#define LOW_WORDS(lane, bytes) (lane / bytes * 4 + lane % bytes) % W
#define DEFINE_NARROW(T)                                                                          \
  INLINE v##T narrow_##T(vi32 x) {                                                                \
    __asm__("vpshufb %1, %0, %0" : "+x"(x) : "x"((vi32){EACH_LANE(LOW_BYTES, sizeof(T))}));       \
    return BITCAST(W == 4 ? x : SHUFFLE(x, x, EACH_LANE(LOW_WORDS, (int)sizeof(T))), vi32, v##T); \
  }
#else
#define DEFINE_NARROW(T) \
  INLINE v##T narrow_##T(vi32 x) { return CONVERT(x, T); }
#endif
DEFINE_NARROW(i8)
DEFINE_NARROW(u8)
DEFINE_NARROW(i16)
DEFINE_NARROW(u16)

#define MASK_i8 narrow_i8
#define MASK_i16 narrow_i16
#define MASK_i32
#define MASK_i64(x) CONVERT(x, i64)
#define DEFINE_WHERE(T, c_type, bits)                                       \
  INLINE T where_##T(i32 condition, T x, T y) { return condition ? x : y; } \
  INLINE v##T where_v##T(vi32 condition, v##T x, v##T y) {                  \
    const vi##bits mask = MASK_i##bits(condition);                          \
    return (v##T)(((vi##bits)x & mask) | ((vi##bits)y & ~mask));            \
  }
EACH_TYPE(DEFINE_WHERE)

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

// Steps of a general scan, in runs of 2 * `half` lanes. The upper half of each run takes in the last lane of the lower.
#define LANE_ENDING(lane, half) ((lane / (2 * half) * 2 * half + half - 1) % W)
#define LANE_BY_HALF(lane, half) (lane & half ? W + lane : lane)
#define LOWER_END(x, half) SHUFFLE(x, x, EACH_LANE(LANE_ENDING, half))
#define HALVES(lower, upper, half) SHUFFLE(lower, upper, EACH_LANE(LANE_BY_HALF, half))
#define LAST_LANE(x) LOWER_END(x, W)
#define EACH_HALF(...)                          \
  { enum { half = 1 }; __VA_ARGS__ }            \
  { enum { half = 2 }; __VA_ARGS__ }            \
  if (W > 4) { enum { half = 4 }; __VA_ARGS__ } \
  if (W > 8) { enum { half = 8 }; __VA_ARGS__ }

// Leaves in each lane of x the sum of the lanes up to it.
#define PREFIX_SUM(x) EACH_STEP(PREFIX_STEP, x)
#define PREFIX_STEP(step, x) x += SHUFFLE(x, (__typeof__(x)){0}, EACH_LANE(LANE_BELOW, step))

#endif
