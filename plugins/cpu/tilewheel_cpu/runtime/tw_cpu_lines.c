// Moves the lines that a kernel cannot use where they lie: strided ones, and those that leave their array.
#include <string.h>

#include "tw_cpu_launch.h"

// The places begin..end of a line that are in range. They are one run, since its indices only rise or only fall.
typedef struct {
  int64_t begin, end;
  char* data;     // the element at `begin`
  int64_t pitch;  // in bytes
} run;

static bool is_inside(const tw_cpu_line* line, int64_t place) {
  int64_t index;
  return !__builtin_mul_overflow(place, line->step, &index) && !__builtin_add_overflow(index, line->first, &index) &&
         (uint64_t)index < (uint64_t)line->extent;
}

static run inside_of(const tw_cpu_line* line) {
  run r = {0, line->inside ? line->count : 0, line->data, line->step * line->stride * line->bytes};
  while (r.begin < r.end && !is_inside(line, r.begin)) ++r.begin;
  while (r.begin < r.end && !is_inside(line, r.end - 1)) --r.end;
  if (r.begin < r.end) r.data += (line->offset + (line->first + r.begin * line->step) * line->stride) * line->bytes;
  return r;
}

static void copy(char* to, int64_t to_pitch, const char* from, int64_t from_pitch, int64_t count, int bytes) {
#define COPY_EACH(size) \
  for (int64_t i = 0; i < count; ++i) memcpy(to + i * to_pitch, from + i * from_pitch, size)
  if (count <= 0) return;
  if (to_pitch == bytes && from_pitch == bytes) memcpy(to, from, count * bytes);
  else if (bytes == 4) COPY_EACH(4);
  else if (bytes == 2) COPY_EACH(2);
  else if (bytes == 1) COPY_EACH(1);
  else COPY_EACH(8);
}

static void fill_with(char* to, uint64_t fill, int64_t count, int bytes) {
  const union { uint64_t u64; uint32_t u32; uint16_t u16; uint8_t u8; } narrow[] = {
      {.u8 = fill}, {.u16 = fill}, {.u32 = fill}, {.u64 = fill}};
  if (fill != 0) copy(to, bytes, (const char*)&narrow[__builtin_ctz(bytes)], 0, count, bytes);
  else if (count > 0) memset(to, 0, count * bytes);
}

void tw_cpu_gather(const tw_cpu_line* line, void* to, uint64_t fill) {
  const run r = inside_of(line);
  const int bytes = line->bytes;
  fill_with(to, fill, r.begin, bytes);
  copy((char*)to + r.begin * bytes, bytes, r.data, r.pitch, r.end - r.begin, bytes);
  fill_with((char*)to + r.end * bytes, fill, line->count - r.end, bytes);
}

void tw_cpu_scatter(const tw_cpu_line* line, const void* from) {
  const run r = inside_of(line);
  copy(r.data, r.pitch, (const char*)from + r.begin * line->bytes, line->bytes, r.end - r.begin, line->bytes);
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
    typedef uintptr_t pair __attribute__((vector_size(2 * sizeof(void*)), aligned(sizeof(void*))));
    const uintptr_t first = (uintptr_t)r.data + along->first * along->bytes;
    pair starts = {first, first + r.pitch};
    int64_t i = r.begin;
    for (; i + 2 <= r.end; i += 2, starts += 2 * r.pitch) *(pair*)(lines + i) = starts;
    if (i < r.end) lines[i] = (const void*)starts[0];
    return;
  }
  tw_cpu_line line = *along;
  line.offset = 0;
  for (int64_t i = r.begin; i < r.end; ++i) {
    line.data = r.data + (i - r.begin) * r.pitch;
    lines[i] = (char*)spare + i * line_bytes;
    tw_cpu_gather(&line, (char*)spare + i * line_bytes, fill);
  }
}
