// Bounded waits. The first thread to run out of time records which wait it was. Every other wait then
// sees the record and gives up too, so the kernel runs to its end and the context stays usable.
#pragma once
#include "core/basics.cuh"

// The word's layout is part of the artifact format: artifact/kernel.py.
DEV void report_fault(const Args& args, int site, int layer) {
  atomic_set_if_zero(args.scratch + FAULT_OFFSET, site << FAULT_SITE_SHIFT | layer << FAULT_LAYER_SHIFT | sm_index());
}

DEV u32 has_fault(const Args& args) { return load_relaxed(args.scratch + FAULT_OFFSET); }

// A loader stalls whenever its consumers do. With more PATIENCE it leaves the report to them.
template <int PATIENCE> struct Watchdog {
  const Args& args;
  int layer = 0;
  u32 gave_up = 0;

  // For a wait that is usually over before it begins: the loop then lies outside the straight run of code.
  template <class Ready> DEV void expect(int site, Ready ready) {
    if (__builtin_expect(!ready(), false)) wait(site, ready);
  }

  // Calls `ready` until it returns true. The clock and the fault word are read only by waits that are long already.
  template <class Ready> DEV void wait(int site, Ready ready) {
    constexpr u32 TURNS = 1024;
    u32 start = 0;
#pragma unroll 1
    for (u32 turn = 1; !ready() && !gave_up; turn++) {
      if (__builtin_expect(turn % TURNS != 0, true)) continue;
      u32 now = microseconds();
      if (turn == TURNS) start = now;
      if ((now - start) / PATIENCE >= (u32)args.timeout_us) report_fault(args, site, layer);
      gave_up = has_fault(args);
    }
  }
};
