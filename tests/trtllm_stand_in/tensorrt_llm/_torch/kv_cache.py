"""Both cache managers. Blocks are handed out in a shuffled order, and whatever is not in use holds NaN."""

import random

import torch


class KVCacheManager:
    """The pool is `[blocks, layers, K and V, page]`. Subclass it to get a layout wrong."""

    def __init__(self, layers, kv_heads, head_dim, dtype, device, blocks, tokens_per_block, max_seq_len, window=None):
        self.num_local_layers, self.num_pools = layers, 1
        self.page_shape = (kv_heads, tokens_per_block, head_dim)
        self.tokens_per_block, self.max_seq_len = tokens_per_block, max_seq_len
        self.max_blocks_per_seq = -(-max_seq_len // tokens_per_block)
        self.max_attention_window_vec = window or self.no_window()
        page = kv_heads * tokens_per_block * head_dim
        self.pool = torch.full((blocks * layers * 2, page), torch.nan, dtype=dtype, device=device)
        self.kv_cache_pool_pointers = torch.tensor([[self.pool.data_ptr(), 0]])
        self.kv_cache_pool_mapping = torch.tensor([[0, self.place(layer)] for layer in range(layers)]).int()
        self.free = random.Random(blocks).sample(range(blocks), blocks)
        self.blocks = {}

    def no_window(self):
        return [self.max_seq_len]

    def place(self, layer):
        return layer

    def offsets(self, block):
        """What the tables hold for a block's keys and values."""
        first = block * self.num_local_layers * 2
        return first, first + 1

    def element(self, head, slot, column):
        _, slots, columns = self.page_shape
        return (head * slots + slot) * columns + column

    def get_buffers(self, layer_idx, kv_layout="NHD"):
        pages = self.pool.unflatten(0, (-1, self.num_local_layers, 2))[:, self.place(layer_idx)]
        return pages.unflatten(2, self._shape(kv_layout))

    def reserve(self, request, tokens):
        held = self.blocks.setdefault(request, [])
        held += [self.free.pop() for _ in range(len(held), -(-tokens // self.tokens_per_block))]

    def free_resources(self, request):
        for block in self.blocks.pop(request):
            self.pool.unflatten(0, (-1, self.num_local_layers * 2))[block] = torch.nan
            self.free.insert(0, block)

    def copy_batch_block_offsets(self, destination, requests):
        """The engine leaves a table uninitialised past its row's last block."""
        table = torch.full((len(requests), 2, self.max_blocks_per_seq), 2**30, dtype=torch.int32)
        for row, request in enumerate(requests):
            held = self.blocks[request]
            table[row, :, : len(held)] = torch.tensor([self.offsets(block) for block in held]).T
        destination[0, : len(requests)] = table

    def _shape(self, kv_layout):
        heads, slots, columns = self.page_shape
        return {"HND": (heads, slots, columns), "NHD": (slots, heads, columns)}[kv_layout]


class KVCacheManagerV2(KVCacheManager):
    """Its buffers run over every layer's pages, from the layer's first keys. It promises no order of layers."""

    def no_window(self):
        return [None]

    def place(self, layer):
        return -layer % self.num_local_layers

    def get_buffers(self, layer_idx, kv_layout="NHD"):
        return self.pool[2 * self.place(layer_idx) :].view(-1, 2, *self._shape(kv_layout))
