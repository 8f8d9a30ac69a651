// The ring of shared-memory pages between the loader warps and the consumer warps.
//
// Each page has a `full` and an `empty` barrier. Both ends walk the pages in the same order, so a page needs
// no header. The loaders wait for nothing but a free page, which keeps the memory stream going through hand-overs.
#pragma once
#include "prefetcher.cuh"

template <class K> struct RingPosition {
  int slot = 0;
  u32 parity = 0;

  DEV int page() const { return K::RING + slot * K::PAGE_BYTES; }
  DEV int full() const { return K::BARRIERS + slot * 16; }
  DEV int empty() const { return full() + 8; }

  DEV void advance() {
    if (++slot == K::PAGES) slot = 0, parity ^= 1;
  }
};

template <class K> DEV void init_ring() {
  RingPosition<K> at{thread_index()};
  if (at.slot == 0) Progress<K>::pages_issued() = 0, Progress<K>::steps_entered() = 0;
  if (at.slot >= K::PAGES) return;
  barrier_init(at.full(), K::LOADER_WARPS * (K::BULK ? 1 : LANES));
  barrier_init(at.empty(), K::CONSUMER_WARPS);
}

// All loader warps work on every page, each on its share of the pieces: issuing copies is slow.
template <class K> struct RingWriter {
  Watchdog<2> dog;
  int warp = thread_index() / LANES - K::CONSUMER_WARPS;
  u64 policy = K::BULK ? evict_first_policy() : 0;
  Prefetcher<K> prefetcher;
  int pages = 0;
  RingPosition<K> at;
  // IN_FLIGHT pages back. Before the first lap ends it names the phase "before the first", which counts as passed.
  RingPosition<K> oldest{K::PAGES - K::IN_FLIGHT, 1};

  DEV bool prefetches() const { return K::PREFETCH_PAGES > 0 && warp == K::LOADER_WARPS; }

  // Fills the next page. Lanes below PIECES hold the pieces, of at most BYTES each; every warp holds the same ones.
  template <int PIECES, int BYTES> DEV void fill(int site, Piece piece) {
    if (prefetches()) return prefetcher.template offer<PIECES>(dog, site, ++pages, piece, policy);
    if (!claim(site)) return;
    if constexpr (K::BULK) {
      int bytes = expect(piece);
      if (bytes) bulk_copy(at.page() + piece.offset, piece.from, bytes, at.full(), policy);
    } else {
#pragma unroll
      for (int i = 0; i < ceil_div(PIECES, K::LOADER_WARPS); i++) {
        Piece p = piece.held_by(i * K::LOADER_WARPS + warp);
#pragma unroll
        for (int j = 0; j < ceil_div(BYTES, LANES * 16); j++)
          if (int byte = (j * LANES + lane_index()) * 16; byte < p.bytes) async_copy(at.page() + p.offset + byte, p.from + byte);
      }
    }
    commit();
  }

  // The same for pieces that are rows of ROW_BYTES, or twice that if `paired`, `stride` bytes apart in global memory.
  template <int PIECES, int ROW_BYTES> DEV void fill_strided(int site, Piece piece, bool paired, u64 stride) {
    if (prefetches()) return (void)++pages;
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
        if constexpr (K::BULK) bulk_copy(at.page() + p.offset + byte, from, row_bytes, at.full(), policy);
        else async_copy(at.page() + p.offset + byte, from);
      }
    }
    commit();
  }

 private:
  // Loads in flight delay every SM's hand-overs, so the queue is kept shallower than the ring.
  DEV bool claim(int site) {
    dog.wait(site, [&] { return barrier_passed<K::BULK>(at.empty(), at.parity ^ 1); });
    if constexpr (K::BULK) fence_before_bulk_copies();
    if constexpr (K::IN_FLIGHT < K::PAGES)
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
    if (K::PREFETCH_PAGES > 0 && warp == 0) Progress<K>::pages_issued() = ++pages;
  }
};

// Every consumer warp takes and releases every page.
template <class K> struct RingReader {
  RingPosition<K> at;

  // The page's offset in shared memory, once it is full.
  DEV int take(Watchdog<1>& dog, int site) {
    dog.expect(site, [&] { return barrier_passed<K::BULK>(at.full(), at.parity); });
    return at.page();
  }

  DEV void release() {
    sync_warp();
    if (lane_index() == 0) barrier_arrive(at.empty());
    at.advance();
  }
};
