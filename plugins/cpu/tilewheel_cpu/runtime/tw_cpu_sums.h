// Keeps long f32 sums accurate. A chain of n additions loses up to about n * 1.5e-8, so no chain grows long.
#ifndef TW_CPU_SUMS_H
#define TW_CPU_SUMS_H

#include "tw_cpu_lines.h"
#include "tw_cpu_numbers.h"

enum { MOST_TERMS = 128 };

// Whether a row's partial sums, of which two take turns, are due to move to f64 before the element `at`.
#define STARTS_BLOCK(at) !LIKELY((at) % (2 * MOST_TERMS * W) != 0 || (at) == 0)

INLINE f32 sum_of_lanes(vf32 x) {
  FOLD(x, ADD);
  return x[0];
}

// Rows leave a vector each, whose lanes are added up for a batch of rows at a time. `totals` takes whole vectors.
enum { BATCH_ROWS = 64 };
#define FOR_BATCHES(first, at, count) \
  for (i64 at = 0, first, first##_stop; first = at, first##_stop = minimum_i64(at + BATCH_ROWS, count), at < count;)
#define tw_cpu_sum_rows JOIN(tw_cpu_sum_rows, TW_ISA)
void tw_cpu_sum_rows(f32* totals, const vf32* rows, i64 count);

// Every MOST_TERMS terms, a tile of sums is spilled: added to its f64 totals, and set to zero. The last time, it is set to them.
typedef struct {
  f64* totals;
  i64 terms;
  bool has_spilled;
} long_sum;

#define tw_cpu_spill JOIN(tw_cpu_spill, TW_ISA)
void tw_cpu_spill(f64* totals, bool adds, bool is_last, f32* tile, i64 pitch, i64 rows, i64 columns);

INLINE void count_terms(long_sum* sum, i64 terms, f32* tile, i64 pitch, i64 rows, i64 columns) {
  if (LIKELY((sum->terms += terms) < MOST_TERMS)) return;
  tw_cpu_spill(sum->totals, sum->has_spilled, false, tile, pitch, rows, columns);
  sum->terms = 0, sum->has_spilled = true;
}

// Leaves the whole sum in the tile. Returns the terms that it counts for in a sum that goes on from there.
INLINE i64 finish_sum(const long_sum* sum, f32* tile, i64 pitch, i64 rows, i64 columns) {
  if (LIKELY(!sum->has_spilled)) return sum->terms;
  return tw_cpu_spill(sum->totals, true, true, tile, pitch, rows, columns), MOST_TERMS;
}

// The same for an array of vectors, which stays in registers.
#define COUNT_STRIP_TERMS(sum, added, vectors)                                     \
  if (!LIKELY((sum.terms += added) < MOST_TERMS)) {                                \
    UNROLLED(u, (int)(sizeof vectors / sizeof *vectors)) {                         \
      const vf64 before = sum.has_spilled ? ((vf64*)sum.totals)[u] : splat_f64(0); \
      ((vf64*)sum.totals)[u] = before + CONVERT(vectors[u], f64);                  \
      vectors[u] = splat_f32(0);                                                   \
    }                                                                              \
    sum.terms = 0, sum.has_spilled = true;                                         \
  }
#define FINISH_STRIP_SUM(sum, vectors)                                              \
  __extension__({                                                                   \
    UNROLLED(u, (int)(sizeof vectors / sizeof *vectors)) if (sum.has_spilled)       \
      vectors[u] = CONVERT(((vf64*)sum.totals)[u] + CONVERT(vectors[u], f64), f32); \
    sum.has_spilled ? MOST_TERMS : sum.terms;                                       \
  })

// Kahan's step, for a cell that many instances add to. What its roundings have lost lies `distance` bytes on.
INLINE void add_compensated(f32* cell, intptr_t distance, f32 term) {
  f32* const lost = (f32*)((uintptr_t)cell + distance);
  const f32 more = term + *lost, grown = *cell + more;
  *lost = __builtin_fabsf(grown) < INF ? more - (grown - *cell) : 0;
  *cell = grown;
}

INLINE vf32 compensated_vf32(vf32 total, vf32 term, f32* lost) {
  const vf32 more = term + load_f32(lost, W), grown = total + more;
  store_f32(lost, where_vf32(abs_vf32(grown) < INF, more - (grown - total), splat_f32(0)), W);
  return grown;
}

#define tw_cpu_add_line JOIN(tw_cpu_add_line, TW_ISA)
void tw_cpu_add_line(const tw_cpu_line* line, intptr_t distance, const f32* terms);
INLINE void add_line(tw_cpu_line line, intptr_t distance, const f32* terms) { tw_cpu_add_line(&line, distance, terms); }

#endif
