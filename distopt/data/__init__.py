"""Data in the forms people have it, turned into repeatable batches."""

from distopt.data.arrays import ArraySource
from distopt.data.batch import Batch, parts
from distopt.data.builtin import DATA_NAMES
from distopt.data.inputs import load_inputs
from distopt.data.load import Data, load_data, load_examples, read_data
from distopt.data.schema import HeldOut, Schema
from distopt.data.source import Source

__all__ = [
    "DATA_NAMES",
    "ArraySource",
    "Batch",
    "Data",
    "HeldOut",
    "Schema",
    "Source",
    "load_data",
    "load_examples",
    "load_inputs",
    "parts",
    "read_data",
]
