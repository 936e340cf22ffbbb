// The kernel for a group of small collectives. Each block takes every `lanes`-th of their meetings, so the
// calls run side by side. Peers see the same packets as from one launch for each call.

// The company of a block whose fellows may be in other calls.
struct ManyCalls {
  u32 number;

  // The host hears only of the earliest call that is under way, as it would if they ran in order. Behind one on which
  // ranks disagree, meetings are out of step.
  INLINE bool may_speak(const Context& context, Fingerprint& call) const {
    call.z = number;
#pragma unroll 1
    for (u32 block = 0; block < grid_blocks(); block++)
      if (i32(load32(FIELD(State, context.state, meeting_calls[block])) - number) < 0) return false;
    return true;
  }

  // The peers may have more kernels to start, which need the room.
  INLINE void note_greeting() const {}
  INLINE void after_sending(const Context&, Ring, Turn, u32) const {}
};

struct Group {
  const SmallCalls& args;
  const SmallCall* calls;
  Stage& stage;
  u32 first_number;

  INLINE void reach(u32 index) const {
    if (thread_index() == 0) store32(FIELD(State, args.context.state, meeting_calls[block_index()]), first_number + index);
  }

  INLINE void hold_meetings(Turn turn) const {
    u32 index = 0;
#pragma unroll 1
    for (u32 at = block_index(); at < args.meetings; at += args.ring.lanes, turn = turn.after(args.ring.lanes, args.ring)) {
#pragma unroll 1
      while (index + 1 < args.count && calls[index + 1].first_meeting <= at) index++;
      reach(index);
      const SmallCall call = calls[index];
      const u32 part = at - call.first_meeting, number = first_number + index;
      const Meeting<ManyCalls> meeting = {args.context, stage.endpoints, args.ring, turn, part, fingerprint_of(call, part ? 0 : number), {number}};
      const GeneralMover mover = {args, call, stage};
      if (any_in_block(!mover.run(meeting, false))) return;
      meeting.leave();
    }
    reach(args.count);
  }

  // The last block does this. The first call gets all of the launch's time, and after a failure no result can be trusted.
  INLINE void finish(u64 start, u64 end) const {
    const Context& context = args.context;
    const bool failed = any_in_block(has_failed(context));
    const u32 index = thread_index();
    if (!failed && index < args.count) record_collective(context, fingerprint_of(calls[index], first_number + index), index ? end : start, end, index + RECENT >= args.count);
#pragma unroll 1
    for (const SmallCall* call = calls; failed && call < calls + args.count; call++) GeneralMover{args, *call, stage}.spoil_bytes(0, call->bytes);
    any_in_block(false);
    if (thread_index() != 0) return;
    store32(FIELD(State, context.state, blocks_done), 0);
    store32(FIELD(State, context.state, calls), first_number + args.count);
    if (failed) await_release(context);
    count_finished(context, SEQUENCE_COLLECTIVE);
  }
};

union CallList {
  u64 words[sizeof(SmallCall) / 8 * GROUP_COLLECTIVES];
  SmallCall calls[GROUP_COLLECTIVES];
};
static_assert(sizeof(CallList) <= 8 * STAGE_THREADS, "each thread copies a word");

extern "C" __global__ void __launch_bounds__(STAGE_THREADS + ONE_SHOT_RANKS, 1) allfold_one_shot_group(const OneShotGroup group) {
  __shared__ Stage stage;
  __shared__ CallList list;
  __shared__ u64 times[2];
  const SmallCalls& args = group.shared;
  const Context& context = args.context;
  // A warp reads the arguments an address at a time, so all warps share the work.
  if (thread_index() < sizeof(SmallCall) / 8 * args.count) list.words[thread_index()] = group.calls[thread_index()];
  stage.prepare(args);
  await_previous_kernel();
  const Turn first = Turn::load(context);
  const Group all = {args, list.calls, stage, load32(FIELD(State, context.state, calls))};
  if (thread_index() == 0) times[0] = now();
  if (!any_in_block(has_failed(context))) all.hold_meetings(first.after(block_index(), args.ring));

  const u32 buffers = 2 * args.ring.lanes, end = first.buffer + args.meetings;
  const Turn next = {end % buffers, first.lap + end / buffers};
  next.store_for_absent_blocks(context, args.ring);
  any_in_block(false);
  bool is_last = false;
  if (thread_index() == 0) {
    next.store(context, block_index());
    fence_device();
    is_last = atomic_add(FIELD(State, context.state, blocks_done), 1) == grid_blocks() - 1;
    times[1] = now();
  }
  if (any_in_block(is_last)) all.finish(times[0], times[1]);
}
