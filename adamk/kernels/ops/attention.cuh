// Attention over the paged KV cache.
//
// A unit of work is one batch row, some of one KV head's query heads, and one split of the cached tokens. Cached
// tokens come through the ring in tiles, each a run of keys and a run of values, and tiles are dealt to the warps.
// The new token ends the last split's last tile. With several splits, join.cuh combines their results.
//
// In a tree, the row's ancestors are new too. Their keys and values arrive as its own do, and take the places in the
// tiles that they would have in the cache. So a row gives the same bits as if its path had been decoded token by token.
// In a bidirectional layer, the later rows that it sees lie between its ancestors and itself.
#pragma once
#include "ops/attention_tile.cuh"
#include "ops/elementwise.cuh"
#include "ops/head_ops.cuh"

template <class S, class K> struct AttentionUnit {
  static constexpr int D = S::HEAD_DIM, GROUP = S::HEADS / S::KV_HEADS, HEAD_SETS = ceil_div(GROUP, S::UNIT_HEADS);
  static constexpr int RUN_BYTES = TILE_TOKENS * D * 2;
  static_assert(D % 16 == 0 && D <= 256 && S::UNIT_HEADS <= 8, "a warp's registers hold up to 8 heads, in whole fragments");
  static_assert(K::PAGE_TOKENS % TILE_TOKENS == 0, "a tile lies within one page");
  static_assert(2 * S::FRAME_TILES * RUN_BYTES <= K::FRAME_BYTES, "a frame holds its tiles");
  int row, kv_head, head_set, split;
  Span seen;   // the other tokens in view; the row's own place is seen.end
  int cached;  // the positions from here on are rows of this step
  Span tiles;  // this split's share, counted from token 0

  DEV AttentionUnit(u32 index, int layer) {
    int window = S::window(layer);
    split = index % S::SPLITS, index /= S::SPLITS;
    head_set = index % HEAD_SETS, index /= HEAD_SETS;
    kv_head = index % S::KV_HEADS, row = index / S::KV_HEADS;
    int length = greatest(Launch<K>::length(row), 1);
    seen = {window ? greatest(length - window, 0) : 0, length - 1};
    cached = seen.end - (TAKES_TREES<K> ? row_count(Launch<K>::ancestors(row)) : 0);
    if constexpr (SEES_LATER<K>) {
      int later = row_count(Launch<K>::ancestors(row) >> row);
      cached += later, seen.end += S::bidirectional(layer) * later;
    }
    u32 first = (u32)seen.begin / TILE_TOKENS, count = (u32)seen.end / TILE_TOKENS + 1 - first;
    tiles = {int(first + count * split / S::SPLITS), int(first + count * (split + 1) / S::SPLITS)};
  }

  DEV int first_head() const { return kv_head * GROUP + head_set * S::UNIT_HEADS; }
  DEV int heads() const { return GROUP % S::UNIT_HEADS ? least(S::UNIT_HEADS, GROUP - head_set * S::UNIT_HEADS) : S::UNIT_HEADS; }

  // The positions in this split's view that are rows of this step.
  DEV Span fresh() const {
    if constexpr (!TAKES_TREES<K>) return {seen.end, seen.end + (split == S::SPLITS - 1)};
    int end = least(tiles.end * TILE_TOKENS, seen.end + 1);
    return {least(greatest(greatest(cached, seen.begin), tiles.begin * TILE_TOKENS), end), end};
  }

  // The whole warp calls this.
  DEV int row_at(int position, int lane) const {
    if constexpr (!TAKES_TREES<K>) return row;
    if (SEES_LATER<K> && position == seen.end) return row;
    RowMask<K> one = 1, path = Launch<K>::ancestors(row) | one * !SEES_LATER<K> << row;
    auto if_at = [&](int other) { return row_count(path & ((one << other) - 1)) == position - cached ? other : 0; };
    return lane_maximum(K::BATCH > LANES ? greatest(if_at(lane), if_at(lane + LANES)) : if_at(lane));
  }

  // Whether each key is followed by its value. The two are then copied together, and a tile in two halves.
  template <class Role> static DEV bool paired(Role& role) {
    return role.args.key_tables == role.args.value_tables && S::values(role) == S::keys(role) + D * 2;
  }

  // Engines differ in how they lay out pages, so all strides are arguments, in bytes.
  template <class Role> DEV u64 address(Role& role, bool value, int token) const {
    const Args& args = role.args;
    u64 table = (value ? args.value_tables : args.key_tables) + row * args.table_stride;
    u32 page = read_only<u32>(table + (u32)token / K::PAGE_TOKENS * 4);
    return (value ? S::values(role) : S::keys(role)) + page * args.page_stride + kv_head * args.head_stride +
           (u32)token % K::PAGE_TOKENS * args.token_stride;
  }
};

template <class S, class K> DEV void load_cache(Loader<K>& loader, Span units) {
  using Unit = AttentionUnit<S, K>;
  constexpr int PIECES = 2 * S::FRAME_TILES, ROW_BYTES = Unit::D * 2;
  int lane = lane_index();
  bool paired = Unit::paired(loader);
  S::warm(loader);
  loader.enter(units, S::LOAD_SITE);
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    Unit unit(index, loader.layer());
#pragma unroll 1
    for (int first = unit.tiles.begin; first < unit.tiles.end; first += S::FRAME_TILES) {
      int tile = first + lane / 2, token = tile * TILE_TOKENS + (paired ? lane % 2 * TILE_TOKENS / 2 : 0);
      Piece piece{0, lane * Unit::RUN_BYTES, 0};
      if (lane < PIECES && tile < unit.tiles.end && token < unit.cached) {
        piece.from = unit.address(loader, lane % 2 && !paired, token);
        piece.bytes = least(TILE_TOKENS, (unit.cached - token) << paired) * ROW_BYTES;
      }
      if (loader.args.token_stride == ROW_BYTES << paired) loader.ring.template fill<PIECES, Unit::RUN_BYTES>(S::LOAD_SITE, piece);
      else loader.ring.template fill_strided<PIECES, ROW_BYTES>(S::LOAD_SITE, piece, paired, loader.args.token_stride);
    }
  }
}

template <class S, class K> struct Attention {
  using Unit = AttentionUnit<S, K>;
  using Type = typename K::Type;
  static constexpr int D = S::HEAD_DIM, WARPS = K::CONSUMER_WARPS;
  static constexpr int NEW_TOKEN_BYTES = D * 4;  // a key, then its value
  static constexpr int QUERIES = S::NEW_HEADS + (TAKES_TREES<K> ? K::BATCH : 1) * NEW_TOKEN_BYTES;

  Consumer<K>& c;
  Unit unit;

  DEV int new_key(int position) const { return S::NEW_HEADS + (TAKES_TREES<K> ? (position - unit.cached) * NEW_TOKEN_BYTES : 0); }

  // A warp for each head: the queries, and the new keys and values. One set of heads adds the row's own to the cache.
  DEV void receive() {
    int heads = unit.heads();
    Span fresh = unit.fresh();
#pragma unroll 1
    for (int i = c.warp; i < heads + 2 * fresh.size(); i += WARPS) {
      HeadVector<D> head{c.lane};
      int position = TAKES_TREES<K> && i >= heads ? fresh.begin + (i - heads) / 2 : unit.seen.end;
      int row = unit.row_at(position, c.lane);
      bool value = TAKES_TREES<K> ? i >= heads && (i - heads) % 2 : i > heads;
      bool keeps = i >= heads && row == unit.row && unit.head_set == 0 && c.length(row);
      u64 entry = keeps ? unit.address(c, value, c.slot(row, position)) : 0;
      int turned = SEES_LATER<K> ? greatest(c.length(row) - 1, 0) : position;
      if (i < heads) S::query(c, head, row, unit.first_head() + i, turned);
      else if (value) S::value(c, head, row, unit.kv_head, turned);
      else S::key(c, head, row, unit.kv_head, turned);
      u16* staged = shared<u16>(i < heads ? QUERIES + i * D * 2 : new_key(position) + value * D * 2);
      head.template for_each<Type>([&](int column, u16 bits) {
        staged[column] = bits;
        if (keeps) store(entry + column * 2, bits);
      });
    }
  }

  static DEV float* record(int warp, int head) { return shared<float>(S::RECORDS) + (warp * S::UNIT_HEADS + head) * S::RECORD_STRIDE; }

  DEV void scan() {
    RunningSoftmax<D, Type> softmax(c.lane, QUERIES, unit.heads());
    int count = unit.tiles.size(), released = 0;
    bool paired = Unit::paired(c);
    auto pass_frames_before = [&](int frame) {
#pragma unroll 1
      for (; released < frame; released++) c.take_frame(S::FRAME_SITE), c.ring.release();
    };
#pragma unroll 1
    for (u32 i = c.warp; i < count; i += WARPS) {
      pass_frames_before(i / S::FRAME_TILES);
      int keys = c.take_frame(S::FRAME_SITE) + i % S::FRAME_TILES * 2 * Unit::RUN_BYTES;
      // A place outside the view may hold anything, so the nearest token in view is read instead, and not counted.
      auto token_at = [&](int place) {
        int first = (unit.tiles.begin + i) * TILE_TOKENS, token = least(greatest(first + place, unit.seen.begin), unit.seen.end);
        int key = keys + ((token - first) * D * 2 << paired), value = key + (paired ? D * 2 : Unit::RUN_BYTES);
        bool fresh = TAKES_TREES<K> ? token >= unit.cached : token == unit.seen.end;
        return TokenRows{fresh ? new_key(token) : key, fresh ? new_key(token) + D * 2 : value, token == first + place};
      };
      if constexpr (requires { S::CAP; }) softmax.template add<true>(token_at(c.lane / 4), token_at(c.lane / 4 + 8), S::SCALE / S::CAP, S::CAP * LOG2_E);
      else softmax.add(token_at(c.lane / 4), token_at(c.lane / 4 + 8), S::SCALE * LOG2_E);
    }
    if (c.warp < count) softmax.store(record(c.warp, 0), S::RECORD_STRIDE, unit.heads());
    pass_frames_before(ceil_div(count, S::FRAME_TILES));
  }

  // Combines the warps' records. A split with no tokens publishes a weight of 0.
  DEV void publish() {
    auto output = S::output(c);
    int warps = unit.tiles.size();
#pragma unroll 1
    for (int i = c.tid; i < unit.heads() * D; i += c.THREADS) {
      int head = (u32)i / D, column = (u32)i % D;
      float tops[WARPS], top = NO_SCORE, total = 0, mixed = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) top = fmaxf(top, tops[warp] = warp < warps ? record(warp, head)[D] : NO_SCORE);
      top = untagged(as_bits(top));  // so that a tag costs it no precision
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) {
        float weight = power_of_two(tops[warp] - top);
        if (warp < warps) total += weight * record(warp, head)[D + 1], mixed += weight * record(warp, head)[column];
      }
      head += unit.first_head();
      if constexpr (S::SPLITS == 1) {
        output.publish(unit.row, head * D + column, quotient(mixed, total));
      } else {
        int first = (head * S::SPLITS + unit.split) * (D + 2);
        output.publish(unit.row, first + column, mixed);
        if (column < 2) output.publish(unit.row, first + D + column, column ? total : top);
      }
    }
  }
};

template <class S, class K> DEV void attend(Consumer<K>& c, Span units) {
  if (!c.enter(units)) return;
  c.pause();
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    c.renumber(index + c.layer());
    Attention<S, K> attention{c, {(u32)index, c.layer()}};
    attention.receive();
    c.sync();
    if (index == units.begin) c.has_input();
    attention.scan();
    c.sync();
    if (index == units.end - 1) c.mark();
    attention.publish();
    c.sync();
  }
}
