"""Checks cosign's signatures against a public key, with no transparency log."""

import base64
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from adamk.errors import CheckError, InputError
from adamk.registry.signatures import BUNDLE_TYPE, MALFORMED, SIGN_PREDICATE, Signature

_SIGNATURE_KEY = "dev.cosignproject.cosign/signature"
_SIMPLE_KIND = "cosign container image signature"
_STATEMENT_TYPE = b"application/vnd.in-toto+json"
_CURVE_HASHES: Mapping[int, hashes.HashAlgorithm] = {384: hashes.SHA384(), 521: hashes.SHA512()}


class PublicKey:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            pem = path.read_bytes()
        except OSError as error:
            hint = " For a key in a KMS, write it out with `cosign public-key`." if ":/" in str(path) else ""
            raise InputError(f"Cannot read the key {path}: {error.strerror}.{hint}") from None
        if b"PRIVATE KEY" in pem:
            raise InputError(f"{path} is a private key. Give the public one, which cosign calls cosign.pub.")
        try:
            key = load_pem_public_key(pem)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        # With an Ed25519 key cosign signs in the prehashed variant, which the cryptography library cannot check.
        if not isinstance(key, ec.EllipticCurvePublicKey | rsa.RSAPublicKey):
            raise InputError(
                f"{path} is not an ECDSA or RSA public key in PEM form, saved as UTF-8, such as cosign.pub."
            )
        self._key = key

    def signed(self, digest: str, signatures: Sequence[Signature]) -> bool:
        for signature in signatures:
            for layer in signature.document["layers"]:
                with suppress(*MALFORMED):
                    data = signature.blobs[layer["digest"]]
                    if layer["mediaType"] == BUNDLE_TYPE:
                        if self._signed_bundle(digest, json.loads(data)["dsseEnvelope"]):
                            return True
                    elif self._signed_simply(digest, data, layer["annotations"][_SIGNATURE_KEY]):
                        return True
        return False

    def require(self, digest: str, signatures: Sequence[Signature], label: str, unsigned_advice: str) -> None:
        if not signatures:
            raise CheckError(f"{label} is not signed, and --key asks for a signature. {unsigned_advice}")
        if not self.signed(digest, signatures):
            raise CheckError(f"{label} has no signature of {digest} that the key {self._path} made.")

    def _signed_bundle(self, digest: str, envelope: Mapping[str, Any]) -> bool:
        """An in-toto statement in a DSSE envelope. An attestation, such as a failed scan's, is no signature."""
        payload = base64.b64decode(envelope["payload"])
        message = b"DSSEv1 %d %b %d %b" % (len(_STATEMENT_TYPE), _STATEMENT_TYPE, len(payload), payload)
        if not any(self._made(entry["sig"], message) for entry in envelope["signatures"]):
            return False
        statement = json.loads(payload)
        subjects = (f"sha256:{subject['digest'].get('sha256')}" for subject in statement["subject"])
        return statement["predicateType"] == SIGN_PREDICATE and digest in subjects

    def _signed_simply(self, digest: str, payload: bytes, signature: str) -> bool:
        if not self._made(signature, payload):
            return False
        claim = json.loads(payload)["critical"]
        return bool(claim["type"] == _SIMPLE_KIND and claim["image"]["docker-manifest-digest"] == digest)

    def _made(self, encoded: str, message: bytes) -> bool:
        signature, key = base64.b64decode(encoded), self._key
        # cosign's versions and formats differ in whether a larger curve takes a larger hash.
        for algorithm in filter(None, (hashes.SHA256(), _CURVE_HASHES.get(key.key_size))):
            with suppress(InvalidSignature):
                if isinstance(key, ec.EllipticCurvePublicKey):
                    key.verify(signature, message, ec.ECDSA(algorithm))
                else:
                    key.verify(signature, message, padding.PKCS1v15(), algorithm)
                return True
        return False
