// What printed CUDA stands on in place of the toolkit's headers. A paragraph defines one name: see `Library`.

#define TW_INLINE static __device__ __forceinline__

typedef signed char i8;

typedef short i16;

typedef int i32;

typedef long long i64;

typedef unsigned char u8;

typedef unsigned short u16;

typedef unsigned u32;

typedef unsigned long long u64;

typedef float f32;

typedef double f64;

typedef u16 f16;

typedef u16 bf16;

#define tw_f16_bits(x) (x)

#define tw_f16_from_bits(x) (x)

#define tw_bf16_bits(x) (x)

#define tw_bf16_from_bits(x) (x)

#define tw_f32_bits __float_as_uint

#define tw_f32_from_bits __uint_as_float

#define tw_f64_bits(x) ((u64)__double_as_longlong(x))

#define tw_f64_from_bits(x) __longlong_as_double((i64)(x))

TW_INLINE f32 tw_f16_to_f32(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

TW_INLINE f16 tw_f32_to_f16(f32 x) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}

TW_INLINE f32 tw_bf16_to_f32(bf16 x) { return __uint_as_float((u32)x << 16); }

TW_INLINE bf16 tw_f32_to_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
  bf16 narrow;
  // The instruction that rounds two is four times as quick as the one that rounds one.
  asm("{ .reg .b32 pair; .reg .b16 unused; cvt.rn.bf16x2.f32 pair, 0f00000000, %1; mov.b32 {%0, unused}, pair; }"
      : "=h"(narrow)
      : "f"(x));
  return narrow;
#else
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

TW_INLINE u32 tw_pack2(u16 low, u16 high) { return low | (u32)high << 16; }

TW_INLINE u32 tw_pack4(u8 a, u8 b, u8 c, u8 d) { return a | (u32)b << 8 | (u32)c << 16 | (u32)d << 24; }

TW_INLINE uint4 tw_pack_longs(u64 a, u64 b) { return {(u32)a, (u32)(a >> 32), (u32)b, (u32)(b >> 32)}; }

TW_INLINE u32 tw_round_pair_T(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn." TW_TEXT(T) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return tw_pack2(tw_f32_to_T(low), tw_f32_to_T(high));
#endif
}

#define TW_TEXT(name) #name

// A byte set into the mantissa of 2^23 converts in the adder, which is several times wider than the converter.
TW_INLINE f32 tw_u8_to_f32(u8 x) { return __uint_as_float(0x4b000000u | x) - 8388608.0f; }

TW_INLINE f32 tw_i8_to_f32(i8 x) { return __uint_as_float(0x4b000080u ^ (u8)x) - 8388736.0f; }

TW_INLINE f32 tw_f8e5m2_to_f32(f8e5m2 x) { return tw_f16_to_f32(x << 8); }

TW_INLINE f32 tw_f8e4m3_to_f32(f8e4m3 x) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)x));
  return tw_f16_to_f32(pair);
#else
  // As the top of an f16, its exponent is 8 too small.
  return tw_f16_to_f32((x & 0x80) << 8 | ((x & 0x7f) == 0x7f ? 0x7e00 : (x & 0x7f) << 7)) * 256;
#endif
}

// The instruction saturates, where the language gives NaN. Earlier chips round as the portable polyfill does.
TW_INLINE f8e4m3 tw_f32_to_f8e4m3(f32 x) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return fabsf(x) > 464 ? pair | 0x7f : pair;
#else
  return tw_round_to_f8e4m3(x);
#endif
}

TW_INLINE f32 tw_maximum_f32(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

TW_INLINE f32 tw_minimum_f32(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

TW_INLINE f32 tw_approximate_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TW_INLINE f32 tw_approximate_exp(f32 x) { return tw_approximate_exp2(x * 1.442695041f); }

TW_INLINE f32 tw_approximate_div(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The scale keeps the reciprocal of a subnormal divisor finite. All but two multiplies are shared by the elements.
TW_INLINE f32 tw_div_by_common(f32 a, f32 b) {
  const f32 scale = fabsf(b) < 1.17549435e-38f ? 16777216.0f : 1.0f;
  f32 reciprocal = b * scale;
  asm("rcp.approx.f32 %0, %0;" : "+f"(reciprocal));
  return __fmul_rn(a * scale, reciprocal);
}

// One exact remainder corrects the product with a correctly rounded reciprocal, which the elements share. The scale
// keeps that reciprocal normal, and spoils only a quotient that is out of range in any case.
TW_INLINE f32 tw_exact_div_by_common(f32 a, f32 b) {
  const f32 scale = fabsf(b) < 0x1p-64f ? 0x1p64f : fabsf(b) > 0x1p64f ? 0x1p-32f : 1.0f;
  a = __fmul_rn(a, scale), b = __fmul_rn(b, scale);
  const f32 reciprocal = __frcp_rn(b), quotient = __fmul_rn(a, reciprocal), rest = fmaf(-quotient, b, a);
  const f32 corrected = fmaf(rest, reciprocal, quotient);
  return rest != 0 && corrected == corrected ? corrected : quotient;
}

// Within 2^-21 of tanh, though not in proportion near 0.
TW_INLINE f32 tw_tanh_of_exponent(f32 x) {
  x = 1 + tw_approximate_exp2(x * 2.885390082f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return fmaf(x, -2, 1);
}

static __device__ __noinline__ f32 tw_sin_of_far(f32 x, int quarters) { return quarters ? cos(x) : sin(x); }

// sin(x + quarters * pi / 2), within 2 ulp. Unlike the library's, the sine and cosine of one angle share their work.
TW_INLINE f32 tw_turned_sin(f32 x, int quarters) {
  const f32 shifted = fmaf(x, 0.63661977f, 0x1.8p23f), turns = shifted - 0x1.8p23f;
  const f32 r = fmaf(turns, -5.390303e-15f, fmaf(turns, -7.5497894e-8f, fmaf(turns, -1.5707963f, x))), s = r * r;
  const f32 odd = fmaf(fmaf(fmaf(-1.9511457e-4f, s, 8.332133e-3f), s, -0.16666654f), fmaf(r, s, 0), r);
  const f32 even = fmaf(fmaf(fmaf(fmaf(2.4428786e-5f, s, -1.3887278e-3f), s, 0.041666646f), s, -0.5f), s, 1);
  const u32 quadrant = tw_f32_bits(shifted) + quarters;
  const f32 size = quadrant & 1 ? even : odd, near = quadrant & 2 ? -size : size;
  return fabs(x) > 0x1p16f ? tw_sin_of_far(x, quarters) : near;
}

template <typename T> TW_INLINE T* tw_step(T* cell, i32 count, i64 stride) {
  return (T*)((u8*)cell + (i64)count * (i32)((u32)stride * (u32)sizeof(T)));
}

#define tw_rounded_mul_f32 __fmul_rn

#define tw_rounded_mul_f64 __dmul_rn

template <int COUNT> TW_INLINE u32 tw_team_lanes() { return ~0u >> (32 - COUNT) << (threadIdx.x & (32 - COUNT)); }

TW_INLINE f32 tw_approximate_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

TW_INLINE T tw_popcount_T(T x) { return T_BITS == 32 ? __popc(x) : __popcll(x); }

TW_INLINE T tw_clz_T(T x) { return T_BITS == 32 ? __clz(x) : __clzll(x); }

TW_INLINE T tw_reverse_bits_T(T x) { return T_BITS == 32 ? __brev(x) : __brevll(x); }

TW_INLINE u32 tw_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <bool IS_READ_TWICE> TW_INLINE void tw_prefetch(const void* cell) {
#if __CUDA_ARCH__ >= 800
  if (IS_READ_TWICE)
    asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(cell));
  else
#endif
    asm volatile("prefetch.global.L2 [%0];" ::"l"(cell));
}

// For a cell of one or two bytes in read-only memory. NVVM would put a plain load under a branch, and then move its
// widening there too, so that each load waited for the one before.
template <typename Cell> TW_INLINE Cell tw_load_if(bool is_wanted, const Cell* cell, Cell otherwise) {
  u16 bits = otherwise;
  if (sizeof(Cell) == 1)
    asm("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.u8 %0, [%2];}" : "+h"(bits) : "r"((u32)is_wanted), "l"(cell));
  else
    asm("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.u16 %0, [%2];}" : "+h"(bits) : "r"((u32)is_wanted), "l"(cell));
  return (Cell)bits;
}

// A loop that never repeats, since grids have one row. Within a basic block ptxas puts arithmetic ahead of arrivals
// at barriers, which keeps a slot from the producer, and puts each masked load off until its use.
TW_INLINE void tw_end_block() {
  asm volatile("{.reg .pred p; again: setp.ne.u32 p, %0, 0; @p nanosleep.u32 0; @p bra again;}" ::"r"(blockIdx.y)
               : "memory");
}

// From sm_90 on, the launcher lets a kernel start while the one before it still runs. This waits for that one's end.
// It gives 0, since grids have one row; but a branch on it keeps loads of read-only memory from moving ahead of it.
TW_INLINE u32 tw_follow() {
  u32 row = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%ctaid.y;" : "=r"(row)::"memory");
#endif
  return row;
}

// Lets the next kernel start, once every block has said so.
TW_INLINE void tw_lead() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Replaces a cell of any width by `change` of it, through compare-and-swap on the word around it.
template <class Word, class Cell, class Change> TW_INLINE Cell tw_atomic_update(Cell* cell, Change change) {
  const u32 place = sizeof(Cell) < sizeof(Word) ? (u64)cell % sizeof(Word) : 0;
  Word* word = (Word*)((u8*)cell - place);
  const Word mask = ~(Word)0 >> 8 * (sizeof(Word) - sizeof(Cell)) << 8 * place;
  for (Word seen = *(volatile Word*)word;;) {
    union {
      Word bits;
      Cell value;
    } old = {seen >> 8 * place}, next = {0};
    next.value = change(old.value);
    const Word found = atomicCAS(word, seen, (seen & ~mask) | (next.bits << 8 * place & mask));
    if (found == seen) return old.value;
    seen = found;
  }
}

TW_INLINE void tw_add_vector2(f32* cells, f32 a, f32 b) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(cells)), "f"(a), "f"(b));
}

TW_INLINE void tw_add_vector4(f32* cells, f32 a, f32 b, f32 c, f32 d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(cells)), "f"(a), "f"(b),
               "f"(c), "f"(d));
}

TW_INLINE void tw_atomic_add_f16(f16* cell, f16 x) {
  asm volatile("red.add.noftz.f16 [%0], %1;" ::"l"(cell), "h"(x) : "memory");
}

TW_INLINE void tw_atomic_add_bf16(bf16* cell, bf16 x) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.add.noftz.bf16 [%0], %1;" ::"l"(cell), "h"(x) : "memory");
#else
  tw_atomic_update<u32>(cell, [x](bf16 old) { return tw_f32_to_bf16(tw_bf16_to_f32(old) + tw_bf16_to_f32(x)); });
#endif
}

template <int COUNT, bool IS_TRANSPOSED> TW_INLINE void tw_load_matrices(u32* to, const void* row) {
  const u32 from = tw_shared_address(row);
  if (COUNT == 2 && IS_TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(from)
                 : "memory");
  else if (COUNT == 2)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(from)
                 : "memory");
  else if (IS_TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
}

template <class Register, int COUNT> struct tw_fragment {
  Register x[COUNT];
};

TW_INLINE void tw_round_to_tf32(tw_fragment<u32, 4>& side) {
  tw_unrolled(i, 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(side.x[i]) : "f"(__uint_as_float(side.x[i])));
}

// One instruction gives both halves. Written in C, the low half would become a second product.
TW_INLINE u64 tw_wide_product(u32 a, u32 b) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}
