// What all instruction sets share: choosing one, and running instances on threads.
#ifndef TW_CPU_LAUNCH_H
#define TW_CPU_LAUNCH_H

#include <stdbool.h>

#include "tilewheel_backend.h"

typedef enum { TW_CPU_BASELINE, TW_CPU_AVX2, TW_CPU_AVX512 } tw_cpu_level;

// Set by tw_cpu_init: the best level that both the host and TILEWHEEL_CPU_ISA allow.
extern tw_cpu_level tw_cpu_isa;
extern bool tw_cpu_has_bf16_dot, tw_cpu_has_byte_dot, tw_cpu_gains_by_streaming, tw_cpu_gains_by_gathering;
tw_status tw_cpu_init(char* error);

// For a kernel that was built for one level alone.
#define tw_cpu_runs_baseline NULL
#define tw_cpu_runs_neon NULL
tw_status tw_cpu_runs_avx2(tw_device device, char* error);
tw_status tw_cpu_runs_avx512(tw_device device, char* error);

// An f32 operand that instances add to.
typedef struct {
  const tw_tensor* tensor;
  double adds, adds_to_a_cell;  // estimates: of all, and of those that must meet
  intptr_t distance;            // if they are many, the bytes from each cell to what its roundings have lost; else 0
  void* block;
} tw_cpu_sum;

typedef struct tw_cpu_job tw_cpu_job;
struct tw_cpu_job {
  void (*run)(tw_cpu_job* job, int64_t first, int64_t stop, char* scratch);
  const tw_call* call;
  const char* name;
  const int64_t* tile_sizes;
  int64_t instances;
  const double* array_bytes;  // of each array in a thread's scratch; too large a one does not wrap
  int array_count;
  const int64_t* array_starts;  // set by tw_cpu_run
  int threads;
  double cycles, operand_bytes;  // estimates for the whole launch
  int64_t chain;     // if above 1, runs of this many instances add to the same cells of an Exclusive operand, in order
  bool takes_turns;  // whether those run side by side, and wait for their turn to add
  int64_t pieces;    // unless 0, the instances are shared out in this many equal runs
  tw_cpu_sum* sums;
  int sum_count;
  uint64_t filled;  // a bit for each operand of which it assigns every cell
  const void* caller;
  bool is_stopped;
  _Alignas(64) int64_t next, turn;
  char lock;        // held while a tile is added to an Accumulate operand
  char* row_locks;  // ROW_LOCKS of them, for operands whose rows or tiles can be added to side by side
};

// Does the pieces from `first` to `stop`.
typedef void tw_cpu_work(void* context, int64_t first, int64_t stop, char* scratch);

// The pool of threads. Packages of any age share the first one that is loaded, so a change takes a new symbol.
typedef struct {
  int (*threads)(void);
  // Calls `work` until 0..count is covered, and `idle` while it waits for other threads. Either may run the pool
  // again. False if there was no memory for scratch.
  bool (*run)(tw_cpu_work* work, void (*idle)(void*), void* context, int64_t count, int threads, size_t scratch);
} tw_cpu_pool;

// Gives the job's sums their side arrays, and asks for large pages under its untouched outputs. False if out of memory.
bool tw_cpu_prepare_memory(tw_cpu_job* job);

// Zeroes a tensor, on several threads if it is large.
tw_status tw_cpu_clear(const tw_call* call, const tw_tensor* tensor);

// How many threads the environment, the affinity mask and the cgroup allow.
int tw_cpu_allowed_threads(void);
const tw_cpu_pool* tw_cpu_find_pool(void);

// A level of the grid, while its tile size is chosen.
typedef struct {
  int64_t extent;
  int64_t* size;     // at first the largest that suits the caches; NULL if the size is not ours to choose
  int64_t granule;   // sizes are multiples of this
  int64_t smallest;  // tiles below this size waste time on their edges
} tw_cpu_split;

// A Dim along which the kernel only maps cells to cells.
typedef struct {
  int32_t* extent;
  int32_t most;
  const int8_t* places;  // in each operand, or -1
} tw_cpu_walk;

// Swaps or merges two such Dims, where that makes the rows longer runs of memory.
void tw_cpu_coalesce(tw_tensor* operands, int count, const tw_cpu_walk outer_and_inner[2]);

// Points `call` at a copy with these `dims`. They and its `operands` may be changed.
#define COPY_CALL(operand_count, ...)                                                  \
  tw_tensor operands[operand_count];                                                   \
  int32_t dims[] = {__VA_ARGS__};                                                      \
  tw_call copy_of_call = *call;                                                        \
  copy_of_call.operands = __builtin_memcpy(operands, call->operands, sizeof operands); \
  copy_of_call.dims = dims;                                                            \
  call = &copy_of_call

// The threads that a launch of about this many cycles should use.
int tw_cpu_threads_for(double cycles);
// Evens out and shrinks tiles until `threads` can share them fairly. Returns the number of instances.
int64_t tw_cpu_share(const tw_cpu_split* levels, int count, int threads);
// The same for a job whose tile sizes must not depend on its threads. Its last levels, `ordered` of them, are a chain.
void tw_cpu_share_repeatably(tw_cpu_job* job, const tw_cpu_split* levels, int count, int ordered, bool can_take_turns);
tw_status tw_cpu_run(tw_cpu_job* job);
// Whether the call has been interrupted. Every thread asks once in a while, and the caller's finds out.
__attribute__((cold)) bool tw_cpu_must_stop(tw_cpu_job* job);

void tw_cpu_await_turn(tw_cpu_job* job, int64_t instance);
void tw_cpu_pass_turn(tw_cpu_job* job, int64_t instance);

void tw_cpu_lock(tw_cpu_job* job, char* lock);
static inline void tw_cpu_unlock(char* lock) { __atomic_store_n(lock, 0, __ATOMIC_RELEASE); }

enum { ROW_LOCKS = 1 << 11 };
static inline char* tw_cpu_row_lock(tw_cpu_job* job, uint64_t offset) {
  return job->row_locks + (offset * UINT64_C(0x9e3779b97f4a7c15) >> 53);
}

#endif
