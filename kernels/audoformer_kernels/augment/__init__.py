"""Batches cropped, flipped and normalised from decoded images that are held on the device."""

from audoformer_kernels.augment.api import crop_flip_normalise, resolve_backend

__all__ = ["crop_flip_normalise", "resolve_backend"]
