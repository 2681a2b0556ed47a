// What readers and writers are made of: moving boxes and elements between DRAM and L1, and multicast.
#ifndef TILEWHEEL_DATAFLOW_H
#define TILEWHEEL_DATAFLOW_H

#include "tilewheel_compat.h"
#include "tilewheel_scalar.h"

namespace tw {

inline uint32_t load_bits(uint32_t address, uint32_t log2_size) {
    return log2_size == 2   ? *reinterpret_cast<volatile uint32_t*>(address)
           : log2_size == 1 ? *reinterpret_cast<volatile uint16_t*>(address)
                            : *reinterpret_cast<volatile uint8_t*>(address);
}

inline void store_bits(uint32_t address, uint32_t log2_size, uint32_t bits) {
    if (log2_size == 2) {
        *reinterpret_cast<volatile uint32_t*>(address) = bits;
    } else if (log2_size == 1) {
        *reinterpret_cast<volatile uint16_t*>(address) = bits;
    } else {
        *reinterpret_cast<volatile uint8_t*>(address) = bits;
    }
}

// A tile in L1. Its elements are words, or in a tile of bf16 their upper halves.
struct Tile {
    uint32_t address, log2_size;

    uint32_t at(uint32_t row, uint32_t column) const { return address + (in_tile(row, column) << log2_size); }

    uint32_t get(uint32_t row, uint32_t column) const {
        invalidate_l1_cache();
        return log2_size == 1 ? load_bits(at(row, column), 1) << 16 : load_bits(at(row, column), 2);
    }

    void set(uint32_t row, uint32_t column, uint32_t bits) const {
        log2_size == 1 ? store_bits(at(row, column), 1, bits >> 16) : store_bits(at(row, column), 2, bits);
    }
};

template <Format format>
inline Tile back(uint32_t buffer, uint32_t page) {
    return {get_write_ptr(buffer) + (page << (10 + log2_bytes(format))), log2_bytes(format)};
}

template <Format format>
inline Tile front(uint32_t buffer, uint32_t page) {
    return {get_read_ptr(buffer) + (page << (10 + log2_bytes(format))), log2_bytes(format)};
}

// Fills the 16 elements of a face's row.
inline void fill_face_row(Tile tile, uint32_t row, uint32_t column, uint32_t bits) {
    auto* words = reinterpret_cast<volatile uint32_t*>(tile.at(row, column));
    if (tile.log2_size == 1) bits |= bits >> 16;
    for (const auto* end = words + (4 << tile.log2_size); words != end; words += 8) {
#pragma GCC unroll 8
        for (uint32_t i = 0; i < 8; ++i) words[i] = bits;
    }
}

[[maybe_unused]] __attribute__((noinline)) static void spread_columns(Tile tile) {
    noc_async_read_barrier();
    for (uint32_t row = 0; row < 32; ++row) {
        const uint32_t bits = tile.get(row, 0);
        fill_face_row(tile, row, 0, bits);
        fill_face_row(tile, row, 16, bits);
    }
}

// The NoC copies within L1 far faster than this core can, and each copy doubles the rows that are done.
[[maybe_unused]] __attribute__((noinline)) static void spread_rows(Tile tile) {
    for (uint32_t done = 1; done < 32; done *= 2) {
        noc_async_read_barrier();
        for (uint32_t column = 0; column < 32; column += 16) {
            noc_async_read(get_noc_addr(tile.at(0, column)), tile.at(done, column), done * 16 << tile.log2_size);
        }
    }
}

[[maybe_unused]] __attribute__((noinline)) static void clear_rows(Tile tile, int32_t start) {
    noc_async_read_barrier();
    for (int32_t row = start > 0 ? start : 0; row < 32; ++row) {
        fill_face_row(tile, row, 0, 0);
        fill_face_row(tile, row, 16, 0);
    }
}

[[maybe_unused]] __attribute__((noinline)) static void clear_columns(Tile tile, int32_t start) {
    noc_async_read_barrier();
    for (int32_t column = start > 0 ? start : 0; column < 32;) {
        const bool is_whole_face = column % 16 == 0;
        for (uint32_t row = 0; row < 32; ++row) {
            is_whole_face ? fill_face_row(tile, row, column, 0) : tile.set(row, column, 0);
        }
        column += is_whole_face ? 16 : 1;
    }
}

// Spreads a page of bf16, which is on its way to the second half of a tile of f32, over that tile.
[[maybe_unused]] __attribute__((noinline)) static void widen_bf16(Tile tile) {
    noc_async_read_barrier();
    invalidate_l1_cache();
    auto* words = reinterpret_cast<volatile uint32_t*>(tile.address);
#pragma GCC unroll 8
    for (uint32_t i = 0; i < 512; ++i) {
        const uint32_t pair = words[512 + i];
        words[2 * i] = pair << 16;
        words[2 * i + 1] = pair & 0xffff0000;
    }
}

// Gathers a tile of f32, whose values are already rounded, into a page of bf16 in its first half.
[[maybe_unused]] __attribute__((noinline)) static void narrow_bf16(Tile tile) {
    invalidate_l1_cache();
    auto* words = reinterpret_cast<volatile uint32_t*>(tile.address);
#pragma GCC unroll 8
    for (uint32_t i = 0; i < 512; ++i) words[i] = words[2 * i] >> 16 | (words[2 * i + 1] & 0xffff0000);
}

struct Box {
    int32_t plane, top, left, rows, columns;
};

// An operand: planes whose pages, each a tile or a whole row, are interleaved over the DRAM banks.
// Out of range, reads give the fill and writes are dropped.
// Only an operand's own cells are ever written, never the padding of its tiles.
template <Format format>
class Tensor {
public:
    // The lowest bit of `address` says that a page is a row. `scratch` is 4 KiB of L1 for this tensor alone.
    Tensor(uint32_t address, uint32_t planes, uint32_t rows, uint32_t columns, uint32_t scratch) :
        address_(address & ~1u), planes_(planes), rows_(rows), columns_(columns), scratch_(scratch), is_tiled_(~address & 1) {}

    // Into the tile from `row` down. The reads have landed after the next read barrier.
    __attribute__((noinline)) void read(Tile tile, uint32_t row, const Box& box, uint32_t fill) {
        settle();
        if (box.rows > 1 && box.columns > 0 && is_page(box)) {
            const uint32_t landing = tile.address + (is_native(tile) ? 0 : page_bytes);
            noc_async_read(noc_address(page(box.plane, box.top, box.left), 0), landing, page_bytes);
            if (!is_native(tile)) widen_bf16(tile);
            return;
        }
        if (is_native(tile) && is_tile_row(box) && (offset_of(box.top, box.left) - tile.at(row, 0)) % DRAM_ALIGNMENT == 0 &&
            half_row_bytes % DRAM_ALIGNMENT == 0) {
            const uint64_t source = noc_address(page(box.plane, box.top, box.left), offset_of(box.top, box.left));
            noc_async_read(source, tile.at(row, 0), half_row_bytes);
            noc_async_read(source + to_second_half(), tile.at(row, 16), half_row_bytes);
            return;
        }
        each_run(row, box, [&](const Run& run) {
            const uint32_t local = tile.at(run.row, run.column);
            if (run.is_inside && is_native(tile) && (run.offset - local) % DRAM_ALIGNMENT == 0) {
                noc_async_read(noc_address(run.page, run.offset), local, run.length << log2_size);
                return;
            }
            uint32_t line = 0;
            for (uint32_t i = 0; i < run.length; ++i) {
                if (run.is_inside && i % 16 == 0) line = cached(run.page, run.offset + (i << log2_size));
                const uint32_t bits = run.is_inside ? decode(format, load_bits(line + (i % 16 << log2_size), log2_size)) : fill;
                store_bits(local + (i << tile.log2_size), tile.log2_size, tile.log2_size == 1 ? bits >> 16 : bits);
            }
        });
    }

    // From the tile's `row` down. The tile may be reused once writes are flushed.
    __attribute__((noinline)) void write(Tile tile, uint32_t row, const Box& box) {
        is_stale_ = true;
        if (box.rows == 32 && box.columns == 32 && is_page(box)) {
            if (!is_native(tile)) narrow_bf16(tile);
            noc_async_write(tile.address, noc_address(page(box.plane, box.top, box.left), 0), page_bytes);
            return;
        }
        if (is_native(tile) && is_tile_row(box)) {
            const uint64_t target = noc_address(page(box.plane, box.top, box.left), offset_of(box.top, box.left));
            noc_async_write(tile.at(row, 0), target, half_row_bytes);
            noc_async_write(tile.at(row, 16), target + to_second_half(), half_row_bytes);
            return;
        }
        each_run(row, box, [&](const Run& run) {
            const uint32_t local = tile.at(run.row, run.column);
            if (!run.is_inside) return;
            if (is_native(tile) && (run.offset - local) % L1_ALIGNMENT == 0) {
                noc_async_write(local, noc_address(run.page, run.offset), run.length << log2_size);
                return;
            }
            const uint32_t staged = stage(run.offset, run.length << log2_size);
            for (uint32_t i = 0; i < run.length; ++i) {
                const uint32_t bits = load_bits(local + (i << tile.log2_size), tile.log2_size);
                store_bits(staged + (i << log2_size), log2_size, is_native(tile) ? bits : encode(format, bits));
            }
            noc_async_write(staged, noc_address(run.page, run.offset), run.length << log2_size);
        });
    }

    __attribute__((noinline)) uint32_t get(uint32_t plane, uint32_t row, uint32_t column, uint32_t fill) {
        if (!contains(plane, row, column)) return fill;
        settle();
        return decode(format, load_bits(cached(page(plane, row, column), offset_of(row, column)), log2_size));
    }

    __attribute__((noinline)) void put(uint32_t plane, uint32_t row, uint32_t column, uint32_t bits) {
        if (!contains(plane, row, column)) return;
        is_stale_ = true;
        const uint32_t offset = offset_of(row, column), staged = stage(offset, 1 << log2_size);
        store_bits(staged, log2_size, encode(format, bits));
        noc_async_write(staged, noc_address(page(plane, row, column), offset), 1 << log2_size);
    }

private:
    static constexpr uint32_t log2_size = log2_bytes(format), page_bytes = 1024 << log2_size, half_row_bytes = 16 << log2_size;

    // Whether the tile has the same bits as a page.
    static bool is_native(Tile tile) { return format < Format::bf16 || (format == Format::bf16 && tile.log2_size == 1); }

    // The scratch holds a cache of eight lines, their tags, and what waits to be written.
    static constexpr uint32_t line_bytes = 256, tags_at = 8 * line_bytes, stage_at = tags_at + 64, scratch_bytes = 4096;

    // Elements that lie together both in a tile and in a page: part of a face's row, or several whole rows.
    struct Run {
        uint32_t row, column, page, offset, length;
        bool is_inside;
    };

    bool contains(uint32_t plane, uint32_t row, uint32_t column) const {
        return plane < planes_ && row < rows_ && column < columns_;
    }

    bool is_page(const Box& box) const {
        return format <= Format::bf16 && is_tiled_ && (box.top | box.left) % 32 == 0 && contains(box.plane, box.top, box.left) &&
               contains(box.plane, uint32_t(box.top) + box.rows - 1, uint32_t(box.left) + box.columns - 1);
    }

    // One aligned row of 32, as a gather or a densely packed line moves many of.
    bool is_tile_row(const Box& box) const {
        return box.rows == 1 && box.columns == 32 && box.left % 32 == 0 && contains(box.plane, box.top, uint32_t(box.left) + 31);
    }

    uint32_t to_second_half() const { return is_tiled_ ? 256 << log2_size : half_row_bytes; }

    uint32_t page(uint32_t plane, uint32_t row, uint32_t column) const {
        if (!is_tiled_) return plane * rows_ + row;
        return (plane * ((rows_ + 31) / 32) + row / 32) * ((columns_ + 31) / 32) + column / 32;
    }

    uint32_t offset_of(uint32_t row, uint32_t column) const { return (is_tiled_ ? in_tile(row, column) : column) << log2_size; }

    uint32_t page_size() const { return is_tiled_ ? page_bytes : columns_ << log2_size; }

    __attribute__((noinline)) void locate(uint32_t page) {
        located_page_ = page;
        located_at_ = InterleavedAddrGen<true>{address_, page_size()}.get_noc_addr(page);
    }

    uint64_t noc_address(uint32_t page, uint32_t offset) {
        if (page != located_page_) locate(page);
        return located_at_ + offset;
    }

    // How many of the `wanted` places from `local` and `remote` stay within a face, and on one side of the edge.
    static uint32_t reach(uint32_t wanted, uint32_t local, uint32_t remote, uint32_t extent) {
        const uint32_t count = minimum<uint32_t>(wanted, 16 - maximum<uint32_t>(local % 16, remote % 16));
        return remote < extent ? minimum<uint32_t>(count, extent - remote) : count;
    }

    template <class Visit>
    void each_run(uint32_t first_row, const Box& box, Visit visit) const {
        for (int32_t x = 0, width; x < box.columns; x += width) {
            const uint32_t column = uint32_t(box.left) + x;
            width = reach(box.columns - x, x, column, columns_);
            for (int32_t y = 0, height; y < box.rows; y += height) {
                const uint32_t row = uint32_t(box.top) + y;
                height = is_tiled_ && width == 16 ? reach(box.rows - y, first_row + y, row, rows_) : 1;
                visit(Run{first_row + y, uint32_t(x), page(box.plane, row, column), offset_of(row, column),
                          uint32_t(width * height), contains(box.plane, row, column)});
            }
        }
    }

    // Before a read: waits for earlier writes, and forgets the lines that they may have changed.
    void settle() {
        if (!is_stale_) return;
        noc_async_write_barrier();
        for (uint32_t slot = 0; slot < 8; ++slot) store_bits(scratch_ + tags_at + 4 * slot, 2, ~0u);
        is_stale_ = false;
    }

    // The address in L1 of a copy of this byte, and of the rest of its face's row.
    __attribute__((noinline)) uint32_t cached(uint32_t page, uint32_t offset) {
        const uint32_t line = page * ((page_size() + line_bytes - 1) / line_bytes) + offset / line_bytes;
        const uint32_t slot = (line ^ (line >> 1 & 4)) & 7;  // the faces of a column do not collide
        const uint32_t tag = scratch_ + tags_at + 4 * slot, copy = scratch_ + slot * line_bytes;
        if (load_bits(tag, 2) != line) {
            store_bits(tag, 2, line);
            noc_async_read(noc_address(page, offset - offset % line_bytes), copy, line_bytes);
            noc_async_read_barrier();
        }
        return copy + offset % line_bytes;
    }

    // Room for `bytes` that are bound for `offset`: a write's two ends must agree in their low bits.
    uint32_t stage(uint32_t offset, uint32_t bytes) {
        const uint32_t room = (bytes + 2 * L1_ALIGNMENT - 1) & -L1_ALIGNMENT;
        if (staged_ + room > scratch_bytes) {
            noc_async_writes_flushed();
            staged_ = stage_at;
        }
        staged_ += room;
        return scratch_ + staged_ - room + offset % L1_ALIGNMENT;
    }

    const uint32_t address_, planes_, rows_, columns_, scratch_;
    const bool is_tiled_;
    uint32_t located_page_ = ~0u;
    uint64_t located_at_ = 0;
    uint16_t staged_ = stage_at;
    bool is_stale_ = true;
};

// An instance's shared memory: rows of words in this core's L1, with the interface of a Tensor.
struct Shared {
    uint32_t address, planes, rows, columns;

    __attribute__((noinline)) uint32_t get(uint32_t plane, uint32_t row, uint32_t column, uint32_t fill) const {
        return contains(plane, row, column) ? load_bits(at(plane, row, column), 2) : fill;
    }

    __attribute__((noinline)) void put(uint32_t plane, uint32_t row, uint32_t column, uint32_t bits) const {
        if (contains(plane, row, column)) store_bits(at(plane, row, column), 2, bits);
    }

    __attribute__((noinline)) void read(Tile tile, uint32_t row, const Box& box, uint32_t fill) const {
        for (int32_t y = 0; y < box.rows; ++y) {
            for (int32_t x = 0; x < box.columns; ++x) {
                tile.set(row + y, x, get(box.plane, uint32_t(box.top) + y, uint32_t(box.left) + x, fill));
            }
        }
    }

    __attribute__((noinline)) void write(Tile tile, uint32_t row, const Box& box) const {
        for (int32_t y = 0; y < box.rows; ++y) {
            for (int32_t x = 0; x < box.columns; ++x) {
                put(box.plane, uint32_t(box.top) + y, uint32_t(box.left) + x, tile.get(row + y, x));
            }
        }
    }

    bool contains(uint32_t plane, uint32_t row, uint32_t column) const {
        return plane < planes && row < rows && column < columns;
    }

    uint32_t at(uint32_t plane, uint32_t row, uint32_t column) const {
        return address + 4 * ((plane * rows + row) * columns + column);
    }
};

template <class T>
inline void send(uint32_t buffer, T value) {
    *reinterpret_cast<volatile T*>(get_write_ptr(buffer)) = value;
}

template <class T>
inline T receive(uint32_t buffer) {
    invalidate_l1_cache();
    return *reinterpret_cast<volatile T*>(get_read_ptr(buffer));
}

// A row or a column of cores, by NoC coordinates. The first core sends to those from the second to the last.
struct Line {
    uint32_t first_x, first_y, second_x, second_y, last_x, last_y, receivers;
    bool is_sender;
};

// Calls `write` with the NoC address of `address` on all receivers, and with their number.
template <class Write>
inline void to_receivers(const Line& line, uint32_t address, Write write) {
    // The second NoC runs the other way, and names a rectangle by its far corner first.
    const auto to = [&](uint32_t x, uint32_t y, uint32_t far_x, uint32_t far_y, uint32_t count) {
        write(noc_index == 0 ? get_noc_multicast_addr(x, y, far_x, far_y, address)
                             : get_noc_multicast_addr(far_x, far_y, x, y, address), count);
    };
#ifdef TILEWHEEL_GAP_X
    // The simulator never ends a multicast that spans the column or the row with no workers.
    const bool spans_x = line.second_x < TILEWHEEL_GAP_X && TILEWHEEL_GAP_X < line.last_x;
    const bool spans_y = line.second_y < TILEWHEEL_GAP_Y && TILEWHEEL_GAP_Y < line.last_y;
    if (spans_x || spans_y) {
        const uint32_t x = spans_x ? TILEWHEEL_GAP_X : line.last_x, y = spans_y ? TILEWHEEL_GAP_Y : line.last_y;
        const uint32_t before = x - line.second_x + y - line.second_y;
        to(line.second_x, line.second_y, x - spans_x, y - spans_y, before);
        return to(x + spans_x, y + spans_y, line.last_x, line.last_y, line.receivers - before);
    }
#endif
    to(line.second_x, line.second_y, line.last_x, line.last_y, line.receivers);
}

// A buffer has the same address, and has had the same pushes, on every core of the line.
[[maybe_unused]] __attribute__((noinline)) static void multicast(
    const Line& line, uint32_t buffer, uint32_t bytes, uint32_t ready_id, uint32_t arrived_id) {
    const uint32_t ready = get_semaphore(ready_id), arrived = get_semaphore(arrived_id);
    const auto local = [](uint32_t address) { return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(address); };
    if (!line.is_sender) {
        noc_semaphore_set(local(arrived), 0);
        noc_semaphore_inc(get_noc_addr(line.first_x, line.first_y, ready), 1);
        noc_semaphore_wait(local(arrived), 1);
        noc_async_atomic_barrier();
        return;
    }
    noc_async_read_barrier();
    noc_semaphore_wait(local(ready), line.receivers);
    noc_semaphore_set(local(ready), 0);
    const uint32_t tiles = get_write_ptr(buffer);
    to_receivers(line, tiles, [&](uint64_t to, uint32_t count) { noc_async_write_multicast(tiles, to, bytes, count); });
    noc_async_write_barrier();
    noc_semaphore_set(local(arrived), 1);
    to_receivers(line, arrived, [&](uint64_t to, uint32_t count) { noc_semaphore_set_multicast(arrived, to, count); });
    noc_async_write_barrier();
}

}  // namespace tw

#endif
