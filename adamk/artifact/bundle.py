"""An artifact in memory, before it is written."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath

from adamk.artifact.content import Content, blob_of
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.manifest import DRAFT, MANIFEST, MODELPACK, WEIGHTS, encode_manifest, is_plain_path, size_limit
from adamk.artifact.record import MODEL_CONFIG, RECORD, Record
from adamk.errors import InputError

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
"""As ModelPack spells them."""


@dataclass(frozen=True)
class Bundle:
    """What the package pass gives. A later pass can add to it; the manifest and the digest follow."""

    record: Record
    layers: Mapping[str, bytes]
    """By path. The record, the manifest and its config blob are not among them."""
    bundled: Mapping[str, Content] = field(default_factory=dict)
    """Weights, tokenizer and catalogues, by path. The first two stay on disk."""

    def with_files(self, files: Mapping[str, bytes]) -> "Bundle":
        taken = [MANIFEST, MODELPACK, RECORD, WEIGHTS, *self.layers]
        for path in files:
            if not is_plain_path(path):
                raise InputError(
                    f"A pass gave the artifact a file named {path!r}. Use a relative path of letters, digits and "
                    "_ . + -, in which no part starts with a dot."
                )
            if clash := next((other for other in taken if _collide(path, other)), None):
                raise InputError(f"A pass gave the artifact {path}, which clashes with its {clash}. Rename the file.")
            if len(files[path]) > size_limit(path):
                raise InputError(f"A pass gave the artifact {path}, of over {size_limit(path) >> 20} MiB. Split it.")
            taken.append(path)
        return replace(self, layers={**self.layers, **files})

    def with_draft(self, draft: "Bundle") -> "Bundle":
        weights = {f"{DRAFT}/{path}": content for path, content in draft.bundled.items()}
        whole = self.with_files({f"{DRAFT}/{path}": data for path, data in draft.files().items()})
        return replace(whole, bundled={**self.bundled, **weights})

    def with_catalogues(self, sources: Mapping[str, str], layers: Mapping[str, bytes]) -> "Bundle":
        record = replace(self.record, deployment=replace(self.record.deployment, catalogues=sources))
        return replace(self, record=record, bundled={**self.bundled, **layers})

    @property
    def digest(self) -> str:
        return digest_of(self._files[MANIFEST])

    def summary(self) -> str:
        summary = f"{len(self._files)} files, {sum(map(len, self._files.values())) // 1024} KiB"
        bundled = sum(blob_of(content).size for content in self.bundled.values())
        return f"{summary}, and {bundled / 2**20:,.0f} MiB from the checkpoint" if self.bundled else summary

    def files(self) -> Mapping[str, bytes]:
        """All but the `bundled` ones."""
        return self._files

    def contents(self) -> Mapping[str, Content]:
        return {**self._files, **self.bundled}

    @cached_property
    def _files(self) -> Mapping[str, bytes]:
        files = {**self.layers, RECORD: encode(self.record)}
        contents: dict[str, Content] = {**files, **self.bundled}
        layers = {path: blob_of(contents[path]) for path in sorted(contents)}
        deployment = self.record.deployment
        config = encode(
            {
                "descriptor": {"name": deployment.name, "version": deployment.version},
                "config": self._modelpack_config(),
                "modelfs": {"type": "layers", "diffIds": [blob.digest for blob in layers.values()]},
            }
        )
        return {**files, MODELPACK: config, MANIFEST: encode_manifest(blob_of(config), layers)}

    def _modelpack_config(self) -> dict[str, str]:
        """`quantization` is the checkpoint's method, such as awq, and then the formats that the build was asked for."""
        model = self.record.deployment.model
        stored = (json.loads(self.layers[MODEL_CONFIG]).get("quantization_config") or {}).get("quant_method")
        rules = (rule.quantization for rule in model.quantization_rules or ())
        methods = dict.fromkeys((stored, model.quantization, *rules, model.head_quantization))
        config = {
            "architecture": "transformer",
            "format": "adamk",
            "precision": _PRECISIONS.get(model.dtype or ""),
            "quantization": ",".join(method for method in methods if method and method != "none"),
        }
        return {key: value for key, value in config.items() if value}


def _collide(first: str, second: str) -> bool:
    """The same file, or a file and a folder of one name, on a file system that ignores case."""
    one, other = PurePosixPath(first.lower()), PurePosixPath(second.lower())
    return one.is_relative_to(other) or other.is_relative_to(one)
