"""Calls the model as the engine does: warm-up, a CUDA graph for each batch size, padding, and two caches in turn."""

from dataclasses import dataclass

import torch
from tensorrt_llm._torch.attention import TrtllmAttentionMetadata

PADDING = "padding"


@dataclass
class Captured:
    metadata: TrtllmAttentionMetadata
    replay: object
    """Gives the logits. On a GPU it runs no Python of the model's; a CPU has no graphs, and calls the model again."""


class ModelEngine:
    def __init__(self, model, args, device):
        self.model, self.args, self.device = model, args, device
        self.input_ids = torch.ones(args.max_num_tokens, dtype=torch.int32, device=device)
        self.position_ids = torch.zeros_like(self.input_ids)[None]
        self.graph_sizes = sorted(args.cuda_graph_config.batch_sizes) if args.cuda_graph_config else []
        self.extra_inputs = {}
        """Further keywords for the model, such as `lora_params`."""
        self.release()

    def release(self):
        self.manager, self.metadata, self.graphs, self.cached = None, None, {}, {}

    def use(self, manager):
        self.manager = manager
        self.metadata = self._metadata(self.args.max_batch_size, False)
        longest = min(self.args.max_seq_len, manager.max_seq_len) - 1
        self.step({0: [1] * longest})
        self.finish(0)
        self.cached[0] = 0  # A dummy request that decodes its very first token.
        self.step({0: [1]})
        self.finish(0)
        for size in reversed(self.graph_sizes):
            # Dummy requests, whose earlier tokens were never written.
            self.cached = dict.fromkeys(range(size), 0) | {0: longest - 1}
            metadata = self._metadata(size, True)
            self._prepare(metadata, [(request, [1]) for request in range(size)], 0)
            self.graphs[size] = Captured(metadata, self._capture(metadata))
            self.graphs[size].replay()
            for request in range(size):
                self.finish(request)

    @torch.inference_mode()
    def step(self, batch):
        """Logits for the next tokens of each request, in the order given. A request that is new brings its prompt."""
        rows = sorted(batch.items(), key=lambda row: row[0] in self.cached and len(row[1]) == 1)
        contexts = sum(request not in self.cached or len(tokens) > 1 for request, tokens in rows)
        order = [[request for request, _ in rows].index(request) for request in batch]
        size = len(rows)
        if self.graphs and self.args.cuda_graph_config.enable_padding:
            size = next((size for size in self.graph_sizes if size >= len(rows)), 0)
        # Where a graph fits, a prompt's last token runs as a decode row, if it is all that is left of the prompt
        # (_torch/pyexecutor/engine/runners/decoder/graphs.py, 00458fc2).
        promoted = self.args.max_beam_width == 1 and all(len(tokens) == 1 for _, tokens in rows)
        graph = self.graphs.get(size) if promoted or not contexts else None
        if graph:
            rows, contexts = rows + [(PADDING, [None])] * (size - len(rows)), 0
        self._prepare(graph.metadata if graph else self.metadata, rows, contexts)
        logits = graph.replay() if graph else self._forward(self.metadata)
        assert logits.dtype == torch.float32 and len(logits) == len(rows)
        for request, tokens in batch.items():
            self.cached[request] = self.cached.get(request, 0) + len(tokens)
        result = logits[order]
        logits.fill_(torch.nan)  # The sampler changes them in place.
        return result

    def finish(self, request):
        del self.cached[request]
        self.manager.free_resources(request)

    def _metadata(self, rows, is_cuda_graph):
        return TrtllmAttentionMetadata(self.manager, rows, self.args.max_beam_width, is_cuda_graph)

    def _prepare(self, metadata, rows, contexts):
        """Padding rows are one request of one token, and keep whatever token id was in their place."""
        requests, counts = [request for request, _ in rows], [len(tokens) for _, tokens in rows]
        cached = [self.cached.get(request, 0) for request in requests]
        for request, start, count in zip(requests, cached, counts, strict=True):
            assert start + count <= self.manager.max_seq_len
            self.manager.reserve(request, start + count)
        ids = [token for request, tokens in rows if request != PADDING for token in tokens]
        positions = [start + index for start, count in zip(cached, counts, strict=True) for index in range(count)]
        self.input_ids[: len(ids)] = torch.tensor(ids)
        self.position_ids[0, : len(positions)] = torch.tensor(positions)
        metadata.prepare(requests, cached, counts, contexts)

    @torch.inference_mode()
    def _forward(self, metadata):
        inputs = {
            "attn_metadata": metadata,
            "input_ids": self.input_ids[: metadata.num_tokens],
            "position_ids": self.position_ids[:, : metadata.num_tokens],
            "inputs_embeds": None,
            "multimodal_params": [],
            "resource_manager": None,
            "return_context_logits": False,
        }
        return self.model.forward(**inputs | self.extra_inputs)

    def _capture(self, metadata):
        self._forward(metadata)
        if self.device.type != "cuda":
            return lambda: self._forward(metadata)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self._forward(metadata)

        def replay():
            graph.replay()
            return logits

        return replay
