// Part of tw_cpu_lines.h: lines of every other element, which are split and joined in registers.

// Every other lane of two vectors, the second of which starts one element early so that it ends with the line.
#define LANE_EVEN(lane, _) 2 * lane + (2 * lane >= W)
#define LANE_ZIPPED(lane, half) half * W / 2 + lane / 2 + lane % 2 * W

#define DEFINE_PAIRS(T, bits)                                                                           \
  INLINE v##T load_evens_##T(const T* at, i64 lanes) {                                                  \
    const v##T low = load_##T(at, 2 * lanes - 1);                                                       \
    const v##T high = 2 * lanes > W ? load_##T(at + W - 1, 2 * lanes - W) : low;                        \
    return SHUFFLE(low, high, EACH_LANE(LANE_EVEN, ));                                                  \
  }                                                                                                     \
  INLINE void store_pairs_##T(T* at, v##T even, v##T odd, i64 lanes) {                                  \
    store_##T(at, SHUFFLE(even, odd, EACH_LANE(LANE_ZIPPED, 0)), 2 * lanes);                            \
    if (2 * lanes > W) store_##T(at + W, SHUFFLE(even, odd, EACH_LANE(LANE_ZIPPED, 1)), 2 * lanes - W); \
  }

// The address of its first element, if it is in range and takes every other element of a run; else NULL.
INLINE char* start_of_evens(tw_cpu_line line) {
  const bool is_inside = line.inside && line.first >= 0 && line.first < line.extent - (line.count - 1) * line.step;
  return is_inside && line.step * line.stride == 2 ? line.data + (line.offset + line.first * line.stride) * line.bytes : NULL;
}

// As tw_cpu_gather and tw_cpu_scatter, for a spare of three times the line's length that holds pairs at its start.
#define tw_cpu_gather_evens JOIN(tw_cpu_gather_evens, TW_ISA)
#define tw_cpu_scatter_pairs JOIN(tw_cpu_scatter_pairs, TW_ISA)
void tw_cpu_gather_evens(const tw_cpu_line* line, void* spare, uint64_t fill);
void tw_cpu_scatter_pairs(const tw_cpu_line* even, const tw_cpu_line* odd, void* spare);

INLINE void* read_evens(tw_cpu_line line, void* spare, u64 fill) {
  char* const start = start_of_evens(line);
  if (LIKELY(start)) return start;
  const tw_cpu_line escaping = line;
  tw_cpu_gather_evens(&escaping, spare, fill);
  return spare;
}

INLINE void* start_pairs(tw_cpu_line even, tw_cpu_line odd, void* spare) {
  char* const start = start_of_evens(even);
  return LIKELY(start && start_of_evens(odd) == start + even.bytes) ? start : spare;
}

INLINE void finish_pairs(tw_cpu_line even, tw_cpu_line odd, const void* start, void* spare) {
  if (LIKELY(start != spare)) return;
  const tw_cpu_line escaping[] = {even, odd};
  tw_cpu_scatter_pairs(escaping, escaping + 1, spare);
}
