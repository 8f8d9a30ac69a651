// Tells the host of a plugin's step, in one warp. The PyTorch version, which takes four kernels, is in runtime/plugins/counters.py.
//
// The host's words are only written, since a read would wait for PCIe. So the count has a copy on the device.
#pragma once
#include "core/basics.cuh"

template <class Args> DEV void record_step(const Args& args) {
  int row = lane_index();
  u32 fault = read_only<u32>(args.fault);
  bool bad = row < args.rows && read_only<int>(args.next_tokens + row * 4) < 0;
  bool unsound = any_lane(bad) && args.finite;
  if (bad && !args.finite) store(args.host_lowest + row * 4, -1);
  if (row) return;
  u64 steps = ++*reinterpret_cast<u64*>(args.steps);
  store(args.host_steps, steps);
  if (!fault && !unsound) return;
  // One word or the other, so that the host never takes a fault's tokens for logits that are not finite.
  if (fault) store(args.host_fault, fault);
  else store(args.host_sound, 0);
  fence_for_peers();
  end_context(STOPPED);
}
