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
INLINE bool is_streamed(const tw_cpu_job* job, const void* output, double bytes, i64 row_bytes) {
  const double room = 0x1p22 * maximum_i32(4, job->threads);
  return REGISTER_BYTES > 16 && bytes >= room && job->operand_bytes >= 1.5 * room && tw_cpu_gains_by_streaming &&
         (uintptr_t)output % 16 == 0 && (row_bytes % REGISTER_BYTES == 0 || row_bytes >= 2048);
}

INLINE bool can_stream(tw_cpu_line line, bool is_turned) {
  return is_contiguous(line) && ((uintptr_t)first_cell(line) | is_turned * line.count * line.bytes) % 16 == 0;
}

// NumPy aligns its large arrays to only 16 bytes.
#define STREAM_IN_PIECES(bytes, to, x)                                              \
  UNROLLED(i, (int)sizeof x / bytes) {                                              \
    typedef i32 piece __attribute__((vector_size(bytes)));                          \
    const union { __typeof__(x) whole; piece pieces[sizeof x / bytes]; } all = {x}; \
    STREAM_REGISTER((piece*)(to) + i, all.pieces[i]);                               \
  }
#define DEFINE_STREAM(T, bits)                                                       \
  INLINE void stream_##T(bool streams, T* at, v##T x, i64 lanes) {                   \
    enum { WHOLE = sizeof x < REGISTER_BYTES ? sizeof x : REGISTER_BYTES };          \
    if (!streams || lanes < W) return store_##T(at, x, lanes);                       \
    if (LIKELY((uintptr_t)at % WHOLE == 0)) STREAM_IN_PIECES(WHOLE, at, x)           \
    else STREAM_IN_PIECES(16, at, x)                                                 \
  }
