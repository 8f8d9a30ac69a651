"""What the operator sets. The command line has the defaults."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    names: tuple[str, ...]
    """What requests may call the model. The first is the one in answers and metrics."""
    host: str
    port: int
    api_keys: tuple[str, ...] = field(repr=False)
    max_queue: int
    max_body_bytes: int
    drain_s: float
    share_prefixes: bool
    """Whether all requests with one API key and `cache_salt` reuse each other's prefixes."""
    upload_s: float
    max_idle_connections: int
