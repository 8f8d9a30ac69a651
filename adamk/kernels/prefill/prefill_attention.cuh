// Prefill's causal attention over the paged cache, which already holds the new tokens.
//
// A warp takes one head of a tile of 16 queries, and walks the keys 16 at a time with a running softmax. The warps of
// a block take neighbouring tiles of one head, so they share their keys in L1 and need no shared memory. Operands go
// from global memory straight into tensor-core fragments: a product does not care in which order a head's columns
// come, as long as both sides agree.
//
// A head of over 256 columns does not fit a warp's registers. Two blocks then work out the same scores, each for half of the
// values' columns, and fetch the queries anew for every 16 keys, in parts.
#pragma once
#include "ops/elementwise.cuh"
#include "core/words.cuh"

template <class S> struct PrefillAttention {
  using Type = typename S::Type;
  static constexpr int D = S::HEAD_DIM, KEYS = 16, ROW_BYTES = CACHES_FP8<S> ? D : D * 2;
  static_assert(TILE_TOKENS == 16 && S::PAGE_TOKENS % KEYS == 0, "a tile is one fragment, and a run of keys lies in one page");
  enum : int { KEY_PARTS = D > 256 ? D / 128 : 1, KEY_COLUMNS = D / KEY_PARTS, VALUE_PARTS = D > 256 ? 2 : 1, VALUE_COLUMNS = D / VALUE_PARTS };
  using Across = Share<KEY_COLUMNS / 8, 4>;    // a query or a key, over the 4 lanes that hold a fragment's row
  using Along = Share<VALUE_COLUMNS / 16, 8>;  // a value or an output, over the 8 columns of a fragment

  // A lane's sums are for queries `quad` and `quad` + 8, and for columns 2 * `member` and the next.
  int quad = lane_index() / 4, member = lane_index() % 4;
  Across queries[2];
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

  // `keys` and `values` point at position `first`. Slots past `last` may hold NaN, so `last` is read in their place.
  // With APART, queries at position -1 are of other sequences. Even a weight of 0 would pass a NaN on to those.
  template <bool APART = false> DEV void add(u64 keys, u64 values, int first, int last, int window) {
    auto offset = [&](int key) { return least(key, last - first) * ROW_BYTES; };
    float scores[2][4] = {};
#pragma unroll 1
    for (int part = 0; part < KEY_PARTS; part++) {
      if constexpr (KEY_PARTS > 1) {
#pragma unroll
        for (int row = 0; row < 2; row++) queries[row].load(query_addresses[row] + part * KEY_COLUMNS * 2, member);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        Across key;
        load(key, keys + offset(quad + 8 * half) + part * (ROW_BYTES / KEY_PARTS), member);
#pragma unroll
        for (int i = 0; i < KEY_COLUMNS / 8; i += 2) {
          uint4 query{queries[0].words[i], queries[1].words[i], queries[0].words[i + 1], queries[1].words[i + 1]};
          Type::mma(scores[half], query, key.words[i], key.words[i + 1]);
        }
      }
    }
    Along value[4];
#pragma unroll
    for (int i = 0; i < 4; i++) load(value[i], values + offset(2 * member + i % 2 + i / 2 * 8), quad);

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

template <class S> DEV void attend_tiles(u64 queries, u64 output, u64 tiles, u64 tables, u64 keys, u64 values, int window, int layer = 0, u64 sinks = 0) {
  using Attention = PrefillAttention<S>;
  constexpr int D = S::HEAD_DIM, KEYS = Attention::KEYS, PARTS = Attention::VALUE_PARTS;
  int part = sm_index() % PARTS, head = sm_index() / PARTS % S::HEADS, kv_head = head / (S::HEADS / S::KV_HEADS);
  Tile tile = reinterpret_cast<const Tile*>(tiles)[sm_index() / (PARTS * S::HEADS) * S::WARPS + thread_index() / LANES];
  if (tile.tokens == 0) return;
  Attention attention;
  if constexpr (CACHES_FP8<S>) attention.key_scale = S::key_scale(layer), attention.value_scale = S::value_scale(layer);
  attention.count_sink(sinks, head);
  auto head_of = [&](int query) { return ((u64)(tile.first + query) * S::HEADS + head) * D * 2; };
#pragma unroll
  for (int row = 0; row < 2; row++) {
    int query = least(attention.quad + 8 * row, tile.tokens - 1);
    attention.take_query(row, queries + head_of(query));
    attention.positions[row] = tile.position + query;
  }
  int last = tile.position + tile.tokens - 1;
  if (window == 0) window = last + 1;
  auto page_of = [&](int position) { return read_only<int>(tables + (tile.table + least(position, last) / S::PAGE_TOKENS) * 4); };
  int first = greatest(tile.position - window + 1, 0) / KEYS * KEYS, page = page_of(first);
#pragma unroll 1
  for (; first <= last; first += KEYS) {
    u64 offset = (((u64)page * S::KV_HEADS + kv_head) * S::PAGE_TOKENS + first % S::PAGE_TOKENS) * Attention::ROW_BYTES;
    page = page_of(first + KEYS);  // a turn ahead, so that no load of keys waits for it
    attention.add(keys + offset, values + offset + part * (Attention::ROW_BYTES / PARTS), first, last, window);
  }
#pragma unroll
  for (int row = 0; row < 2; row++) {
    int query = attention.quad + 8 * row;
    attention.save(row, query < tile.tokens, output + head_of(query) + part * Attention::VALUE_COLUMNS * 2);
  }
}
