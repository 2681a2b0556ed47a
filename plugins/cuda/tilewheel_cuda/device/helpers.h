// The kernels that the launcher runs around a program's own. A paragraph defines one name: see `Library`.

// The launcher's tw_tensor.
struct tw_tensor {
  u8* data;
  i32 rank, element_bytes;
  i64 shape[8], strides[8];
  i32 vector_bytes;
};

TW_INLINE u8* tw_cell(const tw_tensor& tensor, i64 number) {
  i64 offset = 0;
  for (i32 dimension = tensor.rank - 1; dimension > 0; --dimension) {
    const i64 rest = number / tensor.shape[dimension];
    offset += (number - rest * tensor.shape[dimension]) * tensor.strides[dimension];
    number = rest;
  }
  return tensor.data + (offset + (tensor.rank ? number * tensor.strides[0] : 0)) * tensor.element_bytes;
}

extern "C" __global__ void tw_clear(const __grid_constant__ tw_tensor tensor, i64 cells) {
  if (tw_follow()) return;
  tw_lead();
  for (i64 number = (i64)blockIdx.x * blockDim.x + threadIdx.x; number < cells; number += (i64)gridDim.x * blockDim.x) {
    u8* cell = tw_cell(tensor, number);
    for (i32 byte = 0; byte < tensor.element_bytes; ++byte) cell[byte] = 0;
  }
}

// Adds up the dense copies of an Exclusive operand. Each row of a block sums a run of them, and the first row those.
extern "C" __global__ void tw_sum_parts_T(const __grid_constant__ tw_tensor tensor, i64 cells, const T* copies,
                                          i64 part_stride, i32 parts) {
  __shared__ T runs[512];
  const i64 number = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i32 first = parts * threadIdx.y / blockDim.y, end = parts * (threadIdx.y + 1) / blockDim.y;
  if (tw_follow()) return;
  tw_lead();
  T total = 0;
  for (i32 part = first; part < end && number < cells; part += 24) {
    T terms[24];
    tw_unrolled(i, 24) terms[i] = part + i < end ? copies[(part + i) * part_stride + number] : 0;
    tw_unrolled(i, 24) total = tw_add_T(total, terms[i]);
  }
  runs[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y || number >= cells) return;
  for (i32 row = 1; row < blockDim.y; ++row) total = tw_add_T(total, runs[row * blockDim.x + threadIdx.x]);
  *(T*)tw_cell(tensor, number) = total;
}
