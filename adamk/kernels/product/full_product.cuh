// The product of a frame of 16-bit weights with many rows of activations, in whole tensor-core instructions.
//
// Two groups of weight rows make the 16 rows of mma.m16n8k16's A operand, and its 8 columns of B are two quads of batch
// rows, held as for packed weights. That is half as many instructions as tile_product.cuh takes, for taller tiles.
#pragma once
#include "product/tile_product.cuh"

// Sums of a tile's rows over one warp's columns, held as TileSums holds them.
template <class S, class K> struct FullSums {
  static constexpr int GROUPS = S::TILE_ROWS / GROUP_ROWS, QUADS = ceil_div(S::BATCH, QUAD_ROWS), OCTETS = ceil_div(QUADS, 2);
  static constexpr int ROUND_COLUMNS = K::CONSUMER_WARPS * UNIT_COLUMNS;
  static constexpr int UNITS = ceil_div(S::TILE_COLUMNS, ROUND_COLUMNS), ROW_BYTES = S::TILE_COLUMNS * 2;
  static constexpr bool RAGGED = S::COLUMNS % S::TILE_COLUMNS || S::TILE_COLUMNS % ROUND_COLUMNS;
  static_assert(GROUPS % 2 == 0, "an instruction takes two groups");

  float c[GROUPS / 2][OCTETS][4] = {};

  // The tile has `columns` valid columns.
  template <class Inputs> DEV void add(int frame, Inputs activations, int columns, int warp, int lane) {
    int row = S::Tiles::input_row(lane), first = warp * UNIT_COLUMNS, mine = first + lane % 4 * 8;
    // Neighbouring rows share banks, so odd rows fetch the unit's two runs of 32 columns in the other order.
    bool odd = lane / 4 % 2;
    const char* early_run = shared<char>(frame + opaque(lane / 4 * ROW_BYTES + (mine + odd * 32) * 2));
    const char* late_run = shared<char>(frame + opaque(lane / 4 * ROW_BYTES + (mine + !odd * 32) * 2));
    const char* inputs = nullptr;
    if constexpr (!HELD<Inputs>)
      inputs = shared<char>(activations + opaque(least(row, S::BATCH - 1) * S::ACTIVATION_ROW_BYTES + first * 2 + lane % 4 * 16));
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      int left = unit * ROUND_COLUMNS;
      if (RAGGED && left + first >= columns) break;
      uint4 evens[OCTETS] = {}, odds[OCTETS] = {};  // pairs of columns: x and y are in the first run, z and w in the second
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        int offset = octet * 2 * QUAD_ROWS * S::ACTIVATION_ROW_BYTES + left * 2;
        if constexpr (HELD<Inputs>) evens[octet] = activations.at(unit, 2 * octet), odds[octet] = activations.at(unit, 2 * octet + 1);
        else if (octet * 2 * QUAD_ROWS + row < S::BATCH) evens[octet] = at(inputs, offset), odds[octet] = at(inputs, offset + 64);
      }
      auto read = [&](int group, uint4 (&runs)[2]) {
        auto run = [&](const char* start, bool second) {
          if (S::COLUMNS % UNIT_COLUMNS && left + mine + second * 32 >= columns) return uint4{0, 0, 0, 0};
          return at(start, group * GROUP_ROWS * ROW_BYTES + left * 2);
        };
        uint4 early = run(early_run, odd), late = run(late_run, !odd);
        runs[0] = either(odd, late, early), runs[1] = either(odd, early, late);
      };
#pragma unroll
      for (int pair = 0; pair < GROUPS / 2; pair++) {
        // Never true. Without a branch here, the compiler loads the next weights early, and then spills beside bulk inputs.
        if (HELD<Inputs> && S::CHUNK_BUFFERS > 1 && unit + pair && opaque(frame) < -unit - pair) return;
        uint4 uppers[2], lowers[2];
        read(2 * pair, uppers), read(2 * pair + 1, lowers);
#pragma unroll
        for (int run = 0; run < 2; run++) {
          uint4 u = uppers[run], l = lowers[run];
#pragma unroll
          for (int octet = 0; octet < OCTETS; octet++)
            K::Type::mma(c[pair][octet], {u.x, l.x, u.z, l.z}, run ? evens[octet].z : evens[octet].x, run ? evens[octet].w : evens[octet].y);
#pragma unroll
          for (int octet = 0; octet < OCTETS; octet++)
            K::Type::mma(c[pair][octet], {u.y, l.y, u.w, l.w}, run ? odds[octet].z : odds[octet].x, run ? odds[octet].w : odds[octet].y);
        }
      }
    }
  }

  DEV float sum(int group, int quad) const { return c[group / 2][quad / 2][group % 2 * 2 + quad % 2]; }
  DEV void resume(int group, int quad, float sum) { c[group / 2][quad / 2][group % 2 * 2 + quad % 2] = sum; }

 private:
  static DEV uint4 at(const char* start, int offset) { return *reinterpret_cast<const uint4*>(start + offset); }
};

struct FullTiles : DenseTiles {
  static constexpr bool LANES_SHARE_INPUTS = true;
  static constexpr int ROW_LANES = 4;
  static DEV int input_row(int lane) { return lane / 4 % 2 * QUAD_ROWS + lane / 8; }
  template <class S, class K> using Sums = FullSums<S, K>;
};
