// The few calls of the CUDA driver that the launcher makes. libcuda is opened at the first one.
#ifndef TILEWHEEL_CUDA_DRIVER_H
#define TILEWHEEL_CUDA_DRIVER_H

#include "tilewheel_backend.h"

#define TW_CUDA_MAX_DEVICES 64

// From cuda.h.
enum { CU_OUT_OF_MEMORY = 2, CU_INVALID_IMAGE = 200, CU_NO_BINARY_FOR_GPU = 209, CU_UNSUPPORTED_PTX_VERSION = 222 };
enum { CU_MULTIPROCESSOR_COUNT = 16, CU_CAPABILITY_MAJOR = 75, CU_CAPABILITY_MINOR = 76 };
enum { CU_MAX_DYNAMIC_SHARED_BYTES = 8, CU_POOL_RELEASE_THRESHOLD = 4, CU_L2_PROMOTION_128 = 2 };
enum { CU_PROGRAMMATIC_STREAM_SERIALIZATION = 6, CU_CAPTURE_MODE_RELAXED = 2 };
enum { CU_CAPTURE_ACTIVE = 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1, CU_GRAPH_USER_OBJECT_MOVE = 1 };
enum { CU_HOST_PORTABLE = 1, CU_HOST_MAPPED = 2 };

typedef struct {
  int allocation_type, handle_types, location_type, location_id;
  unsigned char unused[72];
} cu_pool_properties;

typedef struct {
  _Alignas(128) uint64_t opaque[16];
} cu_tensor_map;

typedef struct {
  int id;
  _Alignas(8) int value;
  unsigned char unused[60];
} cu_launch_attribute;

typedef struct {
  unsigned blocks[3], threads[3], shared_bytes;
  void* stream;
  const cu_launch_attribute* attributes;
  unsigned attribute_count;
} cu_launch;

#define TW_CUDA_DRIVER_CALLS(X)                                                                                       \
  X(cuInit, (unsigned))                                                                                               \
  X(cuDriverGetVersion, (int*))                                                                                       \
  X(cuGetErrorString, (int, const char**))                                                                            \
  X(cuDeviceGet, (int*, int))                                                                                         \
  X(cuDeviceGetAttribute, (int*, int, int))                                                                           \
  X(cuDevicePrimaryCtxRetain, (void**, int))                                                                          \
  X(cuCtxGetDevice, (int*))                                                                                           \
  X(cuCtxGetId, (void*, unsigned long long*))                                                                         \
  X(cuCtxGetCurrent, (void**))                                                                                        \
  X(cuCtxPushCurrent_v2, (void*))                                                                                     \
  X(cuCtxPopCurrent_v2, (void**))                                                                                     \
  X(cuModuleLoadData, (void**, const void*))                                                                          \
  X(cuModuleGetFunction, (void**, void*, const char*))                                                                \
  X(cuFuncSetAttribute, (void*, int, int))                                                                            \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int*, void*, int, size_t))                                          \
  X(cuLaunchKernelEx, (const cu_launch*, void*, void**, void**))                                                      \
  X(cuMemHostAlloc, (void**, size_t, unsigned))                                                                       \
  X(cuMemAlloc_v2, (void**, size_t))                                                                                  \
  X(cuStreamSynchronize, (void*))                                                                                     \
  X(cuMemFree_v2, (void*))                                                                                            \
  X(cuMemsetD8Async, (void*, unsigned char, size_t, void*))                                                           \
  X(cuMemPoolCreate, (void**, const cu_pool_properties*))                                                             \
  X(cuMemPoolSetAttribute, (void*, int, void*))                                                                       \
  X(cuMemAllocFromPoolAsync, (void**, size_t, void*, void*))                                                          \
  X(cuStreamGetCaptureInfo_v2, (void*, int*, uint64_t*, void**, void*, size_t*))                                      \
  X(cuUserObjectCreate, (void**, void*, void (*)(void*), unsigned, unsigned))                                         \
  X(cuGraphRetainUserObject, (void*, void*, unsigned, unsigned))                                                      \
  X(cuMemFreeAsync, (void*, void*))                                                                                   \
  X(cuThreadExchangeStreamCaptureMode, (int*))                                                                        \
  X(cuTensorMapEncodeTiled, (cu_tensor_map*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, \
                             const uint32_t*, int, int, int, int))

typedef struct {
#define X(name, parameters) int(*name) parameters;
  TW_CUDA_DRIVER_CALLS(X)
#undef X
} tw_cuda_driver;

typedef struct {
  int ordinal, capability, multiprocessors;
  void* context;  // the primary one, which PyTorch, CuPy and JAX use
} tw_cuda_gpu;

// Filled once tw_cuda_init has succeeded.
extern tw_cuda_driver tw_cu;

tw_status tw_cuda_init(char* error);

// TW_OK for a result of 0; else writes "cannot <doing>: <the driver's words>".
tw_status tw_cuda_check(int result, const char* doing, char* error);

tw_status tw_cuda_find_gpu(tw_device device, const tw_cuda_gpu** gpu, char* error);

// Keeps the current context if it is on this GPU, and else makes the primary one current. `context` is then 0 for the
// primary one, and for another a number that no later one has. Pass what it gives in `is_pushed` to tw_cuda_leave.
tw_status tw_cuda_enter(const tw_cuda_gpu* gpu, int* is_pushed, uint64_t* context, char* error);
void tw_cuda_leave(int is_pushed);

// The pool that workspaces come from, which keeps up to `kept_bytes` between calls. NULL if the GPU has no pools.
void* tw_cuda_pool(const tw_cuda_gpu* gpu, uint64_t kept_bytes);

// If the stream is being captured, sets `data` to memory that lasts as long as the graph and its instances.
// Otherwise that is NULL. Launches of one capture on one stream share it.
// A graph with allocation nodes could be instantiated only once.
int tw_cuda_graph_workspace(const tw_cuda_gpu* gpu, uint64_t context, void* stream, size_t bytes, void** data);

// The members of tw_kernel_table that are the same for every program.
tw_status tw_cuda_allocate(const tw_call* call, size_t bytes, void** data);
tw_status tw_cuda_allocate_mapped(const tw_call* call, size_t bytes, void** data);
void tw_cuda_release(tw_device device, void* data);
tw_status tw_cuda_synchronize(const tw_call* call);

#endif
