// Built once for each instruction set: loads whose lines cross the vector axis.
#include "tw_cpu_kernel.h"

typedef vi32 vector;
#define L W
#define EACH_OF_L EACH_LANE
#include "tw_cpu_blocks.h"

// Narrow elements take a lane each.
INLINE vector read_elements(int bytes, const char* at, i64 count) {
  if (bytes == 1) return widen_vu8(load_u8((const u8*)at, count));
  return bytes == 2 ? widen_vu16(load_u16((const u16*)at, count)) : load_i32((const i32*)at, count);
}

INLINE void write_elements(int bytes, char* at, vector x) {
  if (bytes == 1) store_u8((u8*)at, CONVERT(x, u8), W);
  else if (bytes == 2) store_u16((u16*)at, CONVERT(x, u16), W);
  else store_i32((i32*)at, x, W);
}

INLINE void transpose_lines(const int bytes, char* to, i64 pitch, const address* lines, i64 count, i64 length, i64 ahead) {
  for (i64 j = 0; j < count; j += W) {
    const char* from[W];
    for (int i = 0; i < W; ++i) from[i] = lines[minimum_i64(j + i, count - 1)];
    i64 k = 0;
    for (; k + W <= length; k += W) {
      vector block[W];
      UNROLLED(i, W) {
        PREFETCH(from[i], (k + ahead) * bytes);
        block[i] = read_elements(bytes, from[i] + k * bytes, W);
      }
      transpose(block);
      UNROLLED(i, W) write_elements(bytes, to + ((k + i) * pitch + j) * bytes, block[i]);
    }
    if (k < length) {
      vector rest[W];
      for (int i = 0; i < W; ++i) rest[i] = read_elements(bytes, from[i] + k * bytes, length - k);
      transpose(rest);
      for (int i = 0; k + i < length; ++i) write_elements(bytes, to + ((k + i) * pitch + j) * bytes, rest[i]);
    }
  }
}

void TRANSPOSE(void* tile, i64 pitch, const address* lines, i64 count, i64 length, int bytes, i64 ahead) {
  if (bytes == 1) return transpose_lines(1, tile, pitch, lines, count, length, ahead);
  if (bytes == 2) return transpose_lines(2, tile, pitch, lines, count, length, ahead);
  if (bytes == 4) return transpose_lines(4, tile, pitch, lines, count, length, ahead);
  enum { PER_LINE = 8 };
  for (i64 first = 0; first < count; first += PER_LINE) {
    for (i64 k = 0; k < length; ++k) {
      PREFETCH((const u64*)lines[minimum_i64(first + k % PER_LINE, count - 1)], k + ahead);
      for (i64 j = first; j < minimum_i64(first + PER_LINE, count); ++j) ((u64*)tile)[k * pitch + j] = ((const u64*)lines[j])[k];
    }
  }
}
