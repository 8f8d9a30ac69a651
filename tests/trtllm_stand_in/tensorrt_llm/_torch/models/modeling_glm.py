from tensorrt_llm._torch.models.modeling_utils import register_auto_model
from tensorrt_llm._torch.models.stock import DecoderModelForCausalLM


@register_auto_model("Glm4MoeForCausalLM")
class Glm4MoeForCausalLM(DecoderModelForCausalLM):
    pass
