// How many of its first tiles each row has in common with the row before it. The tables say so, once for a launch.
#pragma once
#include "ops/attention_tile.cuh"
#include "sync/roles.cuh"

template <class K> DEV RowMask<K> rows_before(int row) { return (RowMask<K>(1) << row) - 1; }

template <class K> DEV int cached_tokens(int row) {
  return greatest(Launch<K>::length(row), 1) - 1 - row_count(Launch<K>::ancestors(row) & rows_before<K>(row));
}

template <class K> DEV int& shared_tiles(int row) { return shared<int>(K::TREE)[(ROW_TURNS<K> + 1) * K::BATCH + row]; }

// All threads call this, once the launch has begun. A warp takes each row.
template <class K> DEV void find_shared_tiles(const Args& args) {
#pragma unroll 1
  for (int row = 1 + thread_index() / LANES; row < K::BATCH; row += THREADS_IN_BLOCK / LANES) {
    u32 own = cached_tokens<K>(row), before = cached_tokens<K>(row - 1);
    int tiles = own <= before ? ceil_div(own, TILE_TOKENS) : before / TILE_TOKENS;  // all of whose tokens that row has too
    constexpr int PAGE_TILES = K::PAGE_TOKENS / TILE_TOKENS;
#pragma unroll 1
    for (int first = 0; first * PAGE_TILES < tiles; first += LANES) {
      int page = first + lane_index();
      auto differs = [&](u64 tables) {
        u64 entry = tables + row * args.table_stride + page * 4;
        return read_only<u32>(entry) != read_only<u32>(entry - args.table_stride);
      };
      u32 other_pages = lanes_where(page * PAGE_TILES < tiles && differs(args.key_tables) | differs(args.value_tables));
      if (other_pages) tiles = (first + lowest_bit(other_pages)) * PAGE_TILES;
    }
    if (lane_index() == 0) shared_tiles<K>(row) = tiles;
  }
  sync_block();
}
