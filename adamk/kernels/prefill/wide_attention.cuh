// Attention for a wide pass, whose rows are single tokens of different sequences. Most are the beams of one prompt.
//
// A bundle is up to 16 neighbouring rows. The pages that all their tables begin with are read once for all of them, as
// for a tile of prefill, and each row then reads the rest of its own. There are few bundles, so SPLITS warps take a
// head's runs of keys in turn, and the first adds up their results.
#pragma once
#include "prefill/prefill_attention.cuh"

struct alignas(16) Four {
  float x, y, z, w;
};

template <class S> struct Bundled : PrefillAttention<S> {
  using Base = PrefillAttention<S>;
  using Base::sums, Base::tops, Base::totals;
  static constexpr int SUMS = Base::VALUE_COLUMNS / 8, WARP_BYTES = (4 * SUMS + 4) * LANES * 4;

  // Adds the warp's share of the runs up to `last`.
  template <bool APART> DEV void walk(u64 keys, u64 values, u64 table, int first, int last, int window) {
    constexpr int KEYS = Base::KEYS, STRIDE = S::SPLITS * KEYS;
    auto run_of = [&](int position) {
      int page = read_only<int>(table + position / S::PAGE_TOKENS * 4);
      return ((u64)page * S::KV_HEADS * S::PAGE_TOKENS + position % S::PAGE_TOKENS) * Base::ROW_BYTES;
    };
    if (first > last) return;
    u64 run = run_of(first);
#pragma unroll 1
    for (; first <= last; first += STRIDE) {
      u64 next = run_of(first + STRIDE <= last ? first + STRIDE : first);
      Base::template add<APART>(keys + run, values + run, first, last, window);
      run = next;
    }
  }

  // All the warps of a head have their sums in the same lanes.
  static DEV Four& kept(int place, int index) { return shared<Four>(place * WARP_BYTES)[index * LANES + lane_index()]; }

  DEV void leave(int place) const {
    kept(place, SUMS) = {tops[0], tops[1], totals[0], totals[1]};
#pragma unroll
    for (int i = 0; i < SUMS; i++) kept(place, i) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  }

  DEV void join(int place) {
    Four theirs = kept(place, SUMS);
    float own[2], other[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float their_top = row ? theirs.y : theirs.x, top = fmaxf(tops[row], their_top);
      own[row] = power_of_two(tops[row] - top), other[row] = power_of_two(their_top - top);
      tops[row] = top, totals[row] = totals[row] * own[row] + (row ? theirs.w : theirs.z) * other[row];
    }
#pragma unroll
    for (int i = 0; i < SUMS; i++) {
      Four part = kept(place, i);
      sums[i][0] = sums[i][0] * own[0] + part.x * other[0], sums[i][1] = sums[i][1] * own[0] + part.y * other[0];
      sums[i][2] = sums[i][2] * own[1] + part.z * other[1], sums[i][3] = sums[i][3] * own[1] + part.w * other[1];
    }
  }
};

// How many of its first `most` pages the `live` rows have in common. `tables` points at the bundle's first row.
DEV int common_pages(u64 tables, int table_bytes, u32 live, int most) {
#pragma unroll 1
  for (int base = 0; base < most; base += LANES) {
    u64 column = tables + least(base + lane_index(), most - 1) * 4;
    int page = read_only<int>(column + lowest_bit(live) * table_bytes), differs = 0;
#pragma unroll
    for (int row = 0; row < TILE_TOKENS; row++) differs |= live >> row & 1 ? read_only<int>(column + row * table_bytes) ^ page : 0;
    if (u32 lanes = lanes_where(differs)) return base + lowest_bit(lanes);
  }
  return most;
}

template <class S, class Args> DEV void attend_bundles(const Args& args, u64 sinks = 0) {
  using Attention = Bundled<S>;
  constexpr int D = S::HEAD_DIM, KEYS = Attention::KEYS, PARTS = Attention::VALUE_PARTS, SPLITS = S::SPLITS;
  constexpr int BLOCK_HEADS = S::WARPS / SPLITS, BLOCKS = PARTS * S::HEADS / BLOCK_HEADS;
  int lane = lane_index(), split = thread_index() / LANES % SPLITS, own_head = thread_index() / (LANES * SPLITS);
  int part = sm_index() % PARTS, head = sm_index() % BLOCKS / PARTS * BLOCK_HEADS + own_head, kv_head = head / (S::HEADS / S::KV_HEADS);
  Tile bundle = reinterpret_cast<const Tile*>(args.bundles)[sm_index() / BLOCKS];
  int position = lane < bundle.tokens ? read_only<int>(args.lengths + (bundle.first + lane) * 4) - 1 : -1;
  u32 live = lanes_where(position >= 0);
  if (!live) return;

  Attention attention;
  if constexpr (CACHES_FP8<S>) attention.key_scale = S::key_scale(args.layer), attention.value_scale = S::value_scale(args.layer);
  if (split == 0) attention.count_sink(sinks, head);
  auto head_of = [&](int query) { return ((u64)(bundle.first + query) * S::HEADS + head) * D * 2; };
  int positions[2];
#pragma unroll
  for (int row = 0; row < 2; row++) {
    attention.take_query(row, args.input0 + head_of(least(attention.quad + 8 * row, bundle.tokens - 1)));
    attention.positions[row] = positions[row] = from_lane(position, attention.quad + 8 * row);
  }

  int table_bytes = args.row_pages * 4, window = args.window ? args.window : 0x7fffffff, earliest = ~lane_maximum(~position);
  u64 tables = args.tables + (u64)bundle.first * table_bytes;
  int parting = common_pages(tables, table_bytes, live, (earliest + 1) / S::PAGE_TOKENS) * S::PAGE_TOKENS;
  auto first_seen = [&](int last) { return greatest(last - window + 1, 0) / KEYS * KEYS; };
  u64 head_offset = (u64)kv_head * S::PAGE_TOKENS * Attention::ROW_BYTES;
  u64 keys = args.keys + head_offset, values = args.values + head_offset + part * (Attention::ROW_BYTES / PARTS);
  attention.template walk<false>(keys, values, tables + lowest_bit(live) * table_bytes, first_seen(earliest) + split * KEYS, parting - 1, window);
#pragma unroll 1
  for (u32 rest = live; rest; rest &= rest - 1) {
    int row = lowest_bit(rest), last = from_lane(position, row);
    for (int i = 0; i < 2; i++) attention.positions[i] = attention.quad + 8 * i == row ? last : -1;
    int first = greatest(first_seen(last), parting) + (split + row) % SPLITS * KEYS;
    attention.template walk<true>(keys, values, tables + row * table_bytes, first, last, window);
  }

  int place = own_head * (SPLITS - 1) - 1;
  if (split) attention.leave(place + split);
  sync_block();
  if (split) return;
#pragma unroll 1
  for (int other = 1; other < SPLITS; other++) attention.join(place + other);
#pragma unroll
  for (int row = 0; row < 2; row++)
    attention.save(row, positions[row] >= 0, args.output0 + head_of(attention.quad + 8 * row) + part * Attention::VALUE_COLUMNS * 2);
}
