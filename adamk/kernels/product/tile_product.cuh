// The product of a frame of 16-bit weights, row-major as checkpoints store them, with rows of activations.
//
// Columns are dealt to the warps in units of 64. A lane reads 16 bytes of one weight row and passes them to
// mma.m16n8k16 as the A operand unchanged. The instruction takes words 0 and 2 for matrix row g and words 1 and 3
// for row g + 8, so two columns of B serve each batch row, holding the matching words of its activations, and the
// result is c[0] + c[3]. One instruction thus covers 8 weight rows, 32 columns and 4 batch rows.
#pragma once
#include "core/basics.cuh"

constexpr int UNIT_COLUMNS = 64, UNIT_BYTES = 128, GROUP_ROWS = 8, QUAD_ROWS = 4;
constexpr int OCTET_ROWS = 2 * QUAD_ROWS, OCTET_BYTES = OCTET_ROWS * UNIT_BYTES;
// For warpgroup_product.cuh. A fragment is one warp's part of an instruction's input.
constexpr int WARPGROUPS = 2, WARPGROUP_WARPS = 4, FRAGMENT_ROWS = 16, FRAGMENT_COLUMNS = 16;
constexpr int UNIT_FRAGMENTS = UNIT_COLUMNS / FRAGMENT_COLUMNS, FRAGMENT_UNIT_BYTES = FRAGMENT_ROWS * UNIT_BYTES;

template <class S> constexpr bool IN_WARPGROUPS = requires { S::Tiles::SWIZZLED; };

// The byte at which a column lies in a row of activations. One 16-byte load then gives a lane its B operands for a unit.
DEV constexpr u32 packed_offset(u32 column) {
  u32 pair = column % UNIT_COLUMNS / 2, word = pair % 2 * 16 + pair / 4 % 4 * 4 + pair / 16 * 2 + pair / 2 % 2;
  return column / UNIT_COLUMNS * UNIT_BYTES + word * 4 + column % 2 * 2;
}

// A chunk of the input in shared memory. A product takes the offset of its tile's first column in batch row 0.
template <class S> struct StagedChunk {
  int offset = S::ACTIVATIONS;

  DEV int from(u32 column) const { return offset + column / UNIT_COLUMNS * S::Tiles::INPUT_BYTES; }
};

// Or it takes a lane's operands in registers: VECTORS for each of its warp's units, of which the tile starts at `first`.
template <int UNITS, int VECTORS> struct HeldInputs {
  const uint4 (&x)[UNITS * VECTORS];
  int first;

  DEV uint4 at(int unit, int vector) const { return x[least(first + unit, UNITS - 1) * VECTORS + vector]; }
};

template <class Inputs> constexpr bool HELD = requires(Inputs inputs) { inputs.first; };

// Sums of a tile's rows over one warp's columns. Lane i holds weight row i / 4 of each group, for batch row
// i % 4 of each quad.
template <class S, class K> struct TileSums {
  static constexpr int GROUPS = S::TILE_ROWS / GROUP_ROWS, QUADS = ceil_div(S::BATCH, QUAD_ROWS);
  static constexpr int ROUND_COLUMNS = K::CONSUMER_WARPS * UNIT_COLUMNS;
  static constexpr int UNITS = ceil_div(S::TILE_COLUMNS, ROUND_COLUMNS), ROW_BYTES = S::TILE_COLUMNS * 2;
  static constexpr int CHAINS = GROUPS * QUADS >= 4 ? 1 : 2;  // independent accumulators hide the mma's latency
  static constexpr bool RAGGED = S::COLUMNS % S::TILE_COLUMNS || S::TILE_COLUMNS % ROUND_COLUMNS;

  float c[GROUPS][QUADS][CHAINS][4] = {};

  // The tile has `columns` valid columns.
  template <class Inputs> DEV void add(int frame, Inputs activations, int columns, int warp, int lane) {
    int row = lane / 4;
    // Neighbouring rows share banks, so odd rows fetch the unit's two halves in the other order.
    bool odd = row % 2;
    int first = warp * UNIT_COLUMNS, mine = first + lane % 4 * 8;
    const char* early_half = shared<char>(frame + opaque(row * ROW_BYTES + (mine + odd * 32) * 2));
    const char* late_half = shared<char>(frame + opaque(row * ROW_BYTES + (mine + !odd * 32) * 2));
    const char* inputs = nullptr;
    if constexpr (!HELD<Inputs>)
      inputs = shared<char>(activations + opaque(least(lane / 8, S::BATCH - 1) * S::ACTIVATION_ROW_BYTES + first * 2 + lane % 8 * 16));
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      int left = unit * ROUND_COLUMNS;
      if (RAGGED && left + first >= columns) break;
      uint4 x[QUADS] = {};
#pragma unroll
      for (int quad = 0; quad < QUADS; quad++) {
        if constexpr (HELD<Inputs>) x[quad] = activations.at(unit, quad);
        else if (quad * QUAD_ROWS + lane / 8 < S::BATCH) x[quad] = at(inputs, quad * QUAD_ROWS * S::ACTIVATION_ROW_BYTES + left * 2);
      }
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        auto half = [&](const char* start, bool second) {
          if (S::COLUMNS % UNIT_COLUMNS && left + mine + second * 32 >= columns) return uint4{0, 0, 0, 0};
          return at(start, group * GROUP_ROWS * ROW_BYTES + left * 2);
        };
        uint4 early = half(early_half, odd), late = half(late_half, !odd);
        uint4 low = either(odd, late, early), high = either(odd, early, late);
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
          K::Type::mma(c[group][quad][0], low, x[quad].x, x[quad].y);
          K::Type::mma(c[group][quad][CHAINS - 1], high, x[quad].z, x[quad].w);
        }
      }
    }
  }

  DEV float sum(int group, int quad) const {
    const auto& chains = c[group][quad];
    return CHAINS == 1 ? chains[0][0] + chains[0][3] : (chains[0][0] + chains[0][3]) + (chains[CHAINS - 1][0] + chains[CHAINS - 1][3]);
  }

 private:
  static DEV uint4 at(const char* start, int offset) { return *reinterpret_cast<const uint4*>(start + offset); }
};

// How a projection reads a 16-bit matrix.
struct DenseTiles {
  static constexpr int PIECE_ROWS = 1;  // rows that lie together, and are copied as one
  static constexpr bool LANES_SHARE_INPUTS = false;  // whether a lane multiplies activations that another gathered
  static constexpr bool POLLS_FREELY = false;  // whether memory idles enough that polling a long input beats watching a word
  static constexpr bool IN_DIGITS = false;  // or else activations are 16-bit numbers
  static constexpr int INPUT_BYTES = UNIT_BYTES;  // of a unit of activations
  static constexpr int ROW_LANES = 8;  // that hold one batch row's activations
  static DEV int input_row(int lane) { return lane / ROW_LANES; }
  static DEV constexpr u32 bytes(u32 columns) { return columns * 2; }  // of a piece
  template <class S, class K> using Sums = TileSums<S, K>;
};
