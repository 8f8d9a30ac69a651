// Brings the input of each of the step's experts into shared memory in turn, from behind a counter.
//
// Only the rows that chose the expert are copied. The others keep whatever was there, and their sums are dropped. As in
// counted_gather.cuh, a warp copies just what it will multiply, and later chunks arrive while earlier ones are in use.
#pragma once
#include "ops/step_experts.cuh"

template <class S, class K> struct ExpertGather {
  using Grid = WarpGrid<S, K>;
  using Rows = typename RowBits<(Grid::ROWS > LANES)>::Type;
  static constexpr int ROUND_COLUMNS = Grid::COLUMN_WARPS * UNIT_COLUMNS, UNITS = ceil_div(S::CHUNK_COLUMNS, ROUND_COLUMNS);
  static constexpr int CHUNKS = ceil_div(S::COLUMNS, S::CHUNK_COLUMNS), BUFFERS = S::CHUNK_BUFFERS;
  static constexpr int SPLIT_BYTES = Grid::ROWS * S::ACTIVATION_ROW_BYTES;
  static_assert(!S::NORMED && S::COLUMNS % UNIT_COLUMNS == 0, "each expert's input is whole units, as they were written");

  struct Chunk : StagedChunk<S> {
    StepExperts<K> experts;
    int next = 0;            // of all the experts' chunks
    Rows rows[BUFFERS] = {};  // of this warp's, those that this chunk has, and then each that is on its way

    DEV int matrices() const { return experts.count; }
    DEV bool has_row(int row) const { return rows[0] >> row & 1; }
  };

  static DEV void begin(Consumer<K>& c) { S::input(c).await_count(c); }

  static DEV void run(Consumer<K>& c, int, Chunk& staged) {
    sync_warp();
#pragma unroll 1
    for (int ahead = staged.next ? BUFFERS - 1 : 0; ahead < BUFFERS; ahead++) {
#pragma unroll
      for (int i = 1; i < BUFFERS; i++) staged.rows[i - 1] = staged.rows[i];
      staged.rows[BUFFERS - 1] = request(c, staged.experts, staged.next + ahead);
      commit_copies();
    }
    wait_for_copies<BUFFERS - 1>();
    sync_warp();
    staged.offset = buffer(c, staged.next);
    if (++staged.next == staged.matrices() * CHUNKS) staged.next = 0;
  }

 private:
  static DEV int buffer(Consumer<K>& c, u32 number) { return S::ACTIVATIONS + (number % BUFFERS * Grid::SPLITS + Grid::split(c.warp)) * SPLIT_BYTES; }

  static DEV Rows request(Consumer<K>& c, const StepExperts<K>& experts, u32 number) {
    Rows rows = 0;
    if (number >= experts.count * CHUNKS) return rows;
    auto input = S::input(c);
    int expert = experts.at(number / CHUNKS), chunk = number % CHUNKS * S::CHUNK_COLUMNS, first_row = Grid::first_row(c.warp);
#pragma unroll
    for (int top = 0; top < Grid::ROWS; top += LANES) {
      int choice = top + c.lane < Grid::ROWS ? experts.choice_of(first_row + top + c.lane, expert) : -1;
      u32 takers = lanes_where(choice >= 0);
      rows |= (Rows)takers << top;
#pragma unroll 1
      for (; takers; takers &= takers - 1) {
        int lane = lowest_bit(takers), row = top + lane, start = from_lane(choice, lane) * S::COLUMNS + chunk;
#pragma unroll
        for (int unit = 0; unit < UNITS; unit += LANES / 8) {
          int column = (unit + c.lane / 8) * ROUND_COLUMNS + Grid::column_warp(c.warp) * UNIT_COLUMNS + c.lane % 8 * 8;
          if (column < least(S::CHUNK_COLUMNS, S::COLUMNS - chunk))
            async_copy(buffer(c, number) + row * S::ACTIVATION_ROW_BYTES + column * 2, input.packed(first_row + row, (start + column) * 2));
        }
      }
    }
    return rows;
  }
};
