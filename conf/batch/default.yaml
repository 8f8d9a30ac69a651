sizes: [1]
max_context: null # 2048 tokens, or the model's limit if that is smaller
page_tokens: 32
cache_tokens: null # the largest batch at full context
chains: auto # a kernel for short prompts and forced tokens, where that gains
