"""`trtllm-serve`, up to where it would listen. It prints its arguments and one completion as JSON instead."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import yaml
from tensorrt_llm import LLM, SamplingParams

PROMPT = [5, 6, 7]


def main(words=None, device=None):
    parser = argparse.ArgumentParser("trtllm-serve", allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--custom_module_dirs", type=Path, action="append", default=[])
    parser.add_argument("--set", action="append", default=[])
    for flag in ("--config", "--host", "--port", "--served_model_name", "--hf_revision"):
        parser.add_argument(flag)
    args = parser.parse_args(words)
    # The folders are imported before the config, and so its env_overrides, is read (commands/serve.py, 000f4ba3).
    for folder in args.custom_module_dirs:
        sys.path.insert(0, str(folder.resolve(strict=True).parent))
        importlib.import_module(folder.name)
    options = yaml.safe_load(Path(args.config).read_text()) if args.config else {}
    # Each is PATH=YAML, and goes over the config (commands/serve.py, 000f4ba3).
    options |= {name: yaml.safe_load(value) for name, _, value in (word.partition("=") for word in args.set)}
    llm = LLM(args.model, device, **options)
    (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=6))
    served = {"token_ids": result.outputs[0].token_ids, "model_class": llm.model_class}
    print(json.dumps(vars(args) | served, default=str), flush=True)
    return llm
