#include "tilewheel_cuda_driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

tw_cuda_driver tw_cu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_open, is_known[TW_CUDA_MAX_DEVICES];
static tw_cuda_gpu gpus[TW_CUDA_MAX_DEVICES];
static void* pools[TW_CUDA_MAX_DEVICES];

tw_status tw_cuda_check(int result, const char* doing, char* error) {
  if (result == 0) return TW_OK;
  const char* words = NULL;
  tw_cu.cuGetErrorString(result, &words);
  snprintf(error, TW_ERROR_SIZE, "cannot %s: %s (CUDA error %d)", doing, words ? words : "unknown error", result);
  return result == CU_OUT_OF_MEMORY ? TW_NO_MEMORY : TW_FAILED;
}

static tw_status open_driver(char* error) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    snprintf(error, TW_ERROR_SIZE, "the NVIDIA driver is missing (%s); install it, or pass CPU arrays", dlerror());
    return TW_FAILED;
  }
  int is_complete = 1, version = 0;
#define X(name, parameters) is_complete &= (tw_cu.name = (int(*) parameters)dlsym(library, #name)) != NULL;
  TW_CUDA_DRIVER_CALLS(X)
#undef X
  if (tw_cu.cuDriverGetVersion) tw_cu.cuDriverGetVersion(&version);
  // TW_CUDA_MAJOR is that of the NVRTC that built the kernels. Any driver of that major version loads them.
  if (!is_complete || version / 1000 < TW_CUDA_MAJOR) {
    snprintf(error, TW_ERROR_SIZE, "the NVIDIA driver is for CUDA %d.%d, and these kernels need %d.0 or later%s",
             version / 1000, version % 1000 / 10, TW_CUDA_MAJOR,
             version / 1000 == 12 && TW_CUDA_MAJOR > 12 ? "; update it, or build with tilewheel-cuda[cuda12]" : "");
    return TW_FAILED;
  }
  return tw_cuda_check(tw_cu.cuInit(0), "start the NVIDIA driver", error);
}

tw_status tw_cuda_init(char* error) {
  if (is_open) return TW_OK;
  pthread_mutex_lock(&lock);
  const tw_status status = is_open ? TW_OK : open_driver(error);
  is_open = status == TW_OK;
  pthread_mutex_unlock(&lock);
  return status;
}

static int describe(int id, tw_cuda_gpu* gpu) {
  int major = 0, minor = 0, result = tw_cu.cuDeviceGet(&gpu->ordinal, id);
  if (!result) result = tw_cu.cuDeviceGetAttribute(&major, CU_CAPABILITY_MAJOR, gpu->ordinal);
  if (!result) result = tw_cu.cuDeviceGetAttribute(&minor, CU_CAPABILITY_MINOR, gpu->ordinal);
  if (!result) result = tw_cu.cuDeviceGetAttribute(&gpu->multiprocessors, CU_MULTIPROCESSOR_COUNT, gpu->ordinal);
  gpu->capability = 10 * major + minor;
  return result ? result : tw_cu.cuDevicePrimaryCtxRetain(&gpu->context, gpu->ordinal);
}

tw_status tw_cuda_find_gpu(tw_device device, const tw_cuda_gpu** gpu, char* error) {
  if (device.id < 0 || device.id >= TW_CUDA_MAX_DEVICES) {
    snprintf(error, TW_ERROR_SIZE, "cuda:%d is past the limit of %d GPUs", device.id, TW_CUDA_MAX_DEVICES);
    return TW_BAD_ARGUMENT;
  }
  *gpu = &gpus[device.id];
  if (is_known[device.id]) return TW_OK;
  tw_status status = tw_cuda_init(error);
  if (status) return status;
  pthread_mutex_lock(&lock);
  if (!is_known[device.id]) status = tw_cuda_check(describe(device.id, &gpus[device.id]), "open the GPU", error);
  is_known[device.id] = status == TW_OK;
  pthread_mutex_unlock(&lock);
  return status;
}

static tw_status push_primary(const tw_cuda_gpu* gpu, int* is_pushed, char* error) {
  const int result = tw_cu.cuCtxPushCurrent_v2(gpu->context);
  *is_pushed = !result;
  return tw_cuda_check(result, "switch to the arguments' GPU", error);
}

tw_status tw_cuda_enter(const tw_cuda_gpu* gpu, int* is_pushed, uint64_t* context, char* error) {
  void* current = NULL;
  unsigned long long id;
  int ordinal;
  *is_pushed = 0, *context = 0;
  tw_cu.cuCtxGetCurrent(&current);
  if (current == gpu->context) return TW_OK;
  if (!current || tw_cu.cuCtxGetDevice(&ordinal) || ordinal != gpu->ordinal || tw_cu.cuCtxGetId(current, &id))
    return push_primary(gpu, is_pushed, error);
  return *context = id + 1, TW_OK;
}

void tw_cuda_leave(int is_pushed) {
  void* popped;
  if (is_pushed) tw_cu.cuCtxPopCurrent_v2(&popped);
}

void* tw_cuda_pool(const tw_cuda_gpu* gpu, uint64_t kept_bytes) {
  void** pool = &pools[gpu - gpus];
  pthread_mutex_lock(&lock);
  if (!*pool) {
    const cu_pool_properties on_device = {.allocation_type = 1, .location_type = 1, .location_id = gpu->ordinal};
    // Relaxed, so that making the pool does not spoil a graph that is being captured.
    int mode = CU_CAPTURE_MODE_RELAXED;
    tw_cu.cuThreadExchangeStreamCaptureMode(&mode);
    if (tw_cu.cuMemPoolCreate(pool, &on_device))
      *pool = NULL;
    else
      tw_cu.cuMemPoolSetAttribute(*pool, CU_POOL_RELEASE_THRESHOLD, &kept_bytes);
    tw_cu.cuThreadExchangeStreamCaptureMode(&mode);
  }
  void* found = *pool;
  pthread_mutex_unlock(&lock);
  return found;
}

// A graph's end may not call the driver, so its workspaces are kept for later captures.
typedef struct workspace {
  struct workspace* next;
  const tw_cuda_gpu* gpu;
  void *data, *stream;
  size_t bytes;
  uint64_t context, capture;
  atomic_bool is_free;
} workspace;

static workspace* workspaces;

static void leave_workspace(void* own) { ((workspace*)own)->is_free = true; }

static int add_workspace(const tw_cuda_gpu* gpu, uint64_t context, size_t bytes, workspace** added) {
  workspace* fresh = calloc(1, sizeof *fresh);
  if (!fresh) return CU_OUT_OF_MEMORY;
  fresh->bytes = 1 << 20;
  while (fresh->bytes < bytes) fresh->bytes *= 2;
  const int result = tw_cu.cuMemAlloc_v2(&fresh->data, fresh->bytes);
  if (result) return free(fresh), result;
  fresh->gpu = gpu, fresh->context = context, fresh->is_free = true, fresh->next = workspaces;
  *added = workspaces = fresh;
  return 0;
}

int tw_cuda_graph_workspace(const tw_cuda_gpu* gpu, uint64_t context, void* stream, size_t bytes, void** data) {
  int status = 0, mode = CU_CAPTURE_MODE_RELAXED;
  uint64_t capture = 0;
  void *graph = NULL, *object;
  *data = NULL;
  int result = tw_cu.cuStreamGetCaptureInfo_v2(stream, &status, &capture, &graph, NULL, NULL);
  if (result || status != CU_CAPTURE_ACTIVE) return result;
  pthread_mutex_lock(&lock);
  tw_cu.cuThreadExchangeStreamCaptureMode(&mode);
  workspace* found = NULL;
  for (workspace* each = workspaces; each; each = each->next) {
    const bool is_own = !each->is_free && each->capture == capture && each->stream == stream;
    const bool fits = each->gpu == gpu && each->context == context && each->bytes >= bytes;
    if (fits && (is_own || (each->is_free && !found))) found = each;
  }
  if (!found) result = add_workspace(gpu, context, bytes, &found);
  if (!result && found->is_free) {
    result = tw_cu.cuUserObjectCreate(&object, found, leave_workspace, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    if (!result) result = tw_cu.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (!result) found->is_free = false, found->capture = capture, found->stream = stream;
  }
  if (!result) *data = found->data;
  tw_cu.cuThreadExchangeStreamCaptureMode(&mode);
  pthread_mutex_unlock(&lock);
  return result;
}

static tw_status enter_device(tw_device device, int* is_pushed, char* error) {
  const tw_cuda_gpu* gpu;
  uint64_t context;
  const tw_status status = tw_cuda_find_gpu(device, &gpu, error);
  return status ? status : tw_cuda_enter(gpu, is_pushed, &context, error);
}

tw_status tw_cuda_allocate(const tw_call* call, size_t bytes, void** data) {
  int is_pushed = 0;
  tw_status status = enter_device(call->device, &is_pushed, call->error);
  if (!status) status = tw_cuda_check(tw_cu.cuMemAlloc_v2(data, bytes ? bytes : 1), "allocate memory", call->error);
  tw_cuda_leave(is_pushed);
  return status;
}

// Under unified addressing, which every 64-bit process has, the device sees pinned memory at the host's address.
// It belongs to the primary context, since it outlasts the call's.
tw_status tw_cuda_allocate_mapped(const tw_call* call, size_t bytes, void** data) {
  int is_pushed = 0, mode = CU_CAPTURE_MODE_RELAXED;
  const tw_cuda_gpu* gpu;
  tw_status status = tw_cuda_find_gpu(call->device, &gpu, call->error);
  if (!status) status = push_primary(gpu, &is_pushed, call->error);
  if (status) return status;
  tw_cu.cuThreadExchangeStreamCaptureMode(&mode);
  const int result = tw_cu.cuMemHostAlloc(data, bytes ? bytes : 1, CU_HOST_PORTABLE | CU_HOST_MAPPED);
  tw_cu.cuThreadExchangeStreamCaptureMode(&mode);
  tw_cuda_leave(is_pushed);
  if (!result) memset(*data, 0, bytes);
  return tw_cuda_check(result, "allocate pinned memory", call->error);
}

void tw_cuda_release(tw_device device, void* data) {
  int is_pushed = 0;
  char error[TW_ERROR_SIZE];
  if (enter_device(device, &is_pushed, error) == TW_OK) tw_cu.cuMemFree_v2(data);
  tw_cuda_leave(is_pushed);
}

tw_status tw_cuda_synchronize(const tw_call* call) {
  int is_pushed = 0;
  tw_status status = enter_device(call->device, &is_pushed, call->error);
  if (!status) status = tw_cuda_check(tw_cu.cuStreamSynchronize(call->stream), "finish the kernel", call->error);
  tw_cuda_leave(is_pushed);
  return status;
}
