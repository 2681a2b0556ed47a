#include "tw_cpu_launch.h"

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

tw_cpu_level tw_cpu_isa;
bool tw_cpu_has_bf16_dot, tw_cpu_has_byte_dot, tw_cpu_gains_by_streaming, tw_cpu_gains_by_gathering;
static const tw_cpu_pool* pool;
static bool is_traced;
static const char* const names[] = {"baseline", "avx2", "avx512"};

static tw_cpu_level host_level(void) {
#ifdef __x86_64__
  unsigned a, b, c, d;
  __builtin_cpu_init();
  // A core of Intel's servers writes past the cache more slowly than through it.
  tw_cpu_gains_by_streaming = __builtin_cpu_is("amd");
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
  enum { ZEN_3_FAMILY = 0x19 };
  tw_cpu_gains_by_gathering = has_f16c && __builtin_cpu_is("amd") && 0xf + (a >> 20 & 0xff) == ZEN_3_FAMILY;
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2"))
    return TW_CPU_BASELINE;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return TW_CPU_AVX2;
  tw_cpu_has_bf16_dot = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
  tw_cpu_has_byte_dot = __builtin_cpu_supports("avx512vnni");
  return TW_CPU_AVX512;
#elif defined(__aarch64__) && defined(__linux__)
  // HWCAP_ASIMDDP and HWCAP2_BF16, which older headers lack.
  tw_cpu_has_byte_dot = getauxval(AT_HWCAP) >> 20 & 1;
  tw_cpu_has_bf16_dot = getauxval(AT_HWCAP2) >> 14 & 1;
  return TW_CPU_BASELINE;
#elif defined(__aarch64__) && defined(__APPLE__)
  // Apple's cores that have BFDOT get less done with it than with f32 instructions.
  int has_it = 0;
  size_t size = sizeof has_it;
  tw_cpu_has_byte_dot = sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_it, &size, NULL, 0) == 0 && has_it;
  return TW_CPU_BASELINE;
#else
  return TW_CPU_BASELINE;
#endif
}

tw_status tw_cpu_init(char* error) {
  if (pool) return TW_OK;
  const char* asked = getenv("TILEWHEEL_CPU_ISA");
  tw_cpu_level limit = TW_CPU_AVX512;
  while (asked && *asked && strcasecmp(asked, names[limit]) != 0) {
    if (limit-- == TW_CPU_BASELINE) {
      snprintf(error, TW_ERROR_SIZE, "TILEWHEEL_CPU_ISA is '%.100s'; set it to baseline, avx2 or avx512", asked);
      return TW_BAD_ARGUMENT;
    }
  }
  const char* threads = getenv("TILEWHEEL_NUM_THREADS");
  if (threads && *threads && (threads[strspn(threads, "0123456789")] || strtol(threads, NULL, 10) < 1)) {
    snprintf(error, TW_ERROR_SIZE, "TILEWHEEL_NUM_THREADS is '%.100s'; set it to a whole number from 1", threads);
    return TW_BAD_ARGUMENT;
  }
  const tw_cpu_level host = host_level();
  tw_cpu_isa = host < limit ? host : limit;
  is_traced = getenv("TILEWHEEL_CPU_TRACE") && *getenv("TILEWHEEL_CPU_TRACE");
  pool = tw_cpu_find_pool();
  return TW_OK;
}

static tw_status runs(tw_cpu_level needed, char* error) {
  const tw_status status = tw_cpu_init(error);
  if (status != TW_OK || needed <= tw_cpu_isa) return status;
  snprintf(error, TW_ERROR_SIZE, "it was built for cpu:%s alone, and this processor runs %s; build for plain cpu",
           names[needed], names[tw_cpu_isa]);
  return TW_FAILED;
}

tw_status tw_cpu_runs_avx2(tw_device device, char* error) { return runs(TW_CPU_AVX2, error); }
tw_status tw_cpu_runs_avx512(tw_device device, char* error) { return runs(TW_CPU_AVX512, error); }

int tw_cpu_threads_for(double cycles) {
  // About what it costs to hand work to a thread that is spinning, several times over.
  enum { CYCLES_FOR_A_THREAD = 6000 };
  if (cycles < 2 * CYCLES_FOR_A_THREAD) return 1;
  const int available = pool->threads();
  return cycles < (double)available * CYCLES_FOR_A_THREAD ? (int)(cycles / CYCLES_FOR_A_THREAD) : available;
}

static int64_t steps_of(const tw_cpu_split* level) {
  if (!level->size || level->extent <= 0) return level->extent > 0 ? level->extent : 0;
  return level->extent <= *level->size ? 1 : (level->extent - 1) / *level->size + 1;
}

// Shrinks the level's tiles to the smallest with which it has at most this many steps.
static void even_out(const tw_cpu_split* level, int64_t steps) {
  const int64_t size = ((level->extent - 1) / steps / level->granule + 1) * level->granule;
  if (size < *level->size) *level->size = size;
}

static int64_t instances_of(const tw_cpu_split* levels, int count) {
  int64_t instances = 1;
  for (int i = 0; i < count; ++i)
    if (__builtin_mul_overflow(instances, steps_of(&levels[i]), &instances)) instances = INT64_MAX;
  return instances;
}

int64_t tw_cpu_share(const tw_cpu_split* levels, int count, int threads) {
  int64_t instances = instances_of(levels, count);
  if (threads == 1 || instances == 0) return instances;
  for (int i = 0; i < count; ++i)
    if (levels[i].size) even_out(&levels[i], steps_of(&levels[i]));
  while (instances < 6 * threads && instances % threads != 0) {
    const tw_cpu_split* widest = NULL;
    for (const tw_cpu_split* level = levels; level < levels + count; ++level)
      if (level->size && *level->size > level->granule &&
          (!widest || *level->size * widest->smallest >= *widest->size * level->smallest))
        widest = level;
    if (!widest) break;
    const int64_t before = *widest->size;
    for (int64_t steps = steps_of(widest) + 1; *widest->size == before; steps += 1 + steps / 16) even_out(widest, steps);
    instances = instances_of(levels, count);
  }
  return instances;
}

void tw_cpu_share_repeatably(tw_cpu_job* job, const tw_cpu_split* levels, int count, int ordered, bool can_take_turns) {
  enum { NOMINAL_THREADS = 8, CYCLES_FOR_A_TURN = 20000 };
  const int sharers = job->cycles < 1e6 ? 1 : NOMINAL_THREADS;
  can_take_turns = can_take_turns && job->cycles >= (double)CYCLES_FOR_A_TURN * instances_of(levels, count);
  tw_cpu_share(levels, can_take_turns ? count : count - ordered, sharers);
  job->instances = instances_of(levels, count);
  job->chain = instances_of(levels + count - ordered, ordered);
  const int64_t chains = instances_of(levels, count - ordered);
  job->takes_turns = can_take_turns && chains < 4 * job->threads && chains % job->threads != 0;
}

// Kernels run in one mode, whatever their caller has set and the pool's threads have inherited from it. On x86 it
// flushes results to zero: that takes a hundred cycles over each that underflows, as exp(-inf) does.
#if defined(__x86_64__)
#define FLOAT_MODE() __builtin_ia32_stmxcsr()
#define SET_FLOAT_MODE(mode) __builtin_ia32_ldmxcsr(mode)
enum { USUAL_MODE = 0x1f80, FLUSH_TO_ZERO = 0x8000, RAISED_FLAGS = 0x3f };
#elif defined(__aarch64__)
#define FLOAT_MODE() __extension__({ uint64_t fpcr; __asm__ volatile("mrs %0, fpcr" : "=r"(fpcr)); fpcr; })
#define SET_FLOAT_MODE(mode) \
  if (FLOAT_MODE() != (mode)) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)) : "memory")
enum { USUAL_MODE = 0, FLUSH_TO_ZERO = 0, RAISED_FLAGS = 0 };
#else
#define FLOAT_MODE() 0
#define SET_FLOAT_MODE(mode) (void)(mode)
enum { USUAL_MODE = 0, FLUSH_TO_ZERO = 0, RAISED_FLAGS = 0 };
#endif

static const void* this_thread(void) { return (const void*)(uintptr_t)pthread_self(); }
static bool is_stopped(const tw_cpu_job* job) { return __atomic_load_n(&job->is_stopped, __ATOMIC_RELAXED); }

bool tw_cpu_must_stop(tw_cpu_job* job) {
  tw_interrupt* const interrupt = job->call->interrupt;
  if (interrupt && job->caller == this_thread()) {
    const unsigned mode = FLOAT_MODE();
    SET_FLOAT_MODE(mode & ~FLUSH_TO_ZERO);
    if (interrupt->is_raised(interrupt)) __atomic_store_n(&job->is_stopped, true, __ATOMIC_RELAXED);
    SET_FLOAT_MODE(mode);
  }
  return is_stopped(job);
}

static void watch(void* job) { tw_cpu_must_stop(job); }

static int64_t start_of_piece(const tw_cpu_job* job, int64_t piece) {
  const int64_t longer = job->instances % job->pieces;
  return job->instances / job->pieces * piece + (piece < longer ? piece : longer);
}

// Instances that take turns are claimed one at a time, so the one whose turn it is has always started.
static void run_pieces(tw_cpu_job* job, int64_t first, int64_t stop, char* scratch) {
  if (job->pieces) return job->run(job, start_of_piece(job, first), start_of_piece(job, stop), scratch);
  if (!job->takes_turns) return job->run(job, first * job->chain, stop * job->chain, scratch);
  while ((first = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->instances && !is_stopped(job)) {
    job->run(job, first, first + 1, scratch);
    watch(job);
  }
}

static void run_instances(void* job, int64_t first, int64_t stop, char* scratch) {
  if (is_stopped(job)) return;
  const unsigned mode = FLOAT_MODE();
  SET_FLOAT_MODE((mode & RAISED_FLAGS) | USUAL_MODE | FLUSH_TO_ZERO);
  run_pieces(job, first, stop, scratch);
  SET_FLOAT_MODE(mode);
#ifdef __x86_64__
  // Stores that skip the cache are not ordered by the pool's own release.
  __builtin_ia32_sfence();
#endif
}

static tw_status run_job(tw_cpu_job* job) {
  if (job->instances == INT64_MAX) {
    snprintf(job->call->error, TW_ERROR_SIZE, "the grid has over 2**63 instances");
    return TW_BAD_ARGUMENT;
  }
  job->caller = this_thread();
  tw_interrupt* const interrupt = job->call->interrupt;
  if (interrupt && ++interrupt->launches % 16 == 0 && tw_cpu_must_stop(job)) return TW_FAILED;
  if (job->instances == 0) return TW_OK;
  job->chain += job->chain == 0;
  if (job->pieces >= job->instances) job->pieces = 0;
  const int64_t pieces = job->pieces ? job->pieces : job->takes_turns ? job->threads : job->instances / job->chain;
  int64_t starts[job->array_count + 1], bytes = 0;
  job->array_starts = starts;
  for (int i = 0; i < job->array_count; ++i)
    starts[i] = bytes, bytes += ((int64_t)(job->array_bytes[i] < 0x1p50 ? job->array_bytes[i] : 0x1p50) + 63) & -64;
  const bool is_prepared = (!job->sum_count && job->operand_bytes < 1 << 23) || tw_cpu_prepare_memory(job);
  const bool has_run = is_prepared && pool->run(run_instances, watch, job, pieces, job->threads, bytes);
  for (int i = 0; i < job->sum_count; ++i) free(job->sums[i].block);
  if (has_run) return is_stopped(job) ? TW_FAILED : TW_OK;
  if (!is_prepared) return snprintf(job->call->error, TW_ERROR_SIZE, "no memory to keep its sums accurate"), TW_NO_MEMORY;
  snprintf(job->call->error, TW_ERROR_SIZE, "no memory for %zu bytes of tiles; loop over tiles() in place of `:`", (size_t)bytes);
  return TW_NO_MEMORY;
}

tw_status tw_cpu_run(tw_cpu_job* job) {
  if (!is_traced || !job->name) return run_job(job);
  struct timespec start, stop;
  clock_gettime(CLOCK_MONOTONIC, &start);
  const tw_status status = run_job(job);
  clock_gettime(CLOCK_MONOTONIC, &stop);
  fprintf(stderr, "%s: %lld instances on %d threads; estimated %.0f cycles; took %.0f ns\n", job->name,
          (long long)job->instances, job->threads, job->cycles, 1e9 * (stop.tv_sec - start.tv_sec) + stop.tv_nsec - start.tv_nsec);
  return status;
}

enum { TRIES_BEFORE_YIELDING = 2000 };

// A thread that has stopped passes on neither its turn nor the lock.
static bool waits_on(tw_cpu_job* job, unsigned tries) {
  return tries < TRIES_BEFORE_YIELDING || (sched_yield(), !tw_cpu_must_stop(job));
}

void tw_cpu_await_turn(tw_cpu_job* job, int64_t instance) {
  for (unsigned tries = 0; job->takes_turns && __atomic_load_n(&job->turn, __ATOMIC_ACQUIRE) != instance;)
    if (!waits_on(job, ++tries)) return;
}

void tw_cpu_pass_turn(tw_cpu_job* job, int64_t instance) {
  tw_cpu_await_turn(job, instance);
  if (job->takes_turns) __atomic_store_n(&job->turn, instance + 1, __ATOMIC_RELEASE);
}

void tw_cpu_lock(tw_cpu_job* job, char* lock) {
  for (unsigned tries = 0; __atomic_load_n(lock, __ATOMIC_RELAXED) || __atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE);)
    if (!waits_on(job, ++tries)) return;
}
