// How a projection's consumer warps share its work. Each has some units of columns and, with many rows, a split of the batch.
//
// Every split reads all the weights from the frame. In return a warp holds fewer sums, so more outputs share one pass over
// the input, and fewer warps have partial sums of each.
#pragma once
#include "product/tile_product.cuh"

template <class S, class K> struct WarpGrid {
  static DEV constexpr int splits() {
    if constexpr (requires { S::BATCH_SPLITS; }) return S::BATCH_SPLITS;
    else return 1;
  }
  static constexpr int SPLITS = splits(), COLUMN_WARPS = K::CONSUMER_WARPS / SPLITS;
  static constexpr int ROWS = SPLITS == 1 ? S::BATCH : ceil_div(S::BATCH, SPLITS * 2 * QUAD_ROWS) * 2 * QUAD_ROWS;

  // What one split's product takes for S and K. Rows past the batch hold anything, and their sums are dropped.
  struct Stage : S { static constexpr int BATCH = ROWS; };
  struct Schedule : K { static constexpr int CONSUMER_WARPS = COLUMN_WARPS; };

  // The warps of a warpgroup are neighbours, and multiply the same columns.
  static DEV int column_warp(int warp) { return SPLITS == 1 ? warp : IN_WARPGROUPS<S> ? (u32)warp / SPLITS : (u32)warp % COLUMN_WARPS; }
  static DEV int split(int warp) { return SPLITS == 1 ? 0 : IN_WARPGROUPS<S> ? (u32)warp % SPLITS : (u32)warp / COLUMN_WARPS; }
  static DEV int first_row(int warp) { return split(warp) * ROWS; }
};
