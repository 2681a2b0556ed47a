// Lines of an array. One that is contiguous and in range is used where it lies, and any other is copied.
#ifndef TW_CPU_LINES_H
#define TW_CPU_LINES_H

#include "tw_cpu_vector.h"

typedef const void* address;

#define tw_cpu_gather JOIN(tw_cpu_gather, TW_ISA)
#define tw_cpu_scatter JOIN(tw_cpu_scatter, TW_ISA)
#define tw_cpu_read_lines JOIN(tw_cpu_read_lines, TW_ISA)

// `count` elements of an array: at indices first, first + step, ... of an extent whose stride is `stride`.
typedef struct {
  char* data;
  int64_t offset;  // of the other indices, in elements
  bool inside;     // whether those are in range
  int64_t first, step, extent, stride, count;
  int bytes;
  int repeats;  // if not 0, the step is 1 and each index is divided by this
} tw_cpu_line;

#define LINE(T, ...) ((tw_cpu_line){__VA_ARGS__, .bytes = sizeof(T)})

INLINE bool is_contiguous(tw_cpu_line line) {
  return line.inside && line.step == 1 && line.stride == 1 && !line.repeats &&
         line.first >= 0 && line.first <= line.extent - line.count;
}

// Copy between a line and contiguous memory. Out of range, reads give the bits of `fill` and writes are dropped.
void tw_cpu_gather(const tw_cpu_line* line, void* to, uint64_t fill);
void tw_cpu_scatter(const tw_cpu_line* line, const void* from);

// Sets lines[i] to where the line `along` can be read at place i of `across`: in place, or else in `spare`.
void tw_cpu_read_lines(const void** lines, const tw_cpu_line* along, const tw_cpu_line* across, void* spare, uint64_t fill);

// Where a line's elements are to be read: in place, or else gathered into `spare`.
INLINE void* read_line(tw_cpu_line line, void* spare, u64 fill) {
  if (LIKELY(is_contiguous(line))) return line.data + (line.offset + line.first) * line.bytes;
  const tw_cpu_line escaping = line;
  tw_cpu_gather(&escaping, spare, fill);
  return spare;
}

// Where they are to be written, for `finish_line` to scatter if that is `spare`.
INLINE void* start_line(tw_cpu_line line, void* spare) {
  return LIKELY(is_contiguous(line)) ? line.data + (line.offset + line.first) * line.bytes : spare;
}

INLINE void finish_line(tw_cpu_line line, const void* spare) {
  if (LIKELY(is_contiguous(line))) return;
  const tw_cpu_line escaping = line;
  tw_cpu_scatter(&escaping, spare);
}

// Sets to[k * pitch + j] to element k of lines[j].
typedef struct {
  void* to;
  i64 pitch;
  const address* lines;
  i64 count, length;
  int bytes;
  bool bypasses_cache;
} tw_cpu_transposition;

#define TRANSPOSE JOIN(tw_cpu_transpose, TW_ISA)
void TRANSPOSE(const tw_cpu_transposition* transposition);

// Writes a contiguous line past the cache.
#define STREAM_LINE JOIN(tw_cpu_stream_line, TW_ISA)
void STREAM_LINE(const tw_cpu_line* line, const void* from);

#endif
