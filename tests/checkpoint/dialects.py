"""Small chat templates that write reasoning and calls as the families of models do, with their tokenizers."""

from typing import NamedTuple

from adamk.checkpoint.tokenizer import Tokenizer
from tests.checkpoint.samples import sample_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "more": {"type": "array"},
    },
    "$defs": {"Zip": {"type": "string"}},
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}

_OFFER = "{% if tools %}<s>tools{{ tools | tojson }}</s>{% endif %}"
_THINK = ("<think>\n", "\n</think>\n\n")


def _template(call, reasoning=(), offer=_OFFER, opening="", calls="{% for c in m.tool_calls %}<call>{% endfor %}"):
    """In `call`, `f` is the function."""
    thought = "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(reasoning) + "{% endif %}"
    calls = calls.replace("<call>", "{% set f = c.function %}" + call) if call else ""
    return (
        offer + "{% for m in messages %}<s>{{ m.role }}:" + thought + "{{ m.content }}" + calls + "</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:" + opening + "{% endif %}"
    )


class Family(NamedTuple):
    template: str
    added: tuple[str, ...] = ()
    special: tuple[str, ...] = ()

    def tokenizer(self, folder, kind="bytes"):
        plain = sample_tokenizer(folder, kind, added=self.added, chat_template=self.template)
        plain.backend.add_special_tokens(list(self.special))
        return Tokenizer(plain.backend, plain.names, plain.chat_template, "test")


_PAIRS = "{% for k, v in f.arguments.items() %}PAIR{% endfor %}"
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v.items() %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
FAMILIES = {
    "hermes": Family(
        _template(
            "{{ '\n' }}<tool_call>\n{{ f | tojson }}\n</tool_call>",
            _THINK,
            opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        ),
        _TAGS,
    ),
    "qwen-xml": Family(
        _template(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _PAIRS.replace("PAIR", "<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            _THINK,
            opening="<think>\n",
        ),
        _TAGS,
    ),
    "glm": Family(
        _template(
            "<tool_call>{{ f.name }}"
            + _PAIRS.replace(
                "PAIR", "<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>"
            )
            + "</tool_call>",
            ("<think>", "</think>"),
        ),
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "gemma": Family(
        _GEMMA_VALUE
        + _template(
            "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>", ("<|channel>thought\n", "\n<channel|>")
        ),
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "mistral": Family(
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", ("[THINK]", "[/THINK]")),
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "mistral-list": Family(
        _template(
            "{{ raise_exception('id') if c.id | length != 9 }}"
            "{{ {'name': f.name, 'arguments': f.arguments, 'id': c.id} | tojson }}"
            "{{ ',' if not loop.last }}",
            calls="{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}<call>{% endfor %}]{% endif %}",
        ),
        special=("[TOOL_CALLS]",),
    ),
    "llama": Family(
        _template(
            "{{ raise_exception('one') if loop.length > 1 }}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
        ),
        special=("<|python_tag|>",),
    ),
    "smollm": Family(
        _template(
            None,
            offer="{% if xml_tools %}<s>{{ xml_tools }}"
            '<tool_call>{"name": N, "arguments": A}</tool_call></s>{% endif %}',
        ),
        _TAGS[2:],
    ),
    "phi": Family(
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ m.tools }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:{% endif %}",
        special=("<|tool_call|>", "<|/tool_call|>"),
    ),
    "harmony": Family(
        "{% for t in tools or [] %}<s>{{ '// ' + t.function.description }}{{ t | tojson }}</s>{% endfor %}"
        "<s>effort:{{ reasoning_effort }}</s>{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        special=("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>", "<|constrain|>"),
    ),
}
