// Part of tw_cpu_dot.c: the register block, which multiplies a strip of rows by panels.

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
#if STEPS == 4
  number biases[ROWS];
#endif
} strip;

#if STEPS == 4
static void find_biases(strip* s) {
  for (int i = 0; i < ROWS; ++i) {
    s->biases[i] = i < s->count ? 0 : s->biases[i - 1];
    for (int64_t segment = 0; i < s->count && segment < s->segments; ++segment)
      s->biases[i] += bias_of(s->rows[segment * s->between_segments + i], s->lanes);
  }
}
#endif

// Keeps the compiler from working out every address beforehand, which takes more registers than there are.
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))
// GCC would write a sum over a factor that is no longer needed, and then move it back.
#ifdef __FMA__
#define KEEP(x) __asm__ volatile("" : : "v"(x))
#elif TW_NEON
#define KEEP(x) __asm__ volatile("" : : "w"(x))
#else
#define KEEP(x) (void)(x)
#endif

#ifdef MULTIPLIES_BY_LANE
// Takes L steps. Of Arm's 32 registers, 24 hold sums, six hold L steps of a row each, and two pass the panel through.
INLINE const number* take_steps_by_lane(const int height, const int width, vector sums[ROWS][VECTORS],
                                        const number* const* rows, int64_t k, const number* panel, int64_t between_lanes) {
  vector left[ROWS];
  UNROLLED(i, height) left[i] = load_in_order(rows[i] + k);
  UNROLLED(lane, L) {
    UNROLLED(j, width) {
      const vector right = load_in_order(panel + j * L);
      UNROLLED(i, height) sums[i][j] = multiply_add_lane(sums[i][j], left[i], lane, right);
      KEEP(right);
    }
    panel += between_lanes;
  }
  UNROLLED(i, height) KEEP(left[i]);
  return panel;
}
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
    UNROLLED(i, height) UNROLLED(j, width) sums[i][j] = splat(0);
#if STEPS == 4
    UNROLLED(i, height) UNROLLED(j, width) sums[i][j] -= splat(s->biases[i]);
#endif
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
#ifdef MULTIPLIES_BY_LANE
        if (unroll > 1) {
          UNROLLED(u, unroll / L) panel = take_steps_by_lane(height, width, sums, rows, k + u * L, panel, between_lanes);
          continue;
        }
#endif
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
    // All rows are read before any is written, since the last may come again.
    if (s->accumulates) EACH_SUM(sums[i][j] += row[j])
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
