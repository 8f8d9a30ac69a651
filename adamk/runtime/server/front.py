"""What the routes share, and whether the server takes requests."""

from typing import Literal

from adamk.artifact.artifact import Artifact
from adamk.runtime.server.desk import Desk
from adamk.runtime.server.metrics import Metrics
from adamk.runtime.server.problems import unavailable
from adamk.runtime.server.settings import Settings
from adamk.runtime.server.uploads import Uploads

Status = Literal["starting", "ready", "draining", "failed"]

_REFUSALS = {
    "starting": "The server is still loading the model.",
    "draining": "The server is shutting down.",
    "failed": "The engine has failed, and the server is shutting down.",
}


class Front:
    def __init__(self, artifact: Artifact, settings: Settings) -> None:
        self.artifact = artifact
        self.settings = settings
        self.metrics = Metrics(artifact, settings.names[0], lambda: self.status == "ready")
        self.uploads = Uploads(settings)
        self.desk: Desk | None = None
        self.draining = False
        self.failure: Exception | None = None
        self.open_requests = 0
        """From their first byte to their answer's last."""

    @property
    def status(self) -> Status:
        if self.failure:
            return "failed"
        return "draining" if self.draining else "ready" if self.desk else "starting"

    def ready_desk(self) -> Desk:
        if (status := self.status) != "ready":
            raise unavailable(_REFUSALS[status])
        assert self.desk
        return self.desk
