// Part of tw_cpu_kernel.h: vectors whose elements do not lie side by side in memory.
//
// Most cores read them one by one: x86's gather instructions are no faster on older AMD cores, or on Intel's since their
// Downfall fix.

// The indices that are in range, and -1 or more than the extent in the other lanes.
INLINE vi32 narrow_index_vi32(vi32 index) { return index; }
INLINE vi32 narrow_index_vi64(vi64 index) { return CONVERT(index, i32) | (CONVERT((vu64)index >> 32, i32) != 0); }
INLINE vi32 stepped_index(i64 first, i64 step) {
  if (LIKELY(is_below(first, 1 << 30) && is_below(step + (1 << 24), 1 << 25))) return (i32)first + LANES * (i32)step;
  return narrow_index_vi64(first + CONVERT(LANES, i64) * step);
}
INLINE vi32 are_below(vi32 index, i32 extent) { return (vu32)index < (u32)extent; }

// Whether the lanes are the cells of one run, as those of a clamped or wrapped index are away from the edges.
INLINE bool are_neighbours(vi32 index, vi32 inside, i64 stride) {
  return stride == 1 && lane_bits(inside & (index - LANES == index[0])) == ALL_LANES;
}

// Whether they lie in the vector that starts at the first lane's cell, as those of an enlarged image do.
INLINE bool are_in_a_window(vi32 index, vi32 inside, i64 extent, i64 stride) {
  const bool fits = REGISTER_BYTES == sizeof(vi32) && W > 4 && stride == 1 && index[0] <= extent - W;
  return fits && lane_bits(inside & are_below(index - index[0], W)) == ALL_LANES;
}

INLINE vi32 pick_from_window(const void* start, vi32 index) {
  vi32 cells = load_i32((const i32*)start + index[0], W);
#if W > 4
  __asm__("vpermd %0, %1, %0" : "+v"(cells) : "v"(index - index[0]));
#endif
  return cells;
}

// The same for two vectors of cells that lie a few apart, as one channel of such an image does.
INLINE bool are_in_two_windows(vi32 index, vi32 inside, i64 extent, i64 stride) {
  const bool fits = REGISTER_BYTES == sizeof(vi32) && W > 4 && is_below(stride - 2, 3);
  const vi32 steps = index - index[0], is_near = are_below(steps, W) & are_below(steps * (i32)stride, 2 * W);
  return fits && (extent - 1 - index[0]) * stride >= 2 * W - 1 && lane_bits(inside & is_near) == ALL_LANES;
}

INLINE vi32 pick_from_two_windows(const void* start, vi32 index, i64 stride) {
  const i32* const cells = (const i32*)start + index[0] * stride;
  const vi32 offsets = (index - index[0]) * (i32)stride;
  return where_vi32(offsets < W, pick_from_window(cells, offsets), pick_from_window(cells + W, offsets));
}

// A vector's lanes in memory, from which each is one load.
#define LANE_ARRAY(T, name, vector) \
  T name[W];                        \
  store_##T(name, vector, W);       \
  __asm__("" : "+m"(name))

// `cell` is an expression of `lane`. Lanes that are out of range read cell 0, or else NOTHING, so that none branches.
#define LANE_CELL(number, cell) __extension__({ enum { lane = number }; cell; })
#define GATHER(T, cell) ((v##T){EACH_LANE(LANE_CELL, cell)})
// GCC builds a short vector of narrow lanes by shifts, but inserts into a whole register straight from memory.
#define GATHER_NARROW(T, cell)                                                           \
  __extension__({                                                                        \
    typedef T whole __attribute__((vector_size(sizeof(v##T) < 16 ? 16 : sizeof(v##T)))); \
    whole cells = {0};                                                                   \
    UNROLLED(lane, W) {                                                                  \
      cells[lane] = cell;                                                                \
      __asm__("" : IN_REGISTER(cells));                                                  \
    }                                                                                    \
    BITCAST(cells, whole, v##T);                                                         \
  })
#if PIECES == 1
#define GATHER_64 GATHER
#else
#define LANE_CELL_AFTER(number, cell) LANE_CELL(number + W / 2, cell)
#define GATHER_64(T, cell) \
  ((pieces_##T){.piece = {{EACH_LANE_PAIR(LANE_CELL, cell)}, {EACH_LANE_PAIR(LANE_CELL_AFTER, cell)}}}.whole)
#endif
#define GATHER_32 GATHER
#define GATHER_16 GATHER_NARROW
#define GATHER_8 GATHER_NARROW
// The compiler must not see that it has these indices in a vector already.
#define GATHER_LISTED(T, bits, start, place)  \
  __extension__({                             \
    __auto_type listed = place;               \
    __asm__("" : "+r"(listed));               \
    GATHER_##bits(T, start[listed[lane]]);    \
  })
#define GATHER_SLOWLY(T, cell)                                                       \
  __extension__({                                                                    \
    T cells[W];                                                                      \
    _Pragma("GCC unroll 1") for (int lane = 0; lane < W; ++lane) cells[lane] = cell; \
    load_##T(cells, W);                                                              \
  })

// For a vector that fills a register. The instruction clears its mask, and no two of its operands may share a register.
#define GATHER_BY_INSTRUCTION(instruction, x, start, offsets)                           \
  if (tw_cpu_gains_by_gathering) {                                                      \
    ri64 mask = ~(ri64){0};                                                             \
    __asm__(instruction : "+&x"(x), "+&x"(mask) : "r"(start), "x"(offsets) : "memory"); \
    return x;                                                                           \
  }
#define TRY_INSTRUCTION_8(...)
#define TRY_INSTRUCTION_16(...)
#if REGISTER_BYTES != 32
#define TRY_INSTRUCTION_32(...)
#define TRY_INSTRUCTION_64(...)
#elif PIECES == 2
#define TRY_INSTRUCTION_32(...) GATHER_BY_INSTRUCTION("vgatherdps %1, (%2, %3, 4), %0", __VA_ARGS__)
#define TRY_INSTRUCTION_64(...)
#else
#define TRY_INSTRUCTION_32(...)
#define TRY_INSTRUCTION_64(...) GATHER_BY_INSTRUCTION("vgatherdpd %1, (%2, %3, 8), %0", __VA_ARGS__)
#endif

// Where the offsets fit 32 bits, they are worked out as a vector.
INLINE i64 reach_of(i64 extent, i64 stride) {
  return abs_i64(stride) >> 28 ? INT64_C(1) << 31 : extent * abs_i64(stride);
}

static const u64 NOTHING __attribute__((unused));

#define FOR_SET_LANES(bits, ...)                         \
  if (bits == ALL_LANES) {                               \
    UNROLLED(lane, W) __VA_ARGS__                        \
  } else {                                               \
    for (unsigned left = bits; left; left &= left - 1) { \
      const int lane = __builtin_ctz(left);              \
      __VA_ARGS__                                        \
    }                                                    \
  }

// A strip is a few vectors of a row, which a loop keeps in registers. This is where its part of a line lies.
typedef struct {
  char* data;
  i64 pitch;  // in elements
} strided;

#define STRIP_VECTOR(at, first, count) \
  __attribute__((unused)) const i64 lanes = minimum_i64(W, count - first - u * W), at = first + (lanes > 0 ? u * W : 0)

INLINE tw_cpu_line part_of_line(tw_cpu_line line, i64 first, i64 width) {
  line.first += first * line.step, line.count = minimum_i64(width, line.count - first);
  return line;
}

// In place if it is whole and in range; else `spare`, for `read_strip` to fill or `finish_strip` to scatter.
INLINE strided start_strip(tw_cpu_line part, i64 width, void* spare) {
  const bool is_whole = part.count == width && part.inside && !part.repeats && part.step == (i32)part.step;
  if (LIKELY(is_whole && is_below(part.first, part.extent) && is_below(part.first + (width - 1) * part.step, part.extent)))
    return (strided){part.data + (part.offset + part.first * part.stride) * part.bytes, part.step * part.stride};
  return (strided){spare, 1};
}

INLINE strided read_strip(tw_cpu_line part, i64 width, void* spare, u64 fill) {
  const strided found = start_strip(part, width, spare);
  if (LIKELY(found.data != spare)) return found;
  const tw_cpu_line escaping = part;
  return tw_cpu_gather(&escaping, spare, fill), found;
}

// A strip at the end of its tile reads on, as far as the array goes.
INLINE tw_cpu_clipped read_whole_strip(tw_cpu_line part, i64 width, void* spare, u64 fill) {
  part.count = width;
  return LIKELY(is_contiguous(part)) ? (tw_cpu_clipped){(uintptr_t)first_cell(part), 0, width} : read_clipped(part, spare, fill);
}

INLINE void finish_strip(tw_cpu_line part, strided written, const void* spare) {
  if (LIKELY(written.data != spare)) return;
  const tw_cpu_line escaping = part;
  tw_cpu_scatter(&escaping, spare);
}

// `part` is the strip's part of column 0.
INLINE tw_cpu_block start_block(tw_cpu_line part, i64 width, i64 extent, i64 stride, bool is_read, void* cells) {
  const strided column = start_strip(part, part.count, NULL);
  const bool is_crossed = stride == 1 && column.data && abs_i64(column.pitch) >= FEWEST_BAND_ROWS;
  char* const rows = is_crossed ? column.data : NULL;
  return (tw_cpu_block){rows, cells, column.pitch * part.bytes, part.count, width, extent, part.bytes, is_read};
}

INLINE bool holds(tw_cpu_block* block, i64 column) {
  return LIKELY(is_below(column - block->first, block->columns)) || (block->rows && MOVE_BLOCK(block, column));
}

INLINE strided column_of(tw_cpu_block* block, i64 column, i64 bytes, bool is_written) {
  UNROLLED(line, (bytes + 63) / 64) PREFETCH(block->next_strip, (column - block->first) * bytes + 64 * line);
  if (is_written) block->written |= 1u << (column - block->first);
  return (strided){block->cells + (column - block->first) * bytes, 1};
}

INLINE void finish_block(tw_cpu_block* block) {
  if (block->written) MOVE_BLOCK(block, -1);
}

#define DEFINE_GATHERS(T, bits)                                                         \
  INLINE v##T gather_##T(const T* start, vi32 offsets) {                                \
    __attribute__((unused)) v##T x = {0};                                               \
    TRY_INSTRUCTION_##bits(x, start, offsets)                                           \
    LANE_ARRAY(i32, cells_at, offsets);                                                 \
    return GATHER_##bits(T, start[cells_at[lane]]);                                     \
  }                                                                                     \
  INLINE v##T load_strided_##T(strided from, int vector) {                              \
    const T* const at = (const T*)from.data + vector * W * from.pitch;                  \
    return from.pitch == 1 ? load_##T(at, W) : GATHER_##bits(T, at[lane * from.pitch]); \
  }                                                                                     \
  INLINE void store_strided_##T(strided to, int vector, v##T x) {                       \
    T* const at = (T*)to.data + vector * W * to.pitch;                                  \
    if (to.pitch == 1) return store_##T(at, x, W);                                      \
    UNROLLED(lane, W) at[lane * to.pitch] = x[lane];                                    \
  }
