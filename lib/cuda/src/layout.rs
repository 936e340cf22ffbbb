//! The constants and structures that the kernels and the host share.
//!
//! They are declared once, here. `kernels/layout.cuh` is their rendering in C++, which a test keeps
//! current. Addresses are `u64`, and no structure has padding.

use allfold_plan::{Fingerprint, Record, Tally};
use bytemuck::{Pod, Zeroable};

macro_rules! shared {
    (
        $( $(#[doc = $constant_doc:literal])* const $constant:ident = $value:expr; )*
        ---
        $( $(#[doc = $doc:literal])* struct $name:ident {
            $( $(#[doc = $field_doc:literal])* $field:ident: $type:ident $([$len:expr])?, )*
        } )*
    ) => {
        $( $(#[doc = $constant_doc])* #[allow(dead_code, reason = "some serve the kernels alone")]
        pub(crate) const $constant: u32 = $value; )*
        $( $(#[doc = $doc])* #[derive(Clone, Copy, Debug, Pod, Zeroable)] #[repr(C)]
        pub(crate) struct $name { $( $(#[doc = $field_doc])* pub $field: shared!(@type $type $($len)?), )* } )*

        #[cfg(test)]
        fn render() -> String {
            let mut text = String::from("// Generated from src/layout.rs, which explains every name. Do not edit.\n");
            $( text += &format!("static const u32 {} = {}u;\n", stringify!($constant), $constant); )*
            $(
                text += concat!("struct ", stringify!($name), " {\n");
                $(
                    text += concat!("  ", stringify!($type), " ", stringify!($field));
                    $( text += &format!("[{}]", $len); )?
                    text += ";\n";
                )*
                text += &format!("}};\nstatic_assert(sizeof({0}) == {1}, \"{0}\");\n", stringify!($name), size_of::<$name>());
            )*
            text
        }
    };
    (@type $type:ident) => { $type };
    (@type $type:ident $len:expr) => { [$type; $len as usize] };
}

shared! {
    /// Threads that work on one channel, and so the most operands of a batch.
    const TEAM_THREADS = 256;
    const WARP = 32;
    /// What a warp moves with one instruction: a vector for each thread.
    const ROW_BYTES = 16 * WARP;
    /// A cache line. A plan's cuts fall on whole lines of elements.
    const LINE_BYTES = 128;
    /// The most threads in a block of the one-shot kernel.
    const ONE_SHOT_THREADS = 1024;
    /// The most threads in a block of the two-shot kernel.
    const TWO_SHOT_THREADS = 512;
    /// Teams in a full block.
    const BLOCK_TEAMS = 2;
    /// The most ranks of the one-shot kernel for sums, of the two-shot kernel and of zero-copy, and
    /// the most sources of a plain sum.
    const WAYS = 8;
    /// The most sources of the flat fold.
    const FLAT_WAYS = 16;
    /// The most ranks of the general one-shot kernel.
    const ONE_SHOT_RANKS = 128;
    /// The eight-byte words that a block of that kernel folds at a time, from all ranks together.
    const STAGE_WORDS = 4096;
    /// The most threads of such a block that move data. Further warps greet the peers.
    const STAGE_THREADS = 512;
    /// The most blocks of the one-shot kernels.
    const ONE_SHOT_BLOCKS = 32;
    /// The most small collectives that a kernel's arguments hold.
    const GROUP_COLLECTIVES = 120;
    /// The most sends and receives that a kernel's arguments hold. More need a table.
    const GROUP_OPERATIONS = 64;
    /// Collectives remembered in [`Status::history`].
    const HISTORY = 256;

    /// A mailbox's first word is set by its writer before that spoils a buffer which peers may be
    /// reading.
    const MAILBOX_REVOKED = 0;
    /// This one is written at set-up, to prove that the writer's stores arrive.
    const MAILBOX_PROOF = 8;
    /// The writer's count of each of its signals to the reader.
    const MAILBOX_SIGNALS = 128;
    const SIGNALS = 32;
    /// Then come the queues' controls: two headers, and a count of the reader's messages whose
    /// slots are free.
    const MAILBOX_QUEUES = 256;
    const QUEUE_BYTES = 256;
    const QUEUE_CREDIT = 128;

    /// Where the reader sees the writer's overflow ring for this queue.
    const QUEUE_OVERFLOW_RING = 136;
    /// The first of the messages that are in that ring, and how many they are.
    const QUEUE_OVERFLOW_RUN = 144;
    /// In a mailbox that a proxy mirrors: the address of the reader's two slots for sending, plus
    /// the logarithm of their size.
    const QUEUE_PROXIED_SLOTS = 152;
    /// The writer's multiplier for each of the two slots, where its inputs travel as they are.
    const QUEUE_FACTORS = 160;
    /// A cell of an overflow ring holds a fingerprint, and this far behind it a slot.
    const CELL_HEADER_BYTES = 128;
    /// Eight pairs of a word and the message's number: the fingerprint, a zero-copy address, the
    /// length.
    const HEADER_BYTES = 64;
    /// What the two-shot kernel's buffers hold while no data is in them. Data that looks the same
    /// is slow, so this is an unusual NaN in every float type of 16 bits or more.
    const BLANK = 0xFFF5_FFA7;
    /// The longest send or receive on one channel that travels as packets, and the room for two.
    const SHORT_MESSAGE_BYTES = 8 << 10;
    const SHORT_MESSAGE_ROOM = 4 * SHORT_MESSAGE_BYTES;

    /// Set in the second word of a fingerprint that is published in [`Status`].
    const PUBLISHED = 1 << 31;
    /// A peer's sequences, as indices among its waits.
    const SEQUENCE_COLLECTIVE = 0;
    const SEQUENCE_SEND = 1;
    const SEQUENCE_RECEIVE = 2;
    const SEQUENCE_PUT = 3;
    const SEQUENCE_SIGNAL_WAIT = 4;
    const SEQUENCES = 5;

    /// The launch counts in its sequences' totals of finished work, which a graph's replay must
    /// not.
    const COUNTED = 1;
    /// The call's buffers would only push the mailboxes out of the cache.
    const STREAMING = 2;
    /// The one-shot kernel folds what it receives.
    const FOLDS = 4;
    /// Beside that in a [`SmallCall`]: its input, or its output, has a block for each rank.
    const READS_BLOCKS = 1;
    const WRITES_BLOCKS = 2;
    /// Some of [`Collective::at_peers`] is set.
    const ZERO_COPY = 8;
    /// Peers read results from the output, so these should stay in the cache.
    const ZERO_COPY_OUTPUT = 16;
    /// Some mailboxes are mirrored by a proxy.
    const PROXIED = 32;
    /// The call is uneven, so every operand takes its place and size from a [`Block`].
    const UNEVEN = 64;
    /// Every call goes into the journal, and not only those that take long.
    const TIMES_EVERY_CALL = 128;
    /// Some block of this rank's buffers starts within a vector.
    const SKEWED = 256;
    /// What [`Fingerprint::of_block`] sets in the second word, besides the size.
    const OF_BLOCK = (Fingerprint([0; 2]).of_block(0).0[0] >> 32) as u32;

    const PLACE_INPUT = 0;
    const PLACE_OUTPUT = 1;
    /// Two slots in this rank's own inbox. A message for several peers is written there once, and
    /// they read it there.
    const PLACE_MULTICAST_BUFFER = 2;
    const PLACE_SCRATCH = 3;
    const PLACE_PEER = 4;

    const ACTION_COPY = 0;
    const ACTION_FOLD = 1;
    /// The most subtrees of the reduction order that a fold keeps waiting. They are on the thread's
    /// stack, and the driver would stop the GPU to give a kernel more than 1 KiB of that.
    const FOLD_DEPTH = 10;

    /// Collectives remembered in [`State::recent`].
    const RECENT = Tally::RECENT as u32;
    /// The entries of the journal, which is a ring.
    const JOURNAL_ENTRIES = 2048;
    const TIMED_FROM = Record::TIMED_FROM as u32;
    /// A send or receive of this size is timed from its start, and others from their first long wait.
    const TIMED_BYTES = 1 << 20;
    /// Set beside the peer in the journal's entry for a send.
    const IS_SEND = 1 << 31;

    /// Each direction of a relay has this many cells. Their data follows a [`RelayRing`].
    const RELAY_CELLS = 8;
    const RELAY_CELL_BYTES = 256 << 10;
    const RELAY_DATA = 4096;
    const RELAY_RING_BYTES = RELAY_DATA + RELAY_CELLS * RELAY_CELL_BYTES;
    /// In place of a signal's index.
    const NO_SIGNAL = u32::MAX;

    ---

    /// What every kernel needs to know of its communicator.
    struct Context {
        /// A [`State`], followed by each sequence's total of finished work.
        state: u64,
        /// A [`Status`], followed by a [`PeerStatus`] per rank, and then the journal.
        status: u64,
        /// An [`Endpoint`] per rank, and then a [`Traffic`] per rank. A remote rank has no outbox here.
        endpoints: u64,
        /// [`Counters`] per rank, queue and direction.
        counters: u64,
        /// In host memory, where there is a proxy: the address of each remote rank's inbox, which
        /// its outbox follows. Then, for each stripe, a doorbell byte for each rank.
        directory: u64,
        stripes: u32,
        doorbell_bytes: u32,
        rank: u32,
        ranks: u32,
        /// Queues in a mailbox.
        queues: u32,
        flags: u32,
    }

    /// The two mailboxes between this rank and a peer.
    struct Endpoint {
        /// Written by the peer.
        inbox: u64,
        /// Read by the peer.
        outbox: u64,
    }

    /// The totals for one peer.
    struct Traffic {
        sent: u64,
        /// Nanoseconds.
        waited: u64,
    }

    /// A call, with the times of the GPU's clock at which it began and ended.
    struct Timed {
        fingerprint: u32[4],
        start: u64,
        end: u64,
    }

    /// The host may read an entry while it is written, so it holds its own index and a check.
    struct JournalEntry {
        timed: Timed,
        /// One more than the peer, or 0.
        peer: u32,
        /// Microseconds.
        waited: u32,
        index: u32,
        /// The sum of the other words, each times an odd number of its own, plus 1.
        check: u32,
    }

    /// What has gone through one end of a queue.
    struct Counters {
        messages: u32,
        /// Sends or receives. This and the rest are unused on collective queues.
        calls: u32,
        /// The overflow ring that a sender is using, or 0, and the first message that it put there.
        overflow_ring: u64,
        overflow_first: u32,
        /// Those of the messages that were packets.
        short_messages: u32,
    }

    /// What kernels hand on to the next, in device memory so that a graph can be replayed.
    struct State {
        /// A kernel has given up. Later ones only spoil their output.
        failed: u32,
        /// Claimed by the one thread that reports a mismatch.
        reported: u32,
        /// Collectives finished.
        calls: u32,
        /// Blocks of the running collective that have finished.
        blocks_done: u32,
        /// Times that this rank has arrived at the turn barrier.
        arrivals: u32,
        unused: u32,
        /// Blocks of the running put that have finished.
        put_blocks_done: u32,
        /// Entries of the journal so far.
        journaled: u32,
        /// When the collective began whose stream waits at the turn barrier.
        started: u64,
        /// When the latest launch other than a collective began.
        active: u64,
        /// A collective's latest long wait: when it was last seen, one more than the peer, and
        /// whether it lasts until the call's last launch.
        awaited_at: u64,
        awaited: u32,
        is_awaited_to_the_end: u32,
        /// By call number.
        recent: Timed[RECENT],
        /// Always 0. The host has it copied last, to learn that a copy has ended.
        zero: u32[4],
        /// A copy for each block of the next meeting's turn: its buffer in the ring, and in the
        /// upper half the ring's laps.
        turns: u64[ONE_SHOT_BLOCKS],
        /// The number of the call that each block is in. Outside a group only the first has one.
        meeting_calls: u32[ONE_SHOT_BLOCKS],
    }

    /// What kernels and the host tell each other, in mapped host memory.
    struct Status {
        /// From the host: give up every wait.
        stop: u32,
        /// From the host: a kernel that has given up may end.
        release: u32,
        /// One more than the rank whose call differs from ours, once both are written below.
        culprit: u32,
        /// The latest [`Collective::ticket`] whose launch has started.
        ticket: u32,
        /// The latest [`Collective::zero_copy_launch`] whose readers have finished.
        returned: u32,
        unused: u32,
        /// From the host: the outgoing [`RelayRing`], which the incoming one follows, or 0.
        relay: u64,
        ours: u32[4],
        theirs: u32[4],
        /// The call whose stream is waiting at the turn barrier.
        paused: u32[4],
        /// Fingerprints by call number.
        history: u32[4 * HISTORY],
    }

    /// The part of the status that is about one peer.
    struct PeerStatus {
        /// The fingerprint that each sequence is waited for with.
        waits: u32[4 * SEQUENCES],
        /// By sequence, the [`PointToPointGroup::serial`] of the launch that waits.
        launches: u32[4],
        /// From the host: the overflow rings for sends to this peer, as we and it see them, or 0.
        overflow: u64,
        overflow_at_peer: u64,
    }

    /// Where ranks that take turns on one GPU meet, in host memory that they share.
    struct TurnBarrier {
        arrivals: u32[64],
        /// A rank's stream waits for its doorbell to be 1.
        doorbells: u32[64],
    }

    /// How elements are combined.
    struct Reduction {
        /// The multiplier's bytes, unless `scalar_at` is its address.
        scalar: u64,
        scalar_at: u64,
        data_type: u32,
        operation: u32,
    }

    /// One source or destination of a step. A step's operands are adjacent, sources first.
    struct Operand {
        /// The block or the peer, or where in a chunk the scratch starts.
        index: u32,
        from: u32,
        to: u32,
        /// By how many iterations its round lags.
        lag: u16,
        /// One more than the place of the step's own buffer, where its messages may start as far
        /// into a vector as that does, and in the upper half the last bits of its block. Otherwise 0.
        anchor: u8,
        /// Whether it is its step's first.
        is_first: u8,
        /// The block of the buffer that `zero_copy_place` names. In an uneven call, the index of
        /// its [`Block`].
        block: u32,
        /// Operands in its batch.
        batch: u16,
        sources: u8,
        destinations: u8,
        place: u8,
        track: u8,
        writes: u8,
        partial: u8,
        level: u8,
        action: u8,
        /// Whether a fold's result is divided and rounded.
        finishes: u8,
        /// For a message: one more than the place that holds the same bytes, or 0.
        zero_copy_place: u8,
    }

    /// The arguments of the kernel that runs plans.
    struct Collective {
        context: Context,
        reduction: Reduction,
        fingerprint: u32[4],
        /// By place: input, output, multicast buffer and scratch.
        buffers: u64[4],
        /// The first three as each peer sees them, or 0 where they must be copied.
        at_peers: u64[3 * WAYS],
        count: u64,
        program: u64,
        /// The [`TurnBarrier`] to arrive at when this launch ends, or 0 if it is the call's last.
        turn_barrier: u64,
        operands: u32,
        chunk: u32,
        rounds: u32,
        align: u32,
        unit_bytes: u32,
        partial_bytes: u32,
        lag: u32,
        channels: u32,
        /// Where the slots start in a mailbox.
        slots: u32,
        slot_bytes: u32,
        /// Per channel.
        scratch_bytes: u32,
        first_iteration: u32,
        end_iteration: u32,
        /// Operands in the first batch.
        first_batch: u32,
        /// If not 0, the host waits for this launch to start.
        ticket: u32,
        /// If not 0, numbers the launch among those whose registered buffers peers read.
        zero_copy_launch: u32,
        /// What an average divides by.
        folded_ranks: u32,
        /// As in the Rust side's `Schedule`.
        scratch_rounds: u32,
        scratch_units: u32,
        /// How many operands apart the channels' programs are, or 0 if all run the same.
        program_stride: u32,
    }

    /// One block of an uneven call. The input's have the even indices, and the output's the odd
    /// ones.
    struct Block {
        /// Bytes from the start of its buffer.
        offset: u64,
        /// Its units in the low 48 bits, and above those its chunk in multiples of
        /// [`Collective::align`].
        size: u64,
    }

    /// The same for a call on skewed buffers, or that needs more than sums of a few floats, but whose
    /// folds have sources that are alike.
    struct FlatCollective {
        collective: Collective,
    }

    /// The same for any other plan, or a call that is uneven.
    struct GeneralCollective {
        collective: Collective,
        /// If not 0, where the blocks are in place of those below.
        table: u64,
        blocks: Block[2 * WAYS],
    }

    /// The buffers for packets in each mailbox, which meetings take in turn.
    struct Ring {
        buffer_bytes: u32,
        /// The most meetings that a rank has under way. There are twice as many buffers.
        lanes: u32,
    }

    /// The arguments of the kernel for small collectives that move data or are plain float sums.
    struct OneShot {
        context: Context,
        reduction: Reduction,
        fingerprint: u32[4],
        input: u64,
        output: u64,
        /// Where each peer's packets arrive, and where ours go.
        endpoints: Endpoint[WAYS],
        /// Bytes in a block of the buffers.
        bytes: u32,
        /// How far apart the peers' blocks lie: `bytes`, or 0 where there is one block.
        input_stride: u32,
        output_stride: u32,
        /// Masks of the ranks that get our input, and of those whose input we get; this one may be
        /// both.
        sends: u32,
        receives: u32,
        /// Eight-byte words that one thread block moves per peer.
        block_words: u32,
        ring: Ring,
    }

    /// A collective of the general one-shot kernel.
    struct SmallCall {
        input: u64,
        output: u64,
        /// As in [`OneShot`].
        bytes: u32,
        block_words: u16,
        /// How many meetings the calls before it in the launch have.
        first_meeting: u16,
        /// The upper half of the fingerprint's second word.
        kind: u16,
        /// Bytes, unless it is a reduction.
        data_type: u8,
        operation: u8,
        root: u8,
        /// How many ranks get our input, and how many ranks' input we get: none, the root, or all.
        sends: u8,
        receives: u8,
        flags: u8,
    }

    /// What the calls of a launch of the general one-shot kernel share.
    struct SmallCalls {
        context: Context,
        /// As in [`Reduction`].
        scalar: u64,
        scalar_at: u64,
        ring: Ring,
        /// Where the ring starts in a mailbox.
        packets: u32,
        meetings: u16,
        count: u16,
    }

    /// The arguments of the kernel for any other small collective.
    struct GeneralOneShot {
        shared: SmallCalls,
        call: SmallCall,
    }

    /// The same for several, of which none reads or writes another's output.
    struct OneShotGroup {
        shared: SmallCalls,
        /// The words of the [`SmallCall`]s.
        calls: u64[size_of::<SmallCall>() as u32 / 8 * GROUP_COLLECTIVES],
    }

    /// The arguments of the kernel for reductions of middling size.
    struct TwoShot {
        /// Here a block of the buffers is the share that one rank folds. `sends` are the ranks that
        /// get our result, and `receives` the peers whose results we get.
        one_shot: OneShot,
        /// The last shares end with the input.
        input_bytes: u32,
        /// How far the buffers for vectors lie behind the packets.
        buffers: u32,
        /// There is one for each buffer of the ring, with the inputs first and then the results.
        buffer_bytes: u32,
        /// How much of every share of the input, and of the output, is whole aligned vectors.
        plain_input: u32,
        plain_output: u32,
        /// What one warp moves of a share at a time.
        tile_bytes: u32,
    }

    /// One send or receive.
    struct PointToPoint {
        buffer: u64,
        bytes: u64,
        /// Bytes in each message but the last.
        chunk: u32,
        /// Messages are dealt to this many channels.
        channels: u32,
    }

    /// The point-to-point calls of a launch that share a peer and a direction, and so run in order.
    struct Route {
        peer: u32,
        /// Each channel of each route is one item of work; this is the route's first.
        first_item: u32,
        first_operation: u32,
        /// Twice the number of its point-to-point calls, plus 1 if they are sends.
        shape: u32,
    }

    /// The arguments of the kernel for sends and receives.
    struct PointToPointGroup {
        context: Context,
        /// The part of a fingerprint's second word that says "a point-to-point call on the GPU".
        kind: u32,
        items: u32,
        first_queue: u32,
        slots: u32,
        slot_bytes: u32,
        route_count: u32,
        /// Cells in each channel's overflow ring.
        overflow_depth: u32,
        /// Tells this launch from others.
        serial: u32,
        /// Where the buffers for short messages start in a mailbox, or 0 if there are none.
        packets: u64,
        /// In [`LongPointToPointGroup`]: where the routes and then the point-to-point calls are, in
        /// place of those below.
        table: u64,
        routes: Route[GROUP_OPERATIONS],
        operations: PointToPoint[GROUP_OPERATIONS],
    }

    /// The same for a group that needs a table.
    struct LongPointToPointGroup {
        group: PointToPointGroup,
    }

    /// The arguments of the kernel that looks for sends which no receive has taken.
    struct Peek {
        context: Context,
        /// A word for each rank. The kernel leaves it 1 only if that rank has sent.
        asked: u64,
        /// The first point-to-point queue, which every send uses.
        queue: u32,
        unused: u32,
    }

    /// What this rank knows of the signals between it and one peer.
    struct Signals {
        sent: u32[SIGNALS],
        /// Those that came by the relay, or from this rank itself.
        landed: u32[SIGNALS],
        /// Those that waits have used up.
        taken: u32[SIGNALS],
        /// Once a put has gone by the relay all signals do, so that none overtakes it.
        is_relayed: u32,
    }

    /// A part of a put.
    struct RelayCell {
        /// Outgoing, the offset in the window. Incoming, the address.
        place: u64,
        bytes: u32,
        peer: u32,
        window: u32,
        signal: u32,
    }

    /// The cells that one side has filled and the other has finished with, in host memory.
    struct RelayRing {
        posted: u32,
        consumed: u32,
        cells: RelayCell[RELAY_CELLS],
    }

    /// The arguments of the kernel that puts and signals.
    struct Put {
        context: Context,
        fingerprint: u32[4],
        /// [`Signals`] per rank.
        signals: u64,
        source: u64,
        /// The address, or if the put `is_relayed` the offset in the window.
        target: u64,
        bytes: u64,
        /// What one thread block copies at a time.
        piece_bytes: u32,
        peer: u32,
        window: u32,
        signal: u32,
        is_relayed: u32,
        unused: u32,
    }

    struct AwaitedSignals {
        peer: u32,
        signal: u32,
        count: u32,
    }

    /// The arguments of the kernel that waits for signals.
    struct SignalWait {
        context: Context,
        signals: u64,
        /// The second word of a wait's fingerprint.
        kind: u32,
        count: u32,
        /// No two have the same peer and signal.
        awaited: AwaitedSignals[WARP],
    }

    /// The arguments of the kernel that reads the GPU's clock.
    struct Clock {
        time: u64,
    }

    /// The arguments of the kernel that proves a link.
    struct Probe {
        endpoint: Endpoint,
        /// 0 to write the proof. Otherwise where to say whether both proofs are there.
        verdict: u64,
    }

    /// The arguments of the kernel that holds a stream until a sequence has finished earlier work.
    struct Gate {
        context: Context,
        sequence: u32,
        total: u32,
    }
}

/// The index of a sequence's total of finished work. Only sends and receives have one for each peer.
pub(crate) const fn sequence_index(peer: u32, sequence: u32) -> u32 {
    match sequence {
        SEQUENCE_SEND | SEQUENCE_RECEIVE => 2 * peer + SEQUENCE_SIGNAL_WAIT + sequence,
        _ => sequence,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_see_the_same_layout() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/layout.cuh");
        if std::env::var_os("ALLFOLD_TEST_REWRITE").is_some() {
            std::fs::write(path, super::render()).unwrap();
        }
        let current = std::fs::read_to_string(path).unwrap() == super::render();
        assert!(
            current,
            "rerun this test with ALLFOLD_TEST_REWRITE=1, then run `cargo xtask kernels`"
        );
    }
}
