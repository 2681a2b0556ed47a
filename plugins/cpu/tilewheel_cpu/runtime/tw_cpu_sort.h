// Stable sorts of unsigned keys. This file includes itself once for each width.
#ifndef TW_CPU_SORT_H
#define TW_CPU_SORT_H

#include "tw_cpu_kernel.h"

enum { MOST_INSERTED = 32, DIGITS = 256 };
#define KEY u32
#define BELOW(x, y) ((x) < (y))
#include "tw_cpu_sort.h"
#define KEY u64
#define BELOW(x, y) COMPARE_64(u64, x, <, y)
#include "tw_cpu_sort.h"
#elif defined(KEY)

#define OWN(name) JOIN(name, KEY)

typedef struct {
  KEY key;
  i32 place;
} OWN(entry);

// By insertion, or a byte at a time from the lowest. The result is in `entries` or in `spare`.
static __attribute__((unused)) OWN(entry)* OWN(sort)(OWN(entry)* entries, OWN(entry)* spare, i64 count) {
  if (count <= MOST_INSERTED) {
    for (i64 i = 1, j; i < count; ++i) {
      const OWN(entry) next = entries[i];
      for (j = i; j && next.key < entries[j - 1].key; --j) entries[j] = entries[j - 1];
      entries[j] = next;
    }
    return entries;
  }
  u32 starts[sizeof(KEY)][DIGITS] = {{0}};
  for (i64 i = 0; i < count; ++i) UNROLLED(byte, (int)sizeof(KEY)) ++starts[byte][(u8)(entries[i].key >> 8 * byte)];
  for (int byte = 0; byte < (int)sizeof(KEY); ++byte) {
    u32* const start = starts[byte];
    // A byte that all keys share orders nothing.
    if (start[(u8)(entries[0].key >> 8 * byte)] == count) continue;
    vu32 before = {0};
    for (int digit = 0; digit < DIGITS; digit += W) {
      const vu32 own = load_u32(start + digit, W);
      vu32 sums = own;
      PREFIX_SUM(sums);
      store_u32(start + digit, before + sums - own, W);
      before += LAST_LANE(sums);
    }
    for (i64 i = 0; i < count; ++i) spare[start[(u8)(entries[i].key >> 8 * byte)]++] = entries[i];
    OWN(entry)* const sorted = spare;
    spare = entries, entries = sorted;
  }
  return entries;
}

// Writes the positions of the `wanted` least of `count` keys. `room` has two entries for each key.
//
// It holds about twice as many as are wanted. Whenever that is full it drops the worse half, and from then on passes
// over every key that is no better than the last one kept.
static __attribute__((unused)) void OWN(find_order)(const KEY* keys, i64 key_step, i64 count, i32* places,
                                                    i64 place_step, i64 wanted, OWN(entry)* room) {
  if (!wanted) return;
  const i64 most = minimum_i64(count, wanted + maximum_i64(wanted, W));
  OWN(entry)* held = room;
  i64 next = 0, length = most;
  for (; next < most; ++next) held[next] = (OWN(entry)){keys[next * key_step], (i32)next};
  while (true) {
    held = OWN(sort)(held, held == room ? room + most : room, length);
    if (next == count) break;
    const KEY bound = held[(length = wanted) - 1].key;
    for (; next < count && length < most; ++next) {
      if (key_step == 1)
        for (; next + W < count; next += W) {
          const unsigned better = lane_bits(BELOW(OWN(load)(keys + next, W), OWN(splat)(bound)));
          if (better) {
            next += __builtin_ctz(better);
            break;
          }
        }
      if (keys[next * key_step] < bound) held[length++] = (OWN(entry)){keys[next * key_step], (i32)next};
    }
  }
  for (i64 rank = 0; rank < wanted; ++rank) places[rank * place_step] = rank < length ? held[rank].place : 0;
}

#undef OWN
#undef BELOW
#undef KEY
#endif
