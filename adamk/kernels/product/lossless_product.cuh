// The product of a frame of losslessly packed bf16 weights (adamk/graph/codecs/lossless.py) with rows of activations.
//
// Codes are widened in registers to the very weights that were packed, and multiplied as in packed_product.cuh. That loop
// has no branch. A weight that no code holds counts as 0 there, and a second, rare loop adds its product.
#pragma once
#include "product/packed_tile.cuh"

namespace lossless {

constexpr int UNITS = 4, PATCHES = 6, UNIT_WEIGHTS = SLAB_ROWS * UNIT_COLUMNS, UNIT_CODE_BYTES = UNIT_WEIGHTS * 3 / 2;
constexpr int FIRST_PATCH = UNITS * UNIT_CODE_BYTES, FIRST_SCALE = FIRST_PATCH + PATCHES * 4, RECORD_BYTES = FIRST_SCALE + SLAB_ROWS;
constexpr u32 HIGH_BITS = 0x87878787, CROWDED = UNIT_WEIGHTS << UNITS;

// A lane's 16 weights of one unit of one slab, two to a word.
struct Weights {
  uint4 runs[2];
};

DEV u32 rotated(u32 word) { return word << 4 | word >> 28; }

// Eight weights from their bytes, in 7 instructions where nothing is `spilled`.
DEV uint4 joined(u32 first_low, u32 second_low, u32 high, u32 spilled) {
  u32 first = (high & HIGH_BITS) | (spilled & ~HIGH_BITS), second = (rotated(high) & HIGH_BITS) | (rotated(spilled) & ~HIGH_BITS);
  return {chosen_bytes(first_low, first, 0x5140), chosen_bytes(first_low, first, 0x7362),
          chosen_bytes(second_low, second, 0x5140), chosen_bytes(second_low, second, 0x7362)};
}

// `lows` and `highs` are the lane's own.
DEV Weights codes_at(const char* lows, const char* highs, uint2 spilled = {0, 0}) {
  uint4 low = *reinterpret_cast<const uint4*>(lows);
  uint2 high = *reinterpret_cast<const uint2*>(highs);
  return {{joined(low.x, low.y, high.x, spilled.x), joined(low.z, low.w, high.y, spilled.y)}};
}

// Times a power of two, which rounds nothing.
DEV Weights scaled(Weights codes, unsigned char exponent) {
  auto times = [scale = exponent * 0x00800080u](u32 pair) { return Bf16::fma(pair, scale, 0x80008000); };
  auto run = [&](uint4 w) { return uint4{times(w.x), times(w.y), times(w.z), times(w.w)}; };
  return {{run(codes.runs[0]), run(codes.runs[1])}};
}

// Zeros, but for the patch's weight if it is this lane's.
DEV Weights patched(u32 patch, int lane) {
  u32 pair = patch % 2 ? patch & 0xffff0000 : patch >> 16, place = patch % UNIT_WEIGHTS / 2 - lane * 8;
  auto word = [&](u32 index) { return place == index ? pair : 0; };
  return {{{word(0), word(1), word(2), word(3)}, {word(4), word(5), word(6), word(7)}}};
}

// Of a unit of a crowded record. The warp waits for global memory here.
DEV Weights crowded(int record, u32 unit, int lane) {
  const u32* patches = shared<u32>(record + FIRST_PATCH);
  u64 spill = chosen_bytes(patches[1], patches[2], 0x7632) | (u64)chosen_bytes(patches[3], patches[4], 0x7632) << 32;
  const char* codes = shared<char>(record + unit * UNIT_CODE_BYTES);
  return codes_at(codes + lane * 16, codes + UNIT_WEIGHTS + lane * 8, read_only<uint2>(spill + (unit * LANES + lane) * 8));
}

// Sums of a tile's rows over one warp's columns, held as TileSums holds them.
template <class S, class K> struct Sums {
  static constexpr int GROUPS = S::TILE_ROWS / SLAB_ROWS, QUADS = ceil_div(S::BATCH, QUAD_ROWS), OCTETS = ceil_div(QUADS, 2);
  static constexpr int WARPS = K::CONSUMER_WARPS, ROUND_COLUMNS = WARPS * UNIT_COLUMNS, ROUNDS = ceil_div(S::TILE_COLUMNS, ROUND_COLUMNS);
  static constexpr int SLAB_BYTES = ceil_div(S::TILE_COLUMNS, UNITS * UNIT_COLUMNS) * RECORD_BYTES;
  static constexpr int CHAINS = GROUPS / 2 * OCTETS > 1 ? 1 : 2;  // independent accumulators hide the mma's latency
  // In one look, each 8 lanes read the patches of one record.
  static constexpr int LOOK_ROUNDS = LANES / 8 / GROUPS, LOOKS = ceil_div(ROUNDS, LOOK_ROUNDS);
  static_assert(GROUPS == 2 || GROUPS == 4, "an instruction takes two slabs, and a look up to four");
  static_assert(!K::Type::NARROW_RANGE, "the codes are bf16's");

  float c[GROUPS / 2][OCTETS][CHAINS][4] = {};
  int rows = 0;  // that were loaded. Past them, a frame holds older bytes, which may look like any patch.

  template <class Inputs> DEV void add(int frame, Inputs activations, int columns, int warp, int lane) {
    const char* lows = shared<char>(frame + opaque(codes_of(warp) + lane * 16));
    const char* highs = shared<char>(frame + opaque(codes_of(warp) + UNIT_WEIGHTS + lane * 8));
    const char* scales = shared<char>(frame + opaque(record_of(warp) + FIRST_SCALE + lane / 4));
    u32 any = 0;
#pragma unroll
    for (int look = 0; look < LOOKS; look++) any |= patch(frame, look, columns, warp, lane);
    for_each_unit<S, K, HELD<Inputs>>(warp * UNIT_COLUMNS, columns, [&](int round) {
      auto weights = [&](int slab) {
        int codes = slab * SLAB_BYTES + codes_of(round * WARPS);
        return scaled(codes_at(lows + codes, highs + codes), scales[slab * SLAB_BYTES + record_of(round * WARPS)]);
      };
      Octets x = octets(activations, round, warp, lane);
#pragma unroll
      for (int pair = 0; pair < GROUPS / 2; pair++) multiply(pair, weights(2 * pair), weights(2 * pair + 1), x);
    });
    if (any_lane(any)) [[unlikely]] add_patches(frame, activations, columns, warp, lane);
  }

  DEV float sum(int group, int quad) const {
    const auto& chains = c[group / 2][quad / 2];
    int i = group % 2 * 2 + quad % 2;
    return CHAINS == 1 ? chains[0][i] : chains[0][i] + chains[CHAINS - 1][i];
  }

  DEV void resume(int group, int quad, float sum) { c[group / 2][quad / 2][0][group % 2 * 2 + quad % 2] = sum; }

 private:
  struct Octets {
    uint4 pairs[2 * OCTETS];  // for each octet the even pairs of columns, and then the odd ones
  };

  // Of a slab's unit. Both add up over a warp's first unit and the first of a round.
  static DEV constexpr int record_of(u32 unit) { return unit / UNITS * RECORD_BYTES; }
  static DEV constexpr int codes_of(u32 unit) { return record_of(unit) + unit % UNITS * UNIT_CODE_BYTES; }

  // What a lane looks at.
  static DEV int slab_seen(u32 lane) { return lane / 8 % GROUPS; }
  static DEV int round_seen(int look, u32 lane) { return look * LOOK_ROUNDS + lane / 8 / GROUPS; }

  // 0 unless it is for one of this warp's units.
  DEV u32 patch(int frame, int look, int columns, int warp, int lane) const {
    u32 first = round_seen(0, lane) * WARPS + warp, later = look * LOOK_ROUNDS * WARPS, slot = (u32)lane % 8;
    if (slot >= PATCHES || slab_seen(lane) * SLAB_ROWS >= rows || (int)(first + later) * UNIT_COLUMNS >= columns) return 0;
    u32 word = *shared<u32>(frame + opaque(slab_seen(lane) * SLAB_BYTES + record_of(first) + FIRST_PATCH + slot * 4) + record_of(later));
    return word & UNIT_WEIGHTS << (first + later) % UNITS ? word : 0;
  }

  template <class Inputs> DEV void add_patches(int frame, Inputs activations, int columns, int warp, int lane) {
#pragma unroll 1
    for (int look = 0; look < LOOKS; look++) {
      u32 mine = patch(frame, look, columns, warp, lane);
#pragma unroll 1
      while (any_lane(mine)) {
        int source = lane_maximum(mine ? lane : 0), slab = slab_seen(source), round = round_seen(look, source);
        u32 found = from_lane(mine, source), unit = round * WARPS + warp;
        if (lane == source) mine = 0;
        Weights w = found & CROWDED ? crowded(frame + slab * SLAB_BYTES + record_of(unit), unit % UNITS, lane) : patched(found, lane);
        Octets x = octets(activations, HELD<Inputs> ? 0 : round, warp, lane);
#pragma unroll
        for (int other = 1; other < (HELD<Inputs> ? ROUNDS : 0); other++)
          if (round == other) x = octets(activations, other, warp, lane);
        auto in = [&](int own) { return slab == own ? w : Weights{}; };
#pragma unroll
        for (int pair = 0; pair < GROUPS / 2; pair++) multiply(pair, in(2 * pair), in(2 * pair + 1), x);
      }
    }
  }

  template <class Inputs> static DEV Octets octets(Inputs activations, int round, int warp, int lane) {
    Octets x = {};
    int row = S::Tiles::input_row(lane), first = opaque(least(row, S::BATCH - 1) * S::ACTIVATION_ROW_BYTES + warp * UNIT_BYTES + lane % 4 * 16);
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
      int top = i / 2 * 2 * QUAD_ROWS;
      if constexpr (HELD<Inputs>) x.pairs[i] = activations.at(round, i);
      else if (top == 0 || top + row < S::BATCH)  // a lane past a small batch repeats its last row, which costs no test
        x.pairs[i] = *shared<uint4>(activations + first + top * S::ACTIVATION_ROW_BYTES + round * ROUND_COLUMNS * 2 + i % 2 * 64);
    }
    return x;
  }

  DEV void multiply(int pair, const Weights& upper, const Weights& lower, const Octets& x) {
#pragma unroll
    for (int run = 0; run < 2; run++) {
      uint4 u = upper.runs[run], l = lower.runs[run];
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; i++) {
        int odd = i / OCTETS, octet = i % OCTETS;
        uint4 a = odd ? uint4{u.y, l.y, u.w, l.w} : uint4{u.x, l.x, u.z, l.z}, b = x.pairs[2 * octet + odd];
        Bf16::mma(c[pair][octet][odd % CHAINS], a, run ? b.z : b.x, run ? b.w : b.y);
      }
    }
  }
};

}  // namespace lossless

struct LosslessTiles : DenseTiles {
  static constexpr int PIECE_ROWS = SLAB_ROWS, ROW_LANES = 4;
  static constexpr bool LANES_SHARE_INPUTS = true;
  static DEV int input_row(int lane) { return lane / 4 % 2 * QUAD_ROWS + lane / 8; }
  static DEV constexpr u32 bytes(u32 columns) { return ceil_div(columns, lossless::UNITS * UNIT_COLUMNS) * lossless::RECORD_BYTES; }
  template <class S, class K> using Sums = lossless::Sums<S, K>;
};
