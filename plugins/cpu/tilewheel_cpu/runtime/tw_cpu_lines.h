// Lines of an array. One that is contiguous and in range is used where it lies, and any other is copied.
#ifndef TW_CPU_LINES_H
#define TW_CPU_LINES_H

#include "tw_cpu_vector.h"

typedef const void* address;

#define LANE_REVERSED(lane, _) W - 1 - lane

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
  int64_t row, rows;  // unless `rows` is 0, it is one of that many lines that lie one element apart, all in range
  bool streams;       // whether it is written past the cache, from its spare
} tw_cpu_line;

#define LINE(T, ...) ((tw_cpu_line){__VA_ARGS__, .bytes = sizeof(T)})

INLINE bool is_dense(tw_cpu_line line) { return line.step == 1 && line.stride == 1 && !line.repeats; }
INLINE bool is_contiguous(tw_cpu_line line) {
  // Without branches between them, the tests that all the rows of a tile share leave the loop over those.
  return LIKELY(is_dense(line) & (line.first >= 0) & (line.first <= line.extent - line.count)) && LIKELY(line.inside);
}
INLINE void* first_cell(tw_cpu_line line) { return line.data + (line.offset + line.first) * line.bytes; }

// Copy between a line and contiguous memory. Out of range, reads give the bits of `fill` and writes are dropped.
void tw_cpu_gather(const tw_cpu_line* line, void* to, uint64_t fill);
void tw_cpu_scatter(const tw_cpu_line* line, const void* from);

// Sets lines[i] to where the line `along` can be read at place i of `across`: in place, or else in `spare`.
void tw_cpu_read_lines(const void** lines, const tw_cpu_line* along, const tw_cpu_line* across, void* spare, uint64_t fill);

// Lines that lie one element apart are copied a band at a time. An odd pitch spreads a band over the cache's sets.
enum { BAND_ROWS = 128, FEWEST_BAND_ROWS = 2, FEWEST_BAND_COLUMNS = 8 };
INLINE i64 band_pitch(i64 count) { return ((count + 15) & -16) | 16; }
INLINE bool is_banded(tw_cpu_line line) { return line.rows >= FEWEST_BAND_ROWS && line.count >= FEWEST_BAND_COLUMNS; }
INLINE void* place_in_spare(tw_cpu_line line, void* spare) {
  return is_banded(line) ? (char*)spare + (u64)line.row % BAND_ROWS * band_pitch(line.count) * line.bytes : spare;
}

// What follows for a line that is not used in place. Callers lay their code out for one that is.
#define tw_cpu_read_line JOIN(tw_cpu_read_line, TW_ISA)
#define tw_cpu_finish_line JOIN(tw_cpu_finish_line, TW_ISA)
__attribute__((cold)) void* tw_cpu_read_line(const tw_cpu_line* line, void* spare, u64 fill);
__attribute__((cold)) void tw_cpu_finish_line(const tw_cpu_line* line, const void* spare);

// Where a line's elements are to be read: in place, or else gathered into `spare`.
INLINE void* read_line(tw_cpu_line line, void* spare, u64 fill) {
  if (LIKELY(is_contiguous(line))) return first_cell(line);
  const tw_cpu_line escaping = line;
  return tw_cpu_read_line(&escaping, spare, fill);
}

// Where they are to be written, for `finish_line` to scatter if that is in `spare`.
INLINE void* start_line(tw_cpu_line line, void* spare) {
  return LIKELY(is_contiguous(line) && !line.streams) ? first_cell(line) : place_in_spare(line, spare);
}

INLINE void finish_line(tw_cpu_line line, const void* spare) {
  if (LIKELY(is_contiguous(line) && !line.streams)) return;
  const tw_cpu_line escaping = line;
  tw_cpu_finish_line(&escaping, spare);
}

#include "tw_cpu_margins.h"
#include "tw_cpu_pairs.h"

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
// The same for lines that start `distance` bytes apart.
#define TRANSPOSE_EVENLY JOIN(tw_cpu_transpose_evenly, TW_ISA)
void TRANSPOSE_EVENLY(char* to, i64 pitch, const char* from, i64 distance, i64 count, i64 length, int bytes, bool bypasses_cache);

// Where a loop steps along rows that a strip crosses, a block of their columns is kept transposed in `cells`.
// Otherwise each step would touch a cache line for each row, and rows a power of two apart would evict each other.
enum { BLOCK_COLUMNS = 32 };
typedef struct {
  char *rows, *cells;  // `rows` is NULL if the strides or the bounds do not allow it
  i64 pitch, count, width, extent;
  int bytes;
  bool is_read;
  i64 first, columns;
  u32 written;             // a bit for each column
  const char* next_strip;  // the share of it that these columns fetch
} tw_cpu_block;

// Writes back what was written, and takes the block that has `column`, if that is in range.
#define MOVE_BLOCK JOIN(tw_cpu_move_block, TW_ISA)
bool MOVE_BLOCK(tw_cpu_block* block, i64 column);

#endif
