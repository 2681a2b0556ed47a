// Part of tw_cpu_lines.h: a dense line that runs past the ends of its array is read where it lies too.

// The cells begin..end from `start` exist. The others are its margins.
typedef struct {
  uintptr_t start;
  i64 begin, end;
} tw_cpu_clipped;

INLINE tw_cpu_clipped clipped(tw_cpu_line line) {
  if (!line.inside || line.first <= -line.count || line.first >= line.extent) return (tw_cpu_clipped){(uintptr_t)line.data};
  const uintptr_t start = (uintptr_t)line.data + (uintptr_t)(line.offset + line.first) * line.bytes;
  const i64 room = line.extent - line.first;
  return (tw_cpu_clipped){start, line.first < 0 ? -line.first : 0, room < line.count ? room : line.count};
}

INLINE tw_cpu_clipped read_clipped(tw_cpu_line line, void* spare, u64 fill) {
  return LIKELY(is_dense(line)) ? clipped(line) : (tw_cpu_clipped){(uintptr_t)read_line(line, spare, fill), 0, line.count};
}

// The cells that both have.
INLINE tw_cpu_clipped overlap(tw_cpu_clipped x, tw_cpu_clipped y) {
  return (tw_cpu_clipped){0, x.begin > y.begin ? x.begin : y.begin, x.end < y.end ? x.end : y.end};
}

INLINE bool has_cells(tw_cpu_clipped line, i64 at, i64 count) {
  return LIKELY(at >= line.begin) && LIKELY(at + count <= line.end);
}

// The bytes first..last of a vector of up to 16, and zeros around them.
static __attribute__((noinline, unused)) two_words read_inner_words(const void* vector, i64 first, i64 last) {
  if (last - first == 16) return (two_words){READ_AT(u64, (const char*)vector), READ_AT(u64, (const char*)vector + 8)};
  const two_words x = read_words((const char*)vector + first, last - first);
  const int bits = first * 8 & 63;
  return first >= 8 ? (two_words){0, x[0] << bits} : (two_words){x[0] << bits, x[1] << bits | x[0] >> 1 >> (63 - bits)};
}

// These join the moves of PART_8 to PART_64, and use the variables of `load_margin`.
#if REGISTER_BYTES == 64
#define MASKED_PART_INNER(bits, x, cells, _) MASKED_LOAD(bits, x, cells, (uint16_t)lane_bits(inside))
#else
#define MASKED_PART_INNER(bits, x, cells, _) MASKED_LOAD(bits, x, cells, MASK_i##bits(inside))
#endif
#define COPIED_INNER(x, cells, _)                                                                                          \
  do {                                                                                                                     \
    const i64 first = line.begin > at ? line.begin - at : 0, last = line.end - at < W ? line.end - at : W;                 \
    if (first >= last) break;                                                                                              \
    if (sizeof x > 16) __builtin_memcpy((char*)&x + first * sizeof *cells, cells + first, (last - first) * sizeof *cells); \
    else x = BITCAST(read_inner_words(cells, first * sizeof *cells, last * sizeof *cells), two_words, __typeof__(x));      \
  } while (0)

// `is_whole` may be false for any vector, and has to be for one that reaches into a margin.
#define DEFINE_CLIPPED(T, bits)                                                                        \
  INLINE v##T load_margin_##T(tw_cpu_clipped line, i64 at, T fill) {                                   \
    const T* const cells = (const T*)(line.start + at * sizeof(T));                                    \
    const vi32 inside = (LANES + (i32)at >= (i32)line.begin) & (LANES + (i32)at < (i32)line.end);      \
    v##T x = {0};                                                                                      \
    PART_##bits(bits, x, cells, 0, INNER);                                                             \
    const u##bits fill_bits = BITCAST(fill, T, u##bits);                                               \
    return __builtin_constant_p(fill_bits) && !fill_bits ? x : where_v##T(inside, x, splat_##T(fill)); \
  }                                                                                                    \
  INLINE v##T load_clipped_##T(tw_cpu_clipped line, i64 at, bool is_whole, u##bits fill) {             \
    if (LIKELY(is_whole)) return load_##T((const T*)line.start + at, W);                               \
    return load_margin_##T(line, at, BITCAST(fill, u##bits, T));                                       \
  }
