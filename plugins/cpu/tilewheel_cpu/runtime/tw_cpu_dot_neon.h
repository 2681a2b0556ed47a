// Part of tw_cpu_dot_lanes.h: Arm's multiply-adds, which can take one factor from a lane of a register.

// The instruction for this build, and how it names the steps in a register and in one lane.
#if defined(TW_DOT_bf16_pairs)
#define ARM_DOT "bfdot"
#elif defined(TW_DOT_i8_quads)
#define ARM_DOT "sdot"
#elif defined(TW_DOT_u8_quads)
#define ARM_DOT "udot"
#elif defined(TW_DOT_i32)
#define ARM_DOT "mla"
#else
#define ARM_DOT "fmla"
#endif
#if L == 2
#define ARM_SUMS ".2d"
#else
#define ARM_SUMS ".4s"
#endif
#if STEPS == 4
#define ARM_STEPS ".16b"
#define ARM_LANE ".4b"
#elif STEPS == 2
#define ARM_STEPS ".8h"
#define ARM_LANE ".2h"
#elif L == 4
#define ARM_STEPS ARM_SUMS
#define ARM_LANE ".s"
#else
#define ARM_STEPS ARM_SUMS
#define ARM_LANE ".d"
#endif

#ifndef TW_EMULATE_BF16_DOT
#define MULTIPLIES_BY_LANE
// Volatile, as the load is: a compiler that starts the loads early runs out of registers.
#define BY_LANE(lane)                                                                    \
  __asm__ volatile(ARM_DOT " %0" ARM_SUMS ", %1" ARM_STEPS ", %2" ARM_LANE "[%c3]"       \
                   : "+w"(sum) : "w"(right), "w"(left), "i"(lane % L))
INLINE vector multiply_add_lane(vector sum, vector left, int lane, vector right) {
  if (lane == 0) BY_LANE(0);
  if (lane == 1) BY_LANE(1);
  if (lane == 2) BY_LANE(2);
  if (lane == 3) BY_LANE(3);
  return sum;
}

INLINE vector load_in_order(const number* at) { return *(const volatile vector*)at; }
#endif
