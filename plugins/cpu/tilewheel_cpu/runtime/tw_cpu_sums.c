// Built once for each instruction set.
#define TW_WIDE_LANES
#include "tw_cpu_sums.h"

void tw_cpu_spill(f64* totals, bool adds, bool is_last, f32* tile, i64 pitch, i64 rows, i64 columns) {
  for (; rows-- > 0; tile += pitch, totals += columns)
    for (i64 j = 0; j < columns; j += W) {
      const vf64 sum = (adds ? load_f64(totals + j, columns - j) : splat_f64(0)) + CONVERT(load_f32(tile + j, columns - j), f64);
      store_f64(totals + j, sum, columns - j);
      store_f32(tile + j, is_last ? CONVERT(sum, f32) : splat_f32(0), columns - j);
    }
}

void tw_cpu_add_line(const tw_cpu_line* line, intptr_t distance, const f32* terms) {
  i64 j = 0;
  for (; is_contiguous(*line) && j + W <= line->count; j += W) {
    f32 *const cells = (f32*)first_cell(*line) + j, *const lost = (f32*)((uintptr_t)cells + distance);
    store_f32(cells, compensated_vf32(load_f32(cells, W), load_f32(terms + j, W), lost), W);
  }
  for (; line->inside && j < line->count; ++j) {
    const i64 index = line->first + j * line->step;
    if ((u64)index < (u64)line->extent)
      add_compensated((f32*)line->data + line->offset + index * line->stride, distance, terms[j]);
  }
}
