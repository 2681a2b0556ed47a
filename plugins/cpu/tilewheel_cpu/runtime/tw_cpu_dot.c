// Built once for each accumulator type and instruction set.
//
// A dot with many rows packs its right side into panels that stay in L2, and multiplies ROWS rows of the left side,
// read where they lie, by one panel at a time. One with few rows streams the right side once, with no packing.
#include "tw_cpu_dot_lanes.h"
#include "tw_cpu_launch.h"

// The block of accumulators, ROWS x VECTORS, fills the registers that the operands leave.
#if TW_AVX512 || defined(__aarch64__)
enum { VECTORS = 4, THIN_ROWS = 4, PACKED_BYTES = 512 << 10 };
#else
enum { VECTORS = 2, THIN_ROWS = 2, PACKED_BYTES = 192 << 10 };
#endif
enum { ROWS = 6, UNROLL = 4, PANEL = VECTORS * L, BLOCK_DEPTH = 384, FEW_ROWS = 288, CACHE_LINE = 64 };
enum { MOST_THIN_ROWS = 4, MOST_STREAMING_ROWS = 4 * THIN_ROWS, THIN_DEPTH = 32768 / sizeof(number) };

INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }
INLINE int64_t pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }
INLINE const char* element_at(const void* line, tw_cpu_element element, int64_t at) {
  return (const char*)line + at * bytes_of(element);
}

// Part of a side: `count` rows or columns from `first` on, over `depth` steps from `start` on.
typedef struct {
  int64_t first, count, start, depth;
} window;

// Writes panels[column / PANEL][lane of depth][column % PANEL], from lines that cross the depth. A panel holds `lanes`.
INLINE void pack_across(tw_cpu_element element, const void** lines, window part, number* panels, int64_t lanes) {
  enum { AHEAD = 4 * STEPS };
  const int64_t whole = part.count / L * L;
  lines += part.start;
  for (int64_t k = 0; k < part.depth; k += STEPS, panels += PANEL) {
    const char* later = element_at(lines[smaller(k + AHEAD, part.depth - 1)], element, part.first);
    const char* later_odd = element_at(lines[smaller(k + AHEAD + 1, part.depth - 1)], element, part.first);
    int64_t j = 0;
    for (; j < whole; j += L) {
      __builtin_prefetch(element_at(later, element, j));
      if (STEPS == 2) __builtin_prefetch(element_at(later_odd, element, j));
      *(vector*)(panels + (j & -PANEL) * lanes + (j & (PANEL - 1))) =
          read_across(element, lines + k, part.depth - k, part.first + j, L);
    }
    if (j < part.count)
      *(vector*)(panels + (j & -PANEL) * lanes + (j & (PANEL - 1))) =
          read_across(element, lines + k, part.depth - k, part.first + j, part.count - j);
  }
}

// The same from lines along the depth, which it transposes in blocks of L x L.
INLINE void pack_along(tw_cpu_element element, const void** lines, window part, number* panels, int64_t lanes) {
  const int64_t last = part.first + part.count - 1;
  for (int64_t j = 0; j < part.count; j += L) {
    const char *from[L], *later[L];
    for (int i = 0; i < L; ++i) {
      from[i] = element_at(lines[smaller(part.first + j + i, last)], element, part.start);
      later[i] = element_at(lines[smaller(part.first + j + i + L, last)], element, part.start);
    }
    number* to = panels + (j & -PANEL) * lanes + (j & (PANEL - 1));
    vector block[L];
    int64_t k = 0;
    for (; k + L * STEPS <= part.depth; k += L * STEPS, to += L * PANEL) {
      UNROLLED(i, L) {
        __builtin_prefetch(element_at(later[i], element, k), 0, 2);
        block[i] = read_lanes(element, from[i], k, L * STEPS);
      }
      transpose(block);
      UNROLLED(i, L) *(vector*)(to + i * PANEL) = block[i];
    }
    if (k < part.depth) {
      vector rest[L];
      for (int i = 0; i < L; ++i) rest[i] = read_lanes(element, from[i], k, part.depth - k);
      transpose(rest);
      for (int i = 0; i < pieces(part.depth - k, STEPS); ++i) *(vector*)(to + i * PANEL) = rest[i];
    }
  }
}

static void pack(tw_cpu_side side, window part, number* panels, int64_t lanes) {
#define PACK(E)                                                                              \
  if (side.element == E && side.along_depth) pack_along(E, side.lines, part, panels, lanes); \
  if (side.element == E && !side.along_depth) pack_across(E, side.lines, part, panels, lanes);
  EACH_ELEMENT(PACK)
}

// One segment of a side that has `count` rows or columns.
INLINE tw_cpu_side segment_of(tw_cpu_side side, int64_t segment, int64_t count, int64_t depth) {
  side.lines += segment * (side.along_depth ? count : depth);
  return side;
}

// Points rows[i] at lanes along the depth, which it converts or transposes into `spare` if it must.
INLINE void find_rows_of(tw_cpu_element element, const tw_cpu_side* side, window part, const number** rows, number* spare) {
  const int64_t stride = pieces(part.depth, L * STEPS) * L;
  if (side->along_depth) {
    for (int i = 0; i < part.count; ++i) {
      const char* from = element_at(side->lines[part.first + i], element, part.start);
      rows[i] = (const number*)from;
      if (is_native(element) && part.depth % STEPS == 0) continue;
      number* to = spare + i * stride;
      rows[i] = to;
      int64_t k = 0;
      for (; k + L * STEPS <= part.depth; k += L * STEPS, to += L) *(vector*)to = read_lanes(element, from, k, L * STEPS);
      if (k < part.depth) *(vector*)to = read_lanes(element, from, k, part.depth - k);
    }
    return;
  }
  for (int i = 0; i < part.count; ++i) rows[i] = spare + i * stride;
  for (int64_t k = 0; k < part.depth; k += L * STEPS) {
    for (int64_t i = 0; i < part.count; i += L) {
      const int64_t count = smaller(L, part.count - i);
      vector block[L];
      for (int s = 0; s < L; ++s) {
        const int64_t step = smaller(k + s * STEPS, part.depth - 1), later = smaller(step + L * STEPS, part.depth - 1);
        __builtin_prefetch(element_at(side->lines[part.start + later], element, part.first + i), 0, 2);
        block[s] = read_across(element, side->lines + part.start + step, part.depth - step, part.first + i, count);
      }
      transpose(block);
      for (int s = 0; s < count; ++s) *(vector*)(spare + (i + s) * stride + k / STEPS) = block[s];
    }
  }
}

static void find_rows(const tw_cpu_side* side, window part, const number** rows, number* spare) {
#define FIND_ROWS(E) \
  if (side->element == E) find_rows_of(E, side, part, rows, spare);
  EACH_ELEMENT(FIND_ROWS)
}

// Up to ROWS rows, and the panels that they are multiplied by.
typedef struct {
  const number* const* rows;
  int64_t count, segments, between_segments;
  const number* panels;
  int64_t panel_count, between_panels, between_lanes, lanes;
  number* result;
  int64_t stride;
  bool accumulates;
  // Cache lines that are needed next, up to a NULL. Fetching one every few steps keeps the queue of misses from filling.
  const char* const* wanted;
  bool is_hurried;  // whether it takes two at a time
} strip;

// Keeps the compiler from working out every address beforehand, which takes more registers than there are.
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))
// GCC would write a sum over a factor that is no longer needed, and then move it back.
#ifdef __FMA__
#define KEEP(x) __asm__ volatile("" : : "v"(x))
#else
#define KEEP(x) (void)(x)
#endif

INLINE void multiply_strip_of(const int height, const int width, const int unroll, strip* s) {
  // Rows past the last compute it again.
#define IS_THERE(i) ((width == VECTORS && i < height - 1) || i < count)
#define EACH_SUM(statement)                                                \
  {                                                                        \
    vector* row = (vector*)s->result;                                      \
    UNROLLED(i, height) {                                                  \
      if (i > 0 && IS_THERE(i)) row = (vector*)((number*)row + s->stride); \
      OPAQUE(row);                                                         \
      UNROLLED(j, width) statement;                                        \
    }                                                                      \
  }
  const int64_t count = s->count, lanes = s->lanes, between_lanes = s->between_lanes;
  const char* const* wanted = s->wanted;
  for (; s->panel_count > 0; --s->panel_count, s->panels += s->between_panels, s->result += PANEL) {
    vector sums[ROWS][VECTORS];
    if (s->accumulates) EACH_SUM(sums[i][j] = row[j]) else UNROLLED(i, height) UNROLLED(j, width) sums[i][j] = splat(0);
    const number* panel = s->panels;
    const number* const* starts = s->rows;
    int64_t segments = s->segments;
    do {
      const number* rows[ROWS];
      UNROLLED(i, height) rows[i] = starts[IS_THERE(i) ? i : count - 1];
      if (unroll == 1) __builtin_prefetch(starts + 2 * ROWS);
      int64_t k = 0;
      do {
        if (*wanted) {
          __builtin_prefetch(*wanted++, 0, 2);
          if (unroll > 1 && s->is_hurried) __builtin_prefetch(*wanted++, 0, 2);
        }
        UNROLLED(u, unroll) {
          vector right[VECTORS];
          UNROLLED(j, width) right[j] = ((const vector*)panel)[j];
          UNROLLED(i, height) {
            const vector left = splat(rows[i][k + u]);
            UNROLLED(j, width) sums[i][j] = multiply_add(sums[i][j], left, right[j]);
            if (width > 1) KEEP(left);
          }
          UNROLLED(j, width) KEEP(right[j]);
          panel += between_lanes;
        }
      } while ((k += unroll) < lanes);
      starts += s->between_segments;
    } while (--segments);
    EACH_SUM(row[j] = sums[i][j])
  }
  s->wanted = wanted;
}

// With one loop in each function, the compiler keeps every sum in a register of its own.
#define DEFINE_STRIP(name, height, width)                                                                          \
  static __attribute__((noinline)) void name##_unrolled(strip* s) { multiply_strip_of(height, width, UNROLL, s); } \
  static __attribute__((noinline)) void name##_stepwise(strip* s) { multiply_strip_of(height, width, 1, s); }      \
  static void name(strip* s) { (s->lanes % UNROLL ? name##_stepwise : name##_unrolled)(s); }
DEFINE_STRIP(multiply_two_rows, 2, VECTORS)
DEFINE_STRIP(multiply_four_rows, 4, VECTORS)
DEFINE_STRIP(multiply_six_rows, ROWS, VECTORS)
DEFINE_STRIP(multiply_half_panel, ROWS, VECTORS / 2)
DEFINE_STRIP(multiply_one_vector, ROWS, 1)

static void multiply_strip(strip* s, int64_t columns) {
  const int64_t vectors = pieces(columns, L);
  s->panel_count = vectors / VECTORS;
  (s->count > 4 ? multiply_six_rows : s->count > 2 ? multiply_four_rows : multiply_two_rows)(s);
  for (int left = vectors % VECTORS; left > 0;) {
    const int width = left >= VECTORS / 2 ? VECTORS / 2 : 1;
    s->panel_count = 1;
    (width == VECTORS / 2 ? multiply_half_panel : multiply_one_vector)(s);
    s->panels += width * L - s->between_panels, s->result += width * L - PANEL, left -= width;
  }
}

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

// The cache lines that one strip fetches.
enum { MOST_WANTED = 1024 };
typedef struct {
  const char* lines[MOST_WANTED + POINTERS + 2];
  int64_t count, most;
} wish_list;

INLINE void want(wish_list* list, const void* start, int64_t bytes) {
  const int64_t stop = smaller(list->count + pieces(bytes + (uintptr_t)start % CACHE_LINE, CACHE_LINE), list->most);
  pointers lines = POINTER_LANES * CACHE_LINE + (uintptr_t)start;
  for (int64_t i = list->count; i < stop; i += POINTERS, lines += POINTERS * CACHE_LINE) *(pointers*)(list->lines + i) = lines;
  list->count = stop;
}

// What the strip of rows from `first` on will read and write.
INLINE void want_strip(wish_list* list, const tw_cpu_dot* dot, window part, int64_t first) {
  const tw_cpu_side left = segment_of(dot->left, dot->segments - 1, dot->rows, dot->depth);
  for (int64_t row = first; row < smaller(first + ROWS, dot->rows); ++row) {
    if (left.along_depth)
      want(list, element_at(left.lines[row], left.element, part.start), part.depth * bytes_of(left.element));
    want(list, (number*)dot->result + row * dot->stride + part.first, part.count * sizeof(number));
  }
}

// The lines of the right side's next window, from `*done` on, up to `stop` and as far as the list has room.
INLINE void want_right(wish_list* list, const tw_cpu_dot* dot, window next, int64_t* done, int64_t stop) {
  const tw_cpu_side* side = &dot->right;
  const int64_t bytes = (side->along_depth ? next.depth : next.count) * bytes_of(side->element);
  for (; *done < stop && list->count < list->most; ++*done) {
    const void* line = side->lines[*done + (side->along_depth ? next.first : next.start)];
    want(list, element_at(line, side->element, side->along_depth ? next.start : next.first), bytes);
  }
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
             .between_panels = in_place ? PANEL : PANEL * lanes * dot->segments, .between_lanes = in_place ? in_place : PANEL,
             .lanes = lanes, .stride = dot->stride, .accumulates = dot->accumulates || part.start > 0};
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
  return dot->rows <= (streams ? MOST_STREAMING_ROWS : MOST_THIN_ROWS);
}

#include "tw_cpu_dot_joining.h"
#ifndef TW_DOT_pairs
#include "tw_cpu_dot_thin.h"
#endif

void THIS_DOT(const tw_cpu_dot* dot) {
  const int64_t few_columns = dot->left.along_depth ? MOST_THIN_ROWS : 0;
  const bool is_thin = has_few_rows(dot) || dot->columns <= few_columns || dot->depth == 0;
  if (dot->segments > 1 && (is_thin || !dot->left.along_depth)) return multiply_each_segment(dot);
#if !defined(TW_DOT_pairs)
  if (is_thin) return multiply_thin(dot);
#elif defined(TW_EMULATE_BF16_DOT)
  if (is_thin) return DOT(f32)(dot);
#else
  if (is_thin || !tw_cpu_has_bf16_dot) return DOT(f32)(dot);
#endif
  tw_cpu_dot joined;
  multiply_wide(join_segments(dot, &joined) ? &joined : dot);
}
