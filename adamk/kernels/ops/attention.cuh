// Attention over the paged KV cache, where each row is a sequence of its own.
//
// A unit has one row. A split is a run of its tiles, which are dealt to the warps. The new token ends the last split's last tile.
#pragma once
#include "ops/attention_unit.cuh"

template <class S, class K> struct RowUnit : AttentionUnit<S, K> {
  Span seen;   // the cached tokens in view; the row's own place is seen.end
  Span tiles;  // this split's share, counted from token 0

  DEV RowUnit(u32 index, int layer) : AttentionUnit<S, K>(index, 1) {
    int window = S::window(layer), length = greatest(Launch<K>::length(this->first_row), 1);
    seen = {window ? greatest(length - window, 0) : 0, length - 1};
    u32 first = (u32)seen.begin / TILE_TOKENS, count = (u32)seen.end / TILE_TOKENS + 1 - first;
    tiles = {int(first + count * this->split / S::SPLITS), int(first + count * (this->split + 1) / S::SPLITS)};
  }
};

template <class S, class K> DEV void load_cache(Loader<K>& loader, Span units) {
  using Unit = RowUnit<S, K>;
  int lane = lane_index();
  bool paired = Unit::paired(loader);
  S::warm(loader);
  loader.enter(units, S::LOAD_SITE);
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    Unit unit(index, loader.layer());
#pragma unroll 1
    for (int first = unit.tiles.begin; first < unit.tiles.end; first += S::FRAME_TILES)
      unit.load(loader, paired, unit.first_row, first + lane / 2, unit.tiles.end, unit.seen.end);
  }
}

template <class S, class K> struct RowAttention {
  using Unit = RowUnit<S, K>;
  static constexpr int D = S::HEAD_DIM, ROW_BYTES = Unit::ROW_BYTES, WARPS = K::CONSUMER_WARPS;
  static constexpr int NEW_KEY = S::NEW_HEADS, NEW_VALUE = NEW_KEY + ROW_BYTES, QUERIES = NEW_VALUE + ROW_BYTES;

  Consumer<K>& c;
  Unit unit;

  // A warp for each head: the queries, and in the last split the new key and value. One set of heads adds those to the cache.
  DEV void receive() {
    int heads = unit.heads(), row = unit.first_row, position = unit.seen.end;
#pragma unroll 1
    for (int i = c.warp; i < heads + 2 * (unit.split == S::SPLITS - 1); i += WARPS) {
      HeadVector<D> head{c.lane};
      bool value = i > heads, keeps = i >= heads && unit.head_set == 0 && c.length(row);
      u64 entry = keeps ? unit.address(c, row, value, position) : 0;
      if (i < heads) S::query(c, head, row, unit.first_head() + i, position);
      else if (value) S::value(c, head, row, unit.kv_head, position);
      else S::key(c, head, row, unit.kv_head, position);
      Unit::stage(c, head, i < heads ? QUERIES + i * D * 2 : NEW_KEY + value * ROW_BYTES, i < heads, value, keeps, entry);
    }
  }

  DEV void scan() {
    typename Unit::Softmax softmax(c.lane, QUERIES, unit.heads());
    int count = unit.tiles.size(), released = 0;
    bool paired = Unit::paired(c);
#pragma unroll 1
    for (u32 i = c.warp; i < count; i += WARPS) {
      c.pass_frames(S::FRAME_SITE, released, i / S::FRAME_TILES);
      int keys = c.take_frame(S::FRAME_SITE) + i % S::FRAME_TILES * 2 * Unit::RUN_BYTES;
      // A place outside the view may hold anything, so the nearest token in view is read instead, and not counted.
      Unit::add(c, softmax, BOTH_HEADS, [&](int place) {
        int first = (unit.tiles.begin + i) * TILE_TOKENS, token = least(greatest(first + place, unit.seen.begin), unit.seen.end);
        int key = keys + ((token - first) * ROW_BYTES << paired), value = key + (paired ? ROW_BYTES : Unit::RUN_BYTES);
        bool fresh = token == unit.seen.end;
        return TokenRows{fresh ? NEW_KEY : key, fresh ? NEW_VALUE : value, token == first + place};
      });
    }
    if (c.warp < count) softmax.store(Unit::record(c.warp * S::UNIT_HEADS), S::RECORD_STRIDE, unit.heads());
    c.pass_frames(S::FRAME_SITE, released, ceil_div(count, S::FRAME_TILES));
  }

  DEV void publish() {
    auto output = S::output(c);
    int warps = unit.tiles.size();
#pragma unroll 1
    for (int i = c.tid; i < unit.heads() * D; i += c.THREADS)
      unit.template publish<WARPS, S::UNIT_HEADS>(output, c.layer(), unit.first_row, 0, warps, (u32)i / D, (u32)i % D);
  }
};

template <class S, class K> DEV void attend(Consumer<K>& c, Span units) { attend_units<RowAttention<S, K>>(c, units); }
