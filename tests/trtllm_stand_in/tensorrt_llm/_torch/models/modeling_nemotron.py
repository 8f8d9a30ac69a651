from tensorrt_llm._torch.models.modeling_utils import register_auto_model
from tensorrt_llm._torch.models.stock import DecoderModelForCausalLM


@register_auto_model("NemotronForCausalLM")
class NemotronForCausalLM(DecoderModelForCausalLM):
    pass
