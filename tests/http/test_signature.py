"""`adamk serve --key` loads nothing that the key has not signed."""

import base64
import json
import shutil

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from adamk.artifact.content import blob_of
from adamk.artifact.manifest import descriptor
from adamk.cli.main import main
from adamk.registry.signatures import SIMPLE_TYPE, Signature, as_files

OURS, THEIRS = (ec.derive_private_key(secret, ec.SECP256R1()) for secret in (1, 2))


def sign(folder, key, digest):
    """In cosign 2's format, where a pull keeps it."""
    claim = {"type": "cosign container image signature", "image": {"docker-manifest-digest": digest}}
    config, payload = b"{}", json.dumps({"critical": claim}).encode()
    signed = {
        "dev.cosignproject.cosign/signature": base64.b64encode(key.sign(payload, ec.ECDSA(hashes.SHA256()))).decode()
    }
    document = {
        "config": descriptor("application/vnd.oci.image.config.v1+json", blob_of(config)),
        "layers": [descriptor(SIMPLE_TYPE, blob_of(payload)) | {"annotations": signed}],
    }
    blobs = {blob_of(data).digest: data for data in (config, payload)}
    for name, data in as_files([Signature(json.dumps(document).encode(), document, blobs)]).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize(
    ("signer", "digest", "refusal"),
    [
        (None, None, "is not signed"),
        (THEIRS, None, "has no signature of"),
        (OURS, f"sha256:{'0' * 64}", "has no signature of"),
        (OURS, None, None),
    ],
)
def test_only_a_signed_artifact_is_served(artifact, tmp_path, monkeypatch, capsys, signer, digest, refusal):
    served = []
    monkeypatch.setattr("adamk.cli.host.serve._serve", lambda opened, _: served.append(opened.digest))
    folder, key = shutil.copytree(artifact.path, tmp_path / "artifact"), tmp_path / "cosign.pub"
    key.write_bytes(
        OURS.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    if signer:
        sign(folder, signer, digest or artifact.digest)
    code = main(["serve", str(folder), "--key", str(key), "--device", "cpu", "--port", "0"])
    assert (code, served) == ((4, []) if refusal else (0, [artifact.digest]))
    assert not refusal or refusal in capsys.readouterr().err
