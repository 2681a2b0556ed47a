// Part of tw_cpu_kernel.h: stores that pass the cache by, which spares reading what they overwrite.

#ifdef __AVX2__
#define STREAM_REGISTER(to, x) __asm__ volatile("vmovntps %1, %0" : "=m"(*(char(*)[sizeof(x)])(to)) : "v"(x))
#elif defined(__x86_64__)
#define STREAM_REGISTER(to, x) __asm__ volatile("movntps %1, %0" : "=m"(*(char(*)[sizeof(x)])(to)) : "x"(x))
#else
#define STREAM_REGISTER(to, x) __builtin_memcpy(to, &x, sizeof x)
#endif

// Whether an output is too large to stay in the cache. The end of a row is an ordinary store, and a cache line that
// gets both kinds is slow, so short rows must have no such end.
INLINE bool is_streamed(const tw_cpu_job* job, const tw_tensor* output, double bytes, i64 row_bytes) {
  return W > 4 && bytes >= 0x1p22 * maximum_i32(4, job->threads) && tw_cpu_gains_by_streaming &&
         output->vector_bytes >= 16 && (row_bytes % sizeof(vi32) == 0 || row_bytes >= 2048);
}

INLINE bool can_stream(tw_cpu_line line) { return is_contiguous(line) && (uintptr_t)start_line(line, NULL) % 16 == 0; }

#if W > 4
// NumPy aligns its large arrays to only 16 bytes.
INLINE void stream_register(void* to, vi32 x) {
  typedef i32 quarter __attribute__((vector_size(16)));
  if ((uintptr_t)to % sizeof x == 0) {
    STREAM_REGISTER(to, x);
    return;
  }
  UNROLLED(i, W / 4) {
    const quarter part = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
    STREAM_REGISTER((quarter*)to + i, part);
  }
}

#define DEFINE_STREAM(T, ...)                                      \
  INLINE void stream_##T(bool streams, T* at, v##T x, i64 lanes) { \
    if (!streams || lanes < W) return store_##T(at, x, lanes);     \
    __VA_ARGS__;                                                   \
  }
#else
#define DEFINE_STREAM(T, ...) INLINE void stream_##T(bool streams, T* at, v##T x, i64 lanes) { store_##T(at, x, lanes); }
#endif

#define DEFINE_STREAM_32(T) DEFINE_STREAM(T, stream_register(at, (vi32)x))
#define DEFINE_STREAM_64(T) DEFINE_STREAM(T, UNROLLED(i, 2) stream_register(at + i * W / 2, (vi32)(halves_##T){x}.half[i]))
DEFINE_STREAM_32(f32)
DEFINE_STREAM_32(i32)
DEFINE_STREAM_32(u32)
DEFINE_STREAM_64(f64)
DEFINE_STREAM_64(i64)
DEFINE_STREAM_64(u64)
