// What the standalone host program is made of: fills, tiling, and the comparison with the golden.
#ifndef TILEWHEEL_HOST_H
#define TILEWHEEL_HOST_H

#include <tt-metalium/buffer.hpp>
#include <tt-metalium/device.hpp>
#include <tt-metalium/host_api.hpp>

// Release 0.59 does not install a header that its tt_metal.hpp includes.
#if __has_include(<tt-metalium/mesh_trace_id.hpp>)
#include <tt-metalium/tt_metal.hpp>
#else
namespace tt::tt_metal::detail {
void WriteToBuffer(Buffer& buffer, tt::stl::Span<const uint8_t> bytes);
void ReadFromBuffer(Buffer& buffer, uint8_t* bytes, bool shard_order = false);
void LaunchProgram(IDevice* device, Program& program, bool wait = true, bool force_slow_dispatch = false);
}  // namespace tt::tt_metal::detail
#endif

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "tilewheel_scalar.h"

namespace tw {

// An element's bits, from its position in row-major order.
using Fill = std::function<uint32_t(uint32_t)>;

inline bool is_float(Format format) {
    return format == Format::f32 || format == Format::bf16 || format == Format::f16 || format == Format::f8e4m3 ||
           format == Format::f8e5m2;
}

inline uint32_t small_integer(Format format, uint32_t value) { return format == Format::boolean ? value != 0 : value; }

inline Fill constant(uint32_t bits) {
    return [=](uint32_t) { return bits; };
}

inline Fill ramp(Format format) {
    return [=](uint32_t i) {
        return is_float(format) ? encode(format, word(i % 256 / 256.0f)) : small_integer(format, i % 256);
    };
}

inline Fill random(Format format, uint32_t seed) {
    return [=](uint32_t i) {
        uint32_t mixed = i + (seed + 1) * 0x9e3779b9u;
        for (int round = 0; round < 2; ++round) mixed = (mixed ^ mixed >> 16) * 0x45d9f3bu;
        return is_float(format) ? encode(format, word((mixed >> 24) / 128.0f - 0.5f)) : small_integer(format, mixed >> 25);
    };
}

// An operand in DRAM.
class Operand {
public:
    Operand(tt::tt_metal::IDevice* device, Format format, size_t planes, size_t rows, size_t columns, bool is_tiled,
            const Fill& fill) :
        format_(format), planes_(planes), rows_(rows), columns_(columns), size_(1u << log2_bytes(format)), is_tiled_(is_tiled) {
        const size_t pages = planes * (is_tiled ? ((rows + 31) / 32) * ((columns + 31) / 32) : rows);
        std::vector<uint8_t> bytes(std::max<size_t>(1, pages) * page_bytes());
        for (size_t i = 0; i < count(); ++i) {
            const uint32_t bits = fill(i);
            std::memcpy(&bytes[offset(i)], &bits, size_);
        }
        buffer_ = tt::tt_metal::CreateBuffer(
            tt::tt_metal::InterleavedBufferConfig{device, bytes.size(), page_bytes(), tt::tt_metal::BufferType::DRAM});
        tt::tt_metal::detail::WriteToBuffer(*buffer_, tt::stl::Span<const uint8_t>(bytes.data(), bytes.size()));
    }

    // As the kernels take it: the lowest bit says that a page is a row.
    uint32_t address() const { return buffer_->address() | !is_tiled_; }

    // `golden` has the word of every `stride`-th element. A float may be off by `tolerance` times the sum of its
    // size and the mean size.
    bool matches(const char* name, const std::vector<uint32_t>& golden, size_t stride, double tolerance) const {
        std::vector<uint8_t> bytes(buffer_->size());
        tt::tt_metal::detail::ReadFromBuffer(*buffer_, bytes.data());
        double typical = 0;
        for (const uint32_t bits : golden) {
            if (std::isfinite(from_word<float>(bits))) typical += std::fabs(from_word<float>(bits)) / golden.size();
        }
        size_t wrong = 0;
        for (size_t i = 0; i < golden.size(); ++i) {
            uint32_t bits = 0;
            std::memcpy(&bits, &bytes[offset(i * stride)], size_);
            bits = decode(format_, bits);
            const double got = from_word<float>(bits), want = from_word<float>(golden[i]);
            const bool is_near = std::isfinite(want) ? std::fabs(got - want) <= tolerance * (std::fabs(want) + typical)
                                                     : std::isnan(got) && std::isnan(want);
            if (bits != golden[i] && !(is_float(format_) && is_near) && wrong++ < 8) {
                is_float(format_) ? std::printf("%s[%zu] is %g, not %g\n", name, i * stride, got, want)
                                  : std::printf("%s[%zu] is 0x%x, not 0x%x\n", name, i * stride, bits, golden[i]);
            }
        }
        std::printf("%s: %zu of %zu checked elements differ\n", name, wrong, golden.size());
        return wrong == 0;
    }

private:
    size_t count() const { return planes_ * rows_ * columns_; }

    size_t page_bytes() const { return is_tiled_ ? 1024 * size_ : std::max<size_t>(32, (columns_ * size_ + 31) / 32 * 32); }

    size_t offset(size_t i) const {
        if (!is_tiled_) return i / columns_ * page_bytes() + i % columns_ * size_;
        const size_t column = i % columns_, row = i / columns_ % rows_, plane = i / columns_ / rows_;
        const size_t page = (plane * ((rows_ + 31) / 32) + row / 32) * ((columns_ + 31) / 32) + column / 32;
        return (page * 1024 + in_tile(row, column)) * size_;
    }

    Format format_;
    size_t planes_, rows_, columns_, size_;
    bool is_tiled_;
    std::shared_ptr<tt::tt_metal::Buffer> buffer_;
};

}  // namespace tw

#endif
