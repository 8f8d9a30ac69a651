// What the kinds of attention share: the numbering of units, the way to the cache's tiles, and the merging of warps' records.
//
// A unit of work is some batch rows, some of one KV head's query heads, and one split of the cached tokens. Cached tokens come
// through the ring in tiles, each a run of keys and a run of values. With several splits, join.cuh combines their results.
#pragma once
#include "ops/attention_tile.cuh"
#include "ops/elementwise.cuh"
#include "ops/head_ops.cuh"

// The type that attention multiplies in. FP8 widens to fp16 at the least cost.
template <bool FP8, class Own> struct Multiplying { using Type = Own; };
template <class Own> struct Multiplying<true, Own> { using Type = Fp16; };

template <class S> constexpr bool HAS_SINKS = requires { &S::sinks; };
template <class S> constexpr bool IS_LATENT = requires { S::RANK; };

template <class S, class K> struct AttentionUnit {
  using Stage = S;
  static constexpr bool FP8 = CACHES_FP8<S>;
  using Type = typename Multiplying<FP8, typename K::Type>::Type;
  using Softmax = RunningSoftmax<S::HEAD_DIM, Type, FP8>;
  static constexpr int D = S::HEAD_DIM, GROUP = S::HEADS / S::KV_HEADS, HEAD_SETS = ceil_div(GROUP, S::UNIT_HEADS);
  static constexpr int ROW_BYTES = FP8 ? D : D * 2, RUN_BYTES = TILE_TOKENS * ROW_BYTES, PIECES = 2 * S::FRAME_TILES;
  static_assert((IS_LATENT<S> || (D % (D > 256 ? 128 : 16) == 0 && D <= 512)) && S::UNIT_HEADS <= 8, "a warp's registers hold up to 8 heads, in whole fragments");
  static_assert(K::PAGE_TOKENS % TILE_TOKENS == 0, "a tile lies within one page");
  static_assert(PIECES * RUN_BYTES <= K::FRAME_BYTES, "a frame holds its tiles");
  // The arguments have the strides of one shape. Where layers differ in shape, each one's pool is contiguous instead.
  // `token_stride` then counts rows: 1, or 2 if the pool has both keys and values.
  enum : bool { CONTIGUOUS = requires { S::CONTIGUOUS; } };
  int first_row, kv_head, head_set, split;

  DEV AttentionUnit(u32 index, int rows) {
    split = index % S::SPLITS, index /= S::SPLITS;
    head_set = index % HEAD_SETS, index /= HEAD_SETS;
    kv_head = index % S::KV_HEADS, first_row = index / S::KV_HEADS * rows;
  }

  DEV int first_head() const { return kv_head * GROUP + head_set * S::UNIT_HEADS; }
  DEV int heads() const { return GROUP % S::UNIT_HEADS ? least(S::UNIT_HEADS, GROUP - head_set * S::UNIT_HEADS) : S::UNIT_HEADS; }

  // Whether each key is followed by its value. The two are then copied together, and a tile in two halves.
  template <class Role> static DEV bool paired(Role& role) {
    if constexpr (CONTIGUOUS) return (u32)role.args.token_stride == 2;
    return role.args.key_tables == role.args.value_tables && S::values(role) == S::keys(role) + ROW_BYTES;
  }

  // Engines differ in how they lay out pages, so all strides are arguments, in bytes.
  template <class Role> DEV u64 address(Role& role, int row, bool value, int token) const {
    const Args& args = role.args;
    u64 table = (value ? args.value_tables : args.key_tables) + row * args.table_stride;
    // Layers that hold only their window have pages of their own, in a second table.
    if constexpr (requires { K::HELD_WINDOW; })
      if (u32(S::window(role.layer()) - 1) < K::HELD_WINDOW) table += role.args.window_offset;
    u32 page = read_only<u32>(table + (u32)token / K::PAGE_TOKENS * 4);
    if constexpr (CONTIGUOUS)
      return (value ? S::values(role) : S::keys(role)) + (((u64)page * S::KV_HEADS + kv_head) * K::PAGE_TOKENS + (u32)token % K::PAGE_TOKENS) * (ROW_BYTES << paired(role));
    return (value ? S::values(role) : S::keys(role)) + page * args.page_stride + kv_head * args.head_stride +
           (u32)token % K::PAGE_TOKENS * args.token_stride;
  }

  // Fills a frame. Each pair of lanes brings one tile of a row that has `cached` tokens, if it is below `end`.
  DEV void load(Loader<K>& loader, bool paired, int row, int tile, int end, int cached) const {
    int lane = lane_index(), token = tile * TILE_TOKENS + (paired ? lane % 2 * TILE_TOKENS / 2 : 0);
    Piece piece{0, lane * RUN_BYTES, 0};
    if (lane < PIECES && tile < end && token < cached) {
      piece.from = address(loader, row, lane % 2 && !paired, token);
      piece.bytes = least(TILE_TOKENS, (cached - token) << paired) * ROW_BYTES;
    }
    if (CONTIGUOUS || loader.args.token_stride == ROW_BYTES << paired) loader.ring.template fill<PIECES, RUN_BYTES>(S::LOAD_SITE, piece);
    else loader.ring.template fill_strided<PIECES, ROW_BYTES>(S::LOAD_SITE, piece, paired, loader.args.token_stride);
  }

  // Puts a query, a new key or a new value into shared memory. The last two are as the cache has them, and go to any `entry` too.
  static DEV void stage(Consumer<K>& c, const HeadVector<D>& head, int offset, bool is_query, bool is_value, bool keeps, u64 entry) {
    if constexpr (FP8) {
      float factor = is_value ? S::value_factor(c.layer()) : S::key_factor(c.layer());
      if (!is_query) return head.for_each([&](int column, float x) {
        unsigned char bits = shared<unsigned char>(offset)[column] = to_fp8(x * factor);
        if (keeps) store(entry + column, bits);
      });
    }
    u16* staged = shared<u16>(offset);
    head.for_each([&](int column, float x) {
      u16 bits = staged[column] = narrow<Type>(x);
      if (!FP8 && keeps) store(entry + column * 2, bits);
    });
  }

  // `token_at` gives the TokenRows of a place in the tile.
  template <class TokenAt> static DEV void add(Consumer<K>& c, Softmax& softmax, u32 takes, TokenAt token_at) {
    TokenRows upper = token_at(c.lane / 4), lower = token_at(c.lane / 4 + 8);
    float scale = S::SCALE;
    if constexpr (FP8) scale *= S::key_scale(c.layer());
    if constexpr (requires { S::CAP; }) softmax.template add<true>(upper, lower, takes, scale * (1 / S::CAP), S::CAP * LOG2_E);
    else softmax.template add<false>(upper, lower, takes, scale * LOG2_E);
  }

  static DEV float* record(int index) { return shared<float>(S::RECORDS) + index * S::RECORD_STRIDE; }

  // A sink counts once, in the first split. It waits in the spare place of the record that has its head's number.
  DEV u16 fetch_sink(Consumer<K>& c) const { return read_only<u16>(S::sinks(c) + (first_head() + least(c.tid, heads() - 1)) * 2); }
  DEV void keep_sink(Consumer<K>& c, u16 sink) const {
    if (c.tid < heads()) record(c.tid)[D + 2] = widen<typename K::Type>(sink) * LOG2_E;
  }

  // Combines the records of the first `warps` of the row's WARPS, which lie APART. A split with no tokens publishes a weight of 0.
  template <int WARPS, int APART, class Output> DEV void publish(const Output& output, int layer, int row, int first_record, int warps, int head, int column) const {
    auto of = [&](int warp) { return record(first_record + warp * APART + head); };
    float tops[WARPS], top = NO_SCORE, total = 0, mixed = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) top = fmaxf(top, tops[warp] = warp < warps ? of(warp)[D] : NO_SCORE);
    if constexpr (HAS_SINKS<S>) top = split ? top : fmaxf(top, record(head)[D + 2]);
    top = untagged(as_bits(top));  // so that a tag costs it no precision
    if constexpr (HAS_SINKS<S>) total = split ? 0.f : power_of_two(record(head)[D + 2] - top);
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      float weight = power_of_two(tops[warp] - top);
      if (warp < warps) total += weight * of(warp)[D + 1], mixed += weight * of(warp)[column];
    }
    if constexpr (FP8) mixed *= S::value_scale(layer);
    head += first_head();
    if constexpr (S::SPLITS == 1) {
      output.publish(row, head * D + column, quotient(mixed, total));
    } else {
      int first = (head * S::SPLITS + split) * (D + 2);
      output.publish(row, first + column, mixed);
      if (column < 2) output.publish(row, first + D + column, column ? total : top);
    }
  }
};

// `Attention` is one of the kinds.
template <class Attention, class K> DEV void attend_units(Consumer<K>& c, Span units) {
  if (!c.enter(units)) return;
  c.pause();
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    c.renumber(index + c.layer());
    Attention attention{c, {(u32)index, c.layer()}};
    if constexpr (HAS_SINKS<typename Attention::Unit::Stage>) {
      u16 sink = attention.unit.fetch_sink(c);
      attention.receive(), attention.unit.keep_sink(c, sink);
    } else {
      attention.receive();
    }
    c.sync();
    if (index == units.begin) c.has_input();
    attention.scan();
    c.sync();
    if (index == units.end - 1) c.mark();
    attention.publish();
    c.sync();
  }
}
