#include "tilewheel_cuda.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tilewheel_cuda_lzma.h"

#define OLDEST_PTX (TW_CUDA_MAJOR == 12 ? "8.0" : "9.0")  // that of CUDA 12.0 or 13.0
#define MAX_WORKSPACE_BYTES (64 << 20)
#define MAX_PADDED_BYTES (1ll << 31)
#define CELLS_WORTH_TRANSPOSING (1 << 18)
#define CELLS_A_THREAD_WORTH_TRANSPOSING 64
#define BLOCKS_WORTH_GROWING 64  // for each multiprocessor
#define BYTES_WORTH_PADDING (8 << 10)
#define THIN_BYTES_WORTH_PADDING (1 << 20)
#define HELPER_BITS 9
#define HELPER_THREADS (1 << HELPER_BITS)  // as in tw_sum_parts_T and tw_transpose
#define MAX_HELPER_ROWS 16
#define PARTS_A_ROW 8
#define MAX_PARTS_IN_ONE_RUN 128  // the roundings of more could come to 10^-5
#define MAX_CELLS_CLEARED_BY_KERNEL (1 << 16)
#define MEMORY_BYTES_A_CYCLE 1500.0
#define WORKSPACE_BYTES_A_CYCLE 600.0  // written and then read

// A program as loaded in one context.
typedef struct tw_cuda_module {
  struct tw_cuda_module* next;  // on the same GPU
  uint64_t context;
  const tw_cuda_image* image;
  void* handle;
  void* _Atomic helpers;  // loaded when the first is needed
  bool is_oldest_ptx;
  struct {
    void* _Atomic handle;
    _Atomic int resident;
  } functions[];  // each is looked up at its first launch, which is when the driver loads it
} module;

// A call under way.
typedef struct {
  const tw_cuda_program* program;
  const tw_call* call;
  const tw_cuda_gpu* gpu;
  module* module;
  uint64_t context;
  int is_pushed;
} session;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static int64_t cells_of(const tw_tensor* tensor) {
  int64_t cells = 1;
  for (int dimension = 0; dimension < tensor->rank; ++dimension) cells *= tensor->shape[dimension];
  return cells;
}

// The first that should run here, from `image` on. The table has the newest machine code first, and PTX last.
static const tw_cuda_image* next_image(const tw_cuda_program* program, int has, const tw_cuda_image* image) {
  for (; image < program->images + program->image_count; ++image) {
    const bool is_family = image->runs_on == TW_CUDA_THIS_FAMILY && has / 10 == image->capability / 10;
    if (has == image->capability || (has > image->capability && (is_family || image->runs_on == TW_CUDA_ANY_LATER)))
      return image;
  }
  return NULL;
}

static tw_status find_image(const tw_cuda_program* program, const tw_cuda_gpu* gpu, const tw_cuda_image** found,
                            char* error) {
  const int has = gpu->capability;
  if ((*found = next_image(program, has, program->images))) return TW_OK;
  snprintf(
      error, TW_ERROR_SIZE,
      "%s was built for %s, and GPU %d is sm_%d; build it with a target that `tilewheel targets` lists for that GPU",
      program->name, program->archs, gpu->ordinal, has);
  return TW_FAILED;
}

tw_status tw_cuda_supports(const tw_cuda_program* program, tw_device device, char* error) {
  const tw_cuda_gpu* gpu;
  const tw_cuda_image* image;
  const tw_status status = tw_cuda_find_gpu(device, &gpu, error);
  return status ? status : find_image(program, gpu, &image, error);
}

// Each NVRTC marks PTX with its own version, which an older driver refuses even if it knows every instruction.
static void mark_as_oldest(char* ptx) {
  char* version = strstr(ptx, "\n.version ") + strlen("\n.version ");
  memset(version, ' ', strcspn(version, "\n"));
  memcpy(version, OLDEST_PTX, strlen(OLDEST_PTX));
}

static int load_code(void** handle, const tw_blob* compressed, bool as_oldest_ptx) {
  char* code = tw_cuda_expand(compressed->data);
  if (!code) return CU_OUT_OF_MEMORY;
  if (as_oldest_ptx) mark_as_oldest(code);
  const int result = tw_cu.cuModuleLoadData(handle, code);
  free(code);
  return result;
}

static tw_status load(session* s, module* _Atomic* first) {
  const tw_cuda_image *image, *next;
  tw_status status = find_image(s->program, s->gpu, &image, s->call->error);
  if (status) return status;
  void* handle;
  const char* doing = "load the kernel";
  int result = load_code(&handle, image->code, false);
  // A chip can refuse its family's machine code, as Jetson's do.
  while ((result == CU_NO_BINARY_FOR_GPU || result == CU_INVALID_IMAGE) &&
         (next = next_image(s->program, s->gpu->capability, image + 1)))
    result = load_code(&handle, (image = next)->code, false);
  const bool is_too_new = result == CU_UNSUPPORTED_PTX_VERSION && image->runs_on == TW_CUDA_ANY_LATER;
  if (is_too_new) {
    doing = "load PTX from a newer CUDA than the driver's; update the driver, or build for this GPU's architecture";
    result = load_code(&handle, image->code, true);
  }
  module* loaded = result ? NULL : calloc(1, sizeof(module) + image->kernel_count * sizeof loaded->functions[0]);
  if (!loaded) return tw_cuda_check(result ? result : CU_OUT_OF_MEMORY, doing, s->call->error);
  loaded->next = *first, loaded->context = s->context, loaded->image = image, loaded->handle = handle;
  loaded->is_oldest_ptx = is_too_new;
  *first = s->module = loaded;
  return TW_OK;
}

static module* find_module(module* each, uint64_t context) {
  while (each && each->context != context) each = each->next;
  return each;
}

// Whether or not it fails, end with tw_cuda_leave(s->is_pushed).
static tw_status begin(session* s, tw_cuda_program* program, const tw_call* call) {
  *s = (session){.program = program, .call = call};
  tw_status status = tw_cuda_find_gpu(call->device, &s->gpu, call->error);
  if (!status) status = tw_cuda_enter(s->gpu, &s->is_pushed, &s->context, call->error);
  if (status) return status;
  module* _Atomic* first = &program->modules[call->device.id];
  if ((s->module = find_module(*first, s->context))) return TW_OK;
  pthread_mutex_lock(&loading);
  if (!(s->module = find_module(*first, s->context))) status = load(s, first);
  pthread_mutex_unlock(&loading);
  return status;
}

// Code for sm_90 and later waits for the kernel before it by itself, so it may start early.
static int start(const session* s, void* function, cu_launch launch, void** arguments) {
  static const cu_launch_attribute early = {.id = CU_PROGRAMMATIC_STREAM_SERIALIZATION, .value = 1};
  launch.stream = s->call->stream;
  launch.attributes = &early;
  launch.attribute_count = s->module->image->capability >= 90;
  return tw_cu.cuLaunchKernelEx(&launch, function, arguments, NULL);
}

// Runs one of the kernels that give `rows` threads to each of `cells`.
static int run_on_cells(const session* s, void* handle, const char* name, int64_t cells, unsigned rows, void** arguments) {
  void* function;
  const int result = tw_cu.cuModuleGetFunction(&function, handle, name);
  const unsigned width = HELPER_THREADS / rows, blocks = least(divide_up(cells, width), INT32_MAX);
  if (result || !blocks) return result;
  return start(s, function, (cu_launch){.blocks = {blocks, 1, 1}, .threads = {width, rows, 1}}, arguments);
}

static int run_helper(const session* s, const char* name, int64_t cells, void** arguments) {
  module* const own = s->module;
  int result = 0;
  if (!own->helpers) {
    void* handle;
    pthread_mutex_lock(&loading);
    if (!own->helpers && !(result = load_code(&handle, own->image->helpers, own->is_oldest_ptx))) own->helpers = handle;
    pthread_mutex_unlock(&loading);
  }
  return result ? result : run_on_cells(s, own->helpers, name, cells, 1, arguments);
}

static bool is_dense(const tw_tensor* tensor) {
  int64_t stride = 1;
  for (int dimension = tensor->rank - 1; dimension >= 0; stride *= tensor->shape[dimension--])
    if (tensor->strides[dimension] != stride) return false;
  return true;
}

static int clear(const session* s, const tw_tensor* tensor) {
  int64_t cells = cells_of(tensor);
  void* arguments[] = {(void*)tensor, &cells};
  // A kernel, unlike the driver's own clearing, can start early.
  if (cells <= MAX_CELLS_CLEARED_BY_KERNEL || !is_dense(tensor)) return run_helper(s, "tw_clear", cells, arguments);
  return tw_cu.cuMemsetD8Async(tensor->data, 0, cells * tensor->element_bytes, s->call->stream);
}

static int encode(cu_tensor_map* encoded, const tw_cuda_map* map, const tw_tensor* tensor, const tw_call* call) {
  uint32_t steps[TW_CUDA_MAX_MAP_RANK] = {1, 1, 1, 1, 1}, box[TW_CUDA_MAX_MAP_RANK];
  uint64_t shape[TW_CUDA_MAX_MAP_RANK], strides[TW_CUDA_MAX_MAP_RANK];
  if (map->steps) map->steps(call, steps);
  for (int place = 0; place < tensor->rank; ++place) {
    shape[place] = tensor->shape[map->dimensions[place]];
    strides[place] = shape[place] > 1 ? tensor->strides[map->dimensions[place]] * tensor->element_bytes : 16;
    box[place] = map->box[place] * steps[place];
  }
  // The swizzles of 32, 64 and 128 bytes are numbered 1 to 3.
  const int swizzle = __builtin_ctz(box[0] * tensor->element_bytes) - 4;
  return tw_cu.cuTensorMapEncodeTiled(encoded, map->type, tensor->rank, tensor->data, shape, strides + 1, box, steps, 0,
                                      swizzle, CU_L2_PROMOTION_128, 0);
}

static int64_t resident_clusters(const session* s, const tw_cuda_kernel* kernel) {
  return divide_up(s->gpu->multiprocessors * kernel->resident, kernel->cluster);
}

static int64_t clusters_to_start(const session* s, const tw_cuda_kernel* kernel, int64_t instances) {
  const int64_t all = least(instances, INT32_MAX / kernel->cluster);
  if (!kernel->run) return all;
  // Runs of several instances pay only if the last round is nearly full, or one of many.
  const int64_t resident = resident_clusters(s, kernel), round = resident * kernel->run;
  return kernel->run == 1 || 10 * instances >= 9 * round * divide_up(instances, round) ? least(all, resident) : all;
}

// Gives the kernel's function, and how many of its blocks fit on a multiprocessor.
static int find_function(const session* s, const tw_cuda_kernel* kernel, void** function, int* resident) {
  const ptrdiff_t place = kernel - s->module->image->kernels;
  if ((*function = s->module->functions[place].handle)) return *resident = s->module->functions[place].resident, 0;
  int result = tw_cu.cuModuleGetFunction(function, s->module->handle, kernel->name);
  if (!result) result = tw_cu.cuFuncSetAttribute(*function, CU_MAX_DYNAMIC_SHARED_BYTES, kernel->shared_bytes);
  if (!result && !(*resident = kernel->resident))
    result =
        tw_cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(resident, *function, kernel->threads, kernel->shared_bytes);
  if (result) return result;
  s->module->functions[place].resident = *resident;
  s->module->functions[place].handle = *function;
  return 0;
}

static int run(const session* s, const tw_cuda_kernel* kernel, void* function, const tw_tensor* operands,
               int64_t clusters, int32_t parts, const int64_t* part_strides) {
  int result = 0, count = 0, map_count = 0;
  for (; kernel->parameters[count].kind != TW_CUDA_END; ++count)
    map_count += kernel->parameters[count].kind == TW_CUDA_MAP;
  const void* arguments[count + 1];
  cu_tensor_map maps[map_count + 1];
  int32_t has_map[map_count + 1];
  for (int place = 0; place < count && !result; ++place) {
    const int index = kernel->parameters[place].index;
    switch (kernel->parameters[place].kind) {
      case TW_CUDA_OPERAND: arguments[place] = &operands[index].data; break;
      case TW_CUDA_STRIDE: arguments[place] = &operands[index].strides[kernel->parameters[place].dimension]; break;
      case TW_CUDA_DIM: arguments[place] = &s->call->dims[index]; break;
      case TW_CUDA_SCALAR: arguments[place] = &s->call->scalars[index]; break;
      case TW_CUDA_PARTS: arguments[place] = &parts; break;
      case TW_CUDA_PART_STRIDE: arguments[place] = &part_strides[index]; break;
      case TW_CUDA_HAS_MAP: arguments[place] = &has_map[index]; break;
      default: {
        const tw_cuda_map* map = &kernel->maps[index];
        arguments[place] = &maps[index];
        has_map[index] = !map->suits || map->suits(s->call);
        if (has_map[index]) result = encode(&maps[index], map, &operands[map->operand], s->call);
      }
    }
  }
  if (result) return result;
  unsigned growth = 1;
  while (growth < kernel->growth && clusters / growth >= 2 * BLOCKS_WORTH_GROWING * s->gpu->multiprocessors) growth *= 2;
  const unsigned blocks = clusters_to_start(s, kernel, divide_up(clusters, growth) * parts) * kernel->cluster;
  const cu_launch launch = {
      .blocks = {blocks, 1, 1}, .threads = {kernel->threads * growth, 1, 1}, .shared_bytes = kernel->shared_bytes};
  return start(s, function, launch, (void**)arguments);
}

// The elements that a copy of an operand takes in a workspace: none unless it is Exclusive.
static int64_t part_stride(const session* s, int operand) {
  return s->program->sum_kernels[operand] ? divide_up(cells_of(&s->call->operands[operand]), 16) * 16 : 0;
}

static int64_t part_bytes(const session* s) {
  int64_t bytes = 0;
  for (int index = 0; index < s->program->operand_count; ++index)
    bytes += part_stride(s, index) * s->call->operands[index].element_bytes;
  return bytes;
}

// Where the order of Exclusive operands would leave the GPU idle, parts of the instances add to copies of their own.
static int32_t count_parts(const session* s, const tw_cuda_kernel* kernel, tw_cuda_work work, int resident) {
  const int64_t bytes = work.ordered > 1 && work.clusters > 0 ? part_bytes(s) : 0;
  if (!bytes) return 1;
  const int64_t room = least(resident, 4) * s->gpu->multiprocessors / (work.clusters * kernel->cluster);
  const int64_t most = least(least(work.ordered, room), MAX_WORKSPACE_BYTES / bytes);
  return most > 1 ? divide_up(work.ordered, divide_up(work.ordered, most)) : 1;
}

// Memory that lasts for the launches between this and `give_back`: the graph's own during a capture, or else the pool's.
static int borrow(const session* s, void* pool, int64_t bytes, void** workspace, bool* is_pooled) {
  const int result = tw_cuda_graph_workspace(s->gpu, s->context, s->call->stream, bytes, workspace);
  *is_pooled = !result && !*workspace;
  return *is_pooled ? tw_cu.cuMemAllocFromPoolAsync(workspace, bytes, pool, s->call->stream) : result;
}

static int give_back(const session* s, void* workspace, bool is_pooled, int result) {
  const int freed = is_pooled ? tw_cu.cuMemFreeAsync(workspace, s->call->stream) : 0;
  return result ? result : freed;
}

static int run_in_parts(const session* s, const tw_cuda_kernel* kernel, tw_cuda_work work) {
  const int count = s->program->operand_count;
  const tw_tensor* operands = s->call->operands;
  void *function, *workspace;
  int resident, result = find_function(s, kernel, &function, &resident);
  if (result) return result;
  int64_t part_strides[count + 1];
  for (int index = 0; index < count; ++index) part_strides[index] = part_stride(s, index);
  const int32_t parts = count_parts(s, kernel, work, resident);
  void* pool = parts > 1 ? tw_cuda_pool(s->gpu, MAX_PADDED_BYTES) : NULL;
  if (!pool) {
    const bool is_overwritten = kernel->fills_parts && work.clusters > 0 && work.ordered > 0;
    for (int index = 0; index < count && !result && !is_overwritten; ++index)
      if (part_strides[index]) result = clear(s, &operands[index]);
    return result || work.clusters <= 0 ? result : run(s, kernel, function, operands, work.clusters, 1, part_strides);
  }

  const int64_t bytes = part_bytes(s);
  bool is_pooled;
  if ((result = borrow(s, pool, parts * bytes, &workspace, &is_pooled))) return result;
  tw_tensor copies[count];
  char* next = workspace;
  for (int index = 0; index < count; ++index) {
    tw_tensor* copy = memcpy(&copies[index], &operands[index], sizeof(tw_tensor));
    if (!part_strides[index]) continue;
    copy->data = next;
    next += parts * part_strides[index] * copy->element_bytes;
    int64_t stride = 1;
    for (int dimension = copy->rank - 1; dimension >= 0; stride *= copy->shape[dimension--])
      copy->strides[dimension] = stride;
  }
  if (!kernel->fills_parts) result = tw_cu.cuMemsetD8Async(workspace, 0, parts * bytes, s->call->stream);
  if (!result) result = run(s, kernel, function, copies, work.clusters, parts, part_strides);
  // Where each of a few parts is one instance, a single run of additions keeps the grid's order to the bit.
  const bool is_one_run = parts == work.ordered && parts <= MAX_PARTS_IN_ONE_RUN;
  int rows = 1;
  while (!is_one_run && rows < MAX_HELPER_ROWS && rows * PARTS_A_ROW < parts) rows *= 2;
  for (int index = 0; index < count && !result; ++index) {
    int64_t cells = cells_of(&operands[index]);
    void* arguments[] = {(void*)&operands[index], &cells, &copies[index].data, &part_strides[index], (void*)&parts};
    if (part_strides[index])
      result = run_on_cells(s, s->module->handle, s->program->sum_kernels[index], cells, rows, arguments);
  }
  return give_back(s, workspace, is_pooled, result);
}

static double operand_bytes(const session* s) {
  double bytes = 0;
  for (const tw_tensor* each = s->call->operands; each < s->call->operands + s->program->operand_count; ++each)
    bytes += (double)cells_of(each) * each->element_bytes;
  return bytes;
}

static double cycles(const session* s, const tw_cuda_kernel* kernel, tw_cuda_work work) {
  if (!kernel->resident) return 0;
  const int32_t parts = count_parts(s, kernel, work, kernel->resident);
  const double rounds = divide_up(work.clusters * parts, resident_clusters(s, kernel)) * divide_up(work.ordered, parts);
  const double working = rounds * work.cycles_each_round + work.cycles_once;
  if (work.ordered <= 1) return working;
  // A tiling that outruns memory gains little by it, and still pays for its copies.
  const double reading = operand_bytes(s) / MEMORY_BYTES_A_CYCLE;
  const double waiting = reading > working ? 0.9 * (reading - working) : 0;
  return working + waiting + (parts > 1) * parts * part_bytes(s) / WORKSPACE_BYTES_A_CYCLE;
}

static const tw_cuda_kernel* choose(const session* s, tw_cuda_work* chosen_work) {
  const tw_cuda_image* image = s->module->image;
  const tw_cuda_kernel* chosen = NULL;
  double shortest = 0;
  for (const tw_cuda_kernel* kernel = image->kernels; kernel < image->kernels + image->kernel_count; ++kernel) {
    tw_cuda_work work;
    if (chosen && !(chosen->resident && kernel->resident)) break;
    if (!kernel->fits(s->call, &work)) continue;
    const double time = cycles(s, kernel, work);
    if (!chosen || time < shortest) chosen = kernel, shortest = time, *chosen_work = work;
  }
  return chosen;
}

static bool is_loaded_in_boxes(const tw_cuda_image* image, int operand) {
  for (const tw_cuda_kernel* kernel = image->kernels; kernel < image->kernels + image->kernel_count; ++kernel)
    for (const tw_cuda_parameter* each = kernel->parameters; each->kind != TW_CUDA_END; ++each)
      if (each->kind == TW_CUDA_MAP && kernel->maps[each->index].operand == operand && !kernel->maps[each->index].suits)
        return true;
  return false;
}

// Makes `tensor` a copy at `offset` whose rows start on lines, and gives its bytes: none if the engine takes it as it is.
static int64_t lay_out_copy(tw_tensor* tensor, int along, int64_t offset) {
  bool is_fit = tensor->strides[along] == 1 && (uintptr_t)tensor->data % 16 == 0;
  int64_t strides[tensor->rank], bytes = divide_up(tensor->shape[along] * tensor->element_bytes, 16) * 16;
  for (int dimension = tensor->rank - 1; dimension >= 0; --dimension) {
    const int64_t own = tensor->shape[dimension] > 1 ? tensor->strides[dimension] : 0;
    strides[dimension] = dimension == along ? 1 : own ? bytes / tensor->element_bytes : 0;
    if (dimension == along || !own) continue;
    is_fit &= own > 0 && own * tensor->element_bytes % 16 == 0;
    bytes = least(bytes, MAX_PADDED_BYTES + 16ll) * tensor->shape[dimension];
  }
  if (is_fit || !cells_of(tensor)) return 0;
  tensor->data = (void*)offset;
  memcpy(tensor->strides, strides, sizeof strides);
  return least(bytes, MAX_PADDED_BYTES + 16ll);
}

// Another dimension than `along` whose cells are neighbours, or -1.
static int transposed_dimension(const tw_tensor* tensor, int along) {
  for (int dimension = 0; dimension < tensor->rank && tensor->strides[along] > 1; ++dimension)
    if (tensor->strides[dimension] == 1 && tensor->shape[dimension] > 1) return dimension;
  return -1;
}

static int bits_for(int64_t extent) { return extent > 1 ? 64 - __builtin_clzll(extent - 1) : 0; }

static int pad(const session* s, tw_tensor from, tw_tensor to, int along, int64_t bytes) {
  for (int dimension = 0; dimension < from.rank; ++dimension)
    if (!to.strides[dimension]) from.shape[dimension] = 1;
  int across = transposed_dimension(&from, along);
  if (across < 0) {
    uint32_t lines = bytes / 16;
    return run_helper(s, "tw_pad", lines, (void*[]){&from, &to, &along, &lines});
  }
  // A tile of 32 KB is about square, unless one of the two extents is short.
  const int bits = from.element_bytes == 8 ? 12 : 13, narrow = least(bits_for(from.shape[along]), bits / 2);
  int row_bits = least(bits_for(from.shape[across]), least(bits - narrow, HELPER_BITS));
  int column_bits = least(bits - row_bits, HELPER_BITS);
  const int64_t tiles = cells_of(&from) / from.shape[across] / from.shape[along] *
                        divide_up(from.shape[across], 1 << row_bits) * divide_up(from.shape[along], 1 << column_bits);
  void* arguments[] = {&from, &to, &along, &across, &row_bits, &column_bits};
  return run_helper(s, "tw_transpose", tiles * HELPER_THREADS, arguments);
}

typedef enum { FOR_BOXES_AS_THEY_LIE, FOR_BOXES, IF_TRANSPOSED } copying;

// Where a row's cells lie close together, reading them as they are costs less than a copy.
static bool is_transposed(const tw_tensor* tensor) {
  const int last = tensor->rank - 1;
  return last > 0 && tensor->strides[last] * tensor->element_bytes > 8 && transposed_dimension(tensor, last) >= 0;
}

// Without a copy the call starts `threads`. If they are few, each waits for many loads in turn.
static bool is_to_copy(const session* s, int operand, copying which, double threads) {
  if (which != IF_TRANSPOSED) return is_loaded_in_boxes(s->module->image, operand);
  const tw_tensor* own = &s->call->operands[operand];
  if (!is_transposed(own)) return false;
  const double visits = s->program->visits(s->call, operand);
  const bool is_large = visits >= CELLS_WORTH_TRANSPOSING || visits >= CELLS_A_THREAD_WORTH_TRANSPOSING * threads;
  return is_large && visits > 0 && 4 * visits >= cells_of(own);
}

// A kernel that has no cost is a thin product's, which is bound by reading its large side. Only a small one is copied.
static bool is_worth_padding(const session* s, const tw_cuda_kernel* kernel, int64_t copied) {
  if (kernel->takes_any_strides) return false;
  const double bytes = operand_bytes(s);
  return kernel->resident ? bytes > BYTES_WORTH_PADDING : bytes > 4.0 * copied && bytes > THIN_BYTES_WORTH_PADDING;
}

// Runs a faster kernel than `usual` on copies of some inputs, if that is possible and pays.
static bool run_on_copies(session s, const tw_cuda_kernel* usual, tw_cuda_work work, copying which, int* result) {
  const double threads = (double)work.clusters * usual->threads * (work.ordered > 1 ? work.ordered : 1);
  const int count = s.program->operand_count;
  const tw_tensor* given = s.call->operands;
  tw_tensor operands[count + 1];
  int64_t bytes[count + 1], total = 0;
  int along[count + 1];
  for (int index = 0; index < count; total += divide_up(bytes[index++], 256) * 256) {
    const tw_tensor* own = memcpy(&operands[index], &given[index], sizeof(tw_tensor));
    const int last = own->rank - 1;
    along[index] = last - (which == FOR_BOXES_AS_THEY_LIE && last > 0 && own->strides[last] != 1 && own->strides[last - 1] == 1);
    bytes[index] = is_to_copy(&s, index, which, threads) ? lay_out_copy(&operands[index], along[index], total) : 0;
  }
  if (!total || total > MAX_PADDED_BYTES || (which != IF_TRANSPOSED && part_bytes(&s))) return false;
  tw_call call = *s.call;
  call.operands = operands, s.call = &call;
  // One that the copies would not suit is made for the inputs as they lie.
  if (!usual->takes_any_strides && !usual->fits(&call, &work)) return false;
  const tw_cuda_kernel* kernel = choose(&s, &work);
  const bool pays = kernel && (which == IF_TRANSPOSED || is_worth_padding(&s, kernel, total));
  void *workspace, *pool = pays ? tw_cuda_pool(s.gpu, MAX_PADDED_BYTES) : NULL;
  bool is_pooled;
  if (!pool || borrow(&s, pool, total, &workspace, &is_pooled)) return false;
  for (int index = 0; index < count && !*result; ++index) {
    if (!bytes[index]) continue;
    operands[index].data = (char*)workspace + (uintptr_t)operands[index].data;
    *result = pad(&s, given[index], operands[index], along[index], bytes[index]);
  }
  *result = give_back(&s, workspace, is_pooled, *result ? *result : run_in_parts(&s, kernel, work));
  return true;
}

static int run_best(const session* s, const tw_cuda_kernel* kernel, tw_cuda_work work) {
  int result = 0;
  for (copying which = FOR_BOXES_AS_THEY_LIE; which < IF_TRANSPOSED && kernel->takes_any_strides; ++which)
    if (run_on_copies(*s, kernel, work, which, &result)) return result;
  bool has_transposed = false;
  for (int index = 0; index < s->program->operand_count; ++index) has_transposed |= is_transposed(&s->call->operands[index]);
  if (has_transposed && run_on_copies(*s, kernel, work, IF_TRANSPOSED, &result)) return result;
  return run_in_parts(s, kernel, work);
}

tw_status tw_cuda_launch(tw_cuda_program* program, const tw_call* call) {
  session s;
  tw_cuda_work work = {0};
  tw_status status = begin(&s, program, call);
  const tw_cuda_kernel* kernel = status ? NULL : choose(&s, &work);
  if (!status && !kernel) {
    snprintf(call->error, TW_ERROR_SIZE, "%s", program->limit);
    status = TW_BAD_ARGUMENT;
  }
  if (!status) status = tw_cuda_check(run_best(&s, kernel, work), "launch the kernel", call->error);
  tw_cuda_leave(s.is_pushed);
  return status;
}

tw_status tw_cuda_clear(tw_cuda_program* program, const tw_call* call, const tw_tensor* tensor) {
  // The launch clears Exclusive operands, if it turns out not to overwrite them.
  for (int index = 0; index < program->operand_count; ++index)
    if (program->sum_kernels[index] && tensor == &call->operands[index]) return TW_OK;
  session s;
  tw_status status = begin(&s, program, call);
  if (!status) status = tw_cuda_check(clear(&s, tensor), "clear an output", call->error);
  tw_cuda_leave(s.is_pushed);
  return status;
}
