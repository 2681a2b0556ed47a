// Transposes a square block of registers. Whoever includes it defines `vector`, its lanes L, and EACH_OF_L.

// Of x and y as two rows of blocks of `step` lanes: the rows of the transposed 2 x 2 blocks.
#define LOW_LANE(lane, step) (lane & step ? L + lane - step : lane)
#define HIGH_LANE(lane, step) (lane & step ? L + lane : (lane + step) % L)
#define LOW_BLOCKS(x, y, step) SHUFFLE(x, y, EACH_OF_L(LOW_LANE, step))
#define HIGH_BLOCKS(x, y, step) SHUFFLE(x, y, EACH_OF_L(HIGH_LANE, step))

#define TRANSPOSE_STEP(rows, step)                                                    \
  UNROLLED(i, L) if (step < L && !(i & step)) {                                       \
    const vector x = rows[i], y = rows[(i + step) % L];                               \
    rows[i] = LOW_BLOCKS(x, y, step), rows[(i + step) % L] = HIGH_BLOCKS(x, y, step); \
  }

INLINE void transpose(vector rows[L]) {
  TRANSPOSE_STEP(rows, 8)
  TRANSPOSE_STEP(rows, 4)
  TRANSPOSE_STEP(rows, 2)
  TRANSPOSE_STEP(rows, 1)
}
