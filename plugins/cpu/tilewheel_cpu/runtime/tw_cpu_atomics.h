// Part of tw_cpu_kernel.h: updates of cells that other threads may touch.

// Sets `*cell` to `update`, an expression of `old`, and gives the old value.
#define ATOMIC_UPDATE(T, cell, update)                                                              \
  __extension__({                                                                                   \
    T *at = (cell), old, fresh;                                                                     \
    __atomic_load(at, &old, __ATOMIC_RELAXED);                                                      \
    do fresh = (update);                                                                            \
    while (!__atomic_compare_exchange(at, &old, &fresh, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)); \
    old;                                                                                            \
  })

// The same where one thread of the host runs all that can reach the cell.
#define PLAIN_UPDATE(T, cell, update) \
  __extension__({                     \
    T *at = (cell), old = *at;        \
    *at = (update);                   \
    old;                              \
  })

#define ATOMIC_LOAD(T, cell)                       \
  __extension__({                                  \
    T found;                                       \
    __atomic_load(cell, &found, __ATOMIC_RELAXED); \
    found;                                         \
  })

// Clearing a copy of an operand and adding it up must take much less than the instances that add to it.
enum { MOST_COPIED_CELLS = 1 << 20, CYCLES_FOR_A_CELL = 4 };
INLINE bool is_worth_a_copy(const tw_cpu_job* job, i64 cells, i64 instances) {
  return cells <= MOST_COPIED_CELLS && 1.0 * CYCLES_FOR_A_CELL * cells * job->instances <= job->cycles * instances;
}

// For a copy, and for what its roundings lose.
INLINE i64 room_for_a_copy(const tw_cpu_job* job, i64 cells) {
  return is_worth_a_copy(job, cells, job->instances) ? 2 * cells : 0;
}

// Has threads take so many instances at a time that a copy costs little beside them, if each thread has enough.
INLINE void make_pieces_worth_a_copy(tw_cpu_job* job, i64 cells) {
  if (job->chain > 1 || job->takes_turns || !is_worth_a_copy(job, cells, job->instances / job->threads)) return;
  i64 pieces = job->threads;
  while (pieces < job->instances && is_worth_a_copy(job, cells, job->instances / pieces / 16)) pieces *= 2;
  job->pieces = job->pieces ? minimum_i64(job->pieces, pieces) : pieces;
}

// Other threads may be adding to the operand itself, under `lock`, which may depend on `row`, or else atomically.
#define ADD_COPY(T, job, tensor, rank, lock, is_atomic, lost, copy, rows, columns)                                    \
  for (i64 row = 0; row < (rows); ++row) {                                                                            \
    T *const cells = (T*)tensor.data + row * tensor.strides[0], *const terms = copy + row * (columns);                \
    const i64 stride = tensor.strides[rank - 1], in_vectors = lost || is_atomic || stride != 1 ? 0 : (columns) & -W;  \
    tw_cpu_lock(job, lock);                                                                                           \
    for (i64 j = 0; j < in_vectors; j += W) store_##T(cells + j, load_##T(cells + j, W) + load_##T(terms + j, W), W); \
    for (i64 j = in_vectors; j < (columns); ++j) {                                                                    \
      T* const to = cells + j * stride;                                                                               \
      if (lost) add_compensated((f32*)to, lost, terms[j]);                                                            \
      else if (!is_atomic) *to += terms[j];                                                                           \
      else if (terms[j] != 0) ATOMIC_UPDATE(T, to, old + terms[j]);                                                   \
    }                                                                                                                 \
    tw_cpu_unlock(lock);                                                                                              \
  }

// A scattered add waits for its address, so a product by the stride would be a third of its time.
#define WITH_UNIT_STRIDE(stride, ...) \
  if (LIKELY(stride == 1)) {          \
    enum { stride = 1 };              \
    __VA_ARGS__                       \
  } else __VA_ARGS__
