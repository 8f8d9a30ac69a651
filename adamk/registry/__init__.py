"""Moves artifacts between the local store, OCI registries and exported files, and checks cosign's signatures."""

from adamk.registry.access import Access
from adamk.registry.pulling import fetch_description, obtain
from adamk.registry.pushing import push
from adamk.registry.reference import Reference, is_reference
from adamk.registry.transfers import TransferProgress

__all__ = ["Access", "Reference", "TransferProgress", "fetch_description", "is_reference", "obtain", "push"]
