// A warp that keeps the memory stream going while the ring is full, by bringing the next frames into L2.
//
// It walks the loaders' program. A prefetch reports no completion, so the clock paces it, a little under the card's
// rate. While the ring moves, the loaders outrun that pace and the prefetcher only follows them.
#pragma once
#include "sync/watchdog.cuh"

// What one lane wants copied into a frame. All three are multiples of 16; a lane with nothing has no bytes.
struct Piece {
  u64 from;
  int offset, bytes;

  DEV Piece held_by(int lane) const { return {from_lane(from, lane), from_lane(offset, lane), from_lane(bytes, lane)}; }
};

// Counters by which the roles see how far the others have come. They steer timing only, so nothing orders them.
template <class K> struct Progress {
  static DEV volatile int& frames_issued() { return shared<volatile int>(K::PROGRESS)[0]; }
  static DEV volatile int& phases_entered() { return shared<volatile int>(K::PROGRESS)[1]; }
};

template <class K> struct Prefetcher {
  static constexpr int CATCH_UP_NS = 200, NAP_NS = 40;
  static_assert((u64)K::FRAME_BYTES * K::PREFETCH_NS_PER_16_KIB < 1ull << 32, "a frame's time has 32 bits");
  u32 due = nanoseconds();

  // `frame` counts from 1.
  template <int PIECES> DEV void offer(Watchdog<2>& dog, int site, int frame, Piece piece, u64 policy) {
    u32 bytes = lane_total(piece.bytes), now;
    int lead;
    dog.wait(site, [&] {
      lead = frame - Progress<K>::frames_issued(), now = nanoseconds();
      if (lead <= 0 || (lead <= K::PREFETCH_FRAMES && (int)(now - due) >= 0)) return true;
      return sleep_ns(NAP_NS), false;
    });
    lead = from_lane(lead, 0), now = from_lane(now, 0);
    due = (lead <= 0 ? now : (int)(now - due) > CATCH_UP_NS ? now - CATCH_UP_NS : due) + bytes * K::PREFETCH_NS_PER_16_KIB / 16384;
    if (lead <= 0) return;
    if constexpr (K::BULK) {
      if (piece.bytes) bulk_prefetch(piece.from, piece.bytes, policy);
    } else {
#pragma unroll 1
      for (int i = 0; i < PIECES; i++) {
        Piece p = piece.held_by(i);
#pragma unroll 1
        for (int byte = lane_index() * 64; byte < p.bytes; byte += LANES * 64) prefetch(p.from + byte);
      }
    }
  }
};
