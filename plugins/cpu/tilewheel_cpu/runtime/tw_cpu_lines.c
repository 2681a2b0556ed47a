// Built once for each instruction set. Moves the lines that a kernel cannot use where they lie.
#include <string.h>

#include "tw_cpu_lines.h"

// The places begin..end of a line that are in range. They are one run, since its indices only rise or only fall.
typedef struct {
  int64_t begin, end;
  char* data;     // the element at `begin`
  int64_t pitch;  // in bytes
} run;

INLINE int64_t quotient(int64_t index, int by) { return by & (by - 1) ? index / by : index >> __builtin_ctz(by); }

INLINE bool is_inside(const tw_cpu_line* line, int64_t place) {
  int64_t index;
  return !__builtin_mul_overflow(place, line->step, &index) && !__builtin_add_overflow(index, line->first, &index) &&
         (uint64_t)index < (uint64_t)(line->repeats ? line->extent * line->repeats : line->extent);
}

INLINE run inside_of(const tw_cpu_line* line) {
  run r = {0, line->inside ? line->count : 0, line->data, line->step * line->stride * line->bytes};
  if (is_dense(*line)) r.begin = clipped(*line).begin, r.end = clipped(*line).end;
  while (r.begin < r.end && !is_inside(line, r.begin)) ++r.begin;
  while (r.begin < r.end && !is_inside(line, r.end - 1)) --r.end;
  if (r.begin < r.end) {
    const int64_t index = line->first + r.begin * line->step;
    r.data += (line->offset + (line->repeats ? quotient(index, line->repeats) : index) * line->stride) * line->bytes;
  }
  return r;
}

#define LANE_OF_HALF(lane, half) half * W / 2 + lane / 2

// Only the even lanes are written: the others may be another thread's.
#if TW_AVX512
#define STORE_EVEN(bits, at, x) MASKED_STORE(bits, x, at, (uint16_t)0x5555)
#define STORE_PAIRS(T, bits, to, x)                        \
  do {                                                     \
    v##T low = SHUFFLE(x, x, EACH_LANE(LANE_OF_HALF, 0));  \
    v##T high = SHUFFLE(x, x, EACH_LANE(LANE_OF_HALF, 1)); \
    STORE_EVEN(bits, to, low);                             \
    STORE_EVEN(bits, to + W, high);                        \
  } while (0)
#else
#define STORE_PAIRS STORE_EACH
#endif
#define STORE_EACH(T, bits, to, x) UNROLLED(lane, W) (to)[2 * lane] = x[lane]

// One field of short records, such as a colour of pixels. The compiler finds the shuffles.
#ifdef __clang__
#define VECTORISED
#else
#define VECTORISED __attribute__((optimize("tree-vectorize", "vect-cost-model=dynamic")))
#endif

// Pitches are in elements here. Reversals and pairs move a vector at a time.
#define DEFINE_COPY(T, bits, store_pairs)                                                                      \
  VECTORISED static void take_fields_##T(T* restrict to, const T* restrict from, int pitch, int64_t count) {   \
    if (pitch == 3) for (int64_t i = 0; i < count; ++i) to[i] = from[3 * i];                                   \
    else for (int64_t i = 0; i < count; ++i) to[i] = from[4 * i];                                              \
  }                                                                                                            \
                                                                                                               \
  static void copy_##T(T* to, int64_t to_pitch, const T* from, int64_t from_pitch, int64_t count) {            \
    int64_t i = 0;                                                                                             \
    for (; bits < 64 && from_pitch * to_pitch == -1 && i + W <= count; i += W) {                               \
      const v##T x = load_##T(from_pitch < 0 ? from - i - W + 1 : from + i, W);                                \
      store_##T(from_pitch < 0 ? to + i : to - i - W + 1, SHUFFLE(x, x, EACH_LANE(LANE_REVERSED, )), W);       \
    }                                                                                                          \
    for (; bits < 64 && from_pitch == 2 && i + W <= count; i += W) {                                           \
      const v##T low = load_##T(from + 2 * i, W), high = load_##T(from + 2 * i + W - 1, W);                    \
      store_##T(to + i, SHUFFLE(low, high, EACH_LANE(LANE_EVEN, )), W);                                        \
    }                                                                                                          \
    for (; bits < 64 && to_pitch == 2 && i + W <= count; i += W) {                                             \
      const v##T x = load_##T(from + i, W);                                                                    \
      store_pairs(T, bits, to + 2 * i, x);                                                                     \
    }                                                                                                          \
    if (from_pitch == 3) return take_fields_##T(to, from, 3, count);                                           \
    if (from_pitch == 4) return take_fields_##T(to, from, 4, count);                                           \
    for (; from_pitch == 0 && to_pitch == 1 && i + W <= count; i += W) store_##T(to + i, splat_##T(*from), W); \
    _Pragma("GCC unroll 4") for (; i < count; ++i) to[i * to_pitch] = from[i * from_pitch];                    \
  }                                                                                                            \
                                                                                                               \
  /* Writes each element `times` times, but the first `skipped` times fewer. */                                \
  static void repeat_##T(T* to, const T* from, int64_t pitch, int64_t count, int times, int skipped) {         \
    T* const end = to + count;                                                                                 \
    for (; bits < 64 && times == 2 && pitch == 1 && !skipped && to + 2 * W <= end; to += 2 * W, from += W) {   \
      const v##T x = load_##T(from, W);                                                                        \
      store_##T(to, SHUFFLE(x, x, EACH_LANE(LANE_OF_HALF, 0)), W);                                             \
      store_##T(to + W, SHUFFLE(x, x, EACH_LANE(LANE_OF_HALF, 1)), W);                                         \
    }                                                                                                          \
    for (; to < end; from += pitch, skipped = 0) {                                                             \
      T* const stop = times - skipped < end - to ? to + (times - skipped) : end;                               \
      const v##T x = splat_##T(*from);                                                                         \
      /* What is written past `stop` is written again. */                                                      \
      for (; to < stop && end - to >= W; to += W) store_##T(to, x, W);                                         \
      for (; to < stop; ++to) *to = x[0];                                                                      \
      to = stop;                                                                                               \
    }                                                                                                          \
  }

DEFINE_COPY(u8, 8, STORE_PAIRS)
DEFINE_COPY(u16, 16, STORE_PAIRS)
DEFINE_COPY(u32, 32, STORE_PAIRS)
DEFINE_COPY(u64, 64, STORE_EACH)

#define BY_SIZE(bytes, function, to, ...)                 \
  (bytes == 4   ? function##_u32((u32*)(to), __VA_ARGS__) \
   : bytes == 2 ? function##_u16((u16*)(to), __VA_ARGS__) \
   : bytes == 1 ? function##_u8((u8*)(to), __VA_ARGS__)   \
                : function##_u64((u64*)(to), __VA_ARGS__))

// One of the pitches is 1.
INLINE void copy(void* to, int64_t to_pitch, const void* from, int64_t from_pitch, int64_t count, int bytes) {
  if (count <= 0) return;
  if (to_pitch == from_pitch) memcpy(to, from, count * bytes);
  else BY_SIZE(bytes, copy, to, to_pitch, from, from_pitch, count);
}

INLINE void fill_with(char* to, uint64_t fill, int64_t count, int bytes) {
  const union { uint64_t u64; uint32_t u32; uint16_t u16; uint8_t u8; } narrow[] = {
      {.u8 = fill}, {.u16 = fill}, {.u32 = fill}, {.u64 = fill}};
  if (fill != 0) copy(to, 1, &narrow[__builtin_ctz(bytes)], 0, count, bytes);
  else if (count > 0) memset(to, 0, count * bytes);
}

void tw_cpu_gather(const tw_cpu_line* line, void* to, uint64_t fill) {
  const run r = inside_of(line);
  const int bytes = line->bytes;
  char* const start = (char*)to + r.begin * bytes;
  if (r.begin > 0) fill_with(to, fill, r.begin, bytes);
  if (r.end < line->count) fill_with((char*)to + r.end * bytes, fill, line->count - r.end, bytes);
  if (!line->repeats) return copy(start, 1, r.data, line->step * line->stride, r.end - r.begin, bytes);
  const int64_t index = line->first + r.begin, skipped = index - quotient(index, line->repeats) * line->repeats;
  BY_SIZE(bytes, repeat, start, (const void*)r.data, line->stride, r.end - r.begin, line->repeats, skipped);
}

void tw_cpu_scatter(const tw_cpu_line* line, const void* from) {
  const run r = inside_of(line);
  copy(r.data, line->step * line->stride, (const char*)from + r.begin * line->bytes, 1, r.end - r.begin, line->bytes);
}

void tw_cpu_gather_evens(const tw_cpu_line* line, void* spare, uint64_t fill) {
  char* const dense = (char*)spare + 2 * line->count * line->bytes;
  tw_cpu_gather(line, dense, fill);
  BY_SIZE(line->bytes, repeat, spare, (const void*)dense, 1, 2 * line->count, 2, 0);
}

void tw_cpu_scatter_pairs(const tw_cpu_line* even, const tw_cpu_line* odd, void* spare) {
  char* const dense = (char*)spare + 2 * even->count * even->bytes;
  for (int half = 0; half < 2; ++half) {
    copy(dense, 1, (char*)spare + half * even->bytes, 2, even->count, even->bytes);
    tw_cpu_scatter(half ? odd : even, dense);
  }
}

void tw_cpu_read_lines(const void** lines, const tw_cpu_line* along, const tw_cpu_line* across, void* spare, uint64_t fill) {
  const run r = inside_of(across);
  const int64_t line_bytes = along->count * along->bytes;
  if (r.end - r.begin < across->count) {
    char* const filled = (char*)spare + (r.begin > 0 ? 0 : r.end) * line_bytes;
    fill_with(filled, fill, along->count, along->bytes);
    for (int64_t i = 0; i < r.begin; ++i) lines[i] = filled;
    for (int64_t i = r.end; i < across->count; ++i) lines[i] = filled;
  }
  if (is_contiguous(*along)) {
    const uintptr_t first = (uintptr_t)r.data + along->first * along->bytes;
    pointers starts = POINTER_LANES * (uintptr_t)r.pitch + first;
    int64_t i = r.begin;
    for (; i + POINTERS <= r.end; i += POINTERS, starts += POINTERS * (uintptr_t)r.pitch) *(pointers*)(lines + i) = starts;
    for (; i < r.end; ++i) lines[i] = (const void*)(first + (i - r.begin) * r.pitch);
    return;
  }
  tw_cpu_line line = *along;
  line.offset = 0, line.data = r.data;
  const run cells = inside_of(&line);
  const bool is_crossed = r.pitch == line.bytes && r.begin < r.end && cells.end - cells.begin == line.count && !line.repeats;
  char* const to = (char*)spare + r.begin * line_bytes;
  if (is_crossed) TRANSPOSE_EVENLY(to, line.count, cells.data, cells.pitch, line.count, r.end - r.begin, line.bytes, false);
  for (int64_t i = r.begin; i < r.end; ++i, line.data += r.pitch) {
    lines[i] = (char*)spare + i * line_bytes;
    if (!is_crossed) tw_cpu_gather(&line, (char*)spare + i * line_bytes, fill);
  }
}
