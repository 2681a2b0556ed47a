// What a lane holds in one build of tw_cpu_dot.c: STEPS steps of depth of a side, or one accumulator.
#include "tw_cpu_dot.h"
#include "tw_cpu_numbers.h"

// A build that IS_AVAILABLE only on some processors leaves its work to its STAND_IN on the others.
#if defined(TW_DOT_f64)
#define THIS_DOT DOT(f64)
#define EACH_ELEMENT(apply) apply(SIDE_f64)
#define STEPS 1
typedef f64 number;
#elif defined(TW_DOT_f32)
#define THIS_DOT DOT(f32)
#define EACH_ELEMENT(apply) apply(SIDE_f32) apply(SIDE_bf16) apply(SIDE_f16) apply(SIDE_i8)
#define STEPS 1
typedef f32 number;
#elif defined(TW_DOT_bf16_pairs)
#define THIS_DOT DOT(bf16_pairs)
#define EACH_ELEMENT(apply) apply(SIDE_bf16)
#define STEPS 2
#define STAND_IN DOT(f32)
#ifdef TW_EMULATE_BF16_DOT
#define IS_AVAILABLE true
#else
#define IS_AVAILABLE tw_cpu_has_bf16_dot
#endif
typedef f32 number __attribute__((aligned(2)));  // a lane read in place may start at any element
#elif defined(TW_DOT_i32)
#define THIS_DOT DOT(i32)
#define EACH_ELEMENT(apply) apply(SIDE_i32) apply(SIDE_i16) apply(SIDE_i8) apply(SIDE_u8)
#define STEPS 1
typedef i32 number;
#elif defined(TW_DOT_i16_pairs)
#define THIS_DOT DOT(i16_pairs)
#define EACH_ELEMENT(apply) apply(SIDE_i16) apply(SIDE_i8) apply(SIDE_u8)
#define STEPS 2
typedef i32 number __attribute__((aligned(2)));
#else
#ifdef TW_DOT_i8_quads
#define THIS_DOT DOT(i8_quads)
#define LEFT_ELEMENT SIDE_i8
#else
#define THIS_DOT DOT(u8_quads)
#define LEFT_ELEMENT SIDE_u8
#endif
#define EACH_ELEMENT(apply) apply(SIDE_i8) apply(SIDE_u8)
#define STEPS 4
#define STAND_IN DOT(i16_pairs)
#define IS_AVAILABLE tw_cpu_has_byte_dot
typedef i32 number __attribute__((aligned(1)));
#endif

#ifdef TW_DOT_f64
#define L (W / 2)
#define EACH_OF_L EACH_LANE_PAIR
#else
#define L W
#define EACH_OF_L EACH_LANE
#endif

// One register.
typedef number vector __attribute__((vector_size(L * sizeof(number)), aligned(_Alignof(number))));

INLINE int bytes_of(tw_cpu_element element) {
  return element == SIDE_f64 ? 8 : element <= SIDE_i32 ? 4 : element <= SIDE_i16 ? 2 : 1;
}

// Whether lanes can be read where they lie.
INLINE bool is_native(tw_cpu_element element) { return STEPS * bytes_of(element) == sizeof(number); }

INLINE vector splat(number x) { return (vector){EACH_OF_L(LANE_VALUE, x)}; }

// The first `count` bytes, up to a register's worth, and then zeros.
INLINE vector read_bytes(const void* from, int64_t count) {
  if (count >= (int64_t)sizeof(vector)) return *(const vector*)from;
  vector x = {0};
#if TW_AVX512
  MASKED_LOAD(8, x, from, (UINT64_C(1) << count) - 1);
#else
  if (count % 4 == 0) return (vector)load_i32(from, count / 4);
  __builtin_memcpy(&x, from, count);
#endif
  return x;
}

INLINE vi32 read_widened(tw_cpu_element element, const void* from, int64_t count) {
  switch (element) {
    case SIDE_i8: return widen_vi8(load_i8(from, count));
    case SIDE_u8: return widen_vu8(load_u8(from, count));
    case SIDE_i16: return widen_vi16(load_i16(from, count));
    default: return widen_vu16(load_u16(from, count));
  }
}

// The first `count` elements from `line[at]` on, up to a register's worth, and then zeros.
INLINE vector read_lanes(tw_cpu_element element, const void* line, int64_t at, int64_t count) {
  const void* from = (const char*)line + at * bytes_of(element);
  if (is_native(element)) return read_bytes(from, count * bytes_of(element));
#if defined(TW_DOT_i16_pairs)
  typedef u8 half __attribute__((vector_size(2 * L), aligned(1)));
  const half bytes = count >= 2 * L ? *(const half*)from : BITCAST(read_bytes(from, count), vector, half);
  vector x;
  if (element == SIDE_i8) __asm__("vpmovsxbw %1, %0" : "=v"(x) : SOURCE(bytes));
  else __asm__("vpmovzxbw %1, %0" : "=v"(x) : SOURCE(bytes));
  return x;
#elif defined(TW_DOT_f64)
  __builtin_unreachable();
#else
  if (element == SIDE_bf16) return (vector)from_bf16_vu16(load_u16(from, count));
  if (element == SIDE_f16) return (vector)from_f16_vu16(load_u16(from, count));
  return __builtin_convertvector(read_widened(element, from, count), vector);
#endif
}

// The same for lines that cross the depth, of which `steps` are left from `lines[0]` on.
INLINE vector read_across(tw_cpu_element element, const void* const* lines, int64_t steps, int64_t at, int64_t count) {
#if STEPS == 1
  return read_lanes(element, lines[0], at, count);
#else
  enum { BITS = 32 / STEPS };
  vu32 lanes = {0};
  UNROLLED(s, STEPS) if (s == 0 || s < steps) {
    // An element that fills its part of the lane is read with no sign.
    const tw_cpu_element read = !is_native(element) ? element : STEPS == 2 ? SIDE_bf16 : SIDE_u8;
    const vu32 x = (vu32)read_widened(read, (const char*)lines[s] + at * bytes_of(element), count);
    lanes |= (read == SIDE_i8 ? x & 0xffff : x) << BITS * s;
  }
  return (vector)lanes;
#endif
}

#if TW_NEON
#include "tw_cpu_dot_neon.h"
#endif

INLINE vector multiply_add(vector sum, vector left, vector right) {
#if defined(TW_DOT_bf16_pairs) && defined(TW_EMULATE_BF16_DOT)
  return sum + (vector)((vu32)left & 0xffff0000) * (vector)((vu32)right & 0xffff0000) +
         (vector)((vu32)left << 16) * (vector)((vu32)right << 16);
#elif TW_NEON && STEPS > 1
  __asm__(ARM_DOT " %0.4s, %1" ARM_STEPS ", %2" ARM_STEPS : "+w"(sum) : "w"(left), "w"(right));
#elif defined(TW_DOT_bf16_pairs)
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(TW_DOT_i16_pairs)
  // Given the two apart, GCC starts every product first, and runs out of registers.
  vector product;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(left), "v"(right));
#elif defined(TW_DOT_i8_quads)
  __asm__("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(TW_DOT_u8_quads)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  sum += left * right;
#endif
  return sum;
}

#if STEPS == 4
// x86 multiplies signed bytes by unsigned ones, and Arm those of one type. A right side of the wrong type is packed with
// its top bits flipped, which moves it by 128, and what that adds to a row's sums is taken off again.
INLINE bool is_flipped(tw_cpu_element element) { return TW_NEON ? element != LEFT_ELEMENT : element == LEFT_ELEMENT; }
#define TOP_BITS splat((number)0x80808080)
INLINE vector as_packed(tw_cpu_element element, vector x) { return is_flipped(element) ? x ^ TOP_BITS : x; }

INLINE number bias_of(const number* row, int64_t lanes) {
  vector sum = {0};
  for (int64_t k = 0; k < lanes; k += L) sum = multiply_add(sum, read_bytes(row + k, (lanes - k) * STEPS), TOP_BITS);
  number total = 0;
  UNROLLED(i, L) total += sum[i];
  return total;
}
#else
INLINE vector as_packed(tw_cpu_element element, vector x) { return x; }
#endif

#include "tw_cpu_blocks.h"
