// Built once for each kind of lane and instruction set.
//
// A dot with many rows packs its right side into panels that stay in L2, and multiplies ROWS rows of the left side,
// read where they lie, by one panel at a time. One with few rows streams the right side once, with no packing.

// Arm's assemblers take an optional instruction only in a function that is marked for it. Clang's mark ends with the file.
#if defined(__aarch64__) && defined(TW_DOT_bf16_pairs) && !defined(TW_EMULATE_BF16_DOT)
#define ARM_EXTENSION "bf16"
#elif defined(__aarch64__) && (defined(TW_DOT_i8_quads) || defined(TW_DOT_u8_quads))
#define ARM_EXTENSION "dotprod"
#endif
#define PRAGMA_NOW(words) _Pragma(#words)
#define PRAGMA(words) PRAGMA_NOW(words)
#if defined(ARM_EXTENSION) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(ARM_EXTENSION))), apply_to = function))
#elif defined(ARM_EXTENSION)
PRAGMA(GCC target("arch=armv8.2-a+" ARM_EXTENSION))
#endif

#include "tw_cpu_dot_lanes.h"
#include "tw_cpu_launch.h"
#include "tw_cpu_sums.h"

// The block of accumulators, ROWS x VECTORS, fills the registers that the operands leave.
#if TW_AVX512 || defined(__aarch64__)
enum { VECTORS = 4, THIN_ROWS = 4, PACKED_BYTES = 512 << 10 };
#else
enum { VECTORS = 2, THIN_ROWS = 2, PACKED_BYTES = 192 << 10 };
#endif
enum { ROWS = 6, UNROLL = 4, PANEL = VECTORS * L, BLOCK_DEPTH = 384, FEW_ROWS = 288, CACHE_LINE = 64 };
enum { MOST_THIN_ROWS = 4, MOST_STREAMING_ROWS = 4 * THIN_ROWS, THIN_DEPTH = 512 * L };

INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }
INLINE int64_t pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }
INLINE const char* element_at(const void* line, tw_cpu_element element, int64_t at) {
  return (const char*)line + at * bytes_of(element);
}

// Part of a side: `count` rows or columns from `first` on, over `depth` steps from `start` on.
typedef struct {
  int64_t first, count, start, depth;
} window;

#if defined(TW_DOT_f32) || defined(TW_DOT_bf16_pairs)
enum { IS_F32 = true };
#else
enum { IS_F32 = false };
#endif

// Follows each pass over a window's columns. Only a long f32 sum has anything to do.
static void keep_accurate(const tw_cpu_dot* dot, long_sum* sum, window part) {
  if (!IS_F32 || dot->depth <= TW_CPU_LONG_DEPTH) return;
  f32* const result = (f32*)dot->result + part.first;
  if (part.start == 0) *sum = (long_sum){dot->totals};
  if (part.start + part.depth < dot->depth) count_terms(sum, 4, result, dot->stride, dot->rows, part.count);
  else finish_sum(sum, result, dot->stride, dot->rows, part.count);
}

#include "tw_cpu_dot_packing.h"
#include "tw_cpu_dot_strips.h"
#include "tw_cpu_dot_fetching.h"

// The distance in lanes between a right side's lines, if it is as good as a packed panel where it lies; else 0.
static int64_t stride_in_place(const tw_cpu_dot* dot) {
  const tw_cpu_side* side = &dot->right;
  if (STEPS > 1 || side->along_depth || !is_native(side->element) || dot->columns % L || dot->depth < 2) return 0;
  const intptr_t first = (intptr_t)side->lines[0], stride = (intptr_t)side->lines[1] - first;
  // Loads that straddle cache lines cost more than packing does, unless few rows share them.
  if (stride <= 0 || stride > 512 || (dot->rows > 8 * ROWS && (first | stride) % sizeof(vector))) return 0;
  intptr_t differences = 0;
  for (int64_t k = 2; k < dot->depth * dot->segments; ++k) differences |= (intptr_t)side->lines[k] - first - k * stride;
  return differences ? 0 : stride / sizeof(number);
}

// Multiplies every row by the panels of `part`, and meanwhile fetches the window `next` of the right side.
static void multiply_panels(const tw_cpu_dot* dot, window part, window next, const number* panels, int64_t in_place,
                            number* spare) {
  enum { GROUP = 16 * ROWS };
  const tw_cpu_side* left = &dot->left;
  // Rows that cross the depth are transposed in groups, so that whole cache lines are used.
  const int64_t group = left->along_depth ? ROWS : GROUP, lanes = pieces(part.depth, STEPS);
  const bool is_listed = left->along_depth && is_native(left->element) && part.start == 0 && part.depth % STEPS == 0;
  const number* rows[TW_CPU_MOST_SEGMENTS * ROWS];
  // A small product finds its rows in the cache anyway.
  const bool fetches = dot->rows * (dot->columns + dot->depth) * sizeof(number) > PACKED_BYTES;
  const int64_t next_lines = dot->right.along_depth ? next.count : next.depth;
  const int64_t lines_a_strip = next_lines ? pieces(next_lines, pieces(dot->rows, ROWS)) : 0;
  int64_t lines_done = 0;
  wish_list wanted;
  const int64_t chances = pieces(part.count, PANEL) * dot->segments * (lanes % UNROLL ? lanes : lanes / UNROLL);
  wanted.most = smaller(MOST_WANTED, 2 * chances);
  strip s = {.segments = dot->segments, .between_segments = is_listed ? dot->rows : ROWS,
             .between_panels = in_place ? PANEL : PANEL * lanes * dot->segments,
             .between_lanes = in_place ? in_place : PANEL, .lanes = lanes,
             .stride = dot->stride, .accumulates = dot->accumulates || part.start > 0};
  for (int64_t first = 0; first < dot->rows; first += group) {
    const int64_t count = smaller(group, dot->rows - first);
    for (int64_t segment = 0; !is_listed && segment < dot->segments; ++segment) {
      const tw_cpu_side side = segment_of(*left, segment, dot->rows, dot->depth);
      number* const room = spare + segment * ROWS * pieces(lanes, L) * L;
      find_rows(&side, (window){first, count, part.start, part.depth}, rows + segment * ROWS, room);
    }
    for (int64_t i = 0; i < count; i += ROWS) {
      s.rows = is_listed ? (const number* const*)left->lines + first : rows + i;
      s.count = smaller(ROWS, count - i), s.panels = panels, s.wanted = wanted.lines;
      s.result = (number*)dot->result + (first + i) * dot->stride + part.first;
      wanted.count = 0;
      if (fetches) want_strip(&wanted, dot, part, first + i + ROWS);
      want_right(&wanted, dot, next, &lines_done, smaller(lines_done + lines_a_strip, next_lines));
      s.is_hurried = wanted.count > chances;
      wanted.count &= -2;
      wanted.lines[wanted.count] = NULL;
#if STEPS == 4
      if (is_flipped(dot->right.element)) find_biases(&s);
#endif
      multiply_strip(&s, part.count);
    }
  }
}

static void multiply_wide(const tw_cpu_dot* dot) {
  const int64_t in_place = stride_in_place(dot), most_depth = BLOCK_DEPTH * STEPS * 4 / sizeof(number);
  const int64_t even_depth = pieces(pieces(dot->depth, pieces(dot->depth, most_depth)), L * STEPS) * L * STEPS;
  const int64_t depth = dot->segments > 1 ? dot->depth : even_depth;
  // With few rows, waiting for the right side takes much of the time. Smaller windows leave room to fetch the next one.
  const bool fetches_right = dot->rows <= FEW_ROWS && dot->segments == 1;
  const int64_t room = fetches_right ? PACKED_BYTES / 2 : PACKED_BYTES;
  const int64_t most_panels = room / (dot->segments * pieces(depth, STEPS) * PANEL * sizeof(number));
  const int64_t all_panels = pieces(dot->columns, PANEL);
  const int64_t columns = pieces(all_panels, pieces(all_panels, most_panels)) * PANEL;
  number *panels = (number*)dot->work, *spare = (number*)(dot->work + PACKED_BYTES);
  const window opening = {0, smaller(columns, dot->columns), 0, smaller(depth, dot->depth)};
  long_sum sum;
  for (window part = opening, next; part.count > 0; part = next) {
    next = (window){part.first, 0, part.start + depth};
    if (next.start >= dot->depth) next.first += columns, next.start = 0;
    if (next.first < dot->columns)
      next.count = smaller(columns, dot->columns - next.first), next.depth = smaller(depth, dot->depth - next.start);
    const int64_t lanes = pieces(part.depth, STEPS);
    for (int64_t segment = 0; !in_place && segment < dot->segments; ++segment)
      pack(segment_of(dot->right, segment, dot->columns, dot->depth), part, panels + segment * lanes * PANEL,
           dot->segments * lanes);
    const number* const right = in_place ? (const number*)dot->right.lines[part.start] + part.first : panels;
    multiply_panels(dot, part, fetches_right ? next : (window){0}, right, in_place, spare);
    keep_accurate(dot, &sum, part);
    if (1.0 * dot->rows * dot->columns * dot->depth > 0x1p30 && tw_cpu_must_stop(dot->job)) return;
  }
}

static void multiply_each_segment(const tw_cpu_dot* dot) {
  tw_cpu_dot one = *dot;
  one.segments = 1;
  for (int64_t segment = 0; segment < dot->segments; ++segment, one.accumulates = true) {
    one.left = segment_of(dot->left, segment, dot->rows, dot->depth);
    one.right = segment_of(dot->right, segment, dot->columns, dot->depth);
    THIS_DOT(&one);
  }
}

static bool has_few_rows(const tw_cpu_dot* dot) {
  // Each further pass over the right side reads it from L2, which costs less than transposing it, up to a point.
  const bool streams = dot->right.along_depth && dot->depth >= 256 && dot->rows * bytes_of(dot->right.element) <= 48;
  return dot->rows <= (streams && STEPS < 4 ? MOST_STREAMING_ROWS : MOST_THIN_ROWS);
}

#include "tw_cpu_dot_joining.h"
#if STEPS < 4
#include "tw_cpu_dot_thin.h"
#endif

void THIS_DOT(const tw_cpu_dot* dot) {
#ifdef STAND_IN
  if (!IS_AVAILABLE) return STAND_IN(dot);
#endif
  const int64_t few_columns = dot->left.along_depth ? MOST_THIN_ROWS : 0;
  const bool is_thin = has_few_rows(dot) || dot->columns <= few_columns || dot->depth == 0;
  if (dot->segments > 1 && (is_thin || !dot->left.along_depth)) return multiply_each_segment(dot);
#if STEPS < 4
  if (is_thin) return multiply_thin(dot);
#else
  if (is_thin) return STAND_IN(dot);
#endif
  tw_cpu_dot joined;
  multiply_wide(join_segments(dot, &joined) ? &joined : dot);
}

#if defined(ARM_EXTENSION) && defined(__clang__)
#pragma clang attribute pop
#endif
