// Part of tw_cpu_kernel.h: lines whose index falls by 1, which are reversed in registers.

// The same elements, in rising order.
INLINE tw_cpu_line turned(tw_cpu_line line) {
  line.first -= line.count - 1;
  line.step = 1;
  return line;
}

// Reverses the first `lanes` lanes.
#define DEFINE_BACKWARDS(T, bits)                                     \
  INLINE v##T backwards_##T(v##T x, i64 lanes) {                      \
    const v##T both[2] = {SHUFFLE(x, x, EACH_LANE(LANE_REVERSED, ))}; \
    return load_##T((const T*)both + W - lanes, W);                   \
  }
