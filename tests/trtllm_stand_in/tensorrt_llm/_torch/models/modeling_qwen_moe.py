from tensorrt_llm._torch.models.modeling_utils import register_auto_model
from tensorrt_llm._torch.models.stock import DecoderModelForCausalLM


@register_auto_model("Qwen2MoeForCausalLM")
class Qwen2MoeForCausalLM(DecoderModelForCausalLM):
    pass
