// ldmatrix, mma.sync and wgmma, from their layouts of registers and of shared memory.
//
// The sums have the very bits that an H100 gave for mma.sync: see faults/tensor_cores.cpp.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "device/instructions.h"
#include "driver/report.h"

namespace standin {
namespace {

// An instruction goes over this many 32-bit words along k.
constexpr unsigned WORDS = 8;
constexpr unsigned CHUNK_BYTES = 16;

template <class To, class From>
To bits_as(From from) {
    return __builtin_bit_cast(To, from);
}

// A zero has no say in how terms are aligned.
int exponent_of(float x) {
    constexpr int NONE = -400;
    return x == 0 ? NONE : std::max<int>(bits_as<uint32_t>(x) >> 23 & 0xff, 1) - 127;
}

// Eight rows or columns of an operand, indexed by k first.
struct Eight {
    unsigned depth;
    double values[2 * WORDS][8];
    int exponents[2 * WORDS][8];

    // `word(line, index)` gives the words. A TF32 operand loses its low 13 bits.
    template <class Word>
    Eight(OperandType type, Word word) : depth(type == TF32_OPERANDS ? WORDS : 2 * WORDS) {
        for (unsigned k = 0; k < depth; k++) {
            for (unsigned line = 0; line < 8; line++) {
                const float x = bits_as<float>(type == TF32_OPERANDS
                                                   ? word(line, k) & 0xffffe000
                                                   : word(line, k / 2) >> k % 2 * 16 << 16);
                values[k][line] = x;
                exponents[k][line] = exponent_of(x);
            }
        }
    }
};

// The exact products and the old sum are cut off 25 bits below the largest exponent among them, and
// added. The total is rounded towards zero.
void add_products(const Eight& a, unsigned row, const Eight& b, float (&sums)[8]) {
    constexpr int KEPT_BITS = 25, BIAS = 1023, MANTISSA_BITS = 52;
    constexpr uint64_t FLOAT_BITS = ~uint64_t{0} << (MANTISSA_BITS - 23);
    int largest[8];
    double scales[8], totals[8];
    for (unsigned i = 0; i < 8; i++) largest[i] = exponent_of(sums[i]);
    for (unsigned k = 0; k < a.depth; k++) {
#pragma GCC unroll 1
        for (unsigned i = 0; i < 8; i++) {
            largest[i] = std::max(largest[i], a.exponents[k][row] + b.exponents[k][i]);
        }
    }
    for (unsigned i = 0; i < 8; i++) {
        scales[i] = bits_as<double>(uint64_t(BIAS + KEPT_BITS - largest[i]) << MANTISSA_BITS);
        totals[i] = std::trunc(sums[i] * scales[i]);
    }
    for (unsigned k = 0; k < a.depth; k++) {
#pragma GCC unroll 1
        for (unsigned i = 0; i < 8; i++) {
            totals[i] += std::trunc(a.values[k][row] * b.values[k][i] * scales[i]);
        }
    }
    for (unsigned i = 0; i < 8; i++) {
        sums[i] = bits_as<double>(bits_as<uint64_t>(totals[i] / scales[i]) & FLOAT_BITS);
    }
}

// Lane 4g + t holds the columns 2t and 2t + 1 of row g, and then those of row g + 8.
template <class SumsOfLane>
void multiply_16x8(const Eight (&a)[2], const Eight& b, SumsOfLane sums_of) {
    for (unsigned row = 0; row < 16; row++) {
        auto sum = [&](unsigned column) -> float& {
            return sums_of(row % 8 * 4 + column / 2)[row / 8 * 2 + column % 2];
        };
        float sums[8];
        for (unsigned column = 0; column < 8; column++) sums[column] = sum(column);
        add_products(a[row / 8], row % 8, b, sums);
        for (unsigned column = 0; column < 8; column++) sum(column) = sums[column];
    }
}

// Calls `run(lane)` once for the warp, where `lane(i)` is the `own` of lane i.
template <class Lane, class Run>
void for_warp(Lane own, Stop stop, Run run) {
    if (void* const* lanes = offer_to_warp(&own, stop)) {
        run([=](unsigned index) -> Lane& { return *static_cast<Lane*>(lanes[index]); });
    }
    wait_at(stop);
}

using Chunk = std::array<uint32_t, CHUNK_BYTES / 4>;

// A warp's wgmmas that have started. Their sums reach the registers only at the wait.
struct Wgmmas {
    static constexpr unsigned MOST_SUMS = 128;
    float* registers[WARP];
    float sums[WARP][MOST_SUMS];
    unsigned sum_count = 0;
    bool has_begun = false, is_committed = false;
    // What they read, which must stay as it is until then.
    std::vector<std::pair<const void*, Chunk>> reads;
    // For each lane, the block's `barriers_passed` at its last fence, plus one.
    unsigned long long fenced_before[WARP];
};

Wgmmas& of_this_warp() {
    static Wgmmas* const all = new Wgmmas[MOST_THREADS / WARP]();
    return all[thread_index.x / WARP];
}

// Eight lines of the matrix that a descriptor names, from line `first` on.
Eight read_lines(OperandType type, uint64_t descriptor, unsigned first) {
    constexpr uint64_t FIELD = 0x3fff, SWIZZLE_128 = 1;
    REQUIRE(descriptor >> 62 == SWIZZLE_128 && (descriptor >> 46 & 0xffff) == 0,
            "only the 128-byte swizzle with no base offset is modelled");
    const unsigned start = (descriptor & FIELD) << 4, stride = (descriptor >> 32 & FIELD) << 4;
    REQUIRE(start % 1024 <= 128 - 2 * CHUNK_BYTES, "a swizzled matrix starts at %#x", start);
    Chunk chunks[8][2];
    for (unsigned i = 0; i < 16; i++) {
        const unsigned address = start + first / 8 * stride + i / 2 * 128 + i % 2 * CHUNK_BYTES;
        const void* bytes = shared_bytes_at(address ^ (address >> 3 & 0x70), CHUNK_BYTES);
        std::memcpy(&chunks[i / 2][i % 2], bytes, CHUNK_BYTES);
        of_this_warp().reads.emplace_back(bytes, chunks[i / 2][i % 2]);
    }
    return {type, [&](unsigned line, unsigned word) { return chunks[line][word / 4][word % 4]; }};
}

}  // namespace

void load_matrices(unsigned* words, unsigned row, Stop stop) {
    struct Lane {
        unsigned *words, row;
    };
    for_warp(Lane{words, row}, stop, [](auto lane) {
        for (unsigned giver = 0; giver < WARP; giver++) {
            Chunk chunk;
            std::memcpy(&chunk, shared_bytes_at(lane(giver).row, CHUNK_BYTES), CHUNK_BYTES);
            for (unsigned w = 0; w < 4; w++) lane(giver % 8 * 4 + w).words[giver / 8] = chunk[w];
        }
    });
}

// Lane 4g + t holds the words t and t + 4: in A of the rows g and g + 8, and in B of column g.
void mma(OperandType type, float* sums, const unsigned* a, unsigned b0, unsigned b1, Stop stop) {
    struct Lane {
        float* sums;
        const unsigned* a;
        unsigned b[2];
    };
    for_warp(Lane{sums, a, {b0, b1}}, stop, [=](auto lane) {
        auto rows = [&](unsigned half) {
            return Eight(type, [&](unsigned g, unsigned w) {
                return lane(g * 4 + w % 4).a[w / 4 * 2 + half];
            });
        };
        const Eight b(type, [&](unsigned g, unsigned w) { return lane(g * 4 + w % 4).b[w / 4]; });
        multiply_16x8({rows(0), rows(1)}, b, [&](unsigned index) { return lane(index).sums; });
    });
}

void fence_shared_for_wgmma() {
    of_this_warp().fenced_before[thread_index.x % WARP] = barriers_passed + 1;
}

void begin_wgmmas() { of_this_warp().has_begun = true; }

// Warp w of four takes the rows from 16w on, and each 8 columns of them lie as in mma.sync.
void wgmma(OperandType type, unsigned columns, float* sums, unsigned long long a,
           unsigned long long b, Stop stop) {
    struct Lane {
        float* sums;
        uint64_t a, b;
    };
    for_warp(Lane{sums, a, b}, stop, [=](auto lane) {
        Wgmmas& own = of_this_warp();
        REQUIRE(block_size.x % (4 * WARP) == 0, "wgmma needs whole groups of four warps");
        REQUIRE(own.has_begun, "no wgmma.fence comes before %s:%u", stop.file, stop.line);
        for (unsigned i = 0; i < WARP; i++) {
            REQUIRE(lane(i).a == a && lane(i).b == b, "lanes differ in their descriptors");
            REQUIRE(own.fenced_before[i] == barriers_passed,
                    "no proxy fence and barrier come before %s:%u", stop.file, stop.line);
            if (own.sum_count) {
                REQUIRE(own.registers[i] == lane(i).sums, "only one set of sums is modelled");
                continue;
            }
            own.registers[i] = lane(i).sums;
            std::copy_n(own.registers[i], columns / 2, own.sums[i]);
            std::fill_n(own.registers[i], columns / 2, NAN);
        }
        own.sum_count = columns / 2;
        own.is_committed = false;
        const unsigned row = thread_index.x / WARP % 4 * 16;
        const Eight rows[2] = {read_lines(type, a, row), read_lines(type, a, row + 8)};
        for (unsigned column = 0; column < columns; column += 8) {
            multiply_16x8(rows, read_lines(type, b, column),
                          [&](unsigned index) { return own.sums[index] + column / 2; });
        }
    });
}

void commit_wgmmas(Stop stop) {
    for_warp(0, stop, [](auto) { of_this_warp().is_committed = true; });
}

void wait_for_wgmmas(Stop stop) {
    for_warp(0, stop, [](auto) {
        Wgmmas& own = of_this_warp();
        if (!own.is_committed) return;
        for (const auto& [bytes, chunk] : own.reads) {
            REQUIRE(!std::memcmp(bytes, &chunk, CHUNK_BYTES),
                    "shared memory changed while a wgmma was reading it");
        }
        for (unsigned i = 0; i < WARP; i++) std::copy_n(own.sums[i], own.sum_count, own.registers[i]);
        own.reads.clear();
        own.sum_count = own.has_begun = own.is_committed = false;
    });
}

void require_no_wgmmas_pending() {
    REQUIRE(!of_this_warp().sum_count, "a thread exits without waiting for its wgmmas");
}

}  // namespace standin
