//! Calls whose blocks each have their own place and count.
//!
//! An uneven call runs the direct plan, in which every step works on one block. Each step is taken
//! as it would be in an even call with blocks of that size, and sits out the rounds past its
//! block's end. So the two ends of a message need agree on that one count alone, and the message's
//! [fingerprint](crate::Fingerprint::of_block) carries it. An empty block still takes one message.

use std::ptr::{self, NonNull};

use crate::{Call, Kind, Place, Step};

/// One block of an uneven call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its first element. It may be null if there are none.
    pub start: *mut u8,
    /// Its number of elements.
    pub count: usize,
}

impl Call {
    /// The input blocks and the output blocks of `rank` of `ranks`, in an uneven call.
    pub fn block_lists(&self, rank: u32, ranks: u32) -> [*const [Block]; 2] {
        let (read, written) = self.kind.blocks(self.rank == rank, ranks);
        [(self.input, read), (self.output.cast_const(), written)].map(|(list, blocks)| {
            let list =
                if blocks == 0 { NonNull::dangling().as_ptr() } else { list.cast::<Block>() };
            ptr::slice_from_raw_parts(list, blocks as usize)
        })
    }
}

/// An uneven call together with its [lists](Call::block_lists).
#[derive(Clone, Copy, Debug)]
pub struct Uneven<'a> {
    /// The call.
    pub call: Call,
    /// Its input blocks, and its output blocks.
    pub lists: [&'a [Block]; 2],
}

impl Uneven<'_> {
    /// The call as `step` sees it: every block is as long as the step's own, and the input and
    /// output start where the step's blocks come to lie in their true places.
    pub fn as_seen_by(&self, step: &Step) -> Call {
        let mut call = self.call;
        let mut first_of = |list: &[Block], index: u32| {
            let Block { start, count } = list[index as usize];
            call.count = count;
            start.wrapping_sub((index as usize).wrapping_mul(call.block_bytes()))
        };
        let (mut input, mut output) = (ptr::null_mut(), ptr::null_mut());
        for (place, _) in step.places() {
            match place {
                Place::Input(index) => input = first_of(self.lists[0], index),
                Place::Output(index) => output = first_of(self.lists[1], index),
                Place::Scratch | Place::Peer(..) => {}
            }
        }
        Call { input, output, ..call }
    }

    /// The call with each of its blocks' counts, which is what decides how a block is cut.
    pub fn by_block(&self) -> impl Iterator<Item = Call> {
        self.lists.into_iter().flatten().map(|block| Call { count: block.count, ..self.call })
    }

    /// The reduces, one to each rank in turn, that leave the same bits as this reduce-scatter of
    /// `rank`'s.
    pub fn as_reduces(&self, rank: u32) -> impl Iterator<Item = Call> {
        let [inputs, outputs] = self.lists;
        inputs.iter().zip(0..).map(move |(block, root)| Call {
            kind: Kind::Reduce,
            input: block.start,
            output: if root == rank { outputs[0].start } else { ptr::null_mut() },
            count: block.count,
            rank: root,
            ..self.call
        })
    }

    /// The bytes that it reads, and the bytes that it writes.
    pub fn buffer_bytes(&self) -> (usize, usize) {
        let elements = |list: &[Block]| list.iter().map(|block| block.count).sum::<usize>();
        self.lists.map(|list| elements(list) * self.call.data_type.size()).into()
    }

    /// Whether a block for a peer is overwritten by the block from that peer.
    pub fn is_in_place(&self) -> bool {
        let [inputs, outputs] = self.lists;
        inputs.iter().zip(outputs).any(|(input, output)| input.count > 0 && input == output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reduce_scatter_is_a_reduce_of_each_block_to_its_rank() {
        let block = |start, count| Block { start: ptr::without_provenance_mut(start), count };
        let (inputs, output) = ([block(64, 3), block(0, 0), block(16, 5)], [block(512, 5)]);
        let call = Call { kind: Kind::UnevenReduceScatter, ..Call::BARRIER };
        let uneven = Uneven { call, lists: [&inputs, &output] };
        let reduces: Vec<_> = uneven
            .as_reduces(2)
            .map(|it| (it.kind, it.rank, it.input.addr(), it.output.addr(), it.count))
            .collect();
        let expected = [(0, 64, 0, 3), (1, 0, 0, 0), (2, 16, 512, 5)];
        assert_eq!(reduces, expected.map(|(a, b, c, d)| (Kind::Reduce, a, b, c, d)));
    }
}
