// What printed kernels are written in. Each is built once for each instruction set, which TW_ISA names.
#ifndef TW_CPU_KERNEL_H
#define TW_CPU_KERNEL_H

#include "tw_cpu_dot.h"
#include "tw_cpu_launch.h"
#include "tw_cpu_lines.h"
#include "tw_cpu_sums.h"

#include "tw_cpu_atomics.h"
#include "tw_cpu_fetching.h"
#include "tw_cpu_streaming.h"

// The current tile along an axis.
typedef struct {
  i64 start, count;
  i64 size;  // the most that `count` can be
} tile;

// Rows of a tile are padded to whole cache lines, so that only accesses to operands need a mask.
INLINE i64 padded(i64 count) { return (count + 15) & -16; }
INLINE bool is_below(i64 index, i64 extent) { return (u64)index < (u64)extent; }

#include "tw_cpu_backwards.h"
#include "tw_cpu_gathers.h"

// The length of range(start, stop, step).
INLINE i64 steps(i64 start, i64 stop, i64 step) {
  if (step == 0 || (step > 0 ? stop <= start : stop >= start)) return 0;
  if (step > 0 && (u64)stop - start <= (u64)step) return 1;
  const u64 count = (step > 0 ? ((u64)stop - start - 1) / step : ((u64)start - stop - 1) / -(u64)step) + 1;
  return count > INT64_MAX ? INT64_MAX : (i64)count;
}

INLINE i64 take_digit(u64* number, u64 base) {
  const u64 digit = *number < base ? *number : *number % base;
  *number = *number < base ? 0 : *number / base;
  return digit;
}

INLINE bool rolls_over(i64* digit, i64 base) { return ++*digit == base && !(*digit = 0); }

// Counts work, in elements, and about every millisecond leaves the instances if the call has been interrupted.
enum { ELEMENTS_BETWEEN_POLLS = 1 << 20 };
#define POLL(elements)                            \
  if (!LIKELY((until_poll -= (elements)) >= 0)) { \
    if (tw_cpu_must_stop(job)) return;            \
    until_poll = ELEMENTS_BETWEEN_POLLS;          \
  }

// A tile size: `wanted` in whole granules, at least one, and no more than covers the extent.
INLINE i64 tile_size(i64 wanted, i64 granule, i64 extent) {
  return maximum_i64(1, minimum_i64(maximum_i64(wanted - wanted % granule, granule), extent));
}

// How many times `part` goes into `budget`, roughly: a division would be much of a tiny launch.
INLINE i64 how_often(i64 budget, i64 part) { return part > 1 ? budget >> (64 - __builtin_clzll(part - 1)) : budget; }

INLINE double share_of(double extent, double parts, double least) {
  return extent > parts * least && parts > 0 ? extent / parts : least;
}

#define clear_rows(start, pitch, rows, columns) \
  for (i64 row = 0; row < (rows); ++row) __builtin_memset((start) + row * (pitch), 0, padded(columns) * sizeof *(start))

// Runs the body for each vector of `count` elements, with `lanes` set to its length. Ahead of whole vectors, `upkeep`
// runs with `span` set to the elements that it should cover.
#define FOR_VECTORS(j, count, upkeep, ...)                            \
  {                                                                   \
    i64 j = 0;                                                        \
    REST_OF_VECTORS(j, count, enum { span = W }; upkeep, __VA_ARGS__) \
  }

// The same for a short body, which is unrolled so that the loop and the upkeep cost less. The last few vectors need none.
// Short rows cannot afford a jump, so the code is laid out for them. GCC 12 drops a pragma to unroll here.
#ifdef TW_LAST_RESORT
#define FOR_CHUNKS FOR_VECTORS
#else
#define FOR_CHUNKS(j, count, upkeep, ...)                                 \
  {                                                                       \
    i64 j = 0;                                                            \
    if (__builtin_expect_with_probability((count) >= 4 * W, 1, 0.3)) do { \
        enum { lanes = W, span = 4 * W };                                 \
        upkeep;                                                           \
        FOUR_TIMES({ __VA_ARGS__ j += W; })                               \
      } while (j + 4 * W <= (count));                                     \
    REST_OF_VECTORS(j, count, , __VA_ARGS__)                              \
  }
#define FOUR_TIMES(...) __VA_ARGS__ __VA_ARGS__ __VA_ARGS__ __VA_ARGS__
#endif

#define REST_OF_VECTORS(j, count, upkeep, ...) \
  for (; j < ((count) & -W); j += W) {         \
    enum { lanes = W };                        \
    upkeep;                                    \
    __VA_ARGS__                                \
  }                                            \
  if ((count) & (W - 1)) {                     \
    const int lanes = (count) & (W - 1);       \
    __VA_ARGS__                                \
  }

// Hides the lanes past the end of a short tile from a reduction.
#define LIVE(T, x, identity) (lanes == W ? (x) : where_v##T(LANES < (i32)lanes, x, splat_##T(identity)))

// Whether neighbours along an argument's extent are far apart, and those along the extent before it are not.
INLINE bool lies_across(tw_tensor tensor, int place) {
  return abs_i64(tensor.strides[place]) >= 16 && abs_i64(tensor.strides[place - 1]) < abs_i64(tensor.strides[place]);
}

INLINE bool is_column_major(const tw_tensor* tensor, int rows, int columns) {
  return tensor->strides[rows] == 1 && abs_i64(tensor->strides[columns]) >= FEWEST_BAND_ROWS;
}

// Whether it is quicker to transpose the rows, and give each a lane.
INLINE bool are_short_rows(i64 rows, i64 length, i64 longest) { return length <= longest && rows >= 2 * maximum_i64(length, W); }

// Whether its long runs of memory lie along another place than the last.
INLINE bool runs_along(const tw_tensor* tensor, int place) {
  return tensor->strides[place] == 1 && tensor->shape[place] >= 4 * W && tensor->strides[tensor->rank - 1] != 1;
}

// Whether short rows lie end to end, so that they and the first `stop` of them can be counted as one.
INLINE bool are_joined(const tw_tensor* tensor, i64 stop) {
  const i64 *const shape = tensor->shape + tensor->rank - 2, *const strides = tensor->strides + tensor->rank - 2;
  return shape[1] <= 256 && strides[0] == shape[1] * strides[1] && maximum_i64(shape[0], abs_i64(stop)) * shape[1] < 1 << 30;
}

// What gathering a cell costs, beside moving it in a band. Far apart, each takes a cache line of its own.
INLINE double cost_of_gathering(const tw_tensor* input) {
  bool has_runs = false;
  for (int place = 0; place < input->rank - 1; ++place) has_runs |= input->strides[place] == 1 && input->shape[place] >= W;
  return has_runs && abs_i64(input->strides[input->rank - 1]) * input->element_bytes >= 64 ? 4 : 1.5;
}

// An input whose rows are not runs of memory is copied first, if reading it would cost as much as moving it twice.
INLINE bool is_worth_packing(const tw_tensor* input, double cells, double reads) {
  const i64 stride = input->strides[input->rank - 1];
  return abs_i64(stride) > 1 && cells > 0 && reads > 1.9 * cells && cells * input->element_bytes <= 0x1p28;
}

// Gives `launch` the call with a dense copy of one of its `count` operands.
#define LAUNCH_PACKED JOIN(tw_cpu_launch_packed, TW_ISA)
tw_status LAUNCH_PACKED(tw_status (*launch)(const tw_call*), const tw_call* call, int count, int number);

// The rows of a tile that may move in bands, and the elements of its spare.
INLINE i64 band_size(i64 row_elements) { return minimum_i64(BAND_ROWS, how_often(1 << 19, row_elements)); }
INLINE i64 band_room(bool is_banded, i64 rows, i64 columns) {
  return is_banded ? minimum_i64(rows, BAND_ROWS) * band_pitch(columns) : columns;
}

// Each thread of a subgroup whose bit is set in `mask`.
#define FOR_LANES(mask)                 \
  for (int lane = 0; lane < 32; ++lane) \
    if ((mask) >> lane & 1)

#define LAUNCH(symbol) JOIN(symbol, TW_ISA)

// The first build also holds the table, which picks among the builds.
#if defined(TW_ALL_ISAS)
#define DEFINE_TABLE(symbol)                                                                                                   \
  tw_status symbol##_avx2(const tw_call*), symbol##_avx512(const tw_call*);                                                    \
  static tw_status dispatch(const tw_call* call) {                                                                             \
    return (tw_cpu_isa == TW_CPU_AVX512 ? symbol##_avx512 : tw_cpu_isa == TW_CPU_AVX2 ? symbol##_avx2 : LAUNCH(symbol))(call); \
  }                                                                                                                            \
  TABLE(symbol, dispatch, NULL)
#elif defined(TW_ONLY_ISA)
#define DEFINE_TABLE(symbol) TABLE(symbol, LAUNCH(symbol), JOIN(tw_cpu_runs, TW_ISA))
#else
#define DEFINE_TABLE(symbol)
#endif
#define TABLE(symbol, run, check)                                                                  \
  const tw_kernel_table symbol = {.version = TW_TABLE_VERSION, .device_types = 1 << TW_DEVICE_CPU, \
                                  .init = tw_cpu_init, .supports = check, .launch = run, .clear = tw_cpu_clear};

#endif
