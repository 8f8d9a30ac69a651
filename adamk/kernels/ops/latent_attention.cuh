// Attention over cached latents, which all heads share as their keys and as their values.
//
// A unit is one row, some heads and one split of the tiles. Its queries have been brought into the latent's space, and it
// publishes a record for each head: the sums of latents, and then twice the top score and the total weight. latent_products.cuh
// has the phases on both sides. In a tree, a row's ancestors take the places in the tiles that they would have in the cache.
#pragma once
#include "ops/attention_unit.cuh"
#include "ops/latent_tile.cuh"
#include "ops/shared_tiles.cuh"

template <class S, class K> struct LatentUnit : AttentionUnit<S, K> {
  static constexpr int TILE_STEP = TAKES_TREES<K> ? S::SPLITS : 1;
  int position, cached;  // The positions from `cached` on are rows of this step.
  int first_tile, tiles;

  DEV LatentUnit(u32 index, int) : AttentionUnit<S, K>(index, 1) {
    cached = position = greatest(Launch<K>::length(this->first_row), 1) - 1;
    u32 count = (u32)position / TILE_TOKENS + 1;
    if constexpr (TAKES_TREES<K>) {
      cached = cached_tokens<K>(this->first_row);
      first_tile = this->split, tiles = (count + S::SPLITS - 1 - this->split) / S::SPLITS;
    } else {
      first_tile = count * this->split / S::SPLITS, tiles = count * (this->split + 1) / S::SPLITS - first_tile;
    }
  }

  DEV int tile(int nth) const { return first_tile + nth * TILE_STEP; }
};

template <class S, class K> DEV void load_latents(Loader<K>& loader, Span units) {
  using Unit = LatentUnit<S, K>;
  int lane = lane_index();
  bool paired = Unit::paired(loader);
  S::warm(loader);
  loader.enter(units, S::LOAD_SITE);
#pragma unroll 1
  for (int index = units.begin; index < units.end; index++) {
    Unit unit(index, loader.layer());
#pragma unroll 1
    for (int nth = 0; nth < unit.tiles; nth += S::FRAME_TILES)
      unit.load(loader, paired, unit.first_row, unit.tile(nth + lane / 2), unit.tile(unit.tiles), unit.cached);
  }
}

template <class S, class K> struct LatentAttention {
  using Unit = LatentUnit<S, K>;
  using Type = typename K::Type;
  using Softmax = LatentSoftmax<S, Type, K::CONSUMER_WARPS>;
  static constexpr int WARPS = K::CONSUMER_WARPS, RUNS = Softmax::RUNS, ROW_BYTES = Unit::ROW_BYTES;
  static constexpr int QUERIES = S::NEW_HEADS + (TAKES_TREES<K> ? K::BATCH : 1) * 2 * ROW_BYTES;

  Consumer<K>& c;
  Unit unit;
  Softmax softmax{c.warp, c.lane};

  // All else has arrived a hand-over earlier than the absorbed queries, so a warp first takes some of that.
  DEV void receive() {
    int heads = unit.heads(), tokens = unit.position - unit.cached + 1;
    if constexpr (TAKES_TREES<K>) note_path();
    else tokens = is_last();
#pragma unroll 1
    for (int i = c.warp; i < 2 * tokens + heads; i += WARPS) {
      c.renumber(i);
      if (i < 2 * tokens) receive_token(i / 2, i % 2);
      else receive_query(i - 2 * tokens);
    }
    auto absorbed = S::absorbed(c);
    int first = (unit.first_head() + own_head()) * S::RANK;
    uint4 words[2 * RUNS];
    absorbed.await(c, words, [&](int i) {
      return absorbed.address(unit.first_row, first + (softmax.holds(i / 2) ? softmax.column(i / 2) : 0) + i % 2 * 4);
    });
    auto pair = [](u32 low, u32 high) { return Type::pack(untagged(low), untagged(high)); };
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      uint4 a = words[2 * run], b = words[2 * run + 1];
      softmax.queries[run] = either(softmax.holds(run), {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)}, {0, 0, 0, 0});
    }
  }

  DEV void scan() {
    int query = QUERIES + (own_head() * S::TURNED + softmax.column(RUNS)) * 2;
    softmax.queries[RUNS] = softmax.holds(RUNS) ? *shared<uint4>(query) : uint4{0, 0, 0, 0};
    bool paired = Unit::paired(c);
#pragma unroll 1
    for (u32 nth = 0; nth < unit.tiles; nth++) {
      int keys = c.take_frame(S::FRAME_SITE) + nth % S::FRAME_TILES * 2 * Unit::RUN_BYTES, first = unit.tile(nth) * TILE_TOKENS;
      uint4 pieces[2][RUNS + 1];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        // A place outside the view may hold anything, so the last token in view is read instead, and not counted.
        int token = least(first + half * 8 + c.lane / 4, unit.position);
        bool fresh = token >= unit.cached;
        int key = fresh ? new_key(token - unit.cached) : keys + ((token - first) * ROW_BYTES << paired);
        int value = key + (fresh || paired ? ROW_BYTES : Unit::RUN_BYTES);
        softmax.fetch(pieces[half], [&](bool is_value, int byte) { return *shared<uint4>((is_value ? value : key) + byte); });
      }
      softmax.add(pieces[0], pieces[1], unit.position + 1 - first, S::RECORDS);
      if ((nth + 1) % S::FRAME_TILES == 0 || nth + 1 == unit.tiles) c.ring.release();
    }
  }

  // A split with no tokens publishes a weight of 0.
  DEV void publish() {
    auto output = S::output(c);
    float total = softmax.total_weight();
    if (c.lane / 4 >= unit.heads()) return;
    int record = ((unit.first_head() + c.lane / 4) * S::SPLITS + unit.split) * (S::RANK + 4);
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++) {
      auto sum = [&](int nth) { return softmax.sum(i / 2, i % 2 * 4 + nth); };
      if (softmax.holds(i / 2)) output.publish(unit.first_row, record + softmax.column(i / 2) + i % 2 * 4, sum(0), sum(1), sum(2), sum(3));
    }
    if (c.warp == 0 && c.lane % 4 == 0) output.publish(unit.first_row, record + S::RANK, softmax.top, total, softmax.top, total);
  }

 private:
  static DEV int new_key(int depth) { return S::NEW_HEADS + depth * 2 * ROW_BYTES; }  // its value follows it
  DEV bool is_last() const { return unit.split == S::SPLITS - 1; }
  DEV int own_head() const { return least(c.lane / 4, unit.heads() - 1); }

  // The row of the step that lies so many positions past the cached tokens.
  DEV int row_at(int depth) const {
    if constexpr (TAKES_TREES<K>) return shared<unsigned char>(S::PATHS)[depth];
    else return unit.first_row;
  }

  DEV void note_path() const {
    RowMask<K> path = c.ancestors(unit.first_row) | RowMask<K>(1) << unit.first_row;
    if (c.tid < K::BATCH && path >> c.tid & 1) shared<unsigned char>(S::PATHS)[row_count(path & rows_before<K>(c.tid))] = c.tid;
    c.sync();
  }

  DEV void receive_query(int head) {
    HeadVector<S::TURNED> query{c.lane};
    S::query(c, query, unit.first_row, unit.first_head() + head, unit.position);
    query.for_each([&](int column, float x) { shared<u16>(QUERIES)[head * S::TURNED + column] = narrow<Type>(x); });
  }

  // Puts a head into a new token from column `start` on, and into its entries in the cache too.
  template <int D> static DEV void stage(const HeadVector<D>& head, int start, int depth, bool keeps, const u64 (&entries)[2]) {
    head.for_each([&](int column, float x) {
      int byte = (start + column) * 2;
      u16 bits = *shared<u16>(new_key(depth) + byte) = narrow<Type>(x);
      if (keeps) store((byte < ROW_BYTES ? entries[0] : entries[1] - ROW_BYTES) + byte, bits);
    });
  }

  // In the last split, one set of heads adds the row's own token to the cache.
  DEV void receive_token(int depth, bool turned) {
    int position = unit.cached + depth, row = row_at(depth);
    bool writes = is_last() && position == unit.position;
    if (!writes && (u32)position / TILE_TOKENS % S::SPLITS != unit.split) return;
    bool keeps = writes && unit.head_set == 0 && c.length(row);
    auto entry = [&](bool is_value) { return keeps ? unit.address(c, row, is_value, c.slot(row, position)) : 0; };
    u64 entries[2] = {entry(false), entry(true)};
    if (turned) {
      HeadVector<S::TURNED> key{c.lane};
      S::key(c, key, row, 0, greatest(c.length(row) - 1, 0)), stage(key, S::RANK, depth, keeps, entries);
    } else {
      HeadVector<S::RANK> latent{c.lane};
      S::value(c, latent, row, 0, greatest(c.length(row) - 1, 0)), stage(latent, 0, depth, keeps, entries);
    }
  }
};

template <class S, class K> DEV void attend_latents(Consumer<K>& c, Span units) { attend_units<LatentAttention<S, K>>(c, units); }
