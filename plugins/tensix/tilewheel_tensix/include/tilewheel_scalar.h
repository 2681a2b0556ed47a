// The language's operations on scalars, and its number formats. Every float is held in a `float`.
#ifndef TILEWHEEL_SCALAR_H
#define TILEWHEEL_SCALAR_H

#include <cstdint>
#include <limits>
#include <type_traits>

namespace tw {

enum class Format : uint8_t { f32, i32, u32, bf16, f16, i16, u16, f8e4m3, f8e5m2, i8, u8, boolean };

constexpr uint32_t log2_bytes(Format format) { return format <= Format::u32 ? 2 : format <= Format::u16 ? 1 : 0; }

// A word is a value in 32 bits: an f32, or an integer extended.
template <class T>
inline uint32_t word(T value) {
    if constexpr (std::is_floating_point_v<T>) {
        uint32_t bits;
        __builtin_memcpy(&bits, &value, 4);
        return bits;
    } else {
        return static_cast<uint32_t>(value);
    }
}

template <class T>
inline T from_word(uint32_t bits) {
    if constexpr (std::is_floating_point_v<T>) {
        float value;
        __builtin_memcpy(&value, &bits, 4);
        return value;
    } else {
        return static_cast<T>(bits);
    }
}

// A float narrower than bf16. `largest` and `overflow` are bit patterns of it, without the sign.
struct Minifloat {
    uint32_t exponent_bits, mantissa_bits, largest, overflow;

    constexpr uint32_t sign() const { return 1u << (exponent_bits + mantissa_bits); }
    constexpr int32_t rebias() const { return 128 - (1 << (exponent_bits - 1)); }
};

constexpr Minifloat minifloat(Format format) {
    return format == Format::f16      ? Minifloat{5, 10, 0x7bff, 0x7c00}
           : format == Format::f8e5m2 ? Minifloat{5, 2, 0x7b, 0x7c}
                                      : Minifloat{4, 3, 0x7e, 0x7f};
}

inline uint32_t widened(Minifloat type, uint32_t bits) {
    const uint32_t sign = bits & type.sign() ? 0x80000000u : 0, not_a_number = type.sign() - 1;
    uint32_t size = bits & (type.sign() - 1);
    if (size > type.largest) return sign | (size == type.overflow && size != not_a_number ? 0x7f800000 : 0x7fc00000);
    if (size == 0) return sign;
    int32_t exponent = type.rebias();
    for (; size >> type.mantissa_bits == 0; size <<= 1) --exponent;
    return sign | ((size << (23 - type.mantissa_bits)) + (exponent << 23));
}

inline uint32_t rounded_shift(uint32_t bits, uint32_t count) {
    return count > 31 ? 0 : (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline uint32_t narrowed(Minifloat type, uint32_t bits) {
    const uint32_t sign = bits >> 31 ? type.sign() : 0, size = bits & 0x7fffffff, dropped = 23 - type.mantissa_bits;
    if (size > 0x7f800000) return sign | (type.sign() - 1);
    const int32_t exponent = static_cast<int32_t>(size >> 23) - type.rebias();
    const uint32_t result = exponent > 0 ? rounded_shift(size - (type.rebias() << 23), dropped)
                                         : rounded_shift((size & 0x7fffff) | 0x800000, dropped + 1 - exponent);
    return sign | (result > type.largest ? type.overflow : result);
}

// From the bits in memory to a word.
inline uint32_t decode(Format format, uint32_t bits) {
    switch (format) {
        case Format::bf16: return bits << 16;
        case Format::f16: return widened(minifloat(Format::f16), bits);
        case Format::f8e4m3:
        case Format::f8e5m2: return widened(minifloat(format), bits);
        case Format::i16: return static_cast<int16_t>(bits);
        case Format::i8: return static_cast<int8_t>(bits);
        case Format::boolean: return bits != 0;
        default: return bits;
    }
}

// From a word to the bits in memory, of which only the low ones count. Floats round to nearest even.
inline uint32_t encode(Format format, uint32_t bits) {
    switch (format) {
        case Format::bf16: return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded_shift(bits, 16);
        case Format::f16:
        case Format::f8e4m3:
        case Format::f8e5m2: return narrowed(minifloat(format), bits);
        default: return bits;
    }
}

inline float round_to(Format format, float x) { return from_word<float>(decode(format, encode(format, word(x)))); }

template <class To, class From>
inline To bitcast(Format to, Format from, From x) {
    return from_word<To>(decode(to, encode(from, word(x)) & (~0u >> (32 - (8 << log2_bytes(from))))));
}

// By its bits, since Metalium compiles kernels with -ffast-math.
template <class T>
inline bool isnan(T x) {
    return std::is_floating_point_v<T> && (word(x) & 0x7fffffff) > 0x7f800000;
}

template <class To, class From>
inline To cast(From x) {
    if (std::is_same_v<To, bool> && isnan(x)) return true;
    if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
        if (isnan(x)) return 0;
        if (x >= static_cast<float>(std::numeric_limits<To>::max())) return std::numeric_limits<To>::max();
        if (x <= static_cast<float>(std::numeric_limits<To>::min())) return std::numeric_limits<To>::min();
    }
    return static_cast<To>(x);
}

// The type in which arithmetic on T wraps.
template <class T>
using Wrapping =
    std::conditional_t<std::is_floating_point_v<T>, T, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;

template <class T> inline T add(T a, T b) { return Wrapping<T>(a) + Wrapping<T>(b); }
template <class T> inline T sub(T a, T b) { return Wrapping<T>(a) - Wrapping<T>(b); }
// Out of the reach of -ffast-math, which would cancel what a compensated sum keeps.
template <> __attribute__((noipa)) inline float add(float a, float b) { return a + b; }
template <> __attribute__((noipa)) inline float sub(float a, float b) { return a - b; }
template <class T> inline T mul(T a, T b) { return Wrapping<T>(a) * Wrapping<T>(b); }
template <class T> __attribute__((noipa)) inline T div(T a, T b) { return a / b; }  // never by a reciprocal
template <class T> inline T neg(T x) { return -Wrapping<T>(x); }
template <class T> inline T abs(T x) { return x < T(0) ? neg(x) : x; }
template <class T> inline T maximum(T a, T b) { return isnan(a) || (!isnan(b) && a > b) ? a : b; }
template <class T> inline T minimum(T a, T b) { return isnan(a) || (!isnan(b) && a < b) ? a : b; }
template <class T> inline bool eq(T a, T b) { return !isnan(a) && !isnan(b) && a == b; }
template <class T> inline bool ne(T a, T b) { return !eq(a, b); }
template <class T> inline bool lt(T a, T b) { return !isnan(a) && !isnan(b) && a < b; }
template <class T> inline bool le(T a, T b) { return !isnan(a) && !isnan(b) && a <= b; }

template <class T>
inline T floordiv(T a, T b) {
    if (b == 0) return 0;
    if (std::is_signed_v<T> && b == T(-1)) return neg(a);
    return a / b - (a % b != 0 && (a < T(1)) != (b < T(1)));
}

template <class T> inline T mod(T a, T b) { return b == 0 ? 0 : sub(a, mul(floordiv(a, b), b)); }

// C's fmod(), by long division of the mantissas. Neither argument is NaN or infinite, and b is not 0.
inline float truncated_remainder(float a, float b) {
    const auto exponent = [](uint32_t size) { return maximum<int32_t>(size >> 23, 1); };
    const auto mantissa = [&](uint32_t size) { return size - ((exponent(size) - 1) << 23); };
    const uint32_t size_a = word(a) & 0x7fffffff, size_b = word(b) & 0x7fffffff;
    if (size_a < size_b) return a;
    uint32_t rest = mantissa(size_a) % mantissa(size_b);
    for (int32_t bit = exponent(size_b); bit < exponent(size_a); ++bit) rest = rest * 2 % mantissa(size_b);
    int32_t scale = exponent(size_b);
    for (; scale > 1 && rest < 0x800000; --scale) rest *= 2;
    return from_word<float>((word(a) & 0x80000000) | (rest + ((scale - 1) << 23)));
}

inline bool is_zero(float x) { return word(x) << 1 == 0; }
inline bool has_remainder(float a, float b) { return (word(a) & 0x7fffffff) < 0x7f800000 && !isnan(b) && !is_zero(b); }
inline bool overshoots(float rest, float b) { return !is_zero(rest) && (word(rest) ^ word(b)) >> 31; }

template <>
inline float mod(float a, float b) {
    if (!has_remainder(a, b)) return from_word<float>(0x7fc00000);
    const float rest = truncated_remainder(a, b);
    return overshoots(rest, b) ? rest + b : rest;
}

template <>
inline float floordiv(float a, float b) {
    if (!has_remainder(a, b)) return is_zero(b) ? div(a, b) : from_word<float>(0x7fc00000);
    const float rest = truncated_remainder(a, b), near = div(a - rest, b);
    if ((word(near) & 0x7fffffff) >= 0x4b000000) return near - overshoots(rest, b);
    return static_cast<int32_t>(near + (word(near) >> 31 ? -0.5f : 0.5f)) - overshoots(rest, b);
}

template <class T> inline T shl(T x, T count) { return Wrapping<T>(count) < 8 * sizeof(T) ? Wrapping<T>(x) << count : 0; }

template <class T>
inline T shr(T x, T count) {
    return Wrapping<T>(count) < 8 * sizeof(T) ? x >> count : std::is_signed_v<T> ? x >> (8 * sizeof(T) - 1) : 0;
}

template <class T>
inline T popcount(T x) {
    T count = 0;
    for (Wrapping<T> bits = x; bits; bits &= bits - 1) ++count;
    return count;
}

template <class T>
inline T clz(T x) {
    T count = 8 * sizeof(T);
    for (Wrapping<T> bits = x; bits; bits >>= 1) --count;
    return count;
}

template <class T> inline T ffs(T x) { return x ? popcount<T>(x ^ sub<T>(x, 1)) : 0; }

template <class T>
inline T reverse_bits(T x) {
    Wrapping<T> reversed = 0;
    for (uint32_t bit = 0; bit < 8 * sizeof(T); ++bit) reversed = reversed << 1 | (Wrapping<T>(x) >> bit & 1);
    return reversed;
}

// How many times range(start, stop, step) runs.
template <class T>
inline int32_t steps(T start, T stop, T step) {
    if (step > 0) return start < stop ? (Wrapping<T>(stop) - start - 1) / step + 1 : 0;
    return step < 0 && start > stop ? (Wrapping<T>(start) - stop - 1) / -Wrapping<T>(step) + 1 : 0;
}

// Where an element lies in a tile, which is four faces of 16 x 16.
constexpr uint32_t in_tile(uint32_t row, uint32_t column) {
    return (row & 16) << 5 | (column & 16) << 4 | (row & 15) << 4 | (column & 15);
}

}  // namespace tw

#endif
