// The accumulator type of one build of tw_cpu_dot.c, and how elements become its lanes.
#include "tw_cpu_dot.h"
#include "tw_cpu_numbers.h"

#if defined(TW_DOT_f64)
#define THIS_DOT DOT(f64)
#define NATIVE SIDE_f64
#define EACH_ELEMENT(apply) apply(SIDE_f64)
typedef f64 number;
#define L (W / 2)
#define EACH_OF_L EACH_LANE_PAIR
#else
#define L W
#define NATIVE SIDE_i32  // read as it is, as f32 is
#define EACH_OF_L EACH_LANE
#if defined(TW_DOT_i32)
#define THIS_DOT DOT(i32)
#define EACH_ELEMENT(apply) apply(SIDE_i32) apply(SIDE_i8) apply(SIDE_u8)
typedef i32 number;
#elif defined(TW_DOT_pairs)
#define THIS_DOT DOT(pairs)
#define EACH_ELEMENT(apply) apply(SIDE_bf16)
typedef f32 number __attribute__((aligned(2)));  // a pair read in place may start at any bf16
#else
#define THIS_DOT DOT(f32)
#define EACH_ELEMENT(apply) apply(SIDE_f32) apply(SIDE_bf16) apply(SIDE_f16) apply(SIDE_i8)
typedef f32 number;
#endif
#endif

// One register.
typedef number vector __attribute__((vector_size(L * sizeof(number)), aligned(_Alignof(number))));

// The steps of depth in one lane.
#ifdef TW_DOT_pairs
#define STEPS 2
#else
#define STEPS 1
#endif

INLINE int bytes_of(tw_cpu_element element) {
  return element == SIDE_f64 ? 8 : element == SIDE_f32 || element == SIDE_i32 ? 4 : element < SIDE_i32 ? 2 : 1;
}

// Whether lanes can be read where they lie.
INLINE bool is_native(tw_cpu_element element) { return STEPS * bytes_of(element) == sizeof(number); }

INLINE vector splat(number x) { return (vector){EACH_OF_L(LANE_VALUE, x)}; }

// The first `count` elements from `line[at]` on, up to a register's worth, and then zeros.
INLINE vector read_lanes(tw_cpu_element element, const void* line, int64_t at, int64_t count) {
#if defined(TW_DOT_f64) || defined(TW_DOT_pairs)
  const char* from = (const char*)line + at * bytes_of(element);
  if (count >= L * STEPS) return *(const vector*)from;
  vector x = {0};
  __builtin_memcpy(&x, from, count * bytes_of(element));
  return x;
#else
  switch (element) {
    case SIDE_bf16: return (vector)from_bf16_vu16(load_u16((const u16*)line + at, count));
    case SIDE_f16: return (vector)from_f16_vu16(load_u16((const u16*)line + at, count));
    case SIDE_i8: return __builtin_convertvector(widen_vi8(load_i8((const i8*)line + at, count)), vector);
    case SIDE_u8: return __builtin_convertvector(widen_vu8(load_u8((const u8*)line + at, count)), vector);
    default: return (vector)load_i32((const i32*)line + at, count);
  }
#endif
}

// The same for lines that cross the depth, of which `steps` are left from `lines[0]` on.
INLINE vector read_across(tw_cpu_element element, const void* const* lines, int64_t steps, int64_t at, int64_t count) {
#ifdef TW_DOT_pairs
  const vu32 even = (vu32)widen_vu16(load_u16((const u16*)lines[0] + at, count));
  return (vector)(steps < 2 ? even : even | (vu32)widen_vu16(load_u16((const u16*)lines[1] + at, count)) << 16);
#else
  return read_lanes(element, lines[0], at, count);
#endif
}

INLINE vector multiply_add(vector sum, vector x, vector y) {
#if defined(TW_DOT_pairs) && defined(TW_EMULATE_BF16_DOT)
  return sum + (vector)((vu32)x & 0xffff0000) * (vector)((vu32)y & 0xffff0000) +
         (vector)((vu32)x << 16) * (vector)((vu32)y << 16);
#elif defined(TW_DOT_pairs)
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
  return sum;
#else
  return sum + x * y;
#endif
}

#include "tw_cpu_blocks.h"

#define MERGE_SUMS(x, y, step) (LOW_BLOCKS(x, y, step) + HIGH_BLOCKS(x, y, step))

// Sets totals[i] to the sum of the lanes of x[i].
INLINE void sum_four(const vector x[4], number totals[4]) {
#if L == 2
  UNROLLED(i, 4) totals[i] = x[i][0] + x[i][1];
#else
  const vector low = MERGE_SUMS(x[0], x[1], 1), high = MERGE_SUMS(x[2], x[3], 1);
  vector all = MERGE_SUMS(low, high, 2);
  if (L > 4) all += HIGH_BLOCKS(all, all, 4);
  if (L > 8) all += HIGH_BLOCKS(all, all, 8);
  __builtin_memcpy(totals, &all, 4 * sizeof(number));
#endif
}
