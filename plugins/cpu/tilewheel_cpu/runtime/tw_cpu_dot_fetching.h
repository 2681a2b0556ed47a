// Part of tw_cpu_dot.c: lists what a strip should fetch for the strips after it.

// The cache lines that one strip fetches.
enum { MOST_WANTED = 1024 };
typedef struct {
  const char* lines[MOST_WANTED + POINTERS + 2];
  int64_t count, most;
} wish_list;

INLINE void want(wish_list* list, const void* start, int64_t bytes) {
  const int64_t stop = smaller(list->count + pieces(bytes + (uintptr_t)start % CACHE_LINE, CACHE_LINE), list->most);
  pointers lines = POINTER_LANES * CACHE_LINE + (uintptr_t)start;
  for (int64_t i = list->count; i < stop; i += POINTERS, lines += POINTERS * CACHE_LINE)
    *(pointers*)(list->lines + i) = lines;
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
