"""Datasets for PyTorch's `DataLoader`.

| File | Job |
|---|---|
| `datasets.py` | The two public classes |
| `epochs.py`, `states.py` | A `BatchDataset`'s position, and the checks of a saved one |
| `planner.py`, `plan.py`, `ranks.py` | Agree on an epoch's plan, and carry it out |
| `parent.py`, `workers.py`, `versions.py` | Let workers ask their parent for plans and edits |
| `delivery.py` | Counts the batches that a loader has handed out |
| `batches.py` | Takes a batch through a loader's collation and queues |
"""

from diskreplay._util import extras

extras.require("torch", "torch")

from diskreplay.integrations.torch.datasets import BatchDataset, StepDataset  # noqa: E402

__all__ = ["BatchDataset", "StepDataset"]
