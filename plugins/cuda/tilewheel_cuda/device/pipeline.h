// Asynchronous copies, their barriers in shared memory, and wgmma. A paragraph defines one name: see `Library`.

struct __align__(128) tw_tensor_map {
  u64 opaque[16];
};

TW_INLINE void tw_barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(tw_shared_address(barrier)), "r"(arrivals));
}

TW_INLINE void tw_publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

TW_INLINE void tw_barrier_wait(u64* barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
          tw_shared_address(barrier)),
      "r"(parity)
      : "memory");
#else
  // This test does not suspend the warp, which would then take issue slots from those that it waits for.
  asm volatile(
      "{.reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
      " @!done nanosleep.u32 20; @!done bra again;}" ::"r"(tw_shared_address(barrier)),
      "r"(parity)
      : "memory");
#endif
}

TW_INLINE void tw_barrier_expect(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(tw_shared_address(barrier)), "r"(bytes)
               : "memory");
}

// One arrival for the warp at the barrier of each of BLOCKS blocks.
template <int BLOCKS> TW_INLINE void tw_release(u64* barrier) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (BLOCKS == 1)
    asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                     tw_shared_address(barrier)),
                 "r"(lane)
                 : "memory");
  else
    asm volatile(
        "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, %2; @p mapa.shared::cluster.u32 there, %0, %1;"
        " @p mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(tw_shared_address(barrier)),
        "r"(lane), "n"(BLOCKS)
        : "memory");
}

TW_INLINE bool tw_elect() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(is_elected));
  return is_elected;
}

TW_INLINE void tw_meet(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

TW_INLINE void tw_pass(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

TW_INLINE void tw_cluster_meet() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Between a thread's own accesses to shared memory and those of wgmma or the copy engine.
TW_INLINE void tw_async_fence() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

template <int COUNT> TW_INLINE void tw_give_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

template <int COUNT> TW_INLINE void tw_take_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

TW_INLINE void tw_prefetch_map(const tw_tensor_map* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// An index that is out of range stays so.
TW_INLINE i32 tw_coordinate(i64 index) { return (i32)max(min(index, 0x7ffffc00ll), -0x7ffffc00ll); }

// Copies 16 bytes, or writes zeros.
TW_INLINE void tw_copy_line(void* to, const void* from, bool is_inside) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(tw_shared_address(to)), "l"(from),
               "r"(is_inside ? 16 : 0)
               : "memory");
}

TW_INLINE void tw_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(tw_shared_address(barrier)) : "memory");
}

TW_INLINE void tw_finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Two bytes as the halves of a word. Each is its low seven bits set into the mantissa of 128, less 128 or 256.
TW_INLINE u32 tw_i8_pair_to_bf16(u16 pair) {
  const u32 spread = __byte_perm(pair, 0, 0x4140);
  u32 both;
  asm("{.reg .b32 low, sign; lop3.b32 low, %1, 0x007f007f, %2, 0xea; lop3.b32 sign, %1, 0x00800080, %2, 0xea;"
      " sub.rn.bf16x2 %0, low, sign;}"
      : "=r"(both)
      : "r"(spread), "r"(0x43004300));
  return both;
}

// Each, plus 128, is set into the mantissa of 1024.
TW_INLINE u32 tw_i8_pair_to_f16(u16 pair) {
  u32 both = __byte_perm(pair, 0x64, 0x4140) ^ 0x00800080;
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(both) : "r"(0x64806480));
  return both;
}

TW_INLINE u32 tw_word(const void* line, u32 place) {
  const uint4 all = *(const uint4*)line;
  return place == 0 ? all.x : place == 1 ? all.y : place == 2 ? all.z : all.w;
}

TW_INLINE u32 tw_byte(u32 word, u32 place) {
  const u32 byte = __byte_perm(word, 0, 0x4440 + place);
  __builtin_assume(byte < 256);
  return byte;
}

// Sets the low bits of each half into the mantissa of `unit`.
TW_INLINE u32 tw_masked_pair(u32 halves, u32 mask, u32 unit) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(halves) : "r"(mask * 0x10001), "r"(unit));
  return halves;
}

// Two fields of one word, shifted down, as the halves of a word. One multiply moves a neighbour there.
template <int WIDTH> TW_INLINE u32 tw_fields(u32 first, u32 second, u32 first_shift, u32 second_shift) {
  if (first_shift < 16 && second_shift - first_shift == 16) return first;
  if (WIDTH > 5 || first_shift >= 64 || second_shift - first_shift != WIDTH) return tw_pack2(first, second);
  first &= (1 << 2 * WIDTH) - 1;
  asm("mul.lo.u32 %0, %0, %1;" : "+r"(first) : "r"(1 + (1 << 16 - WIDTH)));
  return first;
}

TW_INLINE u32 tw_add_pair_T(u32 a, u32 b) {
  asm("add.rn." TW_TEXT(T) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

TW_INLINE u32 tw_sub_pair_T(u32 a, u32 b) {
  asm("sub.rn." TW_TEXT(T) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

TW_INLINE u32 tw_mul_pair_T(u32 a, u32 b) {
  asm("mul.rn." TW_TEXT(T) "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

TW_INLINE u32 tw_fma_pair_T(u32 a, u32 b, u32 c) {
  asm("fma.rn." TW_TEXT(T) "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Three pairs of bf16 that add up to two f32. The pieces of a number share its sign, and only the last can be infinite:
// that one meets only the other side's first, so infinities and NaNs come out as in a plain product.
TW_INLINE void tw_split_pair(u32 (&pieces)[3], f32 low, f32 high) {
  tw_unrolled(i, 2) {
    asm("cvt.rz.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pieces[i]) : "f"(high), "f"(low));
    low -= __uint_as_float(pieces[i] << 16);
    high -= __uint_as_float(pieces[i] & 0xffff0000);
  }
  pieces[2] = tw_round_pair_bf16(low, high);
}

// Four matrices of 8 by 8 elements of 16 bits, each transposed. A lane gives the address of one row.
TW_INLINE void tw_store_transposed(void* row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(tw_shared_address(row)),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// What is worked out from this stays in its branch, and takes no registers from the loops around it.
TW_INLINE i32 tw_thread_afresh() {
  i32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// In assembly, since the compiler would work each address out afresh, behind a branch of its own.
template <class Cell> TW_INLINE void tw_store_if(bool condition, Cell*& to, Cell value) {
  union {
    u32 bits;
    Cell cell;
  } own = {0};
  own.cell = value;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.b%3 [%0], %2;}"
               : "+l"(to)
               : "r"((u32)condition), "r"(own.bits), "n"(8 * sizeof(Cell)));
}

TW_INLINE void tw_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the last PENDING stores have read their shared memory.
template <int PENDING> TW_INLINE void tw_await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// A swizzled matrix in shared memory: rows of `row_bytes`, in panels that are `panel_bytes` apart.
TW_INLINE u64 tw_descriptor(const void* start, u32 row_bytes, u32 panel_bytes) {
  const u64 swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  return (tw_shared_address(start) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16 | (u64)(8 * row_bytes >> 4) << 32 |
         swizzle << 62;
}

// In assembly, since the compiler would carry into the high word.
TW_INLINE u64 tw_advance(u64 descriptor, u32 bytes) {
  asm("{.reg .b32 low, high; mov.b64 {low, high}, %0; add.u32 low, low, %1; mov.b64 %0, {low, high};}"
      : "+l"(descriptor)
      : "r"(bytes >> 4));
  return descriptor;
}

TW_INLINE void tw_wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TW_INLINE void tw_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> TW_INLINE void tw_wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of registers across the start or the end of a wgmma that works on them.
template <int COUNT> TW_INLINE void tw_pin(f32 (&sums)[COUNT]) {
  tw_unrolled(i, COUNT) asm volatile("" : "+f"(sums[i])::"memory");
}
template <class Integer, int COUNT> TW_INLINE void tw_pin(Integer (&words)[COUNT]) {
  tw_unrolled(i, COUNT) asm volatile("" : "+r"(words[i])::"memory");
}

// 1 / x for x of 1 or more, with no branch. It is the division's own short path, and the scale keeps that in range.
TW_INLINE f32 tw_reciprocal_from_one(f32 x) {
  const f32 scaled = x * 0.0625f;
  f32 guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scaled));
  return fmaf(guess, fmaxf(fmaf(-scaled, guess, 1.0f), -1.0f), guess) * 0.0625f;  // inf leaves a NaN for the maximum
}
