"""Data in the forms people have it, turned into repeatable batches.

A reader gives `Examples`. A `Schema` says what becomes of them, and a `Source` serves the batches.
"""

# ruff: noqa: F401
from distopt.data.files import DATA_NAMES
from distopt.data.load import Data, load_data
from distopt.data.schema import HeldOut, Schema
from distopt.data.source import ArraySource, Batch, Source, parts

__all__ = ["Batch", "Data", "Schema", "Source", "load_data"]  # for users; the rest is internal
