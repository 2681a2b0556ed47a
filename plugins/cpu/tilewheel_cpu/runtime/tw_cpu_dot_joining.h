// Part of tw_cpu_dot.c: joins shallow segments that follow each other in memory, as the pixels under a filter's row do.

enum { SHALLOW = 32, JOINING_BYTES = 128 << 10 };

// How many segments at a time lie end to end in most rows, going by a few of them.
static int64_t find_run(const tw_cpu_dot* dot, int64_t bytes) {
  int64_t longest = 1;
  for (int sample = 1; sample < 7; ++sample) {
    const void* const* lines = dot->left.lines + dot->rows * sample / 7 + sample % 3;
    int64_t run = 1;
    while (run < dot->segments && (intptr_t)lines[run * dot->rows] - (intptr_t)lines[0] == run * bytes) ++run;
    if (run > longest && dot->segments % run == 0) longest = run;
  }
  return longest;
}

INLINE bool are_runs(const void* const* lines, int64_t rows, int64_t run, int64_t bytes) {
  pointers expected = *(const pointers*)lines, differences = {0};
  for (int64_t s = 1; s < run; ++s) differences |= *(const pointers*)(lines + s * rows) ^ (expected += (uintptr_t)bytes);
  uintptr_t any = 0;
  UNROLLED(i, POINTERS) any |= differences[i];
  return !any;
}

// Lists the joined lines at the end of the work area, and copies there those that break a run. False if it gains nothing.
static bool join_segments(const tw_cpu_dot* dot, tw_cpu_dot* joined) {
  if (dot->segments < 2 || dot->depth >= SHALLOW || dot->right.along_depth || dot->rows < 8 * ROWS) return false;
  const int64_t rows = dot->rows, bytes = dot->depth * bytes_of(dot->left.element), run = find_run(dot, bytes);
  char* const end = dot->work + TW_CPU_DOT_WORK;
  *joined = *dot;
  joined->segments /= run, joined->depth *= run, joined->left.lines = (const void**)(end - JOINING_BYTES);
  if (run == 1 || joined->segments * rows * sizeof(void*) > JOINING_BYTES / 2) return false;
  char* room = (char*)(joined->left.lines + joined->segments * rows);
  for (int64_t segment = 0; segment < joined->segments; ++segment) {
    const void **from = dot->left.lines + segment * run * rows, **to = joined->left.lines + segment * rows;
    for (int64_t first = 0; first < rows; first += POINTERS) {
      if (first + POINTERS <= rows && are_runs(from + first, rows, run, bytes)) {
        *(pointers*)(to + first) = *(const pointers*)(from + first);
        continue;
      }
      for (int64_t row = first; row < smaller(first + POINTERS, rows); ++row) {
        int64_t s = 1;
        while (s < run && (intptr_t)from[s * rows + row] - (intptr_t)from[row] == s * bytes) ++s;
        to[row] = s == run ? from[row] : room;
        if (s == run) continue;
        if (end - room < run * bytes) return false;
        for (s = 0; s < run; ++s, room += bytes) __builtin_memcpy(room, from[s * rows + row], bytes);
      }
    }
  }
  return true;
}
