"""Makes the core use networks that were trained without a data set, so that it can be scored on it."""

from pathlib import Path
from unittest import mock

from audoformer.core import weights

COMMITTED = Path(__file__).with_name("fold_weights")


def weights_without(dataset, folder=COMMITTED):
    """The first weights file in `folder` that was not trained on `dataset`."""
    for file in sorted(folder.glob("*.safetensors")):
        if dataset not in weights.read_metadata(file)["trained_on"]:
            return file
    raise FileNotFoundError(f"{folder} holds no weights that were trained without {dataset}.")


def networks_without(dataset, folder=COMMITTED):
    """A context in which every `Adapter` uses those weights."""
    return mock.patch.object(weights, "FILE", weights_without(dataset, folder))
