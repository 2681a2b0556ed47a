// What a program's tables are written in: the expressions of tilewheel_simt.host, and `mappable`.
#include "tilewheel_cuda.h"

#define dims (call->dims)
#define scalar(index) (call->scalars[index].i32)
// No parentheses around x, so that its first operand is widened.
#define wrap32(x) ((int64_t)(int32_t)((int64_t)1 * x))
#define aligned(operand, dimension, bytes) is_aligned(&call->operands[operand], dimension, bytes)
#define packed(operand, bytes) is_packed(call->operands[operand], bytes)
#define narrow(operand, dimension) is_narrow(&call->operands[operand], dimension)
#define mappable(operand) is_mappable(&call->operands[operand])

static inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t floordiv(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static inline int64_t mod(int64_t a, int64_t b) { return b ? a - floordiv(a, b) * b : 0; }
static inline int64_t steps(int64_t start, int64_t stop, int64_t step) {
  return step ? maximum(0, (stop - start + step - (step > 0 ? 1 : -1)) / step) : 0;
}

// Hundreds of inlined copies of these would take most of the time in which the tables compile.
#define SHARED static __attribute__((noinline, pure, unused))

SHARED bool is_aligned(const tw_tensor* tensor, int contiguous, uint64_t bytes) {
  uint64_t offsets = (uintptr_t)tensor->data;
  for (int dimension = 0; dimension < tensor->rank; ++dimension)
    if (dimension != contiguous && tensor->shape[dimension] > 1)
      offsets |= tensor->strides[dimension] * tensor->element_bytes;
  return tensor->strides[contiguous] == 1 && offsets % bytes == 0;
}

SHARED bool is_packed(tw_tensor tensor, uint64_t bytes) {
  const int last = --tensor.rank;
  if (tensor.strides[last] != 1 || tensor.strides[last - 1] != tensor.shape[last]) return false;
  tensor.strides[last - 1] = 1;
  return is_aligned(&tensor, last - 1, bytes);
}

SHARED bool is_narrow(const tw_tensor* tensor, int dimension) {
  const int64_t most = INT32_MAX / tensor->element_bytes, stride = tensor->strides[dimension];
  return tensor->shape[dimension] <= 1 || (-most <= stride && stride <= most);
}

// Whether a tensor map can describe it, given that it is aligned. Extents leave room for a tile past their end.
SHARED bool is_mappable(const tw_tensor* tensor) {
  for (int dimension = 0; dimension < tensor->rank; ++dimension) {
    const int64_t extent = tensor->shape[dimension], stride = tensor->strides[dimension];
    if (extent < 1 || extent > INT32_MAX - 1024 || stride < 0 || stride >= (1ll << 40) / tensor->element_bytes)
      return false;
  }
  return true;
}

#define TW_CUDA_TABLE(symbol, program)                                                                           \
  static tw_status supports(tw_device device, char* error) { return tw_cuda_supports(&program, device, error); } \
  static tw_status launch(const tw_call* call) { return tw_cuda_launch(&program, call); }                        \
  static tw_status clear(const tw_call* call, const tw_tensor* tensor) {                                         \
    return tw_cuda_clear(&program, call, tensor);                                                                \
  }                                                                                                              \
  const tw_kernel_table symbol = {TW_TABLE_VERSION,                                                              \
                                  1ull << TW_DEVICE_CUDA | 1ull << TW_DEVICE_CUDA_MANAGED,                       \
                                  tw_cuda_init,                                                                  \
                                  supports,                                                                      \
                                  launch,                                                                        \
                                  clear,                                                                         \
                                  tw_cuda_allocate,                                                              \
                                  tw_cuda_release,                                                               \
                                  tw_cuda_synchronize,                                                           \
                                  tw_cuda_allocate_mapped};
