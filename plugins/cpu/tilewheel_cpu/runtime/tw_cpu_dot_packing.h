// Part of tw_cpu_dot.c: lays the sides out for the register block.

// Writes panels[column / PANEL][lane of depth][column % PANEL], from lines that cross the depth. A panel holds `lanes`.
INLINE void pack_across(tw_cpu_element element, const void** lines, window part, number* panels, int64_t lanes) {
  enum { AHEAD = 4 * STEPS };
  const int64_t whole = part.count / L * L;
  lines += part.start;
  for (int64_t k = 0; k < part.depth; k += STEPS, panels += PANEL) {
    const char* later[STEPS];
    UNROLLED(s, STEPS) later[s] = element_at(lines[smaller(k + AHEAD + s, part.depth - 1)], element, part.first);
    int64_t j = 0;
    for (; j < whole; j += L) {
      UNROLLED(s, STEPS) __builtin_prefetch(element_at(later[s], element, j));
      *(vector*)(panels + (j & -PANEL) * lanes + (j & (PANEL - 1))) =
          as_packed(element, read_across(element, lines + k, part.depth - k, part.first + j, L));
    }
    if (j < part.count)
      *(vector*)(panels + (j & -PANEL) * lanes + (j & (PANEL - 1))) =
          as_packed(element, read_across(element, lines + k, part.depth - k, part.first + j, part.count - j));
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
      UNROLLED(i, L) *(vector*)(to + i * PANEL) = as_packed(element, block[i]);
    }
    if (k < part.depth) {
      vector rest[L];
      for (int i = 0; i < L; ++i) rest[i] = read_lanes(element, from[i], k, part.depth - k);
      transpose(rest);
      for (int i = 0; i < pieces(part.depth - k, STEPS); ++i) *(vector*)(to + i * PANEL) = as_packed(element, rest[i]);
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
