"""What K-splitting and reuse save in one schedule."""

from adamk.artifact.cost import ELEMENT_BYTES
from adamk.artifact.plan import SmemPeaks
from adamk.ir.layout import GROUP_ROWS, tile_bytes
from adamk.ir.schedule import AttendStep, ProjectStep, Schedule


def smem_peaks(schedule: Schedule) -> SmemPeaks:
    ring = schedule.ring
    split, whole, widest = [], [], 0
    for step in schedule.steps:
        if isinstance(step, ProjectStep | AttendStep):
            sizes = {region.name: region.size for region in step.tiling.regions}
            split.append(sum(sizes.values()))
            if isinstance(step, ProjectStep):
                stage = step.stage
                sizes["activations"] = stage.sharing(schedule.batch) * stage.columns * ELEMENT_BYTES
                widest = max(widest, *(tile_bytes(form, GROUP_ROWS, stage.matrix_columns) for form in stage.formats))
            whole.append(sum(sizes.values()))
    unsplit = schedule.workspace + ring.pages * max(widest - ring.page_bytes, 0)
    return SmemPeaks(
        with_both=schedule.smem_bytes,
        without_reuse=schedule.workspace + sum(split),
        without_k_split=unsplit + max(whole),
        without_either=unsplit + sum(whole),
    )
