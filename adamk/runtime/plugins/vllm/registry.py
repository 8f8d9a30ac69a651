"""Puts the plugin's model classes in the place of vLLM's own."""

from adamk.errors import CheckError
from adamk.runtime.plugins.reporting import log, show_log
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.vllm import models

VERSION = "0.35"


def register_models() -> None:
    """Can be called again: an architecture that has been replaced no longer names one of vLLM's classes."""
    import vllm

    if not f"{vllm.__version__}.".startswith(f"{VERSION}."):
        reason = f"The plugin is written for vLLM {VERSION}, and this is {vllm.__version__}."
        if (settings := Settings.from_environment()) and settings.strict:
            raise CheckError(f"The megakernel cannot take over from vLLM. {reason}")
        show_log()
        log.warning("The megakernel is not in use, and vLLM runs its own steps. %s", reason)
        return
    for architecture, entry in list(vllm.ModelRegistry.models.items()):
        name = getattr(entry, "class_name", "")
        if name in models.STOCK and entry.module_name == models.STOCK[name]:
            # By name, so that the classes are imported only where a model runs, and CUDA is started only there.
            vllm.ModelRegistry.register_model(architecture, f"{models.__name__}:{name}")
