"""A docker-registry on loopback with a private CA, and a checkpoint of any size to send through it."""

import json
import math
import random
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from adamk.errors import UnavailableError

_ADDRESS = "127.0.0.1"
_START_SECONDS = 60
_HIDDEN, _WIDE, _VOCABULARY = 512, 4096, 256
_LAYER = {
    **{f"self_attn.{name}_proj": (_HIDDEN, _HIDDEN) for name in "qkvo"},
    **{f"mlp.{name}_proj": (_WIDE, _HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (_HIDDEN, _WIDE),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_HIDDEN,)),
}


@dataclass(frozen=True)
class Certificate:
    """Signed by its own key, so a client trusts it as its CA."""

    file: Path
    key: Path

    @classmethod
    def make(cls, folder: Path) -> "Certificate":
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        serial = x509.random_serial_number()  # Also in the name, by which OpenSSL tells one CA from another.
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"adamk {serial:x}")])
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), serial)
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(_ADDRESS))]), critical=False)
            .sign(key, hashes.SHA256())
        )
        made, pem = cls(folder / "tls.crt", folder / "tls.key"), serialization.Encoding.PEM
        made.file.write_bytes(certificate.public_bytes(pem))
        made.key.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        return made


@contextmanager
def running_registry(
    folder: Path, certificate: Certificate | None = None, settings: Mapping[str, object] | None = None
) -> Iterator[str]:
    """Gives its host and port. It stores under `folder`/storage; `settings` are further sections of its config."""
    with socket.create_server((_ADDRESS, 0)) as probe:
        port = probe.getsockname()[1]
    http: dict[str, object] = {"addr": f"{_ADDRESS}:{port}"}
    if certificate:
        http["tls"] = {"certificate": str(certificate.file), "key": str(certificate.key)}
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    config, log = folder / "registry.yml", folder / "registry.log"
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": http, **(settings or {})}))
    with (
        log.open("wb") as output,
        subprocess.Popen(["docker-registry", "serve", config], stdout=output, stderr=output) as server,
    ):
        try:
            if not _comes_up(server, port):
                raise UnavailableError(f"docker-registry did not start: {log.read_text(errors='replace')[-500:]}")
            yield f"{_ADDRESS}:{port}"
        finally:
            server.kill()


def _comes_up(server: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection((_ADDRESS, port)):
            return True
        time.sleep(0.02)
    return False


def write_checkpoint(folder: Path, least_bytes: int) -> None:
    """One file of weights, so that parallel transfers cannot hide a slow stream."""
    layers = math.ceil(least_bytes / sum(map(_bytes_of, _LAYER.values())))
    shapes = {f"model.layers.{index}.{name}.weight": shape for index in range(layers) for name, shape in _LAYER.items()}
    shapes |= {"model.embed_tokens.weight": (_VOCABULARY, _HIDDEN), "model.norm.weight": (_HIDDEN,)}
    config = {
        "model_type": "llama", "hidden_size": _HIDDEN, "intermediate_size": _WIDE, "num_attention_heads": 8,
        "num_hidden_layers": layers, "vocab_size": _VOCABULARY, "tie_word_embeddings": True, "dtype": "bfloat16",
    }  # fmt: skip
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))

    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + _bytes_of(shape)]}
    encoded, block = json.dumps(header).encode(), random.Random(0).randbytes(1 << 20)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.writelines(block[: end - start] for start in range(0, end, len(block)))


def _bytes_of(shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)
