# The default passes, with a kernel that notes the time at each phase. `adamk trace` reads those notes.
passes:
  - _target_: adamk.passes.capture.Capture
  - _target_: adamk.passes.shard.Shard
  - _target_: adamk.passes.fuse.Fuse
  - _target_: adamk.passes.smem.Smem
  - _target_: adamk.passes.search.Search
  - _target_: adamk.passes.check.Check
  - _target_: adamk.passes.plan.Judge
  - _target_: adamk.passes.codegen.Codegen
    trace: true
  - _target_: adamk.passes.package.Package
  - _target_: adamk.passes.helpers.Helpers
  - _target_: adamk.passes.trtllm.TrtLlm
