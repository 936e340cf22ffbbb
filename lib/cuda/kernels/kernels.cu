// allfold's kernels: header-free C++11, so that clang, nvcc and every NVRTC since 9.2 compile them.
//
// The baseline build is PTX ISA 5.0, so ordering rests on volatile accesses, membar and block
// barriers, and no warp intrinsic is used. Whatever a peer may have written is read with volatile
// loads, which bypass the caches that are not coherent.

#include "prelude.cuh"
#include "layout.cuh"

#include "formats.cuh"
#include "operators.cuh"
#include "fold.cuh"
#include "vector_fold.cuh"
#include "pieces.cuh"
#include "spin_wait.cuh"
#include "recorder.cuh"
#include "queue.cuh"
#include "tasks.cuh"
#include "copy.cuh"
#include "flat_fold.cuh"
#include "sum_fold.cuh"
#include "general_fold.cuh"

#include "blocks.cuh"
#include "collective.cuh"
#include "meeting.cuh"
#include "one_shot.cuh"
#include "general_one_shot.cuh"
#include "one_shot_group.cuh"
#include "two_shot.cuh"
#include "overflow.cuh"
#include "short_message.cuh"
#include "point_to_point.cuh"
#include "one_sided.cuh"

// Writes a word to a peer, or once the peer has too, says whether both words can be read.
extern "C" __global__ void allfold_probe(const Probe probe) {
  if (!probe.verdict) return store32(probe.endpoint.outbox + MAILBOX_PROOF, 1);
  store32(probe.verdict, load32(probe.endpoint.inbox + MAILBOX_PROOF) == 1 && load32(probe.endpoint.outbox + MAILBOX_PROOF) == 1);
}

extern "C" __global__ void allfold_clock(const Clock clock) { store64(clock.time, now()); }

// Holds its stream until a sequence has finished the work that other streams were given earlier.
// It needs no way out of its own: once stopped, the earlier kernels end, and two kernels of a sequence must not run at once even then.
extern "C" __global__ void allfold_gate(const Gate gate) {
  while (i32(load32(sequence_total(gate.context, gate.sequence)) - gate.total) < 0) {}
  fence_device();
}
