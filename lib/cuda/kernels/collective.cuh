// The kernel that runs plans.
//
// Each team is a channel with queues of its own, and takes every `channels`-th round, so teams never
// wait for each other and one's waits overlap another's work. For each batch of the plan, one thread
// per operand finds its bytes and waits for its message or for room; the team moves the bytes; and the
// same threads release. The threads at the team's other end fence and post, while those prepare the next batch.

// The operand that one thread minds in a batch.
struct Charge {
  Operand op;
  Queue queue;

  INLINE bool is_message() const { return op.place == PLACE_PEER; }
};

// A message that is ready to be posted. It is copied from its charge, whose own thread moves on meanwhile.
struct Outgoing {
  Queue queue;
  Fingerprint stamp;
  u64 data;  // Its address, if the receiver needs that, and its skew.
  u32 bytes, peer;
  bool exists, needs_fence;

  // Call after a barrier that has gathered the team's stores. A fence orders them only before its own thread's later stores.
  INLINE void post(const Context& context) {
    if (needs_fence) fence_release();
    queue.post(stamp, data, bytes);
    queue.ring_doorbell(context, peer);
    count_sent(context, peer, bytes);
  }
};

// Where the peer will read this team's zero-copy message on a track.
INLINE u64& zero_copy_to(u32 peer, u32 track) {
  __shared__ u64 addresses[BLOCK_TEAMS][WAYS][2];
  return addresses[thread_index() / TEAM_THREADS][peer][track];
}

// Only the flat fold multiplies the peers' inputs. With the others, each rank multiplies its own before it sends them.
template <class Fold> INLINE u64* shared_factors(const Reduction&) { return 0; }
template <> INLINE u64* shared_factors<FlatFold>(const Reduction& reduction) { return reduction.operation == PREMULSUM ? FlatFold::factors() : 0; }

template <class> struct Tag {};

// The loop for aligned operands declines any other batch, before it has moved, posted or released anything.
enum Outcome { FINISHED, DECLINED, STOPPED };

template <class Fold, class Blocks> struct Channel {
  const Collective& args;
  const Blocks& blocks;
  const Team& team;
  Charge& charge;  // In shared memory, which leaves the registers to the data.
  Fingerprint call;
  u32 rounds;  // Of this channel.

  INLINE const Operand& operand(u32 index) const { return ((const Operand*)args.program)[team.index * args.program_stride + index]; }
  INLINE u32 queue_of(const Operand& op) const { return 2 * team.index + op.track; }
  INLINE u32 end_iteration() const { return least(args.end_iteration, rounds + args.lag); }

  INLINE u32 cut(u32 chunk, u32 bound) const {
    return bound == 1 << 24 ? chunk : u32(u64((chunk + args.align - 1) & ~(args.align - 1)) * bound >> 24) & ~(args.align - 1);
  }

  INLINE u32 chunk_of(Block listed) const { return blocks.is_uneven() ? u32(listed.size >> 48) * args.align : args.chunk; }
  INLINE u64 base_of(Block listed, u32 round) const { return u64(round * args.channels + team.index) * chunk_of(listed); }

  // Whether an operand works on a round of this channel. A block of an uneven call sits out those past its end.
  INLINE bool has_round(Block listed, u32 round) const {
    return round < rounds && (!blocks.is_uneven() || base_of(listed, round) <= count_of(listed) - (count_of(listed) != 0));
  }

  // What a thread's messages carry: in an uneven call, as the Rust side's Fingerprint::of_block.
  INLINE Fingerprint stamp(u32 thread = thread_index()) const {
    Fingerprint stamp = call;
    if (blocks.is_uneven()) stamp.x |= u32(count_of(blocks.kept(thread))), stamp.y |= u32(count_of(blocks.kept(thread)) >> 32) | OF_BLOCK;
    return stamp;
  }

  // As the Rust side's Schedule::extent: sets the operand's length, and returns its offset in a block of `place`.
  INLINE u64 locate(const Operand& op, Block listed, u32 round, u32 place, u32 block, Entry& entry) const {
    const u64 base = base_of(listed, round), count = blocks.is_uneven() ? count_of(listed) : args.count;
    const u32 chunk = u32(least(u64(chunk_of(listed)), count - base)), from = cut(chunk, op.from);
    const u32 to = cut(chunk, op.to);
    entry.bytes = (to - from) * (op.partial ? args.partial_bytes : args.unit_bytes);
    entry.has_room_before = op.anchor && base + from != 0, entry.has_room_after = op.anchor && count - base - to >= 32;
    if (place == PLACE_MULTICAST_BUFFER) return (2 * team.index + round % 2) * args.slot_bytes;
    if (place == PLACE_SCRATCH) return team.index * args.scratch_bytes + (round % args.scratch_rounds * args.scratch_units + from - cut(chunk, block)) * args.partial_bytes;
    if (blocks.is_uneven()) return listed.offset + (base + from) * args.unit_bytes;
    return (block * args.count + base + from) * args.unit_bytes;
  }

  // Gives a slot, or the multicast buffer, the skew of the step's own buffer. Where ranks' buffers are skewed alike, as are
  // slices of equal tensors, no vector then needs splicing. Cuts fall on whole lines, so the skew is that of the block.
  INLINE u32 pad(const Operand& op, Entry& entry) const {
    if (!op.anchor) return 0;
    entry.has_room_before = entry.has_room_after = entry.is_padded = true;
    return (u32(args.buffers[op.anchor % 16 - 1]) + op.anchor / 16 * u32(args.count) * args.unit_bytes) % 16;
  }

  // Where the peer sees the buffer from which it could read this message with zero copy, or 0.
  INLINE u64 address_at_peer(const Operand& op) const { return op.zero_copy_place && op.index < WAYS ? args.at_peers[(op.zero_copy_place - 1) * WAYS + op.index] : 0; }

  // A sender waits until at most `unread` messages are, and a receiver for its message, which may give
  // a `zero_copy` address. False if told to stop. Both make both loads, or their warp would make one after the other.
  INLINE bool await_turn(u32 unread, u64& zero_copy) const {
    const Queue queue = charge.queue;
    const bool sends = charge.op.writes;
    SpinWait spin_wait;
    Fingerprint theirs;
    for (;;) {
      const u32 pending = queue.unread();
      const bool arrived = queue.peek(theirs, zero_copy);
      if (sends ? pending <= unread : arrived) break;
      if (spin_wait.is_stopped(args.context, charge.op.index, SEQUENCE_COLLECTIVE, call)) return false;
    }
    spin_wait.end();
    if (sends || !differ(stamp(), theirs)) return true;
    report_mismatch(args.context, charge.op.index, stamp(), theirs);
    await_stop(args.context);
    return false;
  }

  // Peers may be reading our buffers directly, and must not take spoilt bytes for data.
  INLINE void revoke_zero_copy() const {
    if (team.member < least(args.context.ranks, u32(WAYS)) && team.member != args.context.rank && !(args.context.flags & PROXIED)) {
      store32(((const Endpoint*)args.context.endpoints)[team.member].outbox + MAILBOX_REVOKED, 1);
      fence_system();
    }
    team.any(false);
  }

  // Spoils the output of all this launch's iterations, since those that have run may have read revoked bytes. What a
  // task would copy onto itself is spared: it is right already, and no other rank may have it.
  INLINE void give_up() const {
    revoke_zero_copy();
    u64 copied = 0;
#pragma unroll 1
    for (u32 iteration = args.first_iteration; iteration < end_iteration(); iteration++)
#pragma unroll 1
      for (u32 index = 0; index < args.operands; index++) {
        const Operand& op = operand(index);
        if (op.is_first) copied = 0;
        if (op.writes ? op.place != PLACE_OUTPUT : op.place != PLACE_INPUT || op.action != ACTION_COPY) continue;
        const Block listed = blocks.at(op.block);
        if (!has_round(listed, iteration - op.lag)) continue;
        Entry entry = Entry();
        const u64 address = args.buffers[op.place] + locate(op, listed, iteration - op.lag, PLACE_OUTPUT, op.index, entry);
        if (!op.writes) copied = address;
        else if (address != copied) spoil(address, entry.bytes, team.member, TEAM_THREADS);
      }
  }

  INLINE u32 divisor_of(const Entry& first) const { return first.finishes && args.reduction.operation == AVG ? args.folded_ranks : 0; }

  // If `is_even`, this moves only whole vectors.
  template <class Other> INLINE void work(u32 operands, bool is_even, Tag<Other>) const {
    Warp warp(team);
#pragma unroll 1
    for (u32 index = 0; index < operands;) {
      const Head head(team.entries + index);
      const Entry *const task = head.task, &first = head.first;
      index += first.sources + first.destinations;
      if (first.bytes == 0) continue;
      if (first.action != ACTION_COPY) Other::run(warp, task, is_even, args.reduction, divisor_of(first));
      else if (is_even || (is_whole(first) && is_aligned(task))) EvenCopy{head}.run(warp);
      else warp.turn = copy_unevenly(warp, task);
    }
  }

  // The bytes that follow the whole vectors of aligned copies and sums. One team of a call comes here, and waits for its
  // code to be fetched from memory. So this is short, and calls nothing.
  INLINE void work_on_tails(u32 operands) const {
    const u32 type = args.reduction.data_type;
    Warp warp(team);
#pragma unroll 1
    for (const Entry* task = team.entries; task < team.entries + operands; task += task->sources + task->destinations, warp.pass_tiles(1)) {
      const bool copies = task->action == ACTION_COPY;
      const u32 at = (task->bytes & ~15u) + warp.lane * (copies ? 1 : type == FLOAT32 ? 4 : 2);
      if (warp.turn != 0 || at >= task->bytes) continue;
      if (copies) copy_byte(task, at);
      else sum_element(task, at, type, divisor_of(*task));
    }
  }

  // This kernel is the one to fold skewed buffers. So the thread of each task's first entry works out its tiling, and not every warp each task's.
  INLINE void work(u32 operands, bool is_even, Tag<FlatFold>) const {
    if (!is_even) {
      const Entry* const own = team.entries + team.member;
      if (team.member < operands && charge.op.is_first && own->bytes)
        team.tilings[team.member / 2] = own->action == ACTION_COPY ? Copy<TILE_VECTORS>::tiling_of(own) : FlatFold::tiling_of(own, args.reduction);
      team.any(false);
    }
    Warp warp(team);
#pragma unroll 1
    for (u32 index = 0; index < operands;) {
      const Head head(team.entries + index);
      const Entry *const task = head.task, &first = head.first;
      const Tiling tiling = team.tilings[index / 2];
      index += first.sources + first.destinations;
      if (first.bytes == 0) continue;
      if (first.action != ACTION_COPY) FlatFold::run(warp, task, is_even ? FlatFold::in_tiles(Tiling(), task) : tiling, args.reduction, divisor_of(first));
      else if (is_even) EvenCopy{head}.run(warp);
      else warp.share(tiling, first.bytes, Copy<TILE_VECTORS>{task, tiling});
    }
  }

  // Programs and endpoints never change, so this need not wait for the kernel before.
  INLINE void find_charge(u32 first) const {
    const Operand op = charge.op = operand(first + team.member);
    blocks.keep(op.block);
    if (op.place == PLACE_PEER) charge.queue.find(args.context, op.index, queue_of(op));
  }

  INLINE void resume_charge() const {
    if (charge.is_message()) charge.queue.resume(args.context, charge.op.index, queue_of(charge.op), team.index, charge.op.writes);
  }

  INLINE void take_charge(u32 first) const { find_charge(first), resume_charge(); }

  // Finds the operand's bytes in `round`, and waits until they may be used; false if told to stop.
  INLINE bool prepare(u32 round, u32 unread, Entry& entry, u64& zero_copy) const {
    const Operand& op = charge.op;
    const u64 offset = locate(op, blocks.kept(), round, charge.is_message() ? op.zero_copy_place - 1 : op.place, charge.is_message() ? op.block : op.index, entry);
    if (!charge.is_message()) {
      entry.address = offset + args.buffers[op.place] + (op.place == PLACE_MULTICAST_BUFFER ? pad(op, entry) : 0);
      const bool is_read_soon = op.place == PLACE_OUTPUT && op.action != ACTION_COPY && (args.context.flags & ZERO_COPY_OUTPUT);
      entry.streaming = op.place <= PLACE_OUTPUT && (args.context.flags & STREAMING) && !is_read_soon;
      return true;
    }
    entry.address = charge.queue.slot(op.writes, args.slots + queue_of(op) * 2 * args.slot_bytes, args.slot_bytes);
    const u64 place = address_at_peer(op);
    const bool ready = await_turn(unread, zero_copy);
    if (u64* const factors = shared_factors<Fold>(args.reduction)) {
      if (op.writes && ready) store64(charge.queue.factor(true), factors[args.context.rank]);
      if (!op.writes && op.action == ACTION_FOLD) factors[op.index] = load64(charge.queue.factor(false));
    }
    if (op.writes) zero_copy = place ? place + offset : 0;
    // In place of an address, a header may hold the skew.
    if (zero_copy < 16) entry.address += op.writes ? pad(op, entry) : (pad(op, entry), zero_copy), zero_copy = 0;
    else if (!op.writes) entry.address = zero_copy;
    else entry.address = 0, zero_copy_to(op.index, op.track) = zero_copy + (op.zero_copy_place - 1 == PLACE_MULTICAST_BUFFER ? pad(op, entry) : 0);
    return ready;
  }

  // Whether a send is over before the last iteration, in which the wait for its delivery then overlaps the others.
  INLINE bool is_drained_early(const Operand& op) const { return (args.context.flags & PROXIED) && op.writes && op.lag < args.lag; }

  // The message that this thread posts. Call it before the barrier that ends the batch.
  INLINE Outgoing outgoing(u32 operands, u32 iteration) const {
    const u32 minder = thread_index() ^ (TEAM_THREADS - 1);
    const Charge& sent = (&charge)[i32(minder - thread_index())];
    const Operand& op = sent.op;
    if (minder % TEAM_THREADS >= operands || !sent.is_message() || !op.writes || !has_round(blocks.kept(minder), iteration - op.lag)) return Outgoing();
    const Entry entry = team.entries[minder % TEAM_THREADS];
    const u64 zero_copy = entry.address ? 0 : zero_copy_to(op.index, op.track);
    // Input that a peer reads directly was written before this kernel began.
    const bool is_unwritten = zero_copy && op.zero_copy_place - 1 == PLACE_INPUT && !shared_factors<Fold>(args.reduction);
    return Outgoing{sent.queue, stamp(minder), zero_copy | (sent.queue.is_proxied() ? entry.address : entry.address % 16), entry.bytes, op.index, true, !is_unwritten};
  }

  // Whether a sender that was read directly may have spoilt its bytes meanwhile. If so, this waits to be told to stop.
  // The load queues behind the team's stores, so it is made only after an operand's last round. That is soon enough: the word
  // is never cleared, and no rank ends the call without the last message that is made of those bytes.
  INLINE bool is_revoked() const {
    if (!load32(charge.queue.endpoint.inbox + MAILBOX_REVOKED)) return false;
    // The sender may only have left, which fails this rank once the host sees it waited for.
    for (SpinWait spin_wait; !spin_wait.is_stopped(args.context, charge.op.index, SEQUENCE_COLLECTIVE, call);) {}
    return true;
  }

  template <bool IS_ALIGNED> INLINE Outcome run_batch(u32 operands, u32 iteration) const {
    const Operand& op = charge.op;
    const bool active = team.member < operands && has_round(blocks.kept(), iteration - op.lag);
    Entry entry = Entry();
    u64 zero_copy = 0;
    const bool drains = team.member < operands && iteration + 1 == end_iteration() && charge.is_message() && is_drained_early(op) && charge.queue.is_proxied();
    bool stopped = (active || drains) && !prepare(drains ? 0 : iteration - op.lag, !drains, entry, zero_copy);
    const bool ends_reading = zero_copy && !op.writes && !(args.context.flags & PROXIED) && !has_round(blocks.kept(), iteration - op.lag + 1);
    if (drains) entry = Entry();
    if (team.member < operands) {
      entry.sources = op.sources, entry.destinations = op.destinations, entry.level = op.level;
      entry.action = op.action, entry.finishes = op.finishes, entry.partial = op.partial;
      team.entries[team.member] = entry;
    }
    const bool is_even = !team.any(stopped || !is_whole(entry));
    if (!is_even && team.any(stopped)) return STOPPED;
    if (!is_even && IS_ALIGNED) {
      if (team.any(entry.address % 16)) return DECLINED;
      work_on_tails(operands);
    }
    if (iteration + 1 == end_iteration()) admit_next_kernel();
    work(operands, IS_ALIGNED || is_even, Tag<Fold>());
    Outgoing message = outgoing(operands, iteration);
    if (team.any(ends_reading) && team.any(ends_reading && is_revoked())) return STOPPED;
    if (message.exists) message.post(args.context);
    if (active && charge.is_message()) {
      if (op.writes) charge.queue.messages++;
      else charge.queue.release(), charge.queue.ring_doorbell(args.context, op.index);
      Queue::counters(args.context, op.index, queue_of(op), op.writes)->messages = charge.queue.messages;
    }
    return FINISHED;
  }

  // Runs from the batch of `operands` that starts at `first`, to the end or to one that is declined. False if told to stop.
  template <bool IS_ALIGNED> INLINE bool run_batches(u32& iteration, u32& first, u32& operands) const {
#pragma unroll 1
    while (iteration < end_iteration()) {
      const Outcome outcome = run_batch<IS_ALIGNED>(operands, iteration);
      if (outcome != FINISHED) return outcome == DECLINED;
      if ((first += operands) == args.operands) iteration++, first = 0;
      if (operands == args.operands) continue;
      // The barrier hands each queue's count to the thread that minds it next.
      team.any(false);
      operands = operand(first).batch;
      if (team.member < operands) take_charge(first);
    }
    return true;
  }

  // Once the kernel ends, the caller may change its buffers or end its process. So the peers must have read
  // all zero-copy messages, and a proxy must have delivered what was posted.
  INLINE bool await_peers() const {
    bool stopped = false;
    team.any(false);
#pragma unroll 1
    for (u32 first = 0; first + team.member < args.operands; first += TEAM_THREADS) {
      const Operand& op = operand(first + team.member);
      const bool may_be_proxied = (args.context.flags & PROXIED) && op.place == PLACE_PEER && op.writes && !is_drained_early(op);
      if (!address_at_peer(op) && !may_be_proxied) continue;
      take_charge(first);
      u64 unused;
      stopped |= address_at_peer(op) ? !await_turn(0, unused) : !charge.queue.await_delivery(args.context, op.index, SEQUENCE_COLLECTIVE, call);
    }
    return !team.any(stopped);
  }

  // The threads of the first batch have taken charge. False if told to stop.
  INLINE bool run(bool failed) const {
    u32 iteration = args.first_iteration, first = 0, operands = args.first_batch;
    u64* const factors = shared_factors<Fold>(args.reduction);
    if (factors && team.member < FLAT_WAYS) factors[team.member] = team.member == args.context.rank ? factor_of(args.reduction) : neutral_factor(args.reduction.data_type);
    failed = team.any(failed);
    // A loop that knows nothing of skews is up to a tenth faster. Leaving it costs microseconds, so it is entered only
    // where nothing but a peer's skew can end it.
    if (!failed && Fold::HAS_ALIGNED_LOOP && !(args.context.flags & SKEWED)) failed = !run_batches<true>(iteration, first, operands);
    if (!failed) failed = !run_batches<false>(iteration, first, operands);
    if (!failed && (args.context.flags & (ZERO_COPY | PROXIED))) failed = !await_peers();
    if (failed) give_up();
    return !failed;
  }
};

// Between the launches of one call, ranks that take turns on a GPU sleep at a barrier: each stream
// waits for its doorbell, and the last rank to arrive rings them all. A doorbell that rings early costs only
// time, since the next launch still waits for its messages.
INLINE void arrive(const Context& context, u64 turn_barrier, Fingerprint call) {
  const u64 doorbell = FIELD(TurnBarrier, turn_barrier, doorbells[context.rank]);
  const u32 arrivals = ++((State*)context.state)->arrivals;
  publish(FIELD(Status, context.status, paused), call);
  store32(doorbell, 0);
  fence_system();
  store32(FIELD(TurnBarrier, turn_barrier, arrivals[context.rank]), arrivals);
  // Pairs with the same fence in the other ranks, and with the host's between its stop word and doorbell.
  fence_system();
  if (load32(FIELD(Status, context.status, stop))) return store32(doorbell, 1);
#pragma unroll 1
  for (u32 rank = 0; rank < context.ranks; rank++)
    if (i32(load32(FIELD(TurnBarrier, turn_barrier, arrivals[rank])) - arrivals) < 0) return note_awaited(context, rank, true);
#pragma unroll 1
  for (u32 rank = 0; rank < context.ranks; rank++) store32(FIELD(TurnBarrier, turn_barrier, doorbells[rank]), 1);
}

template <class Fold, class Blocks> INLINE void run_plan(const Collective& args, const Blocks& blocks) {
  __shared__ Board boards[BLOCK_TEAMS];
  __shared__ Charge charges[BLOCK_TEAMS * TEAM_THREADS];
  const Context& context = args.context;
  const Team team(boards);
  const u64 calls = FIELD(State, context.state, calls), blocks_done = FIELD(State, context.state, blocks_done);
  Channel<Fold, Blocks> channel = {args, blocks, team, charges[thread_index()], Fingerprint(), (args.rounds - team.index + args.channels - 1) / args.channels};
  const bool works = team.index < args.channels, minds = works && team.member < args.first_batch;
  if (minds) channel.find_charge(0);
  await_previous_kernel();
  const Fingerprint call = channel.call = numbered(args.fingerprint, load32(calls));
  bool failed = has_failed(context);
  if (minds) channel.resume_charge();
  __shared__ u64 start;
  if (thread_index() == block_threads() - 1) start = args.first_iteration ? load64(FIELD(State, context.state, started)) : now();
  if (block_index() == 0 && thread_index() == block_threads() - 1 && args.first_iteration == 0)
    publish(FIELD(Status, context.status, history[call.z % HISTORY * 4]), call);
  if (block_index() == 0 && thread_index() == block_threads() - 1 && args.ticket) store32(FIELD(Status, context.status, ticket), args.ticket);
  if (works) failed = !channel.run(failed);

  failed = any_in_block(failed);
  if (thread_index() != 0) return;
  fence_device();
  // The upper half counts the blocks that have failed.
  const u32 own = 1 + (u32(failed) << 16), all = atomic_add(blocks_done, own) + own;
  if (all % (1 << 16) != grid_blocks()) return;
  store32(blocks_done, 0);
  if (args.turn_barrier) return store64(FIELD(State, context.state, started), start), arrive(context, args.turn_barrier, call);
  store32(calls, call.z + 1);
  if (all >> 16) {
    await_release(context);
  } else {
    if (args.zero_copy_launch) store32(FIELD(Status, context.status, returned), args.zero_copy_launch);
    record_collective(context, call, start, now());
  }
  count_finished(context, SEQUENCE_COLLECTIVE);
}

// Each fold has a kernel, since they would take registers from each other. Their messages are the
// same, so every rank chooses for itself.
extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_collective(const Collective args) { run_plan<SumFold>(args, NoBlocks()); }
extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_flat_collective(const FlatCollective args) { run_plan<FlatFold>(args.collective, NoBlocks()); }
extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS * TEAM_THREADS, 1) allfold_general_collective(const GeneralCollective args) {
  __shared__ Block kept[BLOCK_TEAMS * TEAM_THREADS];
  const ListedBlocks blocks = {args, kept};
  run_plan<GeneralFold>(args.collective, blocks);
}
