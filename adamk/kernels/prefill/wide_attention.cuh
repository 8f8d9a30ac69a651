// Attention for a wide pass, whose rows are single tokens of different sequences. Most are the beams of one prompt.
//
// A bundle is up to 16 neighbouring rows. The pages that all their tables begin with are read once for all of them,
// and each row then reads the rest of its own. There are few bundles, so SPLITS warps take a head's runs of keys in
// turn, and the first adds up their results.
//
// A warp walks its keys 16 at a time with a running softmax. Operands go from global memory straight into tensor-core
// fragments: a product does not care in which order a head's columns come, as long as both sides agree. A head of over
// 256 columns does not fit a warp's registers. Two blocks then work out the same scores, each for half of the values'
// columns, and fetch the queries anew for every 16 keys, in parts.
#pragma once
#include "ops/elementwise.cuh"
#include "core/words.cuh"

template <class S> struct RunningSoftmax {
  using Type = typename S::Type;
  static constexpr int D = S::HEAD_DIM, KEYS = 16, ROW_BYTES = CACHES_FP8<S> ? D : D * 2;
  static_assert(TILE_QUERIES == 16 && S::PAGE_TOKENS % KEYS == 0, "a tile is one fragment, and a run of keys lies in one page");
  enum : int { KEY_PARTS = D > 256 ? D / 128 : 1, KEY_COLUMNS = D / KEY_PARTS, VALUE_PARTS = D > 256 ? 2 : 1, VALUE_COLUMNS = D / VALUE_PARTS };
  using Across = Share<KEY_COLUMNS / 8, 4>;    // a query or a key, over the 4 lanes that hold a fragment's row
  using Along = Share<VALUE_COLUMNS / 16, 8>;  // a value or an output, over the 8 columns of a fragment

  // A lane's sums are for queries `quad` and `quad` + 8, and for columns 2 * `member` and the next.
  int quad = lane_index() / 4, member = lane_index() % 4;
  Across queries[2], key[2];
  Along value[4];
  u64 query_addresses[2];
  int positions[2];
  float tops[2] = {-1e30f, -1e30f}, totals[2] = {};
  float sums[VALUE_COLUMNS / 8][4] = {};

  float key_scale = 1, value_scale = 1;

  template <class Part> static DEV void load(Part& part, u64 token, int sharer) {
    if constexpr (CACHES_FP8<S>) part.template load_fp8<Type>(token, sharer);
    else part.load(token, sharer);
  }

  DEV void take_query(int row, u64 head) {
    if constexpr (KEY_PARTS > 1) query_addresses[row] = head;
    else queries[row].load(head, member);
  }

  // The four lanes of a query add up their totals, so one counts the sink.
  DEV void count_sink(u64 sinks, int head) {
    if constexpr (requires { S::SINKS; }) {
      float sink = widen<Type>(read_only<u16>(sinks + head * 2)) * LOG2_E, top = fmaxf(sink, tops[0]);
      tops[0] = tops[1] = top;
      totals[0] = totals[1] = member ? 0.f : power_of_two(sink - top);
    }
  }

  // In units of log 2.
  DEV float score(float product) const {
    product *= key_scale;
    if constexpr (requires { S::CAP; }) return op_tanh(product * (S::SCALE / S::CAP)) * (S::CAP * LOG2_E);
    else return product * (S::SCALE * LOG2_E);
  }

  // Slots past the run's first `count` may hold NaN, so the last of those is read in their place.
  DEV void fetch_keys(u64 run, int count) {
#pragma unroll
    for (int half = 0; half < 2; half++) load(key[half], run + least(quad + 8 * half, count - 1) * ROW_BYTES, member);
  }

  DEV void fetch_values(u64 run, int count) {
#pragma unroll
    for (int i = 0; i < 4; i++) load(value[i], run + least(2 * member + i % 2 + i / 2 * 8, count - 1) * ROW_BYTES, quad);
  }

  // Adds the products of the queries and the keys that it holds.
  DEV void multiply(float (&scores)[2][4]) const {
#pragma unroll
    for (int i = 0; i < KEY_COLUMNS / 8; i += 2) {
      uint4 query{queries[0].words[i], queries[1].words[i], queries[0].words[i + 1], queries[1].words[i + 1]};
#pragma unroll
      for (int half = 0; half < 2; half++) Type::mma(scores[half], query, key[half].words[i], key[half].words[i + 1]);
    }
  }

  DEV void multiply_in_parts(float (&scores)[2][4], u64 run, int count) {
#pragma unroll 1
    for (int part = 0; part < KEY_PARTS; part++) {
      if constexpr (KEY_PARTS > 1) {
#pragma unroll
        for (int row = 0; row < 2; row++) queries[row].load(query_addresses[row] + part * KEY_COLUMNS * 2, member);
      }
      fetch_keys(run + part * (ROW_BYTES / KEY_PARTS), count);
      multiply(scores);
    }
  }

  // Weighs the values that it holds, which begin at position `first`.
  // With APART, queries at position -1 are of other sequences. Even a weight of 0 would pass a NaN on to those.
  template <bool APART> DEV void add(const float (&scores)[2][4], int first, int window) {
    u32 weights[2][2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float mine[4], top = tops[row];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        u32 distance = positions[row] - (first + 2 * member + i % 2 + i / 2 * 8);  // huge for a later key
        mine[i] = distance < (u32)window ? score(scores[i / 2][2 * row + i % 2]) : as_float(0xff800000u);
        top = fmaxf(top, mine[i]);
      }
      top = fmaxf(top, from_partner(top, 1)), top = fmaxf(top, from_partner(top, 2));
      float fade = power_of_two(tops[row] - top);
      tops[row] = top, totals[row] *= fade;
#pragma unroll
      for (int i = 0; i < 4; i++) mine[i] = power_of_two(mine[i] - top), totals[row] += mine[i];
      weights[row][0] = Type::pack(mine[0], mine[1]), weights[row][1] = Type::pack(mine[2], mine[3]);
#pragma unroll
      for (int i = 0; i < VALUE_COLUMNS / 8; i++) sums[i][2 * row] *= fade, sums[i][2 * row + 1] *= fade;
    }
    uint4 fragment{weights[0][0], weights[1][0], weights[0][1], weights[1][1]};
#pragma unroll
    for (int i = 0; i < VALUE_COLUMNS / 8; i++) {
      // One column of two tokens, in a word.
      auto pair = [&](int token) {
        u32 a = value[token].words[i / 2], b = value[token + 1].words[i / 2];
        return i % 2 ? a >> 16 | (b & 0xffff0000u) : (a & 0xffffu) | b << 16;
      };
      float added[4] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
      Type::mma(added, fragment, pair(0), pair(2));
#pragma unroll
      for (int j = 0; j < 4; j++) sums[i][j] = APART && positions[j / 2] < 0 ? sums[i][j] : added[j];
    }
  }

  // The whole warp calls this.
  DEV void save(int row, bool wanted, u64 head) const {
    float inverse = quotient(value_scale, sum_over_lanes<4>(totals[row]));
#pragma unroll
    for (int column = 0; column < 2; column++) {
      Along output;
#pragma unroll
      for (int i = 0; i < VALUE_COLUMNS / 16; i++)
        output.words[i] = Type::pack(sums[2 * i][2 * row + column] * inverse, sums[2 * i + 1][2 * row + column] * inverse);
      if (wanted) output.save(head, 2 * member + column);
    }
  }
};

struct alignas(16) Four {
  float x, y, z, w;
};

template <class S> struct Bundled : RunningSoftmax<S> {
  using Base = RunningSoftmax<S>;
  using Base::sums, Base::tops, Base::totals;
  static constexpr int SUMS = Base::VALUE_COLUMNS / 8, WARP_BYTES = (4 * SUMS + 4) * LANES * 4;

  // Up to this size, the registers hold the next run's keys while this one's values are weighed.
  static constexpr bool FETCHES_AHEAD = S::HEAD_DIM <= 128;

  static DEV u64 run_at(u64 table, int position) {
    int page = read_only<int>(table + position / S::PAGE_TOKENS * 4);
    return ((u64)page * S::KV_HEADS * S::PAGE_TOKENS + position % S::PAGE_TOKENS) * Base::ROW_BYTES;
  }

  // Adds the warp's share of the runs up to `last`.
  template <bool APART> DEV void walk(u64 keys, u64 values, u64 table, int first, int last, int window) {
    constexpr int STRIDE = S::SPLITS * Base::KEYS;
    if (first > last) return;
    u64 run = run_at(table, first);
    if constexpr (FETCHES_AHEAD) Base::fetch_keys(keys + run, last + 1 - first);
#pragma unroll 1
    for (; first <= last; first += STRIDE) {
      int following = first + STRIDE <= last ? first + STRIDE : first;
      u64 next = run_at(table, following);
      float scores[2][4] = {};
      if constexpr (FETCHES_AHEAD) {
        Base::fetch_values(values + run, last + 1 - first);
        Base::multiply(scores);
        if (following > first) Base::fetch_keys(keys + next, last + 1 - following);
      } else {
        Base::multiply_in_parts(scores, keys + run, last + 1 - first);
        Base::fetch_values(values + run, last + 1 - first);
      }
      Base::template add<APART>(scores, first, window);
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
    for (int row = 0; row < TILE_QUERIES; row++) differs |= live >> row & 1 ? read_only<int>(column + row * table_bytes) ^ page : 0;
    if (u32 lanes = lanes_where(differs)) return base + lowest_bit(lanes);
  }
  return most;
}

template <class S, class Args> DEV void attend_bundles(const Args& args, u64 sinks = 0) {
  using Attention = Bundled<S>;
  constexpr int D = S::HEAD_DIM, KEYS = Attention::KEYS, PARTS = Attention::VALUE_PARTS, SPLITS = S::SPLITS;
  constexpr int BLOCK_HEADS = S::WARPS / SPLITS, BLOCKS = PARTS * S::HEADS / BLOCK_HEADS, LINE_BYTES = 128;
  int lane = lane_index(), warp = thread_index() / LANES, split = warp % SPLITS, own_head = warp / SPLITS;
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
  // All bundles walk in step, and would all wait for memory at every run. So each warp first has L2 fetch one run of the
  // prompt, which is another for each of 16 bundles, and its share of the first run that every row has to itself.
  auto warm = [&](int row, int first, int last, int share, int shares) {
    if (first > last) return;
    u64 run = head_offset + Attention::run_at(tables + row * table_bytes, first);
    int bytes = least(last + 1 - first, KEYS) * Attention::ROW_BYTES;
    for (int at = share * LINE_BYTES; at < bytes; at += shares * LINE_BYTES) prefetch(args.keys + run + at), prefetch(args.values + run + at);
  };
  warm(lowest_bit(live), first_seen(earliest) + (warp * 16 + sm_index() / BLOCKS % 16) * KEYS, parting - 1, lane, LANES);
  int row_last = from_lane(position, lane % TILE_QUERIES);
  warm(lane % TILE_QUERIES, parting, row_last, 2 * warp + lane / TILE_QUERIES, 2 * S::WARPS);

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
