"""Runs a deployment's pipeline: as far as the plan, or on to an artifact on disk."""

from adamk.compiler.driver import BuildResult, RefusedError, build_deployment, plan_deployment
from adamk.compiler.pass_runner import Progress

__all__ = ["BuildResult", "Progress", "RefusedError", "build_deployment", "plan_deployment"]
