// Swaps and merges the Dims along which a kernel only maps cells to cells, so that its rows are long runs of memory.
#include <stdlib.h>

#include "tw_cpu_launch.h"

enum { LONG_ROW = 1024, SHORT_ROW = 16 };

#define EACH_OPERAND(i) for (int i = 0; i < count; ++i) if (inner.places[i] >= 0)
#define STRIDE(walk, i) operands[i].strides[walk.places[i]]

// Whether each row starts where the one before it ends.
static bool are_joined(const tw_tensor* operands, int count, tw_cpu_walk outer, tw_cpu_walk inner) {
  EACH_OPERAND(i) if (STRIDE(outer, i) != STRIDE(inner, i) * *inner.extent) return false;
  return true;
}

static bool are_crossed(const tw_tensor* operands, int count, tw_cpu_walk outer, tw_cpu_walk inner) {
  int crossed = 0;
  EACH_OPERAND(i) {
    if (llabs(STRIDE(outer, i)) > llabs(STRIDE(inner, i))) return false;
    crossed += llabs(STRIDE(outer, i)) < llabs(STRIDE(inner, i));
  }
  return crossed > 0;
}

static void swap(tw_tensor* operands, int count, tw_cpu_walk outer, tw_cpu_walk inner) {
  const int32_t extent = *outer.extent;
  *outer.extent = *inner.extent, *inner.extent = extent;
  EACH_OPERAND(i) {
    const int64_t stride = STRIDE(outer, i);
    STRIDE(outer, i) = STRIDE(inner, i), STRIDE(inner, i) = stride;
  }
}

// A divisor of `rows`, up to `most`.
static int32_t rows_to_join(int32_t rows, int32_t most) {
  if (rows <= most) return rows;
  int32_t joined = 1;
  for (int32_t factor = 2; factor < SHORT_ROW; ++factor)
    while (rows % factor == 0 && joined <= most / factor) rows /= factor, joined *= factor;
  return joined;
}

void tw_cpu_coalesce(tw_tensor* operands, int count, const tw_cpu_walk outer_and_inner[2]) {
  const tw_cpu_walk outer = outer_and_inner[0], inner = outer_and_inner[1];
  if (*outer.extent <= 1 || *inner.extent == 0) return;
  if (*inner.extent == 1) {
    EACH_OPERAND(i) STRIDE(inner, i) = STRIDE(outer, i);
  } else if (*outer.extent <= inner.most && *inner.extent <= outer.most && are_crossed(operands, count, outer, inner) &&
             (*outer.extent >= SHORT_ROW || are_joined(operands, count, inner, outer))) {
    swap(operands, count, outer, inner);
  }
  const bool joins = *inner.extent < LONG_ROW && are_joined(operands, count, outer, inner);
  const int32_t rows = joins ? rows_to_join(*outer.extent, inner.most / *inner.extent) : 1;
  *outer.extent /= rows, *inner.extent *= rows;
  EACH_OPERAND(i) {
    STRIDE(outer, i) *= rows;
    operands[i].shape[outer.places[i]] = *outer.extent, operands[i].shape[inner.places[i]] = *inner.extent;
  }
}
