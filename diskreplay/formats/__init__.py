"""Importing other tools' datasets, and exporting to them."""

from diskreplay.formats.exporting import export_dataset
from diskreplay.formats.importing import import_dataset

__all__ = ["export_dataset", "import_dataset"]
