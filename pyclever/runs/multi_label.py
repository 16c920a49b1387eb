"""Whether a multi-label model is right, which a score or a certificate does not say."""

from collections.abc import Sequence

from torch import Tensor

from pyclever.adapter.outputs import Output
from pyclever.batch import Batch
from pyclever.loaders.data.inputs import LabelSet
from pyclever.runs.kinds.base import Task


def labels_are_right(task: Task, x: Tensor, labels: Sequence[int | None], output: Output) -> list[bool | None]:
    """For each input of the task's block, whether all its labels are predicted. None for one without labels."""
    if not any(isinstance(label, LabelSet) for label in labels):
        return [None] * len(labels)
    options, how = task.options, {"transform": task.options.get("transform"), "output": output, "gradients": False}
    batch = Batch.parse(x, options["bounds"], None, None, options["model_args"], options["model_kwargs"])
    with batch.adapted(task.model, task.settings["precision"], task.settings["seed"], **how) as net:
        assert net.extras.labels is not None
        pairs = zip(net.extras.labels.tolist(), labels, strict=True)
    return [tuple(found) == label.on if isinstance(label, LabelSet) else None for found, label in pairs]
