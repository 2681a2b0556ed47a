// Strides, alignment and overlap. The tests for overlap are quick and one-sided: Python decides the rest exactly.
#include "call.h"

static uint64_t magnitude(int64_t stride) { return stride < 0 ? -(uint64_t)stride : (uint64_t)stride; }

// Turns strides in bytes into what tilewheel_backend.h promises. False if the elements are not aligned.
bool tw_settle_layout(tw_tensor* tensor, int element_bytes) {
  const bool is_empty = tw_is_empty(tensor);
  const int shift = __builtin_ctz(element_bytes), last = tensor->rank - 1;
  if (is_empty) tensor->data = (void*)((uintptr_t)tensor->data & -(uintptr_t)element_bytes);
  uint64_t offsets = (uintptr_t)tensor->data, dense = element_bytes;
  bool is_dense_along_last = true;
  for (int axis = last; axis >= 0; axis--) {
    const int64_t stride = is_empty || tensor->shape[axis] == 1 ? (int64_t)dense : tensor->strides[axis];
    if (axis == last) is_dense_along_last = stride == element_bytes;
    if (axis != last || !is_dense_along_last) offsets |= (uint64_t)stride;
    tensor->strides[axis] = stride >> shift;
    dense *= tensor->shape[axis] ? (uint64_t)tensor->shape[axis] : 1;
  }
  tensor->element_bytes = element_bytes;
  tensor->vector_bytes = is_dense_along_last ? 1 << __builtin_ctzll(offsets | 64) : element_bytes;
  return !(offsets & (element_bytes - 1)) && (tensor->data || is_empty);
}

typedef struct {
  uint64_t start, length;
} span;

// The bytes that the tensor reaches along axes whose strides are not multiples of `period`; with 0, along all.
static span span_of(const tw_tensor* tensor, uint64_t period) {
  span bytes = {(uintptr_t)tensor->data, tensor->element_bytes};
  for (int axis = 0; axis < tensor->rank; axis++) {
    const uint64_t step = magnitude(tensor->strides[axis]) * tensor->element_bytes;
    if (period && step % period == 0) continue;
    const uint64_t reach = step * (tensor->shape[axis] - 1);
    bytes.length += reach;
    if (tensor->strides[axis] < 0) bytes.start -= reach;
  }
  return bytes;
}

// Slices of one array, such as its columns, interleave but differ modulo one of the strides.
static bool apart_modulo_a_stride(const tw_tensor* left, const tw_tensor* right) {
  for (int axis = 0; axis < left->rank; axis++) {
    const uint64_t period = magnitude(left->strides[axis]) * left->element_bytes;
    if (!period) continue;
    const span a = span_of(left, period), b = span_of(right, period);
    const uint64_t gap = (b.start % period + period - a.start % period) % period;
    if (a.length <= gap && b.length <= period - gap) return true;
  }
  return false;
}

bool tw_surely_apart(const tw_tensor* left, const tw_tensor* right) {
  if (tw_is_empty(left) || tw_is_empty(right)) return true;
  const span a = span_of(left, 0), b = span_of(right, 0);
  if (a.start + a.length <= b.start || b.start + b.length <= a.start) return true;
  return apart_modulo_a_stride(left, right) || apart_modulo_a_stride(right, left);
}

bool tw_are_same(const tw_tensor* left, const tw_tensor* right) {
  bool are_same = left->data == right->data && left->rank == right->rank;
  for (int axis = 0; are_same && axis < left->rank; axis++)
    are_same = left->shape[axis] == right->shape[axis] && left->strides[axis] == right->strides[axis];
  return are_same;
}

// True if each stride steps past all that the smaller ones reach.
bool tw_surely_apart_from_itself(const tw_tensor* tensor) {
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (tensor->shape[axis] <= 1) continue;
    const uint64_t step = magnitude(tensor->strides[axis]);
    uint64_t reach = 0;
    for (int inner = 0; inner < tensor->rank; inner++) {
      const uint64_t inner_step = magnitude(tensor->strides[inner]);
      if (inner != axis && inner_step <= step) reach += inner_step * (tensor->shape[inner] - 1);
    }
    if (step <= reach) return tw_is_empty(tensor);
  }
  return true;
}
