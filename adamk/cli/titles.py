"""What the commands call a deployment."""

from adamk.spec import Deployment


def title(deployment: Deployment, word: str = "for") -> str:
    gpu = deployment.gpu
    cards = gpu.product if gpu.count == 1 else f"{gpu.count} x {gpu.product}"
    return f"{deployment.name} version {deployment.version} {word} {cards}"
