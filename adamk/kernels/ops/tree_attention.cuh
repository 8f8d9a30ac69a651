// Attention over the paged KV cache, where rows may continue each other and share their cached tokens.
//
// A unit has S::UNIT_ROWS neighbouring rows, its members. A tile is loaded once for a run of members whose tables name the
// same page for it, as those of a tree do, and those of a beam in their prompt. A warp holds the heads of S::WARP_ROWS members,
// and multiplies a tile once for those of them that see all of it. A tile's number alone decides its split and its warp, so
// sharing changes nothing in a row's sums.
//
// A row's ancestors are new, as it is. Their keys and values arrive as its own do, and take the places in the tiles that they
// would have in the cache. So a row gives the same bits as if its path had been decoded token by token. In a bidirectional
// layer, the later rows that it sees lie between its ancestors and itself.
#pragma once
#include "ops/attention_unit.cuh"
#include "ops/shared_tiles.cuh"

// What one row sees in one layer.
template <class S, class K> struct View {
  Span seen;         // the other tokens; its own place is seen.end
  int cached;        // the positions from here on are rows of this step
  RowMask<K> others;  // those rows, but for itself

  DEV View(int row, int layer) : cached(cached_tokens<K>(row)), others(Launch<K>::ancestors(row)) {
    if constexpr (SEES_LATER<K>)
      if (!S::bidirectional(layer)) others &= rows_before<K>(row);
    int window = S::window(layer);
    seen = {window ? greatest(Launch<K>::length(row) - window, 0) : 0, cached + row_count(others)};
  }

  DEV Span tiles() const { return {int((u32)seen.begin / TILE_TOKENS), int((u32)seen.end / TILE_TOKENS + 1)}; }
  DEV int position_of(int other) const { return cached + row_count(others & rows_before<K>(other)); }
};

template <class S, class K> struct TreeUnit : AttentionUnit<S, K> {
  static_assert(S::UNIT_ROWS <= LANES && S::WARP_ROWS * S::UNIT_HEADS <= 8, "a lane follows each row, and a warp holds 8 heads");
  static_assert(K::CONSUMER_WARPS * S::WARP_ROWS % S::UNIT_ROWS == 0, "each row has equally many warps");
  int layer;

  DEV TreeUnit(u32 index, int layer) : AttentionUnit<S, K>(index, S::UNIT_ROWS), layer(layer) {}
  DEV int rows() const { return K::BATCH % S::UNIT_ROWS ? least(S::UNIT_ROWS, K::BATCH - this->first_row) : S::UNIT_ROWS; }
  DEV View<S, K> view(int member) const { return {this->first_row + least(member, rows() - 1), layer}; }
};

// Goes through the tiles of a unit's split that any of its rows sees. The whole warp calls it, and a lane follows each row.
template <class S, class K> struct TileWalk {
  const TreeUnit<S, K>& unit;
  int tile;
  u32 loads = 0;  // the rows for which it is loaded, in their order. Any other that needs it has that of the nearest before it
  int cached;
  Span own, whole, following;  // the tiles that the lane's row sees, those that it sees 16 cached tokens of, and those that it has from the row before
  int path_end = 0;  // if it is that row's child, the tiles before this have the same new tokens for both
  int common = 0;  // from `tile` up to here, tiles are loaded for the first row alone, as most of a tree's are
  static constexpr bool KEEPS_VIEWS = !LEAN && S::HEAD_DIM <= 128;  // Otherwise there are no registers for them.
  static constexpr bool SHARES_PATHS = KEEPS_VIEWS && S::WARP_ROWS > 1 && !SEES_LATER<K>;

  DEV explicit TileWalk(const TreeUnit<S, K>& unit) : unit(unit), tile(unit.split - S::SPLITS) { read_views(); }

  DEV void read_views() {
    int lane = lane_index();
    View<S, K> view = unit.view(lane);
    bool has_row = lane < unit.rows();
    cached = view.cached, own = has_row ? view.tiles() : Span{0, 0};
    whole = {ceil_div(view.seen.begin, TILE_TOKENS), int((u32)cached / TILE_TOKENS)};
    following = {from_lane(own.begin, greatest(lane - 1, 0)), lane && has_row ? shared_tiles<K>(unit.first_row + lane) : 0};
    if constexpr (SHARES_PATHS) {
      int before = least(greatest(lane - 1, 0), unit.rows() - 1);
      View<S, K> other = unit.view(before);
      bool child = cached == other.cached && view.others == (other.others | RowMask<K>(1) << unit.first_row + before);
      path_end = child ? (u32)view.seen.end / TILE_TOKENS : 0;
    }
  }

  DEV bool advance() {
    tile += S::SPLITS, loads = 1;
    if (tile < common) return true;
    if constexpr (!KEEPS_VIEWS) read_views();
    int next = tile + ceil_div(greatest(own.begin - tile, 0), S::SPLITS) * S::SPLITS;
    tile = ~lane_maximum(next < own.end ? ~next : 0);
    loads = lanes_where(own.holds(tile) && tile * TILE_TOKENS < cached && !following.holds(tile));
    int loadable = least(own.end, ceil_div(cached, TILE_TOKENS));
    u32 end = own.begin > tile ? 0 : lane_index() == 0 ? loadable : following.end < loadable ? following.end : ~0u;
    common = ~lane_maximum(~end);
    return tile >= 0;
  }

  // Call it before `rows_alike`.
  DEV u32 rows_that_see() {
    if constexpr (!KEEPS_VIEWS) read_views();
    return lanes_where(own.holds(tile));
  }

  // Those that see the same 16 tokens as the row before them.
  DEV u32 rows_alike() const {
    u32 rows = lanes_where(whole.holds(tile));
    // A child's window starts no earlier than its parent's.
    u32 children = SHARES_PATHS ? lanes_where(whole.begin <= tile && tile < path_end) : 0;
    return (rows & rows << 1 | children) & ~loads;
  }
};

template <class S, class K> DEV void load_shared_cache(Loader<K>& loader, Span units) {
  using Unit = TreeUnit<S, K>;
  int lane = lane_index();
  bool paired = Unit::paired(loader);
  S::warm(loader);
  loader.enter(units, S::LOAD_SITE);
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    Unit unit(index, loader.layer());
    TileWalk<S, K> walk(unit);
#pragma unroll 1
    for (bool more = true; more;) {
      int filled = 0, member = 0, tile = -1;
#pragma unroll 1
      while (filled < S::FRAME_TILES && more) {
        if (!walk.loads) more = walk.advance();
        if (!walk.loads) continue;
        if (lane / 2 == filled++) member = lowest_bit(walk.loads), tile = walk.tile;
        walk.loads &= walk.loads - 1;
      }
      if (filled) unit.load(loader, paired, unit.first_row + member, tile, tile + (tile >= 0), from_lane(walk.cached, member));
    }
  }
}

template <class S, class K> struct TreeAttention {
  using Unit = TreeUnit<S, K>;
  static constexpr int D = S::HEAD_DIM, WARPS = K::CONSUMER_WARPS, ROW_WARPS = WARPS * S::WARP_ROWS / S::UNIT_ROWS;
  static constexpr int WARP_HEADS = S::WARP_ROWS * S::UNIT_HEADS;
  static constexpr int ROW_BYTES = Unit::ROW_BYTES, QUERIES = S::NEW_HEADS + K::BATCH * 2 * ROW_BYTES;

  Consumer<K>& c;
  Unit unit;

  static DEV int new_key(int row) { return S::NEW_HEADS + row * 2 * ROW_BYTES; }  // its value follows it
  static DEV int query(int member, int head) { return QUERIES + (member * S::UNIT_HEADS + head) * D * 2; }
  // The row of the step that a member sees at so many positions past its cached tokens.
  static DEV unsigned char& path(int member, int depth) { return shared<unsigned char>(S::PATHS)[member * K::BATCH + depth]; }

  // A warp for each query, and then for each new token.
  DEV void receive() {
    RowMask<K> fresh = note_paths();
    int heads = unit.heads(), queries = unit.rows() * heads, i = c.warp;
#pragma unroll 1
    for (; i < queries; i += WARPS) {
      HeadVector<D> head{c.lane};
      int member = i / heads, row = unit.first_row + member;
      S::query(c, head, row, unit.first_head() + i - member * heads, greatest(c.length(row) - 1, 0));
      Unit::stage(c, head, query(member, i - member * heads), true, false, false, 0);
    }
    if (i - queries < row_count(fresh)) receive_tokens(fresh, i - queries);
  }

  DEV void scan() {
    int first_member = (u32)c.warp / ROW_WARPS * S::WARP_ROWS, loaded = 0, released = 0;
    typename Unit::Softmax softmax(c.lane, query(first_member, 0), WARP_HEADS);
    bool paired = Unit::paired(c);
#pragma unroll 1
    for (TileWalk<S, K> walk(unit); walk.advance(); loaded += bit_count(walk.loads)) {
      if ((u32)walk.tile / S::SPLITS % ROW_WARPS != (u32)c.warp % ROW_WARPS) continue;
      u32 waiting = walk.rows_that_see() & (1u << S::WARP_ROWS) - 1 << first_member, alike = S::WARP_ROWS > 1 ? walk.rows_alike() : 0;
#pragma unroll 1
      while (waiting) {
        int member = lowest_bit(waiting), first = walk.tile * TILE_TOKENS, keys = 0;
        u32 together = waiting & (2u << lowest_bit(~(alike >> member >> 1))) - 1 << member;
        waiting ^= together;
        View<S, K> view = unit.view(member);
        if (first < view.cached) {
          u32 place = loaded + bit_count(walk.loads & (2u << member) - 1) - 1;
          c.pass_frames(S::FRAME_SITE, released, place / S::FRAME_TILES);
          keys = c.take_frame(S::FRAME_SITE) + place % S::FRAME_TILES * 2 * Unit::RUN_BYTES;
        }
        auto takes = [&](int head) { return together >> first_member >> (c.lane % 4 * 2 + head) / S::UNIT_HEADS & 1; };
        // A place outside the view may hold anything, so the nearest token in view is read instead, and not counted.
        Unit::add(c, softmax, S::WARP_ROWS > 1 ? takes(0) | takes(1) << 1 : BOTH_HEADS, [&](int place) {
          int token = least(greatest(first + place, view.seen.begin), view.seen.end);
          bool fresh = token >= view.cached;
          int key = fresh ? new_key(path(member, token - view.cached)) : keys + ((token - first) * ROW_BYTES << paired);
          return TokenRows{key, key + (fresh || paired ? ROW_BYTES : Unit::RUN_BYTES), token == first + place};
        });
      }
    }
    softmax.store(Unit::record(c.warp * WARP_HEADS), S::RECORD_STRIDE, WARP_HEADS);
    c.pass_frames(S::FRAME_SITE, released, ceil_div(loaded, S::FRAME_TILES));
  }

  DEV void publish() {
    auto output = S::output(c);
#pragma unroll 2
    for (u32 i = c.tid; i < unit.rows() * S::UNIT_HEADS * D; i += c.THREADS) {
      u32 member = i / (S::UNIT_HEADS * D), head = i / D % S::UNIT_HEADS;
      int record = member / S::WARP_ROWS * ROW_WARPS * WARP_HEADS + member % S::WARP_ROWS * S::UNIT_HEADS;
      if (head < unit.heads()) unit.template publish<ROW_WARPS, WARP_HEADS>(output, c.layer(), unit.first_row + member, record, ROW_WARPS, head, i % D);
    }
  }

 private:
  DEV bool writes(int row) const { return unit.split == S::SPLITS - 1 && (u32)(row - unit.first_row) < unit.rows(); }

  // The `nth` of the `fresh` rows, and every WARPS-th after it. In the last split, one set of heads adds its rows' to the cache.
  DEV void receive_tokens(RowMask<K> fresh, int nth) {
    HeadQueue<D> key{{c.lane}}, value{{c.lane}};
    int row = nth_row(fresh, nth), count = row_count(fresh);
    key.request(S::key_input(c), row, unit.kv_head), value.request(S::value_input(c), row, unit.kv_head);
#pragma unroll 1
    for (; nth < count; nth += WARPS, row = key.next_row) {
      key.next_row = value.next_row = nth + WARPS < count ? nth_row(fresh, nth + WARPS) : row;
      int position = greatest(c.length(row) - 1, 0);
      bool keeps = writes(row) && unit.head_set == 0 && c.length(row);
      auto entry = [&](bool of_value) { return keeps ? unit.address(c, row, of_value, c.slot(row, position)) : 0; };
      u64 key_entry = entry(false), value_entry = entry(true);
      S::key(c, key, row, unit.kv_head, position);
      Unit::stage(c, key, new_key(row), false, false, keeps, key_entry);
      S::value(c, value, row, unit.kv_head, position);
      Unit::stage(c, value, new_key(row) + ROW_BYTES, false, true, keeps, value_entry);
    }
  }

  DEV int nth_row(RowMask<K> rows, int nth) const {
    auto if_nth = [&](int row) { return row_count(rows & rows_before<K>(row)) == nth ? row : 0; };
    return lane_maximum(K::BATCH > LANES ? greatest(if_nth(c.lane), if_nth(c.lane + LANES)) : if_nth(c.lane));
  }

  // Gives the rows whose keys and values the unit needs. A lane looks at each row of the step.
  DEV RowMask<K> note_paths() const {
    RowMask<K> needed = 0;
#pragma unroll
    for (int top = 0; top < K::BATCH; top += LANES) {
      int other = top + c.lane;
      bool needs = writes(other);
#pragma unroll 1
      for (int member = 0; member < unit.rows(); member++) {
        View<S, K> view = unit.view(member);
        bool own = other == unit.first_row + member;
        if (!own && !(view.others >> other & 1)) continue;
        int position = own ? view.seen.end : view.position_of(other);
        needs |= position >= view.seen.begin && (u32)position / TILE_TOKENS % S::SPLITS == unit.split;
        if (c.warp == member % WARPS) path(member, position - view.cached) = other;
      }
      needed |= (RowMask<K>)lanes_where(needs) << top;
    }
    return needed;
  }
};

template <class S, class K> DEV void attend_trees(Consumer<K>& c, Span units) { attend_units<TreeAttention<S, K>>(c, units); }
