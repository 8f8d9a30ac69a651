// Brings a projection's input into shared memory from tagged words: the quickest way for a few rows.
//
// A warp gathers just the columns that it will multiply, so no barrier stands between the two.
#pragma once
#include "product/digits.cuh"
#include "sync/handover.cuh"
#include "product/norm.cuh"
#include "product/tile_product.cuh"

template <class S, class K> struct TaggedGather {
  using Type = typename K::Type;
  static constexpr int WARPS = K::CONSUMER_WARPS, ROWS = S::GATHER_ROWS;
  // A load takes four words in each lane, and so two of the warp's units.
  static constexpr int LOAD_COLUMNS = 2 * WARPS * UNIT_COLUMNS, LOADS = ceil_div(S::CHUNK_COLUMNS, LOAD_COLUMNS);

  using Chunk = StagedChunk<S>;

  // After a pause, a short input has most likely arrived. A long one, or a long wait, is watched through one word.
  static DEV void begin(Consumer<K>& c) {
    c.pause();
    if (LOADS > 1 + (S::Tiles::POLLS_FREELY && S::BATCH == 1) || c.was_idle) S::input(c).watch(c, c.watched(S::COLUMNS));
  }

  static DEV void run(Consumer<K>& c, int chunk, Chunk&) {
    auto input = S::input(c);
    int valid = S::COLUMNS % S::CHUNK_COLUMNS ? least(S::CHUNK_COLUMNS, S::COLUMNS - chunk) : S::CHUNK_COLUMNS;
    int mine = opaque((c.lane / 16 * WARPS + c.warp) * UNIT_COLUMNS + c.lane % 16 * 4);
    auto inside = [&](int load, int end) { return reaches(mine, load, end); };
    // A lane past the end reads the chunk's last words, and drops them.
    auto at = [&](u64 start, int load, int bytes) {
      return inside(load, valid) ? start + mine * bytes + load * LOAD_COLUMNS * bytes : start + (valid - 4) * bytes;
    };
    uint2 gains[LOADS];
    if constexpr (S::NORMED) {
#pragma unroll
      for (int load = 0; load < LOADS; load++) gains[load] = read_only<uint2>(at(S::gain(c) + chunk * 2, load, 2));
    }
    sync_warp();  // other lanes may still be reading the previous chunk
#pragma unroll 1
    for (int first_row = 0; first_row < S::BATCH; first_row += ROWS) {
      uint4 words[ROWS * LOADS];
      input.await(c, words, [&](int i) {
        return at(input.address(least(first_row + i / LOADS, S::BATCH - 1), chunk), i % LOADS, 4);
      });
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        if (S::BATCH % ROWS && first_row + i >= S::BATCH) break;
        float x[LOADS][4];
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
          uint4 v = inside(load, valid) ? words[i * LOADS + load] : uint4{0, 0, 0, 0};
          x[load][0] = untagged(v.x), x[load][1] = untagged(v.y), x[load][2] = untagged(v.z), x[load][3] = untagged(v.w);
        }
        if constexpr (S::NORMED) apply_gain(c, x, gains, first_row + i, chunk == 0);
        if constexpr (S::Tiles::IN_DIGITS) stage_digits(c, first_row + i, mine, x);
        else stage(first_row + i, mine, x);
      }
    }
    sync_warp();
  }

 private:
  static constexpr int STAGED_COLUMNS = ceil_div(S::CHUNK_COLUMNS, UNIT_COLUMNS) * UNIT_COLUMNS;

  static DEV bool reaches(int column, int load, int end) { return (load + 1) * LOAD_COLUMNS <= end || load * LOAD_COLUMNS + column < end; }

  static DEV void apply_gain(Consumer<K>& c, float (&x)[LOADS][4], const uint2 (&gains)[LOADS], int row, bool first_chunk) {
    float total = sum_over_lanes(sum_of<4 * LOADS>([&](int i) { return x[i / 4][i % 4] * x[i / 4][i % 4]; }));
    float factor = Norm<S, K>::template note<LOADS * 2 * UNIT_COLUMNS>(c.warp, row, total, first_chunk, c.lane == 0);
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      x[load][0] *= factor * Norm<S, K>::gain(Type::low(gains[load].x)), x[load][1] *= factor * Norm<S, K>::gain(Type::high(gains[load].x));
      x[load][2] *= factor * Norm<S, K>::gain(Type::low(gains[load].y)), x[load][3] *= factor * Norm<S, K>::gain(Type::high(gains[load].y));
    }
  }

  static DEV void stage(int row, u32 column, const float (&x)[LOADS][4]) {
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      if (!reaches(column, load, STAGED_COLUMNS)) continue;
      int first = opaque(packed_offset(column));
      u32* words = shared<u32>(S::ACTIVATIONS + row * S::ACTIVATION_ROW_BYTES + first) + load * LOAD_COLUMNS / 2;
      words[0] = Type::pack(x[load][0], x[load][1]), words[packed_offset(2) / 4] = Type::pack(x[load][2], x[load][3]);
    }
  }

  static DEV void stage_digits(Consumer<K>& c, int row, u32 column, const float (&x)[LOADS][4]) {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * LOADS; i++) largest[i % 4] = i < 4 ? x[0][i % 4] : larger_magnitude(largest[i % 4], x[i / 4][i % 4]);
    DigitWriter digits(larger_magnitude(larger_magnitude(largest[0], largest[1]), larger_magnitude(largest[2], largest[3])));
    if (c.lane == 0) Norm<S, K>::note_quantum(c.warp, row, digits.quantum);
    int first = opaque(column / UNIT_COLUMNS * S::Tiles::INPUT_BYTES + DigitWriter::offset(column));
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      int later = load * LOAD_COLUMNS / UNIT_COLUMNS * S::Tiles::INPUT_BYTES;
      if (reaches(column, load, STAGED_COLUMNS)) digits.write(shared<u32>(S::ACTIVATIONS + row * S::ACTIVATION_ROW_BYTES + first) + later / 4, x[load]);
    }
  }
};
