"""Batches from a data set, for training and for embedding."""

from clflow.loading.loader import Loader

__all__ = ["Loader"]
