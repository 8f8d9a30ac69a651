"""The specs of an autoscaler for a Deployment: Kubernetes' own, or KEDA's.

Each asks for the larger of two numbers of pods. The queue adds pods. It is empty whenever there are enough, so by
itself it would then take them all away; the running requests keep those whose batches are in use.
"""

from dataclasses import dataclass
from typing import Any

from adamk.gitops.servers import Server

INSTANCE = "app.kubernetes.io/instance"
_BUSY_SHARE = 0.75
"""Of a pod's largest batch. The rest is room for bursts."""
_BEHAVIOR = {
    # A pod takes minutes to load, during which the queue stays long.
    "scaleUp": {"policies": [{"type": "Percent", "value": 100, "periodSeconds": 300}]},
    "scaleDown": {"stabilizationWindowSeconds": 600, "policies": [{"type": "Pods", "value": 1, "periodSeconds": 120}]},
}


@dataclass(frozen=True)
class Scaling:
    name: str
    """The Deployment's."""
    server: Server
    least: int
    most: int
    queue_target: int
    largest_batch: int

    def horizontal_pod_autoscaler(self) -> dict[str, Any]:
        metrics = [
            {
                "type": "Pods",
                "pods": {
                    "metric": {"name": self.server.metric_prefix + metric},
                    "target": {"type": "AverageValue", "averageValue": _quantity(target)},
                },
            }
            for metric, target in self._targets().items()
        ]
        bounds = {"minReplicas": self.least, "maxReplicas": self.most}
        return {"scaleTargetRef": self._deployment(), **bounds, "metrics": metrics, "behavior": _BEHAVIOR}

    def scaled_object(self, prometheus: str, namespace: str) -> dict[str, Any]:
        """KEDA divides each query's sum among the pods."""
        prefix = self.server.metric_prefix
        ours = f'namespace="{namespace}",{INSTANCE.replace(".", "_").replace("/", "_")}="{self.name}"'
        triggers = []
        for metric, target in self._targets().items():
            query = f"sum({prefix}{metric}{{{ours}}})"
            if self.server.refusals and metric.endswith("waiting"):
                query += f' + (sum(rate({prefix}{self.server.refusals}{{{ours},status="429"}}[2m])) or vector(0))'
            # Otherwise, metrics that Prometheus cannot reach would pass for an idle fleet.
            settings = {"query": query, "threshold": f"{target:g}", "ignoreNullValues": "false"}
            triggers.append({"type": "prometheus", "metadata": {"serverAddress": prometheus, **settings}})
        return {
            "scaleTargetRef": self._deployment(),
            "minReplicaCount": self.least,
            "maxReplicaCount": self.most,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": _BEHAVIOR}},
            "triggers": triggers,
        }

    def _targets(self) -> dict[str, float]:
        return {"num_requests_waiting": self.queue_target, "num_requests_running": _BUSY_SHARE * self.largest_batch}

    def _deployment(self) -> dict[str, str]:
        return {"apiVersion": "apps/v1", "kind": "Deployment", "name": self.name}


def _quantity(number: float) -> str:
    """As the API server spells it back, so that a sync finds no difference."""
    return str(int(number)) if number == int(number) else f"{round(number * 1000)}m"
