// Built once for each instruction set: loads whose lines cross the vector axis, and the stores beside them.
#include "tw_cpu_kernel.h"

typedef vi32 vector;
#define L W
#define EACH_OF_L EACH_LANE
#include "tw_cpu_blocks.h"

#ifdef __AVX2__
#define STREAM "vmovntps"
#else
#define STREAM "movntps"
#endif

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

INLINE void transpose_lines(const int bytes, char* to, i64 pitch, const address* lines, i64 count, i64 length) {
  for (i64 j = 0; j < count; j += W) {
    const char* from[W];
    for (int i = 0; i < W; ++i) from[i] = lines[minimum_i64(j + i, count - 1)];
    i64 k = 0;
    for (; k + W <= length; k += W) {
      vector block[W];
      UNROLLED(i, W) block[i] = read_elements(bytes, from[i] + k * bytes, W);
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

void TRANSPOSE(void* tile, i64 pitch, const address* lines, i64 count, i64 length, int bytes) {
  if (bytes == 1) return transpose_lines(1, tile, pitch, lines, count, length);
  if (bytes == 2) return transpose_lines(2, tile, pitch, lines, count, length);
  if (bytes == 4) return transpose_lines(4, tile, pitch, lines, count, length);
  enum { PER_LINE = 8 };
  for (i64 first = 0; first < count; first += PER_LINE) {
    for (i64 k = 0; k < length; ++k) {
      for (i64 j = first; j < minimum_i64(first + PER_LINE, count); ++j) ((u64*)tile)[k * pitch + j] = ((const u64*)lines[j])[k];
    }
  }
}

void STREAM_LINE(const tw_cpu_line* line, const void* from) {
  char* const to = start_line(*line, NULL);
  const i64 bytes = line->count * line->bytes;
  i64 done = 0;
#ifdef __x86_64__
  // Only whole cache lines can skip the cache.
  done = minimum_i64(bytes, -(uintptr_t)to & 63);
  if (done) __builtin_memcpy(to, from, done);
  for (const i64 stop = done + ((bytes - done) & -64); done < stop; done += sizeof(vector)) {
    vector x;
    __builtin_memcpy(&x, (const char*)from + done, sizeof x);
    __asm__ volatile(STREAM " %1, %0" : "=m"(*(vector*)(to + done)) : "x"(x));
  }
#endif
  if (done < bytes) __builtin_memcpy(to + done, (const char*)from + done, bytes - done);
}
