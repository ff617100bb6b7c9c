"""Whole models on a device: replicas, validation and gradient refiners."""
