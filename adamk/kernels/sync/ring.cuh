// The ring of shared-memory frames between the loader warps and the consumer warps.
//
// Each frame has a `full` and an `empty` barrier. Both ends walk the frames in the same order, so a frame needs
// no header. The loaders wait for nothing but a free frame, which keeps the memory stream going through hand-overs.
#pragma once
#include "sync/prefetcher.cuh"

template <class K> struct RingPosition {
  int index = 0;
  u32 parity = 0;

  DEV int frame() const { return K::RING + index * K::FRAME_BYTES; }
  DEV int full() const { return K::BARRIERS + index * 16; }
  DEV int empty() const { return full() + 8; }

  DEV void advance() {
    if (++index == K::FRAMES) index = 0, parity ^= 1;
  }
};

constexpr int MOST_INPUT_BUFFERS = 8;  // that a consumer warp fills by bulk copies of its own

template <class K> DEV void init_ring() {
  RingPosition<K> at{thread_index()};
  if constexpr (requires { K::INPUT_BARRIERS; })
    if (at.index < K::CONSUMER_WARPS * MOST_INPUT_BUFFERS) barrier_init(K::INPUT_BARRIERS + at.index * 8, 1);
  if (at.index == 0) Progress<K>::frames_issued() = 0, Progress<K>::phases_entered() = 0;
  if (at.index >= K::FRAMES) return;
  barrier_init(at.full(), K::LOADER_WARPS * (K::BULK ? 1 : LANES));
  barrier_init(at.empty(), K::CONSUMER_WARPS);
}

// All loader warps work on every frame, each on its share of the pieces: issuing copies is slow.
template <class K> struct RingWriter {
  Watchdog<2> dog;
  int warp = thread_index() / LANES - K::CONSUMER_WARPS;
  u64 policy = K::BULK ? evict_first_policy() : 0;
  Prefetcher<K> prefetcher;
  int frames = 0;
  RingPosition<K> at;
  // IN_FLIGHT frames back. Before the first lap ends it names the lap "before the first", which counts as passed.
  RingPosition<K> oldest{K::FRAMES - K::IN_FLIGHT, 1};

  DEV bool prefetches() const { return K::PREFETCH_FRAMES > 0 && warp == K::LOADER_WARPS; }

  // Fills the next frame. Lanes below PIECES hold the pieces, of at most BYTES each; every warp holds the same ones.
  template <int PIECES, int BYTES> DEV void fill(int site, Piece piece) {
    static_assert(PIECES <= LANES, "a lane holds each piece");
    if (prefetches()) return prefetcher.template offer<PIECES>(dog, site, ++frames, piece, policy);
    if (!claim(site)) return;
    if constexpr (K::BULK) {
      int bytes = expect(piece);
      if (bytes) bulk_copy(at.frame() + piece.offset, piece.from, bytes, at.full(), policy);
    } else {
#pragma unroll
      for (int i = 0; i < ceil_div(PIECES, K::LOADER_WARPS); i++) {
        Piece p = piece.held_by(i * K::LOADER_WARPS + warp);
#pragma unroll
        for (int j = 0; j < ceil_div(BYTES, LANES * 16); j++)
          if (int byte = (j * LANES + lane_index()) * 16; byte < p.bytes) async_copy(at.frame() + p.offset + byte, p.from + byte);
      }
    }
    commit();
  }

  // The same for pieces that are rows of ROW_BYTES, or twice that if `paired`, `stride` bytes apart in global memory.
  template <int PIECES, int ROW_BYTES> DEV void fill_strided(int site, Piece piece, bool paired, u64 stride) {
    if (prefetches()) return (void)++frames;
    if (!claim(site)) return;
    if constexpr (K::BULK) expect(piece);
#pragma unroll 1
    for (int i = warp; i < PIECES; i += K::LOADER_WARPS) {
      Piece p = piece.held_by(i);
      int row_bytes = ROW_BYTES << paired, step = K::BULK ? row_bytes : 16;
#pragma unroll 1
      for (int byte = lane_index() * step; byte < p.bytes; byte += LANES * step) {
        int row = (u32)byte / ROW_BYTES >> paired;
        u64 from = p.from + row * stride + (byte - row * row_bytes);
        if constexpr (K::BULK) bulk_copy(at.frame() + p.offset + byte, from, row_bytes, at.full(), policy);
        else async_copy(at.frame() + p.offset + byte, from);
      }
    }
    commit();
  }

  // The same for rows of a tile that lie as a warpgroup's product takes them. Bulk copies cannot swizzle.
  // Unless RAGGED, a piece has ROW_BYTES or none.
  template <int ROWS, int ROW_BYTES, bool RAGGED> DEV void fill_swizzled(int site, Piece piece) {
    // Eight lanes copy a line of 128 bytes, so a warp takes four rows at a turn.
    constexpr int LINE_BYTES = 128, RUNS = LINE_BYTES / 16, TURN_ROWS = LANES / RUNS, TURNS = ceil_div(ROWS, TURN_ROWS * K::LOADER_WARPS);
    if (prefetches()) return prefetcher.template offer<ROWS>(dog, site, ++frames, piece, policy);
    u32 lane = lane_index();
    auto row = [&](int turn) { return (turn * K::LOADER_WARPS + warp) * TURN_ROWS + lane / RUNS; };
    Piece mine[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) mine[turn] = piece.held_by(row(turn));
    if (!claim<false>(site)) return;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      int to = at.frame() + row(turn) * LINE_BYTES + (lane ^ row(turn)) % RUNS * 16;
      u64 from = mine[turn].from + lane % RUNS * 16;
      if (row(turn) >= ROWS || mine[turn].bytes == 0) continue;
#pragma unroll
      for (int byte = 0; byte < ROW_BYTES; byte += LINE_BYTES)
        if (!RAGGED || byte < mine[turn].bytes) async_copy(to + byte * ROWS, from + byte, policy);
    }
    barrier_await_copies(at.full());
    sync_warp();
    if (lane == 0) barrier_arrive_expecting(at.full(), 0);
    commit();
  }

 private:
  // Loads in flight delay every SM's hand-overs, so the queue is kept shallower than the ring.
  template <bool FOR_BULK_COPIES = K::BULK> DEV bool claim(int site) {
    dog.wait(site, [&] { return barrier_passed<K::BULK>(at.empty(), at.parity ^ 1); });
    if constexpr (FOR_BULK_COPIES) fence_before_async_access();
    if constexpr (K::IN_FLIGHT < K::FRAMES)
      dog.wait(site, [&] { return barrier_passed<K::BULK>(oldest.full(), oldest.parity); });
    return !any_lane(dog.gave_up);
  }

  // Announces this warp's bytes, and returns this lane's.
  DEV int expect(Piece piece) {
    int bytes = lane_index() % K::LOADER_WARPS == warp ? piece.bytes : 0;
    u32 total = lane_total(bytes);
    if (lane_index() == 0) barrier_arrive_expecting(at.full(), total);
    sync_warp();
    return bytes;
  }

  DEV void commit() {
    if constexpr (!K::BULK) barrier_arrive_after_copies(at.full());
    at.advance(), oldest.advance();
    if (K::PREFETCH_FRAMES > 0 && warp == 0) Progress<K>::frames_issued() = ++frames;
  }
};

// Every consumer warp takes and releases every frame.
template <class K> struct RingReader {
  RingPosition<K> at;

  // The frame's offset in shared memory, once it is full.
  DEV int take(Watchdog<1>& dog, int site) {
    dog.expect(site, [&] { return barrier_passed<K::BULK>(at.full(), at.parity); });
    return at.frame();
  }

  // How many of the next MOST frames can be taken without a wait.
  template <int MOST> DEV int full_frames() const {
    RingPosition<K> next = at;
    int count = 0;
#pragma unroll
    for (int i = 0; i < least(MOST, K::FRAMES); i++, next.advance()) count += barrier_passed<false>(next.full(), next.parity) & (count == i);
    return count;
  }

  DEV void release() {
    sync_warp();
    if (lane_index() == 0) barrier_arrive(at.empty());
    at.advance();
  }
};
