// Matrices that share an input, with the norm before them and the elementwise ops after them.
//
// An SM owns a span of outputs and works through it in blocks. An output may need several weight rows (S::PARTS:
// gate and up), so a block of n outputs has PARTS * n rows, part after part. Those are cut into tiles, one to a frame.
// The input is cut into chunks that fit in shared memory, or in registers. Both roles walk the same nest:
//
//   for each block, for each chunk, for each TILE_ROWS rows, for each TILE_COLUMNS columns: one frame
//
// S::Tiles knows the weights' format: how their rows lie in memory, and how a frame of them is multiplied. S::BATCH is the
// rows that share the frames. Where the input's columns belong to several experts, each has S::MATRIX_COLUMNS of them, a
// whole number of tiles. Where they are the step's experts, S::COLUMNS are one expert's, and each has its chunks in turn.
#pragma once
#include "sync/handover.cuh"
#include "product/norm.cuh"
#include "product/tile_product.cuh"

// A phase may run its projection in several rounds. An empty one takes no frames, and its sums are 0.
struct Round {
  bool first = true, last = true, empty = false;
};

template <class S, class K> DEV void load_weights(Loader<K>& loader, Span outputs, Round round = {}) {
  using Tiles = typename S::Tiles;
  constexpr int PIECE_ROWS = Tiles::PIECE_ROWS, PIECE_BYTES = Tiles::bytes(S::TILE_COLUMNS);
  // Without bulk copies a warp copies a piece, so a slab is cut to give every loader warp its share.
  constexpr int CUTS = K::BULK || PIECE_ROWS == 1 ? 1 : K::LOADER_WARPS;
  constexpr int CUT_BYTES = CUTS == 1 ? PIECE_BYTES : ceil_div(PIECE_BYTES, CUTS * 128) * 128;
  constexpr bool WHOLE_ROWS = S::TILE_COLUMNS == S::MATRIX_COLUMNS;
  static_assert(S::TILE_ROWS / PIECE_ROWS * PIECE_BYTES <= K::FRAME_BYTES, "a frame holds a tile");
  static_assert(S::CHUNK_COLUMNS >= S::COLUMNS || S::CHUNK_COLUMNS % S::TILE_COLUMNS == 0, "a tile lies within one chunk");
  int piece = lane_index() / CUTS, cut = lane_index() % CUTS * CUT_BYTES;
  if (round.first) {
    if constexpr (S::NORMED) loader.warm(S::gain(loader), S::COLUMNS * 2);
    loader.enter(outputs, S::LOAD_SITE);
  }
  if (round.empty) return;
#pragma unroll 1
  for (int first = outputs.begin; first < outputs.end; first += S::BLOCK_OUTPUTS) {
    int count = least(S::BLOCK_OUTPUTS, outputs.end - first), rows = S::PARTS * count;
#pragma unroll 1
    for (int chunk = 0; chunk < S::COLUMNS; chunk += S::CHUNK_COLUMNS) {
#pragma unroll 1
      for (int top = 0; top < rows; top += S::TILE_ROWS) {
        int pieces = ceil_div(least(S::TILE_ROWS, rows - top), PIECE_ROWS), row = top + least(piece, pieces - 1) * PIECE_ROWS, part = 0;
#pragma unroll
        for (int later = 1; later < S::PARTS; later++) part += row >= later * count;
        u64 from = S::template weight_row<Tiles>(loader, part, first + row - part * count) + cut;
        // Whole rows of one matrix are one run of bytes, and one bulk copy.
        bool one_run = false;
        if constexpr (K::BULK && WHOLE_ROWS && !IN_WARPGROUPS<S>) {
          u64 top_row = from_lane(from, 0);
          one_run = !any_lane(piece < pieces && from != top_row + piece * PIECE_BYTES);
        }
#pragma unroll 1
        for (int left = chunk; left < least(chunk + S::CHUNK_COLUMNS, S::COLUMNS); left += S::TILE_COLUMNS) {
          int bytes = piece < pieces ? Tiles::bytes(least(S::TILE_COLUMNS, S::COLUMNS - left)) : 0;
          if constexpr (CUTS > 1) bytes = least(greatest(bytes - cut, 0), CUT_BYTES);
          if (one_run) bytes = piece ? 0 : pieces * PIECE_BYTES;
          Piece mine = {from + Tiles::bytes(left), piece * PIECE_BYTES + cut, bytes};
          if constexpr (S::MATRIX_COLUMNS < S::COLUMNS)
            mine.from = from + S::template matrix_offset<Tiles>(loader, (u32)left / S::MATRIX_COLUMNS) + Tiles::bytes((u32)left % S::MATRIX_COLUMNS);
          if constexpr (IN_WARPGROUPS<S>) loader.ring.template fill_swizzled<S::TILE_ROWS, PIECE_BYTES, S::COLUMNS % S::TILE_COLUMNS != 0>(S::LOAD_SITE, mine);
          else loader.ring.template fill<S::TILE_ROWS / PIECE_ROWS * CUTS, CUT_BYTES>(S::LOAD_SITE, mine);
        }
      }
    }
  }
}

// What an output's epilogue reads besides its sums. It is fetched before the product, which hides the latency.
template <int BIASES, int INPUTS> struct Operands {
  u16 biases[BIASES];
  u32 inputs[greatest(INPUTS, 1)];
};

template <class S, class K> struct Projection {
  using Gather = typename S::template Gather<S>;
  using Chunk = typename Gather::Chunk;
  using Grid = WarpGrid<S, K>;
  using Sums = typename S::Tiles::template Sums<typename Grid::Stage, typename Grid::Schedule>;
  static constexpr int WARPS = K::CONSUMER_WARPS, COLUMN_WARPS = Grid::COLUMN_WARPS, QUADS = Sums::QUADS, GROUPS = Sums::GROUPS;
  static constexpr int STRIPS = ceil_div(S::PARTS * S::BLOCK_OUTPUTS, S::TILE_ROWS);
  // Between chunks the sums wait in registers, which takes an unrolled loop. Beside a direct gather they wait in shared memory.
  static constexpr bool OVER_EXPERTS = requires(Chunk chunk) { chunk.matrices(); };
  static constexpr bool CHUNKED = S::CHUNK_COLUMNS < S::COLUMNS || OVER_EXPERTS, DIRECT = HELD<decltype(Chunk().from(0))>;
  static constexpr bool BULK_INPUT = DIRECT && S::CHUNK_BUFFERS > 1, HOLDS_SUMS = CHUNKED && (!DIRECT || BULK_INPUT);
  // Where no chunk has a scale of its own, a product can go on from the held sums, and needs no registers besides.
  static constexpr bool RESUMES = HOLDS_SUMS && BULK_INPUT && !Norm<S, K>::RESCALED && requires(Sums sums) { sums.resume(0, 0, 0.f); };
  // Whether a chunk's frames are all in the tensor cores' hands at once. The loaders must have others to fill meanwhile.
  static constexpr bool OVERLAPS = IN_WARPGROUPS<S> && RESUMES && S::TILE_COLUMNS == S::CHUNK_COLUMNS && 1 < STRIPS && 2 * STRIPS <= K::FRAMES;
  // A warp gathers the columns that it multiplies, unless tiles start where another warp than the first has a unit.
  static constexpr bool WARPS_SHARE_INPUTS = S::TILE_COLUMNS < S::COLUMNS && S::TILE_COLUMNS % (COLUMN_WARPS * UNIT_COLUMNS) != 0;
  // In the epilogue a warp takes 32 outputs of one batch row at a time.
  static constexpr int ROW_WARPS = ceil_div(S::BLOCK_OUTPUTS, LANES), TURNS = ceil_div(ROW_WARPS * S::BATCH, WARPS);
  static constexpr bool SPLIT = requires { S::COLUMN_SPLITS; }, SENDS = requires { S::SENDS; };
  static_assert(STRIPS * S::TILE_ROWS <= S::PARTIAL_STRIDE, "the warps' partial sums lie apart");
  static_assert(Grid::SPLITS == 1 || (S::CHUNK_BUFFERS > 0 && !DIRECT) || BULK_INPUT, "only counted chunks that are copied go by splits");
  static_assert(HOLDS_SUMS || !S::PARTIALS_REUSE_ACTIVATIONS, "partial sums may replace only activations that are dead");

  Consumer<K>& c;
  struct Held {
    float sums[HOLDS_SUMS ? STRIPS : 1][GROUPS * QUADS] = {};
  };

  DEV void run(Span outputs, Round round = {}) {
    if (round.first && !c.enter(outputs)) return;
    Chunk activations;
#pragma unroll 1
    for (int first = outputs.begin; first < outputs.end; first += S::BLOCK_OUTPUTS) {
      int count = least(S::BLOCK_OUTPUTS, outputs.end - first);
      typename S::Fetched operands[TURNS] = {};
      Held held;
      if constexpr (!SPLIT) for_my_outputs(count, [&](int turn, int row, int index, bool) { S::fetch(c, row, first + index, operands[turn]); });
      if (first == outputs.begin && round.first) Gather::begin(c);
#pragma unroll 1
      for (int walked = 0; walked < columns_to_walk(activations); walked += S::CHUNK_COLUMNS) {
        int chunk = OVER_EXPERTS ? (u32)walked % WHOLE_CHUNKS : walked;
        if constexpr (CHUNKED) c.renumber(chunk);
        if constexpr (WARPS_SHARE_INPUTS && CHUNKED) c.sync();
        if (CHUNKED || first == outputs.begin) Gather::run(c, chunk, activations);
        if constexpr (WARPS_SHARE_INPUTS) c.sync();
        if (walked == 0 && first == outputs.begin && round.first) c.has_input();
        if constexpr (OVERLAPS) multiply_together(held, activations, chunk, S::PARTS * count);
        else if (!round.empty) multiply(held, activations, chunk, S::PARTS * count);
      }
      if constexpr (CHUNKED || LEAN) c.renumber(first);
      if constexpr (HOLDS_SUMS) spill(held);
      c.sync();
      if (first + count == outputs.end && round.last) c.mark();
      if constexpr (SPLIT) end_split(first, count, operands);
      else end_block(first, count, operands, round.empty);
      c.sync();
    }
  }

 private:
  static constexpr int WHOLE_CHUNKS = ceil_div(S::COLUMNS, S::CHUNK_COLUMNS) * S::CHUNK_COLUMNS;

  static DEV int columns_to_walk(const Chunk& activations) {
    if constexpr (OVER_EXPERTS) return activations.matrices() * WHOLE_CHUNKS;
    else return S::COLUMNS;
  }

  static DEV float* partials(int warp, int row) { return shared<float>(S::PARTIALS) + (warp * S::BATCH + row) * S::PARTIAL_STRIDE; }

  // All of an all-reduce's terms leave before the wait for the first. With splits, each turn's sum is among `totals`.
  template <bool SENDING = SENDS>
  DEV void end_block(const int& first, const int& count, const typename S::Fetched (&operands)[TURNS], bool empty, const float* totals = nullptr) {
    for_my_outputs(count, [&](int turn, int row, int index, bool mine) {
      float sums[S::PARTS];
      if constexpr (SPLIT) {
        sums[0] = totals[turn];
      } else {
        float scale = Norm<S, K>::output_scale(row);
#pragma unroll
        for (int part = 0; part < S::PARTS; part++)
          sums[part] = empty ? 0.f : scale * sum_of<COLUMN_WARPS>([&](int warp) { return partials(warp, row)[part * count + index]; });
      }
      if constexpr (SENDING) S::send(c, row, first + index, mine, sums, operands[turn]);
      else S::finish(c, row, first + index, mine, sums, operands[turn]);
    });
    if constexpr (SENDING) end_block<false>(first, count, operands, empty, totals);
  }

  // The last split fetches its operands and adds up its own sums while the others' are on their way.
  DEV void end_split(const int& first, const int& count, typename S::Fetched (&operands)[TURNS]) {
    constexpr int OTHERS = S::COLUMN_SPLITS - 1;
    auto sums = S::split_sums(c);
    float totals[TURNS] = {};
    if (c.turn == OTHERS) for_my_outputs(count, [&](int turn, int row, int index, bool) { S::fetch(c, row, first + index, operands[turn]); });
    for_my_outputs(count, [&](int turn, int row, int index, bool mine) {
      totals[turn] = sum_of<COLUMN_WARPS>([&](int warp) { return partials(warp, row)[index]; });
      if (mine && c.turn < OTHERS) sums.publish(row, c.turn * S::OUTPUTS + first + index, totals[turn]);
    });
    if (c.turn < OTHERS) return;
    u32 words[TURNS * OTHERS];
    c.pause();
    sums.await(c, words, [&](int i) {
      u32 place = i / OTHERS * WARPS + c.warp;
      return sums.address(least(place / ROW_WARPS, S::BATCH - 1), i % OTHERS * S::OUTPUTS + first + least(place % ROW_WARPS * LANES + c.lane, count - 1));
    });
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) totals[turn] += sum_of<OTHERS>([&](int other) { return untagged(words[turn * OTHERS + other]); });
    end_block(first, count, operands, false, totals);
  }

  // Whole warps take part. Their spare lanes repeat the last output, as one that is not theirs.
  template <class Visit> DEV void for_my_outputs(int count, Visit visit) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      int row = (u32)(turn * WARPS + c.warp) / ROW_WARPS, first = (u32)(turn * WARPS + c.warp) % ROW_WARPS * LANES;
      if (row < S::BATCH && first < count) visit(turn, row, least(first + c.lane, count - 1), first + c.lane < count);
    }
  }

  // Of this lane's sums.
  static DEV constexpr int row_step(int quad) { return IN_WARPGROUPS<S> ? quad / 2 * OCTET_ROWS : quad * QUAD_ROWS; }
  DEV int row(int quad) const { return Grid::first_row(c.warp) + row_step(quad) + (IN_WARPGROUPS<S> ? c.lane / 4 : c.lane % 4); }

  DEV float& partial(int strip, int i) const {
    int group = i / QUADS, quad = i % QUADS;
    int weight_row = IN_WARPGROUPS<S> ? c.lane % 4 * 2 : c.lane / 4;
    float* mine = partials(0, 0) + opaque((Grid::column_warp(c.warp) * S::BATCH + row(0)) * S::PARTIAL_STRIDE + weight_row);
    return (mine + strip * S::TILE_ROWS)[row_step(quad) * S::PARTIAL_STRIDE + group * GROUP_ROWS + IN_WARPGROUPS<S> * quad % 2];
  }

  // All reads come before the first store. Otherwise each would wait for the store before it.
  DEV void store_partials(int strip, float (&sums)[GROUPS * QUADS], bool adds) {
#pragma unroll
    for (int i = 0; i < GROUPS * QUADS; i++)
      if (adds && row(i % QUADS) < S::BATCH) sums[i] += partial(strip, i);
#pragma unroll
    for (int i = 0; i < GROUPS * QUADS; i++)
      if (row(i % QUADS) < S::BATCH) partial(strip, i) = sums[i];
  }

  // The chunk's `nth` frame.
  DEV int take_frame(const Chunk& activations, int nth) {
    if constexpr (IN_WARPGROUPS<S>) {
      if (nth >= activations.fenced_frames) c.take_frame(S::FRAME_SITE), fence_before_async_access();
      return c.ring.at.frame();
    } else {
      return c.take_frame(S::FRAME_SITE);
    }
  }

  DEV void multiply(Held& held, const Chunk& activations, int chunk, int rows) {
    float scales[QUADS];
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) scales[quad] = Norm<S, K>::chunk_scale(Grid::column_warp(c.warp), least(row(quad), S::BATCH - 1));
    int columns = S::COLUMNS % S::CHUNK_COLUMNS ? least(S::CHUNK_COLUMNS, S::COLUMNS - chunk) : S::CHUNK_COLUMNS, taken = 0;
#pragma unroll(HOLDS_SUMS ? STRIPS : 1)
    for (int strip = 0; strip < (HOLDS_SUMS ? STRIPS : ceil_div(rows, S::TILE_ROWS)); strip++) {
      Sums sums;
      if constexpr (requires { sums.rows; }) sums.rows = rows - strip * S::TILE_ROWS;
      if constexpr (RESUMES) {
#pragma unroll
        for (int i = 0; i < GROUPS * QUADS; i++) sums.resume(i / QUADS, i % QUADS, held.sums[strip][i]);
      }
      if (!HOLDS_SUMS || strip * S::TILE_ROWS < rows) {
        auto add_tile = [&](int left) {
          sums.add(take_frame(activations, taken++), activations.from(left), least(S::TILE_COLUMNS, columns - left), Grid::column_warp(c.warp), c.lane);
          c.ring.release();
        };
        if constexpr (DIRECT) {
#pragma unroll
          for (int left = 0; left < S::CHUNK_COLUMNS; left += S::TILE_COLUMNS)
            if (left < columns) add_tile(left);
        } else {
#pragma unroll 1
          for (int left = 0; left < columns; left += S::TILE_COLUMNS) add_tile(left);
        }
      }
      float (&kept)[GROUPS * QUADS] = held.sums[HOLDS_SUMS ? strip : 0];
#pragma unroll
      for (int i = 0; i < GROUPS * QUADS; i++) {
        int quad = i % QUADS;
        float sum = sums.sum(i / QUADS, quad) * scales[quad];
        if constexpr (OVER_EXPERTS) sum = activations.has_row(quad * QUAD_ROWS + c.lane % 4) ? sum : 0.f;
        kept[i] = HOLDS_SUMS && !RESUMES ? kept[i] + sum : sum;
      }
      if constexpr (!HOLDS_SUMS) store_partials(strip, kept, CHUNKED && chunk > 0);
    }
  }

  // A warpgroup's product takes long to start and to end, so only the chunk's last is waited for.
  DEV void multiply_together(Held& held, const Chunk& activations, int chunk, int rows) {
    RingPosition<K> first = c.ring.at;
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
      if (strip * S::TILE_ROWS >= rows) break;
      Sums::start(held.sums[strip], take_frame(activations, strip), activations.from(0), least(S::TILE_COLUMNS, S::COLUMNS - chunk), Grid::column_warp(c.warp));
      c.ring.at.advance();
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) end_warpgroup_products(held.sums[strip]);
    c.ring.at = first;
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
      if (strip * S::TILE_ROWS < rows) c.ring.release();
  }

  DEV void spill(Held& held) {
    if (S::PARTIALS_REUSE_ACTIVATIONS) c.sync();
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) store_partials(strip, held.sums[strip], false);
  }
};

template <class S, class K> DEV void project(Consumer<K>& c, Span outputs) {
  Projection<S, K> projection{c};
  projection.run(outputs);
}
