// The lowering of `Dot`: result[row, column] (+)= sum over depth of left[row, depth] * right[column, depth].
#ifndef TW_CPU_DOT_H
#define TW_CPU_DOT_H

#include "tw_cpu_vector.h"

typedef enum { SIDE_f64, SIDE_f32, SIDE_i32, SIDE_f16, SIDE_bf16, SIDE_i16, SIDE_i8, SIDE_u8 } tw_cpu_element;

// One side, as contiguous lines that may lie anywhere: in an operand, in pages of one, or in a tile.
typedef struct {
  const void** lines;
  tw_cpu_element element;
  bool along_depth;  // a line for each row or column; otherwise a line for each step of depth
} tw_cpu_side;

typedef struct {
  void* result;  // rows are padded to a whole number of vectors
  int64_t stride, rows, columns;
  int64_t segments, depth;  // each side lists the lines of one segment after another, all of this depth
  tw_cpu_side left, right;
  bool accumulates;
  struct tw_cpu_job* job;
  f64* totals;  // for an f32 result, room for rows * columns if the depth passes TW_CPU_LONG_DEPTH
  char* work;  // TW_CPU_DOT_WORK bytes, 64-byte aligned
} tw_cpu_dot;

// Packed panels in up to 512 KiB, then converted rows in 192, then joined segments in 128.
#define TW_CPU_DOT_WORK (832 << 10)

enum { TW_CPU_LONG_DEPTH = 8192 };
// Columns in multiples of this fill whole panels.
enum { TW_CPU_PANEL = REGISTER_BYTES == 64 ? 64 : 16 };
// More take several windows.
enum { TW_CPU_MANY_COLUMNS = 24 * TW_CPU_PANEL };

// How many segments of this depth make one pass over the result.
enum { TW_CPU_MOST_SEGMENTS = 64, TW_CPU_SEGMENTS_DEPTH = 640 };
INLINE int64_t most_segments(int64_t depth) {
  if (depth <= TW_CPU_SEGMENTS_DEPTH / TW_CPU_MOST_SEGMENTS) return TW_CPU_MOST_SEGMENTS;
  return depth > TW_CPU_SEGMENTS_DEPTH / 2 ? 1 : TW_CPU_SEGMENTS_DEPTH / (int)depth;
}

// What the segments that `dot` holds count for in a `long_sum`. Each pass sums from zero, and adds to the result once.
INLINE int64_t terms_of(const tw_cpu_dot* dot) { return 1 + dot->segments + dot->depth / 128; }

// Runs the segments that `dot` holds, and leaves it ready for more.
#define MULTIPLY(kind, dot) (DOT(kind)(&dot), dot.segments = 0, dot.accumulates = true)

// By accumulator, or by the pairs or quads of steps that one instruction takes. Quads are named for their left side.
#define DOT(kind) JOIN(tw_cpu_dot_##kind, TW_ISA)
void DOT(f32)(const tw_cpu_dot* dot);
void DOT(f64)(const tw_cpu_dot* dot);
void DOT(i32)(const tw_cpu_dot* dot);
// Which of them are linked goes by the build's name: CFLAGS may give any build more instructions.
#define TW_RANK_baseline 0
#define TW_RANK_neon 1
#define TW_RANK_avx2 2
#define TW_RANK_avx512 3
#define TW_NEON (JOIN(TW_RANK, TW_ISA) == TW_RANK_neon)
#if JOIN(TW_RANK, TW_ISA) >= TW_RANK_avx2
void DOT(i16_pairs)(const tw_cpu_dot* dot);
#else
INLINE void DOT(i16_pairs)(const tw_cpu_dot* dot) { DOT(i32)(dot); }
#endif
#if JOIN(TW_RANK, TW_ISA) == TW_RANK_avx512 || TW_NEON
void DOT(bf16_pairs)(const tw_cpu_dot* dot);
void DOT(i8_quads)(const tw_cpu_dot* dot);
void DOT(u8_quads)(const tw_cpu_dot* dot);
#else
INLINE void DOT(bf16_pairs)(const tw_cpu_dot* dot) { DOT(f32)(dot); }
INLINE void DOT(i8_quads)(const tw_cpu_dot* dot) { DOT(i16_pairs)(dot); }
INLINE void DOT(u8_quads)(const tw_cpu_dot* dot) { DOT(i16_pairs)(dot); }
#endif

#endif
