"""The TRTLLM attention backend: a batch's metadata, and attention that finds its pages by address."""

import torch


class TrtllmAttentionMetadata:
    def __init__(self, manager, max_num_sequences, max_beam_width=1, is_cuda_graph=False):
        device = manager.pool.device
        self.kv_cache_manager, self.max_beam_width, self.is_cuda_graph = manager, max_beam_width, is_cuda_graph
        # Rows beyond the batch's are uninitialised.
        self.seq_lens_cuda, self.kv_lens_cuda = torch.full((2, max_num_sequences), 2**30).int().to(device)
        shape = (manager.num_pools, max_num_sequences, 2, manager.max_blocks_per_seq)
        self.kv_cache_block_offsets = torch.full(shape, 2**30, dtype=torch.int32, device=device)

    @property
    def host_kv_cache_pool_pointers(self):
        return self.kv_cache_manager.kv_cache_pool_pointers

    @property
    def host_kv_cache_pool_mapping(self):
        return self.kv_cache_manager.kv_cache_pool_mapping

    def prepare(self, requests, cached, counts, num_contexts):
        self.num_seqs, self.num_tokens, self.counts = len(requests), sum(counts), counts
        self.num_contexts, self.num_generations = num_contexts, len(requests) - num_contexts
        self.beam_width = self.max_beam_width if self.num_generations else 1
        self.seq_lens_cuda[: self.num_seqs] = torch.tensor(counts)
        self.kv_lens_cuda[: self.num_seqs] = torch.tensor(cached) + torch.tensor(counts)
        self.kv_cache_manager.copy_batch_block_offsets(self.kv_cache_block_offsets, requests)


def attend(metadata, layer, q, k, v):
    """Reads nothing back from the device, so that a CUDA graph can hold it. Tensors are `[tokens, heads, size]`."""
    manager = metadata.kv_cache_manager
    pool, place = metadata.host_kv_cache_pool_mapping[layer].tolist()
    memory, page = manager.pool.view(-1), manager.pool.shape[1]
    heads, columns = (torch.arange(size, device=q.device) for size in k.shape[1:])
    everywhere = torch.arange(manager.max_seq_len, device=q.device)

    def addresses(row, kv, positions):
        offsets = metadata.kv_cache_block_offsets[pool, row, kv][positions // manager.tokens_per_block].long()
        within = manager.element(heads[:, None], positions[:, None, None] % manager.tokens_per_block, columns)
        return (2 * place + offsets[:, None, None]) * page + within

    mixed = []
    for row, (queries, *new) in enumerate(zip(*(x.split(metadata.counts) for x in (q, k, v)), strict=True)):
        last = metadata.kv_lens_cuda[row] - 1
        positions = last - everywhere[: len(queries)].flip(0)
        seen = []
        for kv, vectors in enumerate(new):
            memory[addresses(row, kv, positions)] = vectors
            cached = memory[addresses(row, kv, everywhere.minimum(last))].float()
            seen.append(cached.repeat_interleave(q.shape[1] // k.shape[1], dim=1))
        scores = torch.einsum("qhd,khd->hqk", queries.float(), seen[0]) * q.shape[2] ** -0.5
        shares = scores.masked_fill(everywhere > positions[:, None], -torch.inf).softmax(-1)
        mixed.append(torch.einsum("hqk,khd->qhd", shares, seen[1]))
    return torch.cat(mixed).to(q.dtype)
