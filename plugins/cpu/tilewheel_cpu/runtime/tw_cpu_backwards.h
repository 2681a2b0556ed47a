// Part of tw_cpu_kernel.h: lines whose index falls by 1, which are reversed in registers.

// The same elements, in rising order.
INLINE tw_cpu_line turned(tw_cpu_line line) {
  line.first -= line.count - 1;
  line.step = 1;
  return line;
}

// Lane 0 is the element before `end`. Only whole vectors stream, and only if `end` is aligned for it.
#define DEFINE_BACKWARDS(T, store)                                                     \
  INLINE v##T load_backwards_##T(const T* end, i64 lanes) {                            \
    T part[W] = {0};                                                                   \
    if (lanes < W) __builtin_memcpy(part + W - lanes, end - lanes, lanes * sizeof(T)); \
    const v##T x = load_##T(lanes < W ? part : end - W, W);                            \
    return SHUFFLE(x, x, EACH_LANE(LANE_REVERSED, ));                                  \
  }                                                                                    \
  INLINE void store_backwards_##T(bool streams, T* end, v##T x, i64 lanes) {           \
    T part[W];                                                                         \
    x = SHUFFLE(x, x, EACH_LANE(LANE_REVERSED, ));                                     \
    if (lanes >= W) return store(T, streams && (uintptr_t)end % 16 == 0, end - W, x);  \
    store_##T(part, x, W);                                                             \
    __builtin_memcpy(end - lanes, part + W - lanes, lanes * sizeof(T));                \
  }
#define STREAM_VECTOR(T, streams, at, x) stream_##T(streams, at, x, W)
#define STORE_VECTOR(T, streams, at, x) ((void)(streams), store_##T(at, x, W))
DEFINE_BACKWARDS(f32, STREAM_VECTOR)
DEFINE_BACKWARDS(i32, STREAM_VECTOR)
DEFINE_BACKWARDS(u32, STREAM_VECTOR)
DEFINE_BACKWARDS(i16, STORE_VECTOR)
DEFINE_BACKWARDS(u16, STORE_VECTOR)
DEFINE_BACKWARDS(i8, STORE_VECTOR)
DEFINE_BACKWARDS(u8, STORE_VECTOR)
