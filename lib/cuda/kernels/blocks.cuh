// The blocks of an uneven call, each of which has its own place, length and chunk. The kernel for sums runs no such
// call, and with NoBlocks is compiled without any of this.

INLINE u64 count_of(Block block) { return block.size & ~0ull >> 16; }

struct NoBlocks {
  INLINE bool is_uneven() const { return false; }
  INLINE Block at(u32) const { return Block(); }
  INLINE Block kept(u32 = 0) const { return Block(); }
  INLINE void keep(u32) const {}
};

struct ListedBlocks {
  const GeneralCollective& args;
  Block* minded;  // By thread, that of its operand. In shared memory, since a table is in the host's.

  INLINE bool is_uneven() const { return args.collective.context.flags & UNEVEN; }

  INLINE Block at(u32 index) const {
    Block block = Block();
    if (args.table) {
      const Vector v = load128(args.table + sizeof(Block) * index);
      block.offset = join(v.x, v.y), block.size = join(v.z, v.w);
    } else if (is_uneven()) {
      block.offset = args.blocks[index].offset, block.size = args.blocks[index].size;
    }
    return block;
  }

  INLINE Block kept(u32 thread = thread_index()) const { return minded[thread]; }
  INLINE void keep(u32 index) const { minded[thread_index()] = at(index); }
};
