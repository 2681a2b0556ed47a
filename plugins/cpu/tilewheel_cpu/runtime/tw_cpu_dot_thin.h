// Part of tw_cpu_dot.c: dots of a few rows or columns, whose time goes into reading the other side.

typedef struct {
  const number* rows[MOST_STREAMING_ROWS];
  number* results[MOST_STREAMING_ROWS];
  const void** lines;
  int64_t count, columns, start, depth;
  int64_t between_results;  // of one row; 1 unless the lines run along the depth
} thin_rows;

// The right side's lines run along the depth: each result is a sum over lanes, four columns at a time.
// Later groups of rows find those lines in the cache, and share the fetching of the next ones.
INLINE void stream_along(tw_cpu_element element, const int height, const thin_rows* t) {
  enum { GROUP = 4 };
  const int64_t last = t->columns - 1, depth = t->depth;
  // The four come from different quarters: memory serves several streams faster than one. The hardware prefetcher
  // stops at each page's end, so each stream also fetches its own later lines.
  const int64_t quarter = pieces(t->columns, GROUP), ahead = 1 + 1024 / (1 + depth * bytes_of(element));
  const int per_line = CACHE_LINE / bytes_of(element);
  const int passes = pieces(t->count, height);
  for (int64_t j = 0, pass = 0; j < quarter; pass = pass + 1 < passes ? pass + 1 : 0, j += pass == 0) {
    const int first = pass * height;
    const char *from[GROUP], *later[GROUP];
    vector sums[THIN_ROWS][GROUP];
    UNROLLED(c, GROUP) {
      from[c] = element_at(t->lines[smaller(j + c * quarter, last)], element, t->start);
      const int64_t fetched = j + c * quarter + (c * passes / GROUP == pass ? ahead : 0);
      later[c] = element_at(t->lines[smaller(fetched, last)], element, t->start);
      UNROLLED(i, height) sums[i][c] = splat(0);
    }
#define ADD_PRODUCTS(k, count)                                                                  \
  UNROLLED(c, GROUP) {                                                                          \
    const vector right = read_lanes(element, from[c], k, count);                                \
    UNROLLED(i, height) sums[i][c] += read_lanes(NATIVE, t->rows[first + i], k, count) * right; \
  }
    int64_t k = 0;
    for (; k + per_line <= depth; k += per_line) {
      UNROLLED(c, GROUP) __builtin_prefetch(element_at(later[c], element, k));
      _Pragma("GCC unroll 2") for (int part = 0; part < per_line; part += L) ADD_PRODUCTS(k + part, L)
    }
    for (; k < depth; k += L) ADD_PRODUCTS(k, depth - k)
    UNROLLED(i, height) if (first + i < t->count) {
      number totals[GROUP];
      sum_four(sums[i], totals);
      UNROLLED(c, GROUP) if (j + c * quarter <= last) t->results[first + i][(j + c * quarter) * t->between_results] += totals[c];
    }
  }
}

// The right side's lines cross the depth: a few of them at a time are scaled and added to the results.
INLINE void add_lines(tw_cpu_element element, const int height, const int group, const thin_rows* t, int first, int64_t k) {
  enum { MOST = 8 };
  const void *from[MOST], *later[MOST];
  vector scales[THIN_ROWS][MOST];
  number* results[THIN_ROWS];
  const int64_t columns = t->columns, row_bytes = columns * bytes_of(element);
  UNROLLED(s, group) {
    from[s] = t->lines[t->start + k + s];
    later[s] = t->lines[t->start + smaller(k + s + (row_bytes < 1024 ? 4 : 1) * group, t->depth - 1)];
    UNROLLED(i, height) scales[i][s] = splat(t->rows[first + i][k + s]);
  }
  UNROLLED(i, height) results[i] = t->results[first + i];
#define ADD_SCALED(j, count)                                       \
  {                                                                \
    vector sums[THIN_ROWS];                                        \
    UNROLLED(i, height) sums[i] = *(vector*)(results[i] + j);      \
    UNROLLED(s, group) {                                           \
      __builtin_prefetch(element_at(later[s], element, j));        \
      const vector right = read_lanes(element, from[s], j, count); \
      UNROLLED(i, height) sums[i] += scales[i][s] * right;         \
    }                                                              \
    UNROLLED(i, height) *(vector*)(results[i] + j) = sums[i];      \
  }
  int64_t j = 0;
  for (; j + L <= columns; j += L) ADD_SCALED(j, L)
  if (j < columns) ADD_SCALED(j, columns - j)
}

INLINE void stream_across(tw_cpu_element element, const int height, const thin_rows* t, int first) {
  enum { GROUP = 4 };
  int64_t k = 0;
  for (; k + GROUP <= t->depth; k += GROUP) add_lines(element, height, GROUP, t, first, k);
  for (; k < t->depth; ++k) add_lines(element, height, 1, t, first, k);
}

INLINE void stream(tw_cpu_element element, bool along_depth, const thin_rows* t) {
  if (along_depth) return t->count == 1 ? stream_along(element, 1, t) : stream_along(element, THIN_ROWS, t);
  for (int first = 0; first < t->count; first += THIN_ROWS)
    first + 1 == t->count ? stream_across(element, 1, t, first) : stream_across(element, THIN_ROWS, t, first);
}

static void multiply_thin(const tw_cpu_dot* dot) {
  for (int64_t i = 0; i < dot->rows && !dot->accumulates; ++i)
    __builtin_memset((number*)dot->result + i * dot->stride, 0, pieces(dot->columns, W) * W * sizeof(number));
  if (dot->rows == 0 || dot->columns == 0) return;
  // A few columns are the few rows of the transposed product.
  tw_cpu_dot transposed = *dot;
  transposed.stride = 1, transposed.rows = dot->columns, transposed.columns = dot->rows;
  transposed.left = dot->right, transposed.right = dot->left;
  thin_rows t;
  t.between_results = has_few_rows(dot) ? 1 : dot->stride;
  if (!has_few_rows(dot)) dot = &transposed;
  t.lines = dot->right.lines, t.count = dot->rows, t.columns = dot->columns;
  for (t.start = 0; t.start < dot->depth; t.start += THIN_DEPTH) {
    t.depth = smaller(THIN_DEPTH, dot->depth - t.start);
    find_rows(&dot->left, (window){0, dot->rows, t.start, t.depth}, t.rows, (number*)dot->work);
    // Rows past the last repeat it.
    for (int i = 0; i < pieces(dot->rows, THIN_ROWS) * THIN_ROWS; ++i) {
      t.rows[i] = t.rows[smaller(i, dot->rows - 1)];
      t.results[i] = (number*)dot->result + smaller(i, dot->rows - 1) * dot->stride;
    }
#define STREAM(E) \
  if (dot->right.element == E) stream(E, dot->right.along_depth, &t);
    EACH_ELEMENT(STREAM)
  }
}
