// Built once for each instruction set: accesses whose lines cross the vector axis, and the stores beside them.
#include "tw_cpu_kernel.h"

typedef vi32 vector;
#define L W
#define EACH_OF_L EACH_LANE
#include "tw_cpu_blocks.h"

enum { CACHE_LINE = 64, LINES_AHEAD = 32 };

// Narrow elements take a lane each.
INLINE vector read_elements(int bytes, const char* at, i64 count) {
  if (bytes == 1) return widen_vu8(load_u8((const u8*)at, count));
  return bytes == 2 ? widen_vu16(load_u16((const u16*)at, count)) : load_i32((const i32*)at, count);
}

INLINE void write_elements(int bytes, char* at, vector x, i64 count) {
  if (bytes == 1) store_u8((u8*)at, narrow_u8(x), count);
  else if (bytes == 2) store_u16((u16*)at, narrow_u16(x), count);
  else store_i32((i32*)at, x, count);
}

INLINE vector load_bytes(const char* from) {
  vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store_bytes(char* to, vector x) { __builtin_memcpy(to, &x, sizeof x); }

// Writes a cache line past the cache.
INLINE void stream(char* to, const char* from) {
  UNROLLED(i, CACHE_LINE / (int)sizeof(vector)) {
    const vector x = load_bytes(from + i * sizeof(vector));
    STREAM_REGISTER(to + i * sizeof(vector), x);
  }
}

// Sets block[i][j] to element k + i of from[j], for `length` values of i and a cache line of j.
// Meanwhile it fetches what lies `ahead` bytes further on.
INLINE void transpose_block(const int bytes, char block[W][CACHE_LINE], const char* const* from, i64 k, i64 length,
                            i64 ahead) {
  const int unit = bytes == 8 ? 2 : 1, side = W / unit;
  for (int j = 0; j < CACHE_LINE / bytes; j += side)
    UNROLLED(half, unit) if (half * side < length) {
      const i64 at = (k + half * side) * bytes, cells = minimum_i64(W, (length - half * side) * unit);
      vector rows[W];
      UNROLLED(i, side) {
        if (half == 0) PREFETCH(from[j + i], at + ahead);
        rows[i * unit] = read_elements(bytes / unit, from[j + i] + at, cells);
      }
      transpose_units(rows, unit);
      UNROLLED(i, side) write_elements(bytes / unit, block[half * side + i] + j * bytes, rows[i * unit], W);
    }
}

INLINE void transpose_lines(const int bytes, const tw_cpu_transposition* t) {
  const i64 pitch = t->pitch * bytes, length = t->length, per_line = CACHE_LINE / bytes;
  const bool streams = t->bypasses_cache && pitch % CACHE_LINE == 0 && (uintptr_t)t->to % bytes == 0;
  for (i64 j = 0, count; j < t->count; j += count) {
    char* const to = (char*)t->to + j * bytes;
    count = minimum_i64(t->count - j, per_line - (streams ? (uintptr_t)to % CACHE_LINE / bytes : 0));
    const char* from[CACHE_LINE];
    for (int i = 0; i < per_line; ++i) from[i] = t->lines[j + minimum_i64(i, count - 1)];
    // Short lines end before fetching along them pays, so the next lines are fetched.
    const bool is_short = length * bytes <= 8 * CACHE_LINE && j + per_line < t->count;
    const i64 ahead = is_short ? (uintptr_t)t->lines[j + per_line] - (uintptr_t)from[0] : 2 * CACHE_LINE;
    i64 k = 0;
    for (; count == per_line && k + W <= length; k += W) {
      _Alignas(CACHE_LINE) char block[W][CACHE_LINE];
      transpose_block(bytes, block, from, k, W, ahead);
      char* const rows = to + k * pitch;
      if (streams) {
        UNROLLED(i, W) stream(rows + i * pitch, block[i]);
        continue;
      }
      UNROLLED(i, W) {
        PREFETCH(rows, i * pitch + 2 * CACHE_LINE);
        UNROLLED(j, CACHE_LINE / 4 / W)
          store_bytes(rows + i * pitch + j * sizeof(vector), load_bytes(block[i] + j * sizeof(vector)));
      }
    }
    for (; k < length; k += W) {
      _Alignas(CACHE_LINE) char rest[W][CACHE_LINE];
      const i64 rows = minimum_i64(W, length - k);
      transpose_block(bytes, rest, from, k, rows, ahead);
      for (int i = 0; i < rows; ++i) __builtin_memcpy(to + (k + i) * pitch, rest[i], count * bytes);
    }
  }
}

void tw_cpu_sum_rows(f32* totals, const vf32* rows, i64 count) {
  for (i64 first = 0; first < count; first += W) {
    vf32 square[W];
    if (first + W <= count) UNROLLED(i, W) square[i] = rows[first + i];
    else UNROLLED(i, W) square[i] = rows[minimum_i64(first + i, count - 1)];
    SUM_ROWS(square);
    store_f32(totals + first, square[0], W);
  }
}

// The next square starts here, or else ends with the extent and overlaps the one before.
INLINE i64 fitted(i64 start, i64 side, i64 extent) { return maximum_i64(0, minimum_i64(start, extent - side)); }

// Short rows are moved in bursts, between which the hardware would fetch nothing. The next tile lies `later` rows on.
INLINE void fetch_later_rows(const char* first, i64 pitch, i64 rows, i64 later) {
  if (pitch > 4 * CACHE_LINE || later < 4 * W) return;
  for (i64 at = 0; at < rows * pitch; at += CACHE_LINE) PREFETCH(first, later * pitch + at);
}

// For few or short lines. If they are fewer than a square has, and the rows that they become leave no gaps, each of those
// may run over into the next.
INLINE void transpose_squares(const int bytes, const bool are_few, const tw_cpu_transposition* t) {
  const int unit = bytes == 8 ? 2 : 1, side = W / unit;
  const i64 pitch = t->pitch * bytes, count = t->count, length = t->length, part = minimum_i64(length, side);
  const i64 roomy = are_few && t->pitch == count ? length - side / count : 0;
  address repeated[W];
  for (int i = 0; are_few && i < side; ++i) repeated[i] = t->lines[minimum_i64(i, count - 1)];
  const address* const lines = are_few ? repeated : t->lines;
  char* const start = t->to;
  const i64 distance = are_few ? 0 : (uintptr_t)lines[1] - (uintptr_t)lines[0];
  for (i64 next_j = 0; next_j < count; next_j += side) {
    const i64 j = fitted(next_j, side, count);
    const char* const* const from = (const char* const*)lines + j;
    // Narrow cells have no masked load on most processors, but a line may be read into those that follow it closely.
    const bool is_followed = bytes < 4 && j + 2 * W <= count && from[2 * W - 1] == from[0] + (2 * W - 1) * length * bytes;
    fetch_later_rows(from[0], distance, side, count);
    if (distance > 4 * CACHE_LINE && j + LINES_AHEAD + side <= count)
      UNROLLED(i, side) for (i64 at = 0; at < length * bytes + CACHE_LINE - 1; at += CACHE_LINE)
        PREFETCH(from[LINES_AHEAD + i], minimum_i64(at, length * bytes - 1));
    for (i64 next_k = 0; next_k < length; next_k += side) {
      const i64 k = fitted(next_k, side, length);
      char* const to = start + j * bytes + k * pitch;
      if (next_j == 0) fetch_later_rows(to, pitch, side, length);
      vector square[W];
      if (part == side || is_followed) UNROLLED(i, side) square[i * unit] = read_elements(bytes / unit, from[i] + k * bytes, W);
      else UNROLLED(i, side) square[i * unit] = read_elements(bytes / unit, from[i], part * unit & (W - 1));
      transpose_units(square, unit);
      const i64 cells = !are_few || k + part <= roomy ? W : count * unit & (W - 1);
      if (cells == W) UNROLLED(i, side) { if (i < part) write_elements(bytes / unit, to + i * pitch, square[i * unit], W); }
      else UNROLLED(i, side) if (i < part) write_elements(bytes / unit, to + i * pitch, square[i * unit], cells);
    }
  }
}

INLINE void transpose_any(const int bytes, const tw_cpu_transposition* t) {
  if (t->count >= 4 * W && t->length >= 4 * W) transpose_lines(bytes, t);
  else if (t->count >= (bytes == 8 ? W / 2 : W)) transpose_squares(bytes, false, t);
  else if (t->count > 0) transpose_squares(bytes, true, t);
}

void TRANSPOSE(const tw_cpu_transposition* t) {
  if (t->bytes == 1) transpose_any(1, t);
  else if (t->bytes == 2) transpose_any(2, t);
  else if (t->bytes == 4) transpose_any(4, t);
  else transpose_any(8, t);
}

__attribute__((noinline, hot)) void TRANSPOSE_EVENLY(char* to, i64 pitch, const char* from, i64 distance, i64 count, i64 length,
                                                     int bytes, bool bypasses_cache) {
  enum { MOST = 512 };
  address lines[MOST];
  for (i64 done = 0; done < count; done += MOST) {
    const i64 part = minimum_i64(MOST, count - done);
    for (i64 j = 0; j < part; ++j) lines[j] = from + (done + j) * distance;
    TRANSPOSE(&(tw_cpu_transposition){to + done * bytes, pitch, lines, part, length, bytes, bypasses_cache});
  }
}

// Moves the band that `line` is the first of to its spare, or else the band that it is the last of back.
static void move_band(const tw_cpu_line* line, char* spare, bool is_back) {
  const i64 bytes = line->bytes, pitch = band_pitch(line->count), before = line->row % BAND_ROWS;
  char* const cells = line->data + (line->offset - before + line->first * line->stride) * bytes;
  const i64 rows = is_back ? before + 1 : minimum_i64(BAND_ROWS, line->rows - line->row);
  if (is_back) TRANSPOSE_EVENLY(cells, line->stride, spare, pitch * bytes, rows, line->count, bytes, false);
  else TRANSPOSE_EVENLY(spare, pitch, cells, line->stride * bytes, line->count, rows, bytes, false);
}

static __attribute__((noinline, hot)) void stream_line(const tw_cpu_line* line, const char* from) {
  char* const to = first_cell(*line);
  const i64 bytes = line->count * line->bytes;
  i64 done = minimum_i64(bytes, -(uintptr_t)to % CACHE_LINE);
  if (done) __builtin_memcpy(to, from, done);
  for (; done + CACHE_LINE <= bytes; done += CACHE_LINE) stream(to + done, from + done);
  if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);
}

void* tw_cpu_read_line(const tw_cpu_line* line, void* spare, u64 fill) {
  if (!is_banded(*line)) tw_cpu_gather(line, spare, fill);
  else if (line->row % BAND_ROWS == 0) move_band(line, spare, false);
  return place_in_spare(*line, spare);
}

void tw_cpu_finish_line(const tw_cpu_line* line, const void* spare) {
  if (is_contiguous(*line)) stream_line(line, spare);
  else if (!is_banded(*line)) tw_cpu_scatter(line, spare);
  else if ((line->row + 1) % BAND_ROWS == 0 || line->row + 1 == line->rows) move_band(line, (char*)spare, true);
}

bool MOVE_BLOCK(tw_cpu_block* block, i64 column) {
  const i64 bytes = block->bytes, between_columns = block->width * bytes;
  for (u64 left = block->written; left;) {
    const int first = __builtin_ctzll(left), columns = __builtin_ctzll(~(left >> first));
    char *const rows = block->rows + (block->first + first) * bytes, *const cells = block->cells + first * between_columns;
    TRANSPOSE_EVENLY(rows, block->pitch / bytes, cells, between_columns, columns, block->count, bytes, false);
    left = left >> (first + columns) << (first + columns);
  }
  block->written = 0;
  if (!is_below(column, block->extent)) return false;
  // Idle lanes might otherwise hold subnormal numbers, which are slow.
  if (!block->columns && block->count < block->width) __builtin_memset(block->cells, 0, BLOCK_COLUMNS * between_columns);
  block->first = column & -BLOCK_COLUMNS, block->columns = minimum_i64(BLOCK_COLUMNS, block->extent - block->first);
  // Memory serves a few long runs faster than a piece of every row. So if rows are short, the steps fetch the next strip.
  const bool is_short = block->count * block->extent * bytes <= 128 << 10;
  block->next_strip = is_short ? block->rows + block->count * block->pitch + block->first * between_columns : block->cells;
  const char* const rows = block->rows + block->first * bytes;
  if (block->is_read) TRANSPOSE_EVENLY(block->cells, block->width, rows, block->pitch, block->count, block->columns, bytes, false);
  for (i64 row = 0; !is_short && row < block->count; ++row)
    for (i64 at = 0; at < BLOCK_COLUMNS * bytes; at += CACHE_LINE) PREFETCH(rows, row * block->pitch + BLOCK_COLUMNS * bytes + at);
  return true;
}

// Of the places before the last, the one along which cells lie closest; -1 if there is none.
static int closest_place(const tw_tensor* tensor) {
  int found = -1;
  for (int place = 0; place < tensor->rank - 1; ++place)
    if (tensor->shape[place] > 1 && (found < 0 || abs_i64(tensor->strides[place]) < abs_i64(tensor->strides[found]))) found = place;
  return found;
}

enum { PACKED_ROWS = 256, PACKED_COLUMNS = 512 };
static i64 blocks_along(const tw_tensor* tensor, int place) {
  return steps(0, tensor->shape[place], place == tensor->rank - 1 ? PACKED_COLUMNS : place == closest_place(tensor) ? PACKED_ROWS : 1);
}

// Copies blocks of the first operand to the second, which is dense.
static void pack_blocks(tw_cpu_job* job, int64_t first, int64_t stop, char* scratch) {
  const tw_tensor *const from = job->call->operands, *const to = from + 1;
  const int last = from->rank - 1, down = closest_place(from), bytes = from->element_bytes;
  for (i64 instance = first; instance < stop; ++instance) {
    char *source = from->data, *target = to->data;
    i64 rows = 1, columns = 1;
    u64 rest = instance;
    for (int place = last; place >= 0; --place) {
      i64 at = take_digit(&rest, blocks_along(from, place));
      if (place == last) at *= PACKED_COLUMNS, columns = minimum_i64(PACKED_COLUMNS, from->shape[place] - at);
      if (place == down) at *= PACKED_ROWS, rows = minimum_i64(PACKED_ROWS, from->shape[place] - at);
      source += at * from->strides[place] * bytes, target += at * to->strides[place] * bytes;
    }
    const i64 between_rows = down < 0 ? 0 : from->strides[down], pitch = down < 0 ? 0 : to->strides[down];
    if (between_rows == 1) {
      TRANSPOSE_EVENLY(target, pitch, source, from->strides[last] * bytes, columns, rows, bytes, is_too_large_to_cache(job));
      continue;
    }
    for (i64 i = 0; i < rows; ++i) {
      const tw_cpu_line row = {source, i * between_rows, true, 0, 1, columns, from->strides[last], columns, bytes};
      tw_cpu_gather(&row, target + i * pitch * bytes, 0);
    }
  }
}

tw_status LAUNCH_PACKED(tw_status (*launch)(const tw_call*), const tw_call* call, int count, int number) {
  tw_tensor operands[count], both[] = {call->operands[number], call->operands[number]}, *const dense = both + 1;
  tw_call own = *call;
  tw_cpu_job job = {.run = pack_blocks, .call = &own, .instances = 1, .filled = 2};
  i64 cells = 1;
  for (int place = dense->rank - 1; place >= 0; --place)
    dense->strides[place] = cells, cells *= dense->shape[place], job.instances *= blocks_along(both, place);
  char* const block = __builtin_malloc(cells * dense->element_bytes + CACHE_LINE);
  if (!block) return __builtin_snprintf(call->error, TW_ERROR_SIZE, "no memory for a dense copy of an input"), TW_NO_MEMORY;
  dense->data = block + -(uintptr_t)block % CACHE_LINE;
  job.threads = tw_cpu_threads_for(cells), job.operand_bytes = 2.0 * cells * dense->element_bytes;
  own.operands = both;
  tw_status status = tw_cpu_run(&job);
  own.operands = __builtin_memcpy(operands, call->operands, sizeof operands), operands[number] = *dense;
  if (status == TW_OK) status = launch(&own);
  __builtin_free(block);
  return status;
}
